"""A chart as a figure for a paper, and the files that it is saved as."""

import io
import math
import textwrap
from collections.abc import Sequence
from pathlib import Path

from matplotlib.artist import Artist
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.text import Text

from tilewise.benchmarks.report import export, latex
from tilewise.benchmarks.report.charts import Chart, Mark
from tilewise.benchmarks.report.plots.looks import Look, looks_of
from tilewise.benchmarks.report.plots.panels import MOST_GROUPS, Panel, draw_bars, draw_heat_map, draw_lines
from tilewise.benchmarks.report.plots.style import COLUMN, LETTERS_PER_INCH, PAGE, Plot, columns_for, short, styled
from tilewise.benchmarks.report.results import BenchmarkError, Results, replace_file
from tilewise.benchmarks.report.text import NOT_TIMED

_MOST_PANELS = 12  # of one quantity
_NARROWEST = 2.0  # inches of a panel
# Without a date, the same results give the same bytes.
_METADATA = {"pdf": {"CreationDate": None}, "svg": {"Date": None}, "png": {}}


class PaperFigure(Plot):
    """A matplotlib Figure that knows its numbers."""

    chart: Chart
    source: str  # the card, or that there was none
    labels: list[tuple[latex.ChartPart, Text, str]]  # what each label names, and its text when it was drawn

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

    def _relabelled(self) -> dict[latex.ChartPart, str]:
        """The labels that the user has set, in LaTeX. Where panels differ, the first counts."""
        return {
            part: (latex.with_mathematics if text.get_parse_math() else latex.escaped)(text.get_text())
            for part, text, drawn_as in reversed(self.labels)
            if text.get_text().strip() and text.get_text() != drawn_as
        }


@styled
def draw(results: Results, chart: Chart, width: float | None = None, title: str | None = None) -> PaperFigure:
    """Lines where x is a number, and otherwise bars; or a heat map for each provider."""
    if width is not None and not (isinstance(width, int | float) and _NARROWEST <= width <= 50):
        raise BenchmarkError(f"width must be from {_NARROWEST:g} to 50 inches, but got {width!r}")
    panels, left_out = _panels(chart)
    columns = len(chart.ys) if len(chart.ys) > 1 else columns_for(len(panels))  # one for each quantity, if they fit
    width = width or (COLUMN if columns == 1 else PAGE)
    columns = min(columns, int(width / (COLUMN if chart.by else _NARROWEST)) or 1)
    inches = width / columns
    height = max(map(_height_of_bars, panels)) if chart.is_bars else min(0.68 * inches, 2.3) + 0.35
    drawn = PaperFigure(figsize=(width, math.ceil(len(panels) / columns) * height + 0.2))
    drawn.chart, drawn.source = chart, results.environment.gpu or NOT_TIMED
    series = list(dict.fromkeys(name for y in chart.ys for name in chart.series(y)))
    looks = looks_of(results, series)
    labels: list[tuple[latex.ChartPart, Text]] = []
    for axes, panel in zip(drawn.add_panels(len(panels), columns, chart.is_bars and "row"), panels, strict=True):
        axes.set_title(textwrap.fill(short(panel.title, 120), int(LETTERS_PER_INCH * (inches - 0.5))))
        if chart.by:
            labels += draw_heat_map(axes, panel, inches).items()
        elif chart.is_bars:
            labels += draw_bars(axes, panel, looks, width).items()
        else:
            labels += draw_lines(axes, panel, looks, inches).items()
    if not chart.by:
        texts = drawn.add_legend(dict(_legend_entry(chart, name, looks[name]) for name in series))
        labels += [(("series", name), text) for name, text in zip(series, texts, strict=True)]
    drawn.labels = [(part, text, text.get_text()) for part, text in labels]
    caption = ". ".join([short(chart.caption, 300), *left_out, short(drawn.source, 60)])
    drawn.add_caption(caption if title is None else title)
    for text in drawn.findobj(Text):  # so that a label which the user sets later may hold mathematics
        text.set_parse_math("$" not in text.get_text())
    return drawn


def _panels(chart: Chart) -> tuple[list[Panel], list[str]]:
    """The panels to draw, and sentences that say what is left out."""
    found: dict[tuple[str, str], list[Mark]] = {}
    for mark in chart.marks:
        found.setdefault((mark.series if chart.by else "", mark.panel), []).append(mark)
    panels = [
        Panel(chart, ", ".join(filter(None, (series, title))), marks, y)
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


def _height_of_bars(panel: Panel) -> float:
    """In inches, with the axis and the title."""
    groups = panel.groups()
    return len(groups) * max(0.12 * max(map(len, groups)) + 0.08, 0.28) + (1.0 if panel.title else 0.8)


def _legend_entry(chart: Chart, series: str, look: Look) -> tuple[str, Artist]:
    """A series without any value has the reason in its name."""
    statuses = [mark.row.status for mark in chart.marks if mark.series == series]
    name = series if "ok" in statuses else f"{series} ({statuses[0]})"
    if chart.is_bars:
        return name, Patch(**look.bar)
    return name, Line2D([], [], **look.line, linewidth=0 if chart.is_scatter else None)
