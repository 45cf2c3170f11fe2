"""A panel of cells: one provider's quantity over two sweeps."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize

from tilewise.benchmarks.report.charts import Chart, Mark, are_numbers
from tilewise.benchmarks.report.plots import scales
from tilewise.benchmarks.report.plots.style import short
from tilewise.benchmarks.report.quantities import Quantity

_MOST_LABELLED = 10  # cells of a column


def draw_heat_map(axes: Axes, chart: Chart, marks: Sequence[Mark], y: Quantity, inches: float) -> None:
    """All panels of a quantity share a scale. Its colours darken steadily, so it reads the same in greyscale."""
    xs, bys = _places([mark.x for mark in chart.marks]), _places([mark.by for mark in chart.marks])
    values = y.values(chart.section, [mark.row for mark in chart.marks])
    norm = (LogNorm if scales.needs_log(y, values) else Normalize)(min(values, default=0), max(values, default=1))
    cells = np.full((len(bys), len(xs)), np.nan)
    for mark in marks:
        if reading := y.read(chart.section, mark.row):
            cells[bys[mark.by], xs[mark.x]] = reading.value
    mesh = axes.pcolormesh(range(len(xs)), range(len(bys)), cells, shading="nearest", cmap="YlGnBu", norm=norm)
    scales.set_ticks(axes.figure.colorbar(mesh, label=y.label, pad=0.02).ax.yaxis, y.show, values, 5)

    inches -= 1.3  # the labels and the colour bar
    has_room = len(bys) <= _MOST_LABELLED and 0.052 * max(map(len, map(y.show, values)), default=0) * len(xs) < inches
    for mark in marks:
        value = cells[bys[mark.by], xs[mark.x]]
        if has_room or math.isnan(value):
            text = "-" if math.isnan(value) else y.show(value)
            colour = "white" if text != "-" and norm(value) > 0.55 else "black"
            axes.text(xs[mark.x], bys[mark.by], text, ha="center", va="center", fontsize=6, color=colour)
    across, up = ([scales.tick_label(value) for value in places] for places in (xs, bys))
    kept = scales.with_room(range(len(xs)), across, inches)
    axes.set_xticks(kept, [across[i] for i in kept])
    every = math.ceil(len(bys) / _MOST_LABELLED)
    axes.set_yticks(range(0, len(bys), every), up[::every])
    axes.set(xlabel=short(chart.x, 40), ylabel=short(chart.by, 30))


def _places(values: Sequence[Any]) -> dict[object, int]:
    """Numbers in their order, and words as they came."""
    return {value: i for i, value in enumerate(dict.fromkeys(sorted(values) if are_numbers(values) else values))}
