"""What `bench` and `report` do with results: print them, and write the report and the figures that were asked for."""

from collections.abc import Sequence
from pathlib import Path

from tilewise.benchmarks.report import export, files, pages, quantities, terminal
from tilewise.benchmarks.report.analysis import sections
from tilewise.benchmarks.report.charts import chart_of
from tilewise.benchmarks.report.results import BenchmarkError, Results


class Figures:
    """The options `--format` and `--plot`, whose mistakes are refused here, before anything is measured."""

    def __init__(self, formats: str | Sequence[str], plots: str | Sequence[str], is_timed: bool) -> None:
        self.formats = export.formats_of(formats or export.FORMATS) if formats or plots else []
        self.panels = [quantities.names_in(text) for text in ([plots] if isinstance(plots, str) else plots)]
        for names in self.panels:
            for name in names:
                quantities.quantity(name, is_timed)


def publish(results: Results, source: Path, figures: Figures, folder: Path | None = None) -> None:
    """Beside `source`, the result file, or in `folder`."""
    terminal.show_results(results, source)
    page = pages.write(results, source, folder)
    terminal.say(f"Report: {page}")
    if figures.formats:
        _write_figures(results, figures, files.beside(page, "figures"))


def _write_figures(results: Results, figures: Figures, folder: Path) -> None:
    from tilewise.benchmarks.report import plots  # matplotlib takes a second to import

    contents: dict[Path, bytes] = {}
    for section in sections(results):
        for names in figures.panels or [[name] for name in quantities.usual(section)]:
            try:
                drawn = plots.draw(results, chart_of(section, y=names))
            except BenchmarkError as error:  # this suite lacks a quantity that others may have
                terminal.say(f"Not drawn: {error}")
                continue
            stem = f"{files.file_name(section.suite.name)}.{'-'.join(names).replace('/', '-over-')}"
            contents |= {folder / f"{stem}.{format}": drawn.content(format) for format in figures.formats}
    if contents:
        files.write_figures(contents, folder)
        terminal.say(f"Figures: {folder}")
