"""Groups of horizontal bars, each with its figure beside it."""

import math
from collections.abc import Iterator, Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.ticker import FixedLocator, FuncFormatter, LogLocator, NullLocator

from tilewise.benchmarks.report.analysis import Section
from tilewise.benchmarks.report.plots.looks import Look
from tilewise.benchmarks.report.plots.scales import set_ticks
from tilewise.benchmarks.report.plots.style import RULE, note, short
from tilewise.benchmarks.report.readings import PLOTTABLE, Plottable, ceiling
from tilewise.benchmarks.report.results import Row

MOST_GROUPS = 80  # a picture of more cannot be read, and the tables have them all

Group = Mapping[str, Row]  # by the name of its look


def height_of(groups: Sequence[Group]) -> float:
    """In inches."""
    return len(groups) * max(0.12 * max(map(len, groups)) + 0.08, 0.28)


def draw_bars(
    axes: Axes, part: Section, groups: Sequence[Group], y: Plottable, looks: Mapping[str, Look], room: float = 0.15
) -> None:
    """A row without a figure shows its status. `room` is the share of the axis that is kept for the figures.

    A ratio's bar starts at 1, so that gains and losses point apart.
    """
    bars = [(at, name, row, y.read(part, row)) for at, name, row, _ in _places(groups)]
    spans = [(at, reading) for at, _, _, reading in bars if reading]
    values = [reading.high for _, reading in spans]
    if y.is_ratio:
        start = _ratio_axis(axes, y, values, room)
    elif y is PLOTTABLE["error"]:
        start = _error_axis(axes, values, room)
    else:
        start = _linear_axis(axes, y, values, room, ceiling(part, y))
    for at, name, row, reading in bars:
        if reading:
            axes.barh(at, reading.value - start, 0.9 * _thickness(groups), start, **looks[name].bar)
            note(axes, y.show(reading.value), max(reading.high, start), at)
        elif row.status != "ok" or (row.timing == "empty" and y.is_timed):
            _note_status(axes, name, row, start, at)
    if whiskers := [(at, reading.low, reading.high) for at, reading in spans if reading.low < reading.high]:
        axes.hlines(*zip(*whiskers, strict=True), color="black", linewidth=0.8)


def draw_shares(axes: Axes, part: Section, groups: Sequence[Group], y: Plottable, looks: Mapping[str, Look]) -> None:
    """Each group on its own scale, for cases whose sizes lie far apart. The figures take the place of an axis."""
    for at, name, row, group in _places(groups):
        if reading := y.read(part, row):
            longest = max(other.value for rival in group.values() if (other := y.read(part, rival)))
            share = reading.value / (longest or 1)
            axes.barh(at, share, 0.9 * _thickness(groups), **looks[name].bar)
            note(axes, y.show(reading.value), share, at)
        elif row.status != "ok":
            _note_status(axes, name, row, 0, at)
    axes.set(xlim=(0, 1.5), xticks=[])
    axes.spines.bottom.set_visible(False)


def _thickness(groups: Sequence[Group]) -> float:
    return 0.8 / max(*map(len, groups), 1)


def _places(groups: Sequence[Group]) -> Iterator[tuple[float, str, Row, Group]]:
    """Each bar's height on the axis, with its name, row and group."""
    thickness = _thickness(groups)
    for place, group in enumerate(groups):
        for i, (name, row) in enumerate(group.items()):
            yield place + (i - (len(group) - 1) / 2) * thickness, name, row, group


def _note_status(axes: Axes, name: str, row: Row, x: float, y: float) -> None:
    text = f"{short(name, 30)}: {'no launch' if row.status == 'ok' else row.status}"
    note(axes, text, x, y, "#777777" if row.status in ("ok", "reference", "not run") else "#c1121f")


def _linear_axis(axes: Axes, y: Plottable, values: Sequence[float], room: float, limit: float) -> float:
    """Like the next two, it returns where the bars start."""
    axes.set_xlim(0, max(max(values, default=0) / (1 - room), 1.03 * limit) or 1)
    set_ticks(axes.xaxis, y.show, values, 3 if room > 0.2 else 6)
    if limit:
        axes.axvline(limit, **RULE)
    return 0.0


def _ratio_axis(axes: Axes, y: Plottable, values: Sequence[float], room: float) -> float:
    """Half and twice are equally far from 1."""
    left, longest = min([0.9, *filter(None, values)]) / 1.1, max([1.1, *values])
    _log_axis(axes, left, longest, room)
    power = math.ceil(math.log2(longest / left) / 3)
    locator = FixedLocator([2.0 ** (power * i) for i in range(-3, 4)])
    axes.xaxis.set(major_locator=locator, major_formatter=FuncFormatter(lambda value, _: y.show(value)))
    axes.axvline(1, **RULE)
    return 1.0


def _error_axis(axes: Axes, values: Sequence[float], room: float) -> float:
    errors = list(filter(None, values)) or [1e-7]
    _log_axis(axes, min(errors) / 10, max(errors), room)
    axes.xaxis.set(major_locator=LogLocator(numticks=4), major_formatter=FuncFormatter(lambda value, _: f"{value:.0e}"))
    return min(errors) / 10


def _log_axis(axes: Axes, left: float, longest: float, room: float) -> None:
    axes.set(xscale="log", xlim=(left, left * (longest / left) ** (1 / (1 - room))))
    axes.xaxis.set_minor_locator(NullLocator())
