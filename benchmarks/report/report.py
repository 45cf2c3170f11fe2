"""Results as `run`, `load` and `compare` return them: able to plot themselves, and to give their rows."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tilewise.benchmarks.report import export, results, tables, text
from tilewise.benchmarks.report.analysis import Section, sections
from tilewise.benchmarks.report.charts import chart_of
from tilewise.benchmarks.report.results import BenchmarkError, Results

if TYPE_CHECKING:
    from tilewise.benchmarks.report.plots.figure import PaperFigure


class Report(Results):
    def plot(
        self,
        x: str | None = None,
        y: str | Sequence[str] | None = None,
        *,
        suite: str | None = None,
        where: Mapping[str, object] | None = None,
        by: str | None = None,
        heat_map: bool | None = None,
        width: float | None = None,
        title: str | None = None,
    ) -> "PaperFigure":
        """A matplotlib Figure. Its `save("name")` writes PDF, SVG and PNG, and its numbers as CSV and LaTeX.

        `x` is a parameter, by default the swept one, or "case". `y` is "time", "tflops", "bandwidth", "speedup",
        "peak" or another of `QUANTITIES`, or a ratio such as "peak/eager". A list gives a panel each.
        `where` picks rows, as {"pass": "forward", "rows": [64, 128]}. `by` is a heat map's other axis, by default the
        second sweep. `width` is in inches, and `title` replaces the line that says what was measured.
        """
        from tilewise.benchmarks.report.plots.figure import draw  # matplotlib takes a second to import

        chart = chart_of(self._section(suite), x, y, by=by, where=where, heat_map=heat_map)
        return draw(self, chart, width, title)

    def table(self) -> export.Rows:
        """A flat dict for each row, ready for `pandas.DataFrame`."""
        return export.rows_of((section, row) for section in sections(self) for row in section.rows)

    def __repr__(self) -> str:
        return f"<Report of {text.plural(len(self.rows), 'row')}. {tables.claim(self)}>"

    def _section(self, name: str | None) -> Section:
        parts = {section.suite.name: section for section in sections(self)}
        if name is None and len(parts) == 1:
            return next(iter(parts.values()))
        if name not in parts:
            raise BenchmarkError(f"name the suite to plot: suite= takes one of {', '.join(map(repr, parts))}")
        return parts[name]


def load(path: Path | str) -> Report:
    """Read a run's folder, or its result file. Raises a `BenchmarkError` that says what is wrong with it."""
    return Report(**vars(results.load(results.file_of(Path(path)))))
