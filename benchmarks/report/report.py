"""Results as `run`, `load` and `compare` return them: able to plot themselves, and to give their rows."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tilewise.benchmarks.report import export, results, tables
from tilewise.benchmarks.report.analysis import Section, counted, sections
from tilewise.benchmarks.report.charts import chart_of
from tilewise.benchmarks.report.results import FILE_NAME, BenchmarkError, Results

if TYPE_CHECKING:
    from tilewise.benchmarks.report.plots import PaperFigure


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
        "peak" or another of `readings.PLOTTABLE`, or a ratio such as "peak/eager". A list gives a panel each.
        `where` picks rows, as {"pass": "forward", "rows": [64, 128]}. `by` is a heat map's other axis, by default the
        second sweep. `width` is in inches, and `title` replaces the line that says what was measured.
        """
        from tilewise.benchmarks.report import plots  # matplotlib takes a second to import

        chart = chart_of(self._section(suite), x, y, by=by, where=where, heat_map=heat_map)
        return plots.draw(self, chart, width, title)

    def table(self) -> export.Rows:
        """A flat dict for each row, ready for `pandas.DataFrame`."""
        return export.rows_of((part, row) for part in sections(self) for row in part.rows)

    def __repr__(self) -> str:
        return f"<Report of {counted(len(self.rows), 'row')}. {tables.claim(self)}>"

    def _section(self, name: str | None) -> Section:
        parts = {part.suite.name: part for part in sections(self)}
        if name is None and len(parts) == 1:
            return next(iter(parts.values()))
        if name not in parts:
            raise BenchmarkError(f"name the suite to plot: suite= takes one of {', '.join(map(repr, parts))}")
        return parts[name]


def load(path: Path | str) -> Report:
    """Read a run's folder, or its result file. Raises a `BenchmarkError` that says what is wrong with it."""
    path = Path(path)
    return Report(**vars(results.load(path / FILE_NAME if path.is_dir() else path)))
