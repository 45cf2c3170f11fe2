"""One panel of a figure: bars, lines or a heat map, with the scales and ticks that suit its values."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.text import Text
from matplotlib.ticker import FixedLocator, NullLocator

from tilewise.benchmarks.report.charts import Chart, Mark, are_numbers
from tilewise.benchmarks.report.latex import ChartPart
from tilewise.benchmarks.report.plots.looks import Look
from tilewise.benchmarks.report.plots.style import LETTERS_PER_INCH, RULE, name_rows, note, set_ticks, short
from tilewise.benchmarks.report.quantities import QUANTITIES, Quantity, ceiling
from tilewise.benchmarks.report.results import Reading
from tilewise.benchmarks.report.text import number

MOST_GROUPS = 80  # of bars. A picture of more cannot be read, and the tables have them all
_MOST_MARKERS = 16  # on a line
_MOST_LABELLED = 10  # rows of a heat map
_ROOM_FOR_VALUES = 0.22  # the share of the bars' axis that is left for the numbers beside them
_TICK_LETTER = 0.07  # inches
_LOG_SPAN = 20  # largest over smallest value, from which an axis is logarithmic
_FAR_CEILING = 4  # times the highest point. A ceiling above that would flatten the lines, and is not drawn
_GAP = Reading(math.nan, math.nan, math.nan)  # breaks a line where a row has no value

Labels = dict[ChartPart, Text]  # a panel's texts, so that a user's changes to them can reach the LaTeX table


class Panel(NamedTuple):
    chart: Chart
    title: str
    marks: list[Mark]
    y: Quantity

    def read(self, mark: Mark) -> Reading | None:
        return self.y.read(self.chart.section, mark.row)

    def groups(self) -> list[list[Mark]]:
        """The bars at each place on the axis, ours first."""
        marks, series = {(mark.x, mark.series): mark for mark in self.marks}, self.chart.series(self.y)
        return [[marks[x, name] for name in series if (x, name) in marks] for x in self.chart.places[:MOST_GROUPS]]

    def labels(self, axes: Axes, x: Text, quantity: Text) -> Labels:
        return {("axis", self.chart.x): x, ("quantity", self.y.title): quantity, ("panel", self.title): axes.title}


def draw_bars(axes: Axes, panel: Panel, looks: Mapping[str, Look], figure_width: float) -> Labels:
    """Horizontal bars, each with its value beside it. A row without a value shows its status."""
    chart, y, groups = panel.chart, panel.y, panel.groups()
    highs = [reading.high for group in groups for mark in group if (reading := panel.read(mark))]
    start = _scale_bars(axes, y, highs, ceiling(chart.section, y))
    thickness = 0.8 / max(*map(len, groups), 1)
    for place, group in enumerate(groups):
        for i, mark in enumerate(group):
            at, status = place + (i - (len(group) - 1) / 2) * thickness, mark.row.status
            if reading := panel.read(mark):
                axes.barh(at, reading.value - start, 0.9 * thickness, start, **looks[mark.series].bar)
                note(axes, y.show(reading.value), max(reading.high, start), at)
                if reading.low < reading.high:
                    axes.hlines(at, reading.low, reading.high, color="black", linewidth=0.8)
            elif status != "ok" or (mark.row.timing == "empty" and y.is_timed):
                text = f"{short(mark.series, 30)}: {'no launch' if status == 'ok' else status}"
                note(axes, text, start, at, "#777777" if status in ("ok", "reference", "not run") else "#c1121f")
    prefix = "" if chart.x == "case" else f"{chart.x.rpartition('.')[2]}="
    name_rows(axes, [f"{prefix}{x}" for x in chart.places[:MOST_GROUPS]], int(0.4 * LETTERS_PER_INCH * figure_width))
    axes.set_xlabel(f"{y.label}\n({'more' if y.is_rate else 'less'} is better)")
    return panel.labels(axes, x=axes.yaxis.label, quantity=axes.xaxis.label)


def _scale_bars(axes: Axes, y: Quantity, values: Sequence[float], limit: float) -> float:
    """Returns where the bars start: a ratio's at 1, so that gains and losses point apart. Errors get a log axis too."""
    if rule := (1.0 if y.is_ratio else limit):
        axes.axvline(rule, **RULE)
    if not y.is_ratio and y is not QUANTITIES["error"]:
        axes.set_xlim(0, max(max(values, default=0) / (1 - _ROOM_FOR_VALUES), 1.03 * limit) or 1)
        set_ticks(axes.xaxis, y.show, values, 3)
        return 0.0
    values = [*filter(None, values), *([0.9, 1.1] if y.is_ratio else [])] or [1e-7]
    left, longest = min(values) / (1.1 if y.is_ratio else 10), max(values)
    axes.set(xscale="log", xlim=(left, left * (longest / left) ** (1 / (1 - _ROOM_FOR_VALUES))))
    set_ticks(axes.xaxis, y.show, axes.get_xlim(), 2)
    if y.is_ratio:
        power = math.ceil(math.log2(longest / left) / 3)
        axes.xaxis.set_major_locator(FixedLocator([2.0 ** (power * i) for i in range(-3, 4)]))
    return 1.0 if y.is_ratio else left


