"""What the commands print. Names come from users, so nothing here is read as markup."""

from collections.abc import Iterable, Sequence

import triton
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from tilewise.benchmarks.inspection import Finding, Variant


def console() -> Console:
    plain = Console(markup=False, emoji=False, highlight=False)
    if not plain.is_terminal:
        plain.width = 200  # a log has no edge to wrap at
    return plain


def progress_bar() -> Progress:
    """It redraws only when told to: a drawing thread would disturb host timings, and forking."""
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    shown = Console(stderr=True, markup=False, emoji=False, highlight=False)
    return Progress(*columns, console=shown, transient=True, auto_refresh=False, disable=not shown.is_terminal)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int) -> Table:
    """The first `text_columns` are aligned left, and the figures after them right."""
    drawn = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for i, heading in enumerate(headings):
        drawn.add_column(heading, justify="left" if i < text_columns else "right", overflow="fold")
    for row in rows:
        drawn.add_row(*row)
    return drawn


def show_inspection(target: str, variants: Sequence[Variant], findings: Iterable[Finding], failures: list[str]) -> int:
    """Returns the number of faults."""
    rows, faults = [], list(failures)
    with progress_bar() as bar:
        task = bar.add_task("compiling", total=len(variants))
        for variant, (code, found) in zip(variants, findings, strict=True):
            name = variant.call.name.removesuffix("_kernel")
            tile = " ".join(f"{key.removeprefix('BLOCK_')}={value}" for key, value in variant.tile.items())
            figures = ["-"] * 6
            if code is not None:
                sizes = map(str, (code.registers, code.spilled_bytes, code.shared_memory))
                figures = [*sizes, code.tensor_instruction or "-", code.loads, str(code.stages)]
            rows.append([name, variant.dtype, tile, *figures, "FAULT" if found else "ok"])
            faults += [f"{name} {variant.dtype} {tile} ({variant.origin}): {fault}" for fault in found]
            bar.update(task, advance=1, description=name, refresh=True)
    headings = ["kernel", "dtype", "tile", "registers", "spills", "shared", "tensor cores", "loads", "depth", ""]
    shown = console()
    shown.print(table(headings, rows, text_columns=3))
    for fault in faults:
        shown.print(fault, style="red", soft_wrap=True)
    shown.print(f"{target}, Triton {triton.__version__}. Variants compiled: {len(rows)}. Faults: {len(faults)}.")
    return len(faults)
