"""A panel of lines: a quantity against a swept number."""

import math
from collections.abc import Mapping, Sequence
from typing import cast

from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator

from tilewise.benchmarks.report.charts import Chart, Mark
from tilewise.benchmarks.report.plots import scales
from tilewise.benchmarks.report.plots.looks import Look
from tilewise.benchmarks.report.plots.style import RULE, short
from tilewise.benchmarks.report.quantities import Quantity, ceiling
from tilewise.benchmarks.report.results import Reading
from tilewise.benchmarks.report.text import number

_GAP = Reading(math.nan, math.nan, math.nan)  # breaks the line where a row has no figure
_FAR = 4  # times the highest point: a ceiling above that would flatten the lines
_MOST_MARKERS = 16  # on a line


def draw_lines(
    axes: Axes, chart: Chart, marks: Sequence[Mark], y: Quantity, looks: Mapping[str, Look], inches: float
) -> None:
    values = []
    for i, name in enumerate(chart.series(y)):
        points = [(cast(float, mark.x), y.read(chart.section, mark.row)) for mark in marks if mark.series == name]
        if not any(reading for _, reading in points):
            continue
        values += [reading.value for _, reading in points if reading]
        x, low, middle, high = zip(*sorted((x, *(reading or _GAP)) for x, reading in points), strict=True)
        (line,) = axes.plot(x, middle, **looks[name].line, zorder=3 - i / 1000, clip_on=False)
        if chart.is_scatter:
            line.set_linestyle("none")
        else:
            has_gaps = not all(reading for _, reading in points)  # a point between two gaps is only its marker
            line.set_markevery(1 if has_gaps else math.ceil(len(x) / _MOST_MARKERS))
            axes.fill_between(x, low, high, color=looks[name].colour, alpha=0.2, linewidth=0)
    _x_axis(axes, sorted({cast(float, mark.x) for mark in marks}), inches)
    limit = ceiling(chart.section, y)
    is_near = limit < _FAR * max(values, default=0)
    _y_axis(axes, y, values, 1.0 if y.is_ratio else limit if is_near else 0.0)
    axes.set(xlabel=short(chart.x, 40), ylabel=y.label)


def _x_axis(axes: Axes, xs: Sequence[float], inches: float) -> None:
    """Ticks are at the points, unless those are many and evenly spaced."""
    is_log = scales.is_geometric(xs)
    if not is_log and len(xs) > _MOST_MARKERS:
        scales.set_ticks(axes.xaxis, number, xs, 5)
        return
    if is_log:
        axes.set_xscale("log")
        axes.xaxis.set_minor_locator(NullLocator())
    labels = [scales.tick_label(x) for x in xs]
    kept = scales.with_room([math.log(x) for x in xs] if is_log else xs, labels, inches - 0.7)
    axes.set_xticks([xs[i] for i in kept], [labels[i] for i in kept])


def _y_axis(axes: Axes, y: Quantity, values: Sequence[float], rule: float) -> None:
    """From zero, unless the small values would then lie on the floor."""
    if rule:
        axes.axhline(rule, **RULE)
    if rule and not y.is_ratio:
        axes.text(0.02, rule, "ceiling", transform=axes.get_yaxis_transform(), va="bottom", fontsize=7, color="#555555")
    if scales.needs_log(y, values):
        axes.set_yscale("log")
    else:
        axes.set_ylim(0, 1.08 * max([rule, *values]) or 1)
    scales.set_ticks(axes.yaxis, y.show, values, 5)
    axes.grid(axis="y")
