"""Groups of horizontal bars, each with its figure beside it."""

import math
from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.ticker import FixedLocator

from tilewise.benchmarks.report.analysis import Section
from tilewise.benchmarks.report.plots.looks import Look
from tilewise.benchmarks.report.plots.scales import set_ticks
from tilewise.benchmarks.report.plots.style import RULE, note, short
from tilewise.benchmarks.report.quantities import QUANTITIES, Quantity, ceiling
from tilewise.benchmarks.report.results import Row

MOST_GROUPS = 80  # a picture of more cannot be read, and the tables have them all
_ROOM = 0.22  # the share of the axis that is kept for the figures

Group = Mapping[str, Row]  # by the name of its look


def height_of(groups: Sequence[Group]) -> float:
    """In inches."""
    return len(groups) * max(0.12 * max(map(len, groups)) + 0.08, 0.28)


def draw_bars(axes: Axes, section: Section, groups: Sequence[Group], y: Quantity, looks: Mapping[str, Look]) -> None:
    """A row without a figure shows its status."""
    readings = [reading for group in groups for row in group.values() if (reading := y.read(section, row))]
    start = _set_axis(axes, y, [reading.high for reading in readings], ceiling(section, y))
    thickness = 0.8 / max(*map(len, groups), 1)
    for place, group in enumerate(groups):
        for i, (name, row) in enumerate(group.items()):
            at = place + (i - (len(group) - 1) / 2) * thickness
            if reading := y.read(section, row):
                axes.barh(at, reading.value - start, 0.9 * thickness, start, **looks[name].bar)
                note(axes, y.show(reading.value), max(reading.high, start), at)
                if reading.low < reading.high:
                    axes.hlines(at, reading.low, reading.high, color="black", linewidth=0.8)
            elif row.status != "ok" or (row.timing == "empty" and y.is_timed):
                text = f"{short(name, 30)}: {'no launch' if row.status == 'ok' else row.status}"
                note(axes, text, start, at, "#777777" if row.status in ("ok", "reference", "not run") else "#c1121f")


def _set_axis(axes: Axes, y: Quantity, values: Sequence[float], limit: float) -> float:
    """Returns where the bars start: a ratio's at 1, so that gains and losses point apart. Errors get a log axis too."""
    if rule := (1.0 if y.is_ratio else limit):
        axes.axvline(rule, **RULE)
    if not y.is_ratio and y is not QUANTITIES["error"]:
        axes.set_xlim(0, max(max(values, default=0) / (1 - _ROOM), 1.03 * limit) or 1)
        set_ticks(axes.xaxis, y.show, values, 3)
        return 0.0
    values = [*filter(None, values), *([0.9, 1.1] if y.is_ratio else [])] or [1e-7]
    left, longest = min(values) / (1.1 if y.is_ratio else 10), max(values)
    axes.set(xscale="log", xlim=(left, left * (longest / left) ** (1 / (1 - _ROOM))))
    set_ticks(axes.xaxis, y.show, axes.get_xlim(), 2)
    if y.is_ratio:
        power = math.ceil(math.log2(longest / left) / 3)
        axes.xaxis.set_major_locator(FixedLocator([2.0 ** (power * i) for i in range(-3, 4)]))
    return 1.0 if y.is_ratio else left
