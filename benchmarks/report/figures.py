"""The files that `--format` and `--plot` ask for, in a folder beside the report."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tilewise.benchmarks.report import export, pages, readings, terminal
from tilewise.benchmarks.report.analysis import sections
from tilewise.benchmarks.report.charts import chart_of
from tilewise.benchmarks.report.results import BenchmarkError, Results, replace_file

_LEDGER = ".drawn"  # a checksum of each file as we wrote it, since a CSV has no room for a seal


@dataclass(frozen=True)
class Request:
    formats: list[str]
    plots: list[list[str]]  # each figure's panels. Without any, a figure for each of the suite's usual quantities

    @classmethod
    def of(cls, formats: str | Sequence[str], plots: str | Sequence[str], is_timed: bool) -> "Request":
        """From the options, whose mistakes are refused here, before anything is measured."""
        panels = [readings.names_in(text) for text in ([plots] if isinstance(plots, str) else plots)]
        for names in panels:
            for name in names:
                readings.plottable(name, is_timed)
        return cls(export.formats_of(formats or export.FORMATS) if formats or plots else [], panels)


def write(results: Results, page: Path, request: Request) -> None:
    """Beside the report's `page`. Nothing is written if that would replace a file that is not as we left it."""
    if not request.formats:
        return
    from tilewise.benchmarks.report import plots  # matplotlib takes a second to import

    folder = page.with_name(f"{page.stem.removesuffix('report')}figures")
    files: dict[str, bytes] = {}
    for part in sections(results):
        for names in request.plots or [[name] for name in readings.usual(part)]:
            try:
                drawn = plots.draw(results, chart_of(part, y=names))
            except BenchmarkError as error:  # this suite lacks a quantity that others may have
                terminal.console().print(f"Not drawn: {error}", soft_wrap=True)
                continue
            stem = f"{pages.file_name(part.suite.name)}.{'-'.join(names).replace('/', '-over-')}"
            files |= {f"{stem}.{format}": drawn.content(format) for format in request.formats}
    if files:
        _publish(folder, files)
        terminal.console().print(f"Figures: {folder}", soft_wrap=True)


def _publish(folder: Path, files: dict[str, bytes]) -> None:
    def entry(name: str, content: bytes) -> bytes:
        return f"{zlib.crc32(content):08x} {name}".encode()

    ledger = folder / _LEDGER
    entries = set(ledger.read_bytes().splitlines() if ledger.exists() else ())
    entries |= {entry(name, content) for name, content in files.items()}
    for path in (folder / name for name in files):
        if path.exists() and entry(path.name, path.read_bytes()) not in entries:
            raise BenchmarkError(
                f"{path} was not drawn by tilewise, or has been edited: move it away, or draw the figures "
                "elsewhere with `tilewise report RUN --out DIR`"
            )
    folder.mkdir(exist_ok=True)
    for name, content in {_LEDGER: b"\n".join(sorted(entries)), **files}.items():
        replace_file(folder / name, content)