def draw_lines(axes: Axes, panel: Panel, looks: Mapping[str, Look], inches: float) -> Labels:
    """A line for each series against a swept number, in a band from its 20th to its 80th percentile."""
    chart, y, values = panel.chart, panel.y, []
    for i, name in enumerate(chart.series(y)):
        points = [(mark.x, panel.read(mark)) for mark in panel.marks if mark.series == name]
        if not (found := [reading.value for _, reading in points if reading]):
            continue
        values += found
        x, low, middle, high = zip(*sorted((x, *(reading or _GAP)) for x, reading in points), strict=True)
        (line,) = axes.plot(x, middle, **looks[name].line, zorder=3 - i / 1000, clip_on=False)
        if chart.is_scatter:
            line.set_linestyle("none")
        else:
            has_gaps = len(found) < len(points)  # a point between two gaps shows only by its marker
            line.set_markevery(1 if has_gaps else math.ceil(len(x) / _MOST_MARKERS))
            axes.fill_between(x, low, high, color=looks[name].colour, alpha=0.2, linewidth=0)
    _scale_sweep(axes, sorted({mark.x for mark in panel.marks}), inches)
    _scale_lines(axes, y, values, ceiling(chart.section, y))
    axes.set(xlabel=short(chart.x, 40), ylabel=y.label)
    return panel.labels(axes, x=axes.xaxis.label, quantity=axes.yaxis.label)


def _scale_sweep(axes: Axes, xs: Sequence[float], inches: float) -> None:
    """The x axis is logarithmic if that spreads the points more evenly. Its ticks are at the points, if few."""

    def widest_gap(places: Sequence[float]) -> float:
        return max(b - a for a, b in pairwise(places)) / (places[-1] - places[0])

    is_log = len(xs) > 2 and xs[0] > 0 and widest_gap([math.log(x) for x in xs]) < widest_gap(xs)
    if is_log:
        axes.set_xscale("log")
        axes.xaxis.set_minor_locator(NullLocator())
    if is_log or len(xs) <= _MOST_MARKERS:
        _label_points(axes, xs, xs, inches - 0.7)
    else:
        set_ticks(axes.xaxis, number, xs, 5)


def _scale_lines(axes: Axes, y: Quantity, values: Sequence[float], limit: float) -> None:
    """The y axis starts at zero, unless the values lie so far apart that it must be logarithmic."""
    is_near = limit < _FAR_CEILING * max(values, default=0)
    if rule := (1.0 if y.is_ratio else limit if is_near else 0.0):
        axes.axhline(rule, **RULE)
    if rule and not y.is_ratio:
        axes.text(0.02, rule, "ceiling", transform=axes.get_yaxis_transform(), va="bottom", fontsize=7, color="#555555")
    if _needs_log(y, values):
        axes.set_yscale("log")
    else:
        axes.set_ylim(0, 1.08 * max([rule, *values]) or 1)
    set_ticks(axes.yaxis, y.show, values, 5)
    axes.grid(axis="y")


