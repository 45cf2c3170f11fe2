"""What `bench` and `report` do with results: print them, and write the report and the figures that were asked for."""

from collections.abc import Sequence
from pathlib import Path

from tilewise.benchmarks.report import comparison, export, files, quantities, terminal
from tilewise.benchmarks.report.analysis import sections
from tilewise.benchmarks.report.report import Report, load
from tilewise.benchmarks.report.results import BenchmarkError


class Figures:
    """The options `--format` and `--plot`, whose mistakes are refused here, before anything is measured."""

    def __init__(self, formats: str | Sequence[str], plots: str | Sequence[str], is_timed: bool) -> None:
        self.formats = export.formats_of(formats or export.FORMATS) if formats or plots else []
        self.panels = [quantities.names_in(text) for text in ([plots] if isinstance(plots, str) else plots)]
        for names in self.panels:
            for name in names:
                quantities.quantity(name, is_timed)


def publish(results: Report, source: Path, figures: Figures, folder: Path | None = None) -> None:
    """Writes beside `source`, the result file, or in `folder`."""
    from tilewise.benchmarks.report import pages  # it imports matplotlib, which takes a second

    terminal.show_results(results, source)
    page = pages.write(results, source, folder)
    terminal.say(f"Report: {page}")
    if figures.formats:
        _write_figures(results, figures, files.beside(page, "figures"))


def publish_changes(before: Path, after: Path, folder: Path | None) -> None:
    """Compares two result files, and writes beside the second, or in `folder`."""
    from tilewise.benchmarks.report import pages

    compared = comparison.compare(load(before), load(after))
    page = pages.write_comparison(compared, before, after, folder)
    terminal.show_comparison(compared)
    terminal.say(f"Comparison: {page}")


def _write_figures(results: Report, figures: Figures, folder: Path) -> None:
    contents: dict[Path, bytes] = {}
    for section in sections(results):
        for names in figures.panels or [[name] for name in quantities.usual(section)]:
            try:
                drawn = results.plot(y=names, suite=section.suite.name)
            except BenchmarkError as error:  # this suite lacks a quantity that others may have
                terminal.say(f"Not drawn: {error}")
                continue
            stem = f"{files.file_name(section.suite.name)}.{'-'.join(names).replace('/', '-over-')}"
            contents |= {folder / f"{stem}.{format}": drawn.content(format) for format in figures.formats}
    if contents:
        files.write_figures(contents, folder)
        terminal.say(f"Figures: {folder}")
