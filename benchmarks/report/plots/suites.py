"""A suite's cases, as bars."""

import math
import textwrap
from collections.abc import Callable, Sequence
from functools import partial

from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from tilewise.benchmarks.report import tables
from tilewise.benchmarks.report.analysis import Section, figure
from tilewise.benchmarks.report.plots.looks import Look, looks_of
from tilewise.benchmarks.report.plots.style import Plot, frame, legend, name_rows, note, short, styled
from tilewise.benchmarks.report.results import Key, Results, Row

_COUNTS = {
    "launches": "launches",
    "multiplies": "multiplies, with padding",
    "peak": "peak memory",
    "saved": "saved for backward",
}
_UNITS = {
    "flops": "TFLOP/s (more is better)",
    "bytes": "GB/s (more is better)",
    "time": "ms (less is better)",
    "host": "host time, us (less is better)",
}

Looks = dict[str, Look]
Reading = tuple[float, float, float] | None  # low, middle, high


@styled
def suite(results: Results, part: Section) -> Plot | None:
    """On a GPU, throughput or time with a panel a pass. Without one, error, launches, work and memory."""
    if all(row.status == "not run" for row in part.rows):
        return None
    looks, gpu = looks_of(results), results.environment.gpu
    return _speeds(part, looks, gpu) if gpu else _counts(part, looks)


@styled
def sweep(results: Results, part: Section) -> Plot | None:
    """Time, or without a GPU the work done, against the suite's sweep parameter, with a panel a problem."""
    variable, gpu = part.suite.sweep, results.environment.gpu
    families: dict[tuple[str, str], list[Key]] = {}
    for key in part.leading:
        parameters = dict(next(iter(part.groups[key].values())).parameters)
        if type(parameters.pop(variable, None)) in (int, float):
            others = ", ".join(f"{name}={value}" for name, value in parameters.items())
            families.setdefault((others, f"{key[1]}, {key[2]}"), []).append(key)
    families = {name: keys for name, keys in families.items() if len(keys) > 1}
    work = _work(part)
    read = partial(_time, clock=part.speed) if gpu else partial(_count, name=work)
    if not families or not any(map(read, part.rows)):
        return None
    columns = 2 if len(families) == 4 else min(len(families), 3)
    lines = math.ceil(len(families) / columns)
    has_wall = part.has_wall and part.speed == "time"
    title = f"{part.suite.name} by {variable}" + ". Dotted lines are by the wall clock" * has_wall
    drawn, panels = frame(title, gpu, columns, 2.7 * lines, lines)
    looks = looks_of(results)
    colours = {name: looks[name].colour for name in part.providers}
    for axes, (names, keys) in zip(panels, families.items(), strict=False):
        for i, (provider, colour) in enumerate(colours.items()):
            rows = [row for key in keys if (row := part.groups[key].get(provider))]
            if points := sorted((row.parameters[variable], *reading) for row in rows if (reading := read(row))):
                x, low, middle, high = zip(*points, strict=True)
                # Each line lies under the one before it and is wider, so that equal ones still show.
                width = 1.5 + (0 if gpu else 1.5 * i)
                axes.plot(x, middle, "o-", color=colour, linewidth=width, markersize=3 + width, zorder=3 - i / 100)
                axes.fill_between(x, low, high, color=colour, alpha=0.25, linewidth=0)
            if has_wall and (walls := sorted((r.parameters[variable], r.wall_ms) for r in rows if figure(r, "wall"))):
                axes.plot(*zip(*walls, strict=True), ":", color=colour, linewidth=1.5)
        axes.set_title(
            "\n".join([*textwrap.wrap(short(names[0], 100), 120 // max(columns, 2)), short(names[1], 40)]), fontsize=9
        )
        axes.set(xlabel=short(variable, 40), ylabel=_UNITS[part.speed] if gpu else work.replace("_", " "))
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: tables.scaled(value)))
        axes.grid(axis="y")
    for axes in panels[len(families) :]:
        axes.remove()
    _legend(drawn, part, looks)
    return drawn


def _speeds(part: Section, looks: Looks, gpu: str) -> Plot:
    cases = [key[:2] for key in part.leading]
    # Each pass by the suite's own clock, and the last by the wall clock too.
    shown: list[tuple[str, str]] = [(pass_, part.speed) for pass_ in part.passes]
    shown += [(part.leading[0][2], "wall")] if part.has_wall else []
    drawn, panels = frame(part.suite.name, gpu, len(shown), _height(part))
    name_rows(panels[0], [part.label(key) for key in part.leading])
    for axes, (pass_, clock) in zip(panels, shown, strict=True):
        keys: list[Key] = [(*case, pass_) for case in cases]
        metric = "time" if (part.suite.metric, clock) == ("host", "wall") else part.suite.metric
        if metric in ("flops", "bytes") and not all(
            getattr(r, metric) for r in part.rows if r.pass_ == pass_ and r.median_ms
        ):
            metric = "time"
        ceiling = _ceiling(part, metric)
        longest = _bars(axes, part, looks, keys, partial(_time, clock=clock, metric=metric), tables.number)
        axes.set(
            title=f"{pass_}\n{tables.MEASURES[clock]}",
            xlabel=_UNITS[metric],
            xlim=(0, max(1.12 * longest, 1.03 * ceiling) or 1),
        )
        if ceiling:
            axes.axvline(ceiling, color="#555555", linestyle="--", linewidth=1)
            axes.set_xlabel(f"{_UNITS[metric]}\nceiling {ceiling:,.0f}")
        for y, key in enumerate(keys):
            row = next(iter(part.groups.get(key, {}).values()), None)
            # A product with little reuse meets the memory's ceiling before the tensor cores'.
            if metric == "flops" and row and row.flops and row.bytes:
                if (limit := row.flops / row.bytes * _ceiling(part, "bytes") / 1e3) < ceiling:
                    axes.plot([limit] * 2, [y - 0.45, y + 0.45], "--", color="#555555", linewidth=1, zorder=0.8)
    _legend(drawn, part, looks)
    return drawn


def _counts(part: Section, looks: Looks) -> Plot:
    keys = part.leading
    rows = [row for key in keys for row in part.groups[key].values()]
    names = [name for name in ("launches", _work(part), "peak", "saved") if any(figure(row, name) for row in rows)]
    passes = " or ".join(dict.fromkeys(key[2] for key in keys))
    drawn, panels = frame(f"{part.suite.name}, {passes}: less is better", None, 1 + len(names), _height(part))
    name_rows(panels[0], [part.label(key) for key in keys])

    errors = [row.error for row in rows if row.error and row.status == "ok"] or [1e-7]
    panels[0].set(title="error against float64", xscale="log")
    panels[0].set_xlim(min(errors) / 10, max(errors) * (max(errors) / min(errors) * 20) ** 0.45)
    panels[0].xaxis.set(major_locator=LogLocator(numticks=4), minor_locator=NullLocator())
    panels[0].xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.0e}"))
    _bars(panels[0], part, looks, keys, partial(_count, name="error"), tables.error)
    for axes, name in zip(panels[1:], names, strict=True):
        unit = "" if name in ("launches", "multiplies") else "B"

        def show(value: float, _: object = None, unit: str = unit) -> str:
            return tables.scaled(value, unit)

        longest = _bars(axes, part, looks, keys, partial(_count, name=name), show)
        axes.set(title=_COUNTS.get(name, "bytes moved"), xlim=(0, 1.4 * longest))
        axes.xaxis.set(major_locator=MaxNLocator(3, integer=True), major_formatter=FuncFormatter(show))
    _legend(drawn, part, looks)
    return drawn