def draw_heat_map(axes: Axes, panel: Panel, inches: float) -> Labels:
    """All panels of a quantity share a scale. Its colours darken steadily, so it reads the same in greyscale."""
    chart, y = panel.chart, panel.y
    xs, bys = _indices([mark.x for mark in chart.marks]), _indices([mark.by for mark in chart.marks])
    values = y.values(chart.section, [mark.row for mark in chart.marks])
    norm = (LogNorm if _needs_log(y, values) else Normalize)(min(values, default=0), max(values, default=1))
    inches -= 1.3  # the labels and the colour bar
    has_room = len(bys) <= _MOST_LABELLED and 0.052 * max(map(len, map(y.show, values)), default=0) * len(xs) < inches
    cells = np.full((len(bys), len(xs)), np.nan)
    for mark in panel.marks:
        if reading := panel.read(mark):
            cells[bys[mark.by], xs[mark.x]] = reading.value
        if has_room or not reading:
            text = y.show(reading.value) if reading else "-"
            colour = "white" if reading and norm(reading.value) > 0.55 else "black"
            axes.text(xs[mark.x], bys[mark.by], text, ha="center", va="center", fontsize=6, color=colour)
    mesh = axes.pcolormesh(range(len(xs)), range(len(bys)), cells, shading="nearest", cmap="YlGnBu", norm=norm)
    key = axes.figure.colorbar(mesh, label=y.label, pad=0.02).ax.yaxis
    set_ticks(key, y.show, values, 5)

    _label_points(axes, range(len(xs)), list(xs), inches)
    every = math.ceil(len(bys) / _MOST_LABELLED)
    axes.set_yticks(range(0, len(bys), every), [_tick_label(by) for by in bys][::every])
    across, up = axes.set_xlabel(short(chart.x, 40)), axes.set_ylabel(short(chart.by, 30))
    return {("axis", chart.x): across, ("axis", chart.by): up, ("quantity", y.title): key.label}


def _indices(values: Sequence[Any]) -> dict[object, int]:
    """The row or column of each distinct value. Numbers are sorted, and words keep their order."""
    return {value: i for i, value in enumerate(dict.fromkeys(sorted(values) if are_numbers(values) else values))}


def _needs_log(y: Quantity, values: Sequence[float]) -> bool:
    return bool(values) and not (y.is_rate or y.is_ratio) and 0 < _LOG_SPAN * min(values) <= max(values)


def _tick_label(value: object) -> str:
    """Round sizes in short, such as 16K for 16384, and 1e6."""
    if type(value) is int and value >= 1024:
        for letter, unit in (("G", 2**30), ("M", 2**20), ("K", 2**10)):
            if value % unit == 0 and value < 1024 * unit and (value // unit).bit_count() <= 2:
                return f"{value // unit}{letter}"
        if value >= 10**6 and len(digits := str(value).rstrip("0")) == 1:
            return f"{digits}e{len(str(value)) - 1}"
    return f"{value:g}" if type(value) is float else short(str(value), 24)


def _label_points(axes: Axes, ticks: Sequence[float], values: Sequence[object], inches: float) -> None:
    """Puts as many of the values on the x axis, which is `inches` long, as fit side by side."""
    labels = [_tick_label(value) for value in values]
    places = [math.log(tick) for tick in ticks] if axes.get_xscale() == "log" else ticks
    gap = _TICK_LETTER * (max(map(len, labels)) + 1) * (places[-1] - places[0]) / inches
    kept = [0]
    for i, place in enumerate(places):
        if place - places[kept[-1]] > gap:
            kept.append(i)
    axes.set_xticks([ticks[i] for i in kept], [labels[i] for i in kept])
