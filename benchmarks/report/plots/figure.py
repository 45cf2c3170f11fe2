"""A chart as a figure for a paper, and the files that it is saved as."""

import io
import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.text import Text

from tilewise.benchmarks.report import export, latex
from tilewise.benchmarks.report.charts import Chart, Mark
from tilewise.benchmarks.report.plots.bars import MOST_GROUPS, Group, draw_bars, height_of
from tilewise.benchmarks.report.plots.heat_map import draw_heat_map
from tilewise.benchmarks.report.plots.lines import draw_lines
from tilewise.benchmarks.report.plots.looks import Look, looks_of
from tilewise.benchmarks.report.plots.style import COLUMN, PAGE, Plot, columns_for, legend, name_rows, short, styled
from tilewise.benchmarks.report.quantities import Quantity
from tilewise.benchmarks.report.results import BenchmarkError, Results, Row, replace_file
from tilewise.benchmarks.report.text import NOT_TIMED

_MOST_PANELS = 12  # of one quantity
_NARROWEST = 2.0  # inches of a panel
_LETTERS = 16  # to the inch
# Without a date, the same results give the same bytes.
_METADATA = {"pdf": {"CreationDate": None}, "svg": {"Date": None}, "png": {}}


class PaperFigure(Plot):
    """A matplotlib Figure that knows its numbers."""

    chart: Chart
    source: str  # the card, or that there was none
    labels: list[tuple[latex.Labelled, Text, str]]  # what each names, and how it read when it was drawn

    def save(self, stem: Path | str, formats: str | Sequence[str] = export.FORMATS) -> list[Path]:
        """Write STEM.pdf, .svg and .png, and its numbers as STEM.csv and .tex. With a suffix, only that file."""
        stem = Path(stem)
        suffix = stem.suffix[1:].lower()
        if suffix in export.FORMATS:
            stem, formats = stem.with_suffix(""), suffix
        elif suffix in self.canvas.get_supported_filetypes():
            raise BenchmarkError(f"save() writes {', '.join(export.FORMATS)}: for {stem.name}, call savefig()")
        files = {Path(f"{stem}.{name}"): self.content(name) for name in export.formats_of(formats)}
        for path, content in files.items():
            replace_file(path, content)
        return list(files)

    def content(self, format: str) -> bytes:
        if format == "csv":
            rows = export.rows_of((self.chart.section, mark.row) for mark in self.chart.marks)
            return rows.csv().encode(errors="replace")
        if format == "tex":
            return latex.table(self.chart, self.source, self._relabelled()).encode(errors="replace")
        file = io.BytesIO()
        self.savefig(file, format=format, metadata=_METADATA[format])
        return file.getvalue()

    def _relabelled(self) -> dict[latex.Labelled, str]:
        """The labels that the user has set, in LaTeX. Where panels differ, the first counts."""
        return {
            part: (latex.with_mathematics if text.get_parse_math() else latex.escaped)(text.get_text())
            for part, text, drawn_as in reversed(self.labels)
            if text.get_text().strip() and text.get_text() != drawn_as
        }


class _Panel(NamedTuple):
    title: str
    marks: list[Mark]
    y: Quantity


@styled
def draw(results: Results, chart: Chart, width: float | None = None, title: str | None = None) -> PaperFigure:
    """Lines where x is a number, and otherwise bars; or a heat map for each provider."""
    if width is not None and not (isinstance(width, int | float) and _NARROWEST <= width <= 50):
        raise BenchmarkError(f"width must be from {_NARROWEST:g} to 50 inches, but got {width!r}")
    panels, left_out = _panels(chart)
    columns = len(chart.ys) if len(chart.ys) > 1 else columns_for(len(panels))  # one for each quantity, if they fit
    width = width or (COLUMN if columns == 1 else PAGE)
    columns = min(columns, int(width / (COLUMN if chart.by else _NARROWEST)) or 1)
    lines, inches = math.ceil(len(panels) / columns), width / columns
    if chart.is_bars:
        height = max(height_of(_groups(chart, panel)) for panel in panels) + (1.0 if panels[0].title else 0.8)
    else:
        height = min(0.68 * inches, 2.3) + 0.35
    drawn = PaperFigure(figsize=(width, lines * height + 0.2), layout="constrained")
    drawn.chart, drawn.source = chart, results.environment.gpu or NOT_TIMED
    grid = list(drawn.subplots(lines, columns, sharey=chart.is_bars and "row", squeeze=False).flat)
    series = list(dict.fromkeys(name for y in chart.ys for name in chart.series(y)))
    looks, labels = looks_of(results, series), []
    for axes, panel in zip(grid, panels, strict=False):
        if chart.by:
            draw_heat_map(axes, chart, panel.marks, panel.y, inches)
        elif chart.is_bars:
            draw_bars(axes, chart.section, _groups(chart, panel), panel.y, looks)
            _label_bars(axes, chart, panel, width)
        else:
            draw_lines(axes, chart, panel.marks, panel.y, looks, inches)
        axes.set_title(textwrap.fill(short(panel.title, 120), int(_LETTERS * (inches - 0.5))))
        labels += _labels(axes, chart, panel)
    for axes in grid[len(panels) :]:
        axes.remove()
    if not chart.by:
        legend(drawn, {_named(chart, name): _handle(chart, looks[name]) for name in series})
        labels += [(("series", name), text) for name, text in zip(series, drawn.legends[0].texts, strict=True)]
    drawn.labels = [(part, text, text.get_text()) for part, text in labels]
    caption = ". ".join([short(chart.caption, 300), *left_out, short(drawn.source, 60)])
    _caption(drawn, caption if title is None else title)
    for text in drawn.findobj(Text):  # so that a label which the user sets later may hold mathematics
        text.set_parse_math("$" not in text.get_text())
    return drawn