def _bars(
    axes: Axes,
    part: Section,
    looks: Looks,
    keys: Sequence[Key],
    read: Callable[[Row], Reading],
    show: Callable[[float], str],
) -> float:
    """A group of bars for each key, and the status of a row that has none. Returns the longest."""
    thickness = 0.8 / max(map(len, part.groups.values()))
    left = axes.get_xlim()[0] if axes.get_xscale() == "log" else 0
    bars = []
    for place, key in enumerate(keys):
        group = part.groups.get(key, {})
        for i, row in enumerate(group.values()):
            y = place + (i - (len(group) - 1) / 2) * thickness
            if reading := read(row):
                bars.append((y, *reading, looks[row.provider]))
                note(axes, show(reading[1]), max(reading[2], left), y)
            elif row.status != "ok" or row.timing == "empty":
                text = f"{short(row.provider, 30)}: {'no launch' if row.status == 'ok' else row.status}"
                note(axes, text, left, y, "#777777" if row.status in ("ok", "not run") else "#c1121f")
    if not bars:
        return 0.0
    ys, low, middle, high, its = zip(*bars, strict=True)
    for bar, look in zip(axes.barh(ys, middle, 0.9 * thickness), its, strict=True):
        bar.set(**look.bar)
    if low != high:
        axes.hlines(ys, low, high, color="black", linewidth=1)
    return max(high)


def _time(row: Row, clock: str, metric: str = "time") -> Reading:
    """The percentiles of a time, or of the throughput that it means."""
    low, middle, high = row.spreads[clock]
    if row.status != "ok" or middle is None:
        return None
    times = low or middle, middle, high or middle
    if metric in ("time", "host"):
        return times
    slow, median, fast = (tables.throughput(row, metric, ms) or 0.0 for ms in reversed(times))
    return slow, median, fast


def _work(part: Section) -> str:
    return "multiplies" if any(row.multiplies for row in part.rows if part.is_ours(row.provider)) else "bytes_moved"


def _count(row: Row, name: str) -> Reading:
    value = figure(row, name)
    return None if value is None else (value, value, value)


def _ceiling(part: Section, metric: str) -> float:
    if part.ceilings is None:
        return 0.0
    return {"flops": part.ceilings.bf16_tflop_per_s, "bytes": part.ceilings.copy_gb_per_s}.get(metric, 0.0)


def _height(part: Section) -> float:
    return len(part.leading) * (0.13 * max(map(len, part.groups.values())) + 0.1)


def _legend(drawn: Plot, part: Section, looks: Looks) -> None:
    legend(drawn, {name: Patch(**looks[name].bar) for name in part.providers})
