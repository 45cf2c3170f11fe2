"""What the commands print. Names come from users, so nothing here is read as markup."""

import io
import shlex
import sys
from pathlib import Path

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from tilewise.benchmarks.report import comparison, tables
from tilewise.benchmarks.report.analysis import sections
from tilewise.benchmarks.report.results import Results

# In a narrow terminal these columns give way, in this order. The report has them all.
_LEAST_NEEDED = (
    "20th to 80th",
    "multiplies over least",
    "busy SMs",
    "bytes over least",
    "saved",
    "saved for backward",
    "multiplies",
    "peak",
    "peak memory",
)


def console() -> Console:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="replace")  # a case's name may not exist in the terminal's encoding
    plain = Console(markup=False, emoji=False, highlight=False)
    if not plain.is_terminal:
        plain.width = 200  # a log has no edge to wrap at
    return plain


def progress_bar() -> Progress:
    """It redraws only when told to: a drawing thread would disturb host timings, and forking."""
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    shown = Console(stderr=True, markup=False, emoji=False, highlight=False)
    return Progress(*columns, console=shown, transient=True, auto_refresh=False, disable=not shown.is_terminal)


def show_table(table: tables.Table) -> None:
    shown = console()
    columns = {heading: [tables.printable(row[i]) for row in table.rows] for i, heading in enumerate(table.headings)}
    for heading in _LEAST_NEEDED:
        if sum(max(map(len, [*name.split(), *cells, ""])) + 2 for name, cells in columns.items()) > shown.width:
            columns.pop(heading, None)
    drawn = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for i, (heading, cells) in enumerate(columns.items()):
        if i < table.text_columns:
            drawn.add_column(heading, overflow="fold")
        else:  # a figure is never broken, but its heading may be
            drawn.add_column(heading, justify="right", width=max(map(len, [*heading.split(), *cells, ""])))
    for row in zip(*columns.values(), strict=True):
        drawn.add_row(*map(Text, row))
    shown.print(drawn)
    shown.print()


def show_results(results: Results, path: Path) -> None:
    """The closing table: every row of a single suite, or a line for each of several."""
    parts, timed = sections(results), results.environment.gpu is not None
    if len(parts) == 1:
        show_table(tables.details(parts[0]))
    else:
        show_table(tables.summary(results))
        console().print(tables.summary_note(results), end="\n\n")
    for table in (tables.goals(results), tables.failures(results))[not timed :]:
        if table.rows:
            show_table(table)
    console().print(tables.claim(results), style="bold", soft_wrap=True)
    if any(row.status == "not run" for row in results.rows):
        advice = f"To continue, repeat the command with --out {shlex.quote(str(path.parent))} --resume"
        console().print(advice, soft_wrap=True)
    console().print(f"Results: {path}", soft_wrap=True)


def show_comparison(compared: comparison.Comparison, most: int = 30) -> None:
    changes = comparison.changes(compared)
    count = len(changes.rows)
    extremes = changes.rows if count <= most else changes.rows[: most // 2] + changes.rows[-most // 2 :]
    for table in (comparison.setups(compared), changes._replace(rows=extremes), comparison.goals(compared)):
        if table.rows:
            show_table(table)
    show_table(comparison.summary(compared))
    notes = ["Ratios are after over before, so less is better."]
    notes += [f"The page has {count - most} more changes."] * (count > most)
    notes += [f"Rows that could not be matched: {len(compared.unmatched)}."] * bool(compared.unmatched)
    console().print(" ".join(notes), soft_wrap=True)
    console().print(comparison.claim(compared), style="bold", soft_wrap=True)
