"""Groups of horizontal bars, each with its figure beside it."""

from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from tilewise.benchmarks.report.analysis import Section
from tilewise.benchmarks.report.plots.looks import Look
from tilewise.benchmarks.report.plots.style import RULE, note, short
from tilewise.benchmarks.report.readings import PLOTTABLE, Plottable, ceiling
from tilewise.benchmarks.report.results import Row

MOST_GROUPS = 80  # a picture of more cannot be read, and the tables have them all

Group = Mapping[str, Row]  # by the name of its look


def height_of(groups: Sequence[Group]) -> float:
    """In inches."""
    return len(groups) * max(0.12 * max(map(len, groups)) + 0.08, 0.26)


def draw_bars(
    axes: Axes, part: Section, groups: Sequence[Group], y: Plottable, looks: Mapping[str, Look], room: float = 0.15
) -> None:
    """A row without a figure shows its status. `room` is the share of the axis that is kept for the figures.

    A ratio's bar starts at 1, so that gains and losses point apart.
    """
    thickness = 0.8 / max(*map(len, groups), 1)
    bars = [
        (place + (i - (len(group) - 1) / 2) * thickness, name, row, y.read(part, row))
        for place, group in enumerate(groups)
        for i, (name, row) in enumerate(group.items())
    ]
    spans = [(at, reading) for at, _, _, reading in bars if reading]
    start = _fit_axis(axes, y, [reading.high for _, reading in spans], ceiling(part, y), room)
    for at, name, row, reading in bars:
        if reading:
            axes.barh(at, reading.value - start, 0.9 * thickness, start, **looks[name].bar)
            note(axes, y.show(reading.value), max(reading.high, start), at)
        elif row.status != "ok" or (row.timing == "empty" and y.is_timed):
            text = f"{short(name, 30)}: {'no launch' if row.status == 'ok' else row.status}"
            note(axes, text, start, at, "#777777" if row.status in ("ok", "not run") else "#c1121f")
    if whiskers := [(at, reading.low, reading.high) for at, reading in spans if reading.low < reading.high]:
        axes.hlines(*zip(*whiskers, strict=True), color="black", linewidth=0.8)


def _fit_axis(axes: Axes, y: Plottable, values: Sequence[float], limit: float, room: float) -> float:
    """Returns where the bars start."""
    if y is PLOTTABLE["error"]:
        errors = [value for value in values if value] or [1e-7]
        start = min(errors) / 10
        axes.set(xscale="log", xlim=(start, start * (max(errors) / start) ** (1 / (1 - room))))
        axes.xaxis.set(major_locator=LogLocator(numticks=4), minor_locator=NullLocator())
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.0e}"))
        return start
    start = 1.0 if y.is_ratio else 0.0
    left = 0.9 * min([start, *values])
    right = left + (max([start, *values]) - left) / (1 - room)
    axes.set_xlim(left, max(right, 1.03 * limit) or 1)
    is_whole = all(value == int(value) for value in values) and not y.is_ratio
    locator = MaxNLocator(3 if room > 0.2 else 6, steps=[1, 2, 5, 10], integer=is_whole)
    axes.xaxis.set(major_locator=locator, major_formatter=FuncFormatter(lambda value, _: y.show(value)))
    if y.is_ratio or limit:
        axes.axvline(limit or start, **RULE)
    return start
