"""Choosing an axis's scale and ticks from the values on it."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

from matplotlib.axis import Axis
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from tilewise.benchmarks.report.plots.style import short
from tilewise.benchmarks.report.quantities import Quantity

_LETTER = 0.07  # inches
_WIDE = 20  # the ratio of largest to smallest from which the small ones lie on the floor


def is_geometric(values: Sequence[float]) -> bool:
    """Whether these rising values lie more evenly on a logarithmic axis."""

    def widest_gap(places: Sequence[float]) -> float:
        return max(b - a for a, b in pairwise(places)) / (places[-1] - places[0])

    if len(values) < 3 or values[0] <= 0:
        return False
    return widest_gap([math.log(value) for value in values]) < widest_gap(values)


def needs_log(y: Quantity, values: Sequence[float]) -> bool:
    return bool(values) and not (y.is_rate or y.is_ratio) and 0 < _WIDE * min(values) <= max(values)


def set_ticks(axis: Axis, show: Callable[[float], str], values: Sequence[float], count: int) -> None:
    """About `count` round ones, for an axis whose scale is set. Counts get no fractions."""
    if axis.get_scale() == "log":
        is_wide = max(values) > 100 * min(values)
        axis.set_major_locator(LogLocator(subs=(1,) if is_wide else (1, 2, 5), numticks=2 * count))
    else:
        is_whole = all(type(value) is int for value in values)
        axis.set_major_locator(MaxNLocator(count, steps=[1, 2, 5, 10], integer=is_whole))
    axis.set(major_formatter=FuncFormatter(lambda value, _: show(value)), minor_locator=NullLocator())


def tick_label(value: object) -> str:
    """Round sizes in short, such as 16K for 16384, and 1e6."""
    if type(value) is int and value >= 1024:
        for letter, unit in (("G", 2**30), ("M", 2**20), ("K", 2**10)):
            if value % unit == 0 and value < 1024 * unit and (value // unit).bit_count() <= 2:
                return f"{value // unit}{letter}"
        if value >= 10**6 and len(digits := str(value).rstrip("0")) == 1:
            return f"{digits}e{len(str(value)) - 1}"
    return f"{value:g}" if type(value) is float else short(str(value), 24)


def with_room(places: Sequence[float], labels: Sequence[str], inches: float) -> list[int]:
    """The indices of as many ticks as fit side by side on an axis of this length."""
    gap = _LETTER * (max(map(len, labels)) + 1) * (places[-1] - places[0]) / inches
    kept = [0]
    for i, place in enumerate(places):
        if place - places[kept[-1]] > gap:
            kept.append(i)
    return kept
