"""A suite in the report: its cases as bars, and its sweep."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.patches import Patch

from tilewise.benchmarks.report import tables
from tilewise.benchmarks.report.analysis import Section
from tilewise.benchmarks.report.charts import chart_of
from tilewise.benchmarks.report.plots.bars import MOST_GROUPS, Group, draw_bars, draw_shares, height_of
from tilewise.benchmarks.report.plots.figure import draw
from tilewise.benchmarks.report.plots.looks import looks_of
from tilewise.benchmarks.report.plots.style import RULE, Plot, frame, legend, name_rows, styled
from tilewise.benchmarks.report.readings import PLOTTABLE, Plottable, ceiling, rate, usual
from tilewise.benchmarks.report.results import BenchmarkError, Key, Results

_COUNTS = ("error", "launches", "moved", "multiplies", "peak", "saved")


@styled
def suite(results: Results, part: Section) -> Plot | None:
    """On a GPU, throughput or time with a panel a pass. Without one, launches, work and memory."""
    if all(row.status == "not run" for row in part.rows):
        return None
    return _speeds(results, part) if part.timed else _counts(results, part)


def sweep(results: Results, part: Section) -> Plot | None:
    """None unless two of its cases differ in the swept parameter alone."""
    if not part.suite.sweep:
        return None
    first = ["multiplies"] if not part.suite.plotted and any(row.multiplies for row in part.rows) else []
    try:
        chart = chart_of(part, y=first + usual(part) + ["wall"] * part.has_wall)
    except BenchmarkError:  # nothing was measured
        return None
    is_swept = not chart.is_scatter and len({(mark.x, mark.by) for mark in chart.marks}) > 1
    return draw(results, chart, width=10) if is_swept else None


def _speeds(results: Results, part: Section) -> Plot:
    """Each pass by the suite's own clock, and the last by the wall clock too."""
    shown: list[tuple[str, str]] = [(pass_, part.speed) for pass_ in part.passes]
    shown += [(part.leading[0][2], "wall")] if part.has_wall else []
    keys, looks = part.leading, looks_of(results)
    drawn, panels = _frame(results, part, part.suite.name, keys, len(shown))
    for axes, (pass_, clock) in zip(panels, shown, strict=True):
        groups = [part.groups.get((case, dtype, pass_), {}) for case, dtype, _ in keys[:MOST_GROUPS]]
        y = _speed(part, groups, clock)
        draw_bars(axes, part, groups, y, looks, room=0.05 + 0.04 * len(shown))
        label = f"{y.label} ({'more' if y.is_rate else 'less'} is better)"
        limit = ceiling(part, y)
        axes.set(
            title=f"{pass_}\n{tables.MEASURES[clock]}", xlabel=f"{label}\nceiling {limit:,.0f}" if limit else label
        )
        if y.title == "TFLOP/s":
            _mark_memory_limits(axes, part, groups)
    return drawn


def _speed(part: Section, groups: Sequence[Group], clock: str) -> Plottable:
    """Throughput if every timed row declares its work."""
    metric, timed = part.suite.metric, [row for group in groups for row in group.values() if row.median_ms]
    is_declared = metric in ("flops", "bytes") and all(getattr(row, metric) for row in timed)
    return rate(metric, clock) if is_declared else PLOTTABLE[clock]


def _mark_memory_limits(axes: Axes, part: Section, groups: Sequence[Group]) -> None:
    """A product with little reuse meets the memory's ceiling before the tensor cores'."""
    for place, group in enumerate(groups):
        if (row := next(iter(group.values()), None)) and row.flops and row.bytes:
            if (limit := row.flops / row.bytes * ceiling(part, rate("bytes")) / 1e3) < ceiling(part, rate("flops")):
                axes.plot([limit] * 2, [place - 0.45, place + 0.45], **RULE)


def _counts(results: Results, part: Section) -> Plot:
    """The full-size cases, or if there are none, the small ones with their errors."""
    full_size = [key for key in part.leading if any(row.counted for row in part.groups[key].values())]
    keys = full_size or part.leading
    groups = [part.groups[key] for key in keys[:MOST_GROUPS]]
    ys = [PLOTTABLE[name] for name in _COUNTS if name != "error" or not full_size]
    ys = [y for y in ys if any(y.read(part, row) for group in groups for row in group.values())] or ys[:1]
    passes = " or ".join(dict.fromkeys(pass_ for _, _, pass_ in keys))
    title = f"{part.suite.name}, {passes}: less is better. Each case has its own scale"
    drawn, panels = _frame(results, part, title, keys, len(ys))
    looks = looks_of(results)
    for axes, y in zip(panels, ys, strict=True):
        if y is PLOTTABLE["error"]:
            draw_bars(axes, part, groups, y, looks, room=0.35)
        else:
            draw_shares(axes, part, groups, y, looks)
        axes.set_title(y.title)
    return drawn


def _frame(results: Results, part: Section, title: str, keys: Sequence[Key], columns: int) -> tuple[Plot, list[Axes]]:
    if len(keys) > MOST_GROUPS:
        title, keys = f"{title} (the first {MOST_GROUPS} of {len(keys)} cases)", keys[:MOST_GROUPS]
    groups, looks = [part.groups[key] for key in keys], looks_of(results)
    drawn, panels = frame(title, results.environment.gpu, columns, height_of(groups))
    name_rows(panels[0], [part.label(key) for key in keys])
    legend(drawn, {name: Patch(**looks[name].bar) for name in part.providers})
    return drawn, panels