def _panels(chart: Chart) -> tuple[list[_Panel], list[str]]:
    """And sentences that say what is left out."""
    found: dict[tuple[str, str], list[Mark]] = {}
    for mark in chart.marks:
        found.setdefault((mark.series if chart.by else "", mark.panel), []).append(mark)
    panels = [
        _Panel(", ".join(filter(None, (series, title))), marks, y)
        for (series, title), marks in list(found.items())[:_MOST_PANELS]
        for y in chart.ys
        if not series or series in chart.series(y)
    ]
    left_out = []
    if len(found) > _MOST_PANELS:
        left_out.append(f"The first {_MOST_PANELS} of {len(found)} panels")
    if chart.is_bars and len(chart.places) > MOST_GROUPS:
        left_out.append(f"The first {MOST_GROUPS} of {len(chart.places)} cases")
    return panels, left_out


def _groups(chart: Chart, panel: _Panel) -> list[Group]:
    rows: dict[tuple[object, str], Row] = {(mark.x, mark.series): mark.row for mark in panel.marks}
    series = chart.series(panel.y)
    return [{name: rows[x, name] for name in series if (x, name) in rows} for x in chart.places[:MOST_GROUPS]]


def _labels(axes: Axes, chart: Chart, panel: _Panel) -> list[tuple[latex.Labelled, Text]]:
    """The texts of a panel that have a counterpart in the table."""
    across, up = axes.xaxis.label, axes.yaxis.label
    if colour_bar := chart.by and axes.collections[0].colorbar:
        quantity = colour_bar.ax.yaxis.label
        return [(("axis", chart.x), across), (("axis", chart.by), up), (("quantity", panel.y.title), quantity)]
    x, quantity = (up, across) if chart.is_bars else (across, up)
    return [(("axis", chart.x), x), (("quantity", panel.y.title), quantity), (("panel", panel.title), axes.title)]


def _label_bars(axes: Axes, chart: Chart, panel: _Panel, width: float) -> None:
    prefix = "" if chart.x == "case" else f"{chart.x.rpartition('.')[2]}="
    names = [f"{prefix}{x}" for x in chart.places[:MOST_GROUPS]]
    name_rows(axes, names, min(int(0.4 * _LETTERS * width), 38))
    axes.set_xlabel(f"{panel.y.label}\n({'more' if panel.y.is_rate else 'less'} is better)")
    axes.grid(axis="x")


def _named(chart: Chart, series: str) -> str:
    """With the reason, if it has no figure at all."""
    statuses = [mark.row.status for mark in chart.marks if mark.series == series]
    return series if "ok" in statuses else f"{series} ({statuses[0]})"


def _handle(chart: Chart, look: Look) -> Artist:
    if chart.is_bars:
        return Patch(**look.bar)
    return Line2D([], [], **look.line, linewidth=0 if chart.is_scatter else None)


def _caption(drawn: Plot, text: str) -> None:
    size = 7 if drawn.get_figwidth() <= PAGE else 9  # in points: for a paper, or for a screen
    if lines := textwrap.wrap(text, int(7 / size * (_LETTERS + 2) * drawn.get_figwidth())):
        drawn.suptitle("\n".join(lines), x=0.01, ha="left", fontsize=size, color="#444444")
        drawn.set_figheight(drawn.get_figheight() + 0.12 * len(lines))
