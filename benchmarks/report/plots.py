"""The report's pictures. Each says what it was measured on, since a picture travels without its page."""

import io
import math
import textwrap
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from statistics import geometric_mean
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from tilewise.benchmarks.report import tables
from tilewise.benchmarks.report.analysis import Section, figure, sections
from tilewise.benchmarks.report.comparison import QUANTITIES, Comparison, Pair
from tilewise.benchmarks.report.results import Key, Results, Row

_STYLE: Any = {
    "text.parse_math": False,  # a name may hold dollar signs
    "text.usetex": False,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e4e4e4",
    "legend.frameon": False,
    "ytick.major.size": 0,
}
# Ours are blues, eager is grey, and the rest come from Okabe and Ito's palette for colour-blind readers.
_OURS = ("#0072b2", "#56b4e9", "#1d4e73", "#a8d5f2")
_RIVALS = ("#009e73", "#cc79a7", "#d55e00", "#b8a900", "#6a3d9a")
_BASELINES = {"eager": "#999999", "compile": "#e69f00"}
_COUNTS = {
    "launches": "launches",
    "multiplies": "multiplies, with padding",
    "peak": "peak memory",
    "saved": "saved for backward",
}

Reading = tuple[float, float, float] | None  # low, middle, high


@rc_context(_STYLE)
def png(drawn: Figure) -> bytes:
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the page has the same names as text
        drawn.savefig(file, format="png", dpi=110, metadata={"Software": "tilewise"})
    return file.getvalue()


@rc_context(_STYLE)
def overview(results: Results) -> Figure | None:
    """Each suite against eager: every large case and their mean, or without a GPU, launches and memory."""
    parts, gpu = sections(results), results.environment.gpu
    if len(parts) < 2:
        return None
    titles = _COUNTS
    if gpu:
        titles = {"": "by graph replay", "wall": "by the wall clock"} if any(p.has_wall for p in parts) else {"": ""}
    title = (
        "Speed over eager's: each large case, and the geometric mean" if gpu else "Ours over eager's: less is better"
    )
    drawn, panels = _frame(title, gpu, len(titles), 0.3 * len(parts))
    _name_rows(panels[0], [part.suite.name for part in parts])
    for axes, name in zip(panels, titles, strict=True):
        for y, part in enumerate(parts):
            if gpu:
                ratios = part.headline("eager", name or "time")
            else:
                ratios = [total[0] / total[1]] if (total := part.total(name)) and total[1] else []
            if ratios:
                mean = geometric_mean(ratios) if gpu else ratios[0]
                axes.barh(y, mean, 0.6, color=_OURS[1] if gpu else _OURS[0])
                axes.plot(ratios * bool(gpu), [y] * len(ratios) * bool(gpu), ".", color=_OURS[2], markersize=4)
                _note(axes, f"{'mean ' * bool(gpu)}{mean:.2f}x", max(ratios), y)
        axes.axvline(1, color="#555555", linestyle="--", linewidth=1, zorder=0.8)
        axes.set_xlim(0, 1.2 * axes.get_xlim()[1])
        axes.set_title(titles[name])
    return drawn


@rc_context(_STYLE)
def suite(part: Section, gpu: str | None) -> Figure | None:
    """On a GPU, throughput or time with a panel a pass. Without one, error, launches, work and memory."""
    if all(row.status == "not run" for row in part.rows):
        return None
    return _speeds(part, gpu) if gpu else _counts(part)


@rc_context(_STYLE)
def sweep(part: Section, gpu: str | None) -> Figure | None:
    """Time, or without a GPU the work done, against the suite's sweep parameter, with a panel a problem."""
    variable = part.suite.sweep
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
    drawn, panels = _frame(title, gpu, columns, 2.7 * lines, lines, share=False)
    colours = _colours(part)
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
            "\n".join([*textwrap.wrap(_short(names[0], 100), 120 // max(columns, 2)), _short(names[1], 40)]), fontsize=9
        )
        axes.set(xlabel=_short(variable, 40), ylabel=_UNITS[part.speed] if gpu else work.replace("_", " "))
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: tables.scaled(value)))
        axes.grid(axis="y")
    for axes in panels[len(families) :]:
        axes.remove()
    _legend(drawn, colours)
    return drawn


@rc_context(_STYLE)
def roofline(results: Results) -> Figure | None:
    """Throughput against arithmetic intensity under the measured ceilings, with a panel a suite that counts FLOPs."""
    ceilings, gpu = results.environment.ceilings, results.environment.gpu
    points = [(part, found) for part in sections(results) if (found := _intensities(part))]
    if ceilings is None or not (ceilings.copy_gb_per_s and ceilings.bf16_tflop_per_s and points):
        return None
    slope, peak = ceilings.copy_gb_per_s / 1e3, ceilings.bf16_tflop_per_s
    _, xs, ys = zip(*(point for _, found in points for point in found), strict=True)
    left, right = min(*xs, peak / slope) / 2, max(*xs, peak / slope) * 2
    columns = 2 if len(points) == 4 else min(len(points), 3)
    lines = math.ceil(len(points) / columns)
    title = f"Roofline: {ceilings.copy_gb_per_s:,.0f} GB/s for a copy, {peak:,.0f} TFLOP/s for a bfloat16 product"
    drawn, panels = _frame(title, gpu, columns, 2.9 * lines, lines)
    colours = _colours(*(part for part, _ in points))
    for i, (axes, (part, found)) in enumerate(zip(panels, points, strict=False)):
        axes.plot([left, peak / slope, right], [left * slope, peak, peak], "--", color="#555555", linewidth=1)
        for provider, x, y in sorted(found, key=lambda point: part.is_ours(point[0])):  # ours lie on top
            axes.plot(x, y, "o", color=colours[provider], markersize=4.5 if part.is_ours(provider) else 6.5)
        axes.set(title=_short(part.suite.name, 40), xlabel="FLOPs a byte", xscale="log", yscale="log")
        axes.set(xlim=(left, right), ylim=(min(*ys, left * slope) / 1.5, max(*ys, peak) * 1.5))
        axes.set_ylabel("TFLOP/s" * (i % columns == 0))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set(major_formatter=FuncFormatter(lambda value, _: tables.number(value)), minor_locator=NullLocator())
        axes.grid(axis="y")
    for axes in panels[len(points) :]:
        axes.remove()
    shown = {provider for _, found in points for provider, _, _ in found}
    _legend(drawn, {name: colour for name, colour in colours.items() if name in shown})
    return drawn


def _intensities(part: Section) -> list[tuple[str, float, float]]:
    """(provider, FLOPs a byte, TFLOP/s)."""
    rows = [row for key in part.leading for row in part.groups[key].values()]
    rates = [(row, tables.throughput(row, "flops", figure(row, "time"))) for row in rows]
    return [(row.provider, row.flops / row.bytes, rate) for row, rate in rates if rate and row.flops and row.bytes]


@rc_context(_STYLE)
def changes(compared: Comparison, most: int = 40) -> Figure | None:
    """Our rows after over before, with a panel for device time and for each other quantity that changed."""
    ours = compared.ours
    names = [name for name in compared.names if any(pair.change(name) for pair in ours) or name == "median_ms"]

    def extent(pair: Pair) -> float:
        return max(abs(math.log(pair.ratio(name) or 1)) * (0.1 + abs(pair.change(name))) for name in names)

    moved = [pair for pair in ours if any(pair.change(name) or pair.ratio("median_ms") for name in names)]
    largest = {id(pair) for pair in sorted(moved, key=extent)[-most:]}
    if not (pairs := [pair for pair in moved if id(pair) in largest]):
        return None
    title = "After over before: less is better" + f" (the {most} largest of {len(moved)})" * (len(moved) > most)
    cards = " to ".join(dict.fromkeys(run.environment.gpu or "no GPU" for run in compared[:2]))
    drawn, panels = _frame(title, cards if compared.is_timed else None, len(names), 0.32 * len(pairs) + 0.3)
    labels = [
        f"{_short(f'{row.suite}: {row.case}', 64)}\n{row.dtype}, {row.pass_}, {_short(row.provider, 20)}"
        for row in (pair.after for pair in pairs)
    ]
    panels[0].set_yticks(range(len(pairs)), labels, fontsize=7.5)
    panels[0].set_ylim(len(pairs) - 0.5, -0.5)
    colours = {"better": _OURS[0], "within noise": "#bbbbbb", "worse": "#d55e00"}
    for axes, name in zip(panels, names, strict=True):
        ratios = [pair.ratio(name) or 1.0 for pair in pairs]
        fills = [list(colours.values())[1 + pair.change(name)] for pair in pairs]
        axes.barh(range(len(pairs)), [ratio - 1 for ratio in ratios], 0.6, left=1, color=fills)
        for y, (pair, ratio) in enumerate(zip(pairs, ratios, strict=True)):
            if pair.change(name) and (values := pair.values(name)):
                text = f"{ratio:.2f}x" if all(values) else " to ".join(map(QUANTITIES[name].show, values))
                _note(axes, text, max(ratio, 1), y)
        low, high = min(*ratios, 0.9), max(*ratios, 1.1)
        axes.set(title=QUANTITIES[name].title, xlim=(low - 0.05 * (high - low), high + 0.1 * len(names) * (high - low)))
        axes.xaxis.set_major_locator(MaxNLocator(max(8 // len(names), 2)))
        axes.axvline(1, color="#555555", linewidth=1)
    _legend(drawn, colours)
    return drawn


_UNITS = {
    "flops": "TFLOP/s (more is better)",
    "bytes": "GB/s (more is better)",
    "time": "ms (less is better)",
    "host": "host time, us (less is better)",
}


def _speeds(part: Section, gpu: str) -> Figure:
    cases = [key[:2] for key in part.leading]
    # Each pass by the suite's own clock, and the last by the wall clock too.
    shown: list[tuple[str, str]] = [(pass_, part.speed) for pass_ in part.passes]
    shown += [(part.leading[0][2], "wall")] if part.has_wall else []
    drawn, panels = _frame(part.suite.name, gpu, len(shown), _height(part))
    _name_rows(panels[0], [part.label(key) for key in part.leading])
    for axes, (pass_, clock) in zip(panels, shown, strict=True):
        keys: list[Key] = [(*case, pass_) for case in cases]
        metric = "time" if (part.suite.metric, clock) == ("host", "wall") else part.suite.metric
        if metric in ("flops", "bytes") and not all(
            getattr(r, metric) for r in part.rows if r.pass_ == pass_ and r.median_ms
        ):
            metric = "time"
        ceiling = _ceiling(part, metric)
        longest = _bars(axes, part, keys, partial(_time, clock=clock, metric=metric), tables.number)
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
    _legend(drawn, _colours(part))
    return drawn


def _counts(part: Section) -> Figure:
    keys = part.leading
    rows = [row for key in keys for row in part.groups[key].values()]
    names = [name for name in ("launches", _work(part), "peak", "saved") if any(figure(row, name) for row in rows)]
    passes = " or ".join(dict.fromkeys(key[2] for key in keys))
    drawn, panels = _frame(f"{part.suite.name}, {passes}: less is better", None, 1 + len(names), _height(part))
    _name_rows(panels[0], [part.label(key) for key in keys])

    errors = [row.error for row in rows if row.error and row.status == "ok"] or [1e-7]
    panels[0].set(title="error against float64", xscale="log")
    panels[0].set_xlim(min(errors) / 10, max(errors) * (max(errors) / min(errors) * 20) ** 0.45)
    panels[0].xaxis.set(major_locator=LogLocator(numticks=4), minor_locator=NullLocator())
    panels[0].xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.0e}"))
    _bars(panels[0], part, keys, partial(_count, name="error"), tables.error)
    for axes, name in zip(panels[1:], names, strict=True):
        unit = "" if name in ("launches", "multiplies") else "B"

        def show(value: float, _: object = None, unit: str = unit) -> str:
            return tables.scaled(value, unit)

        longest = _bars(axes, part, keys, partial(_count, name=name), show)
        axes.set(title=_COUNTS.get(name, "bytes moved"), xlim=(0, 1.4 * longest))
        axes.xaxis.set(major_locator=MaxNLocator(3, integer=True), major_formatter=FuncFormatter(show))
    _legend(drawn, _colours(part))
    return drawn


def _bars(
    axes: Axes, part: Section, keys: Sequence[Key], read: Callable[[Row], Reading], show: Callable[[float], str]
) -> float:
    """A group of bars for each key, and the status of a row that has none. Returns the longest."""
    colours = _colours(part)
    thickness = 0.8 / max(map(len, part.groups.values()))
    left = axes.get_xlim()[0] if axes.get_xscale() == "log" else 0
    bars = []
    for place, key in enumerate(keys):
        group = part.groups.get(key, {})
        for i, row in enumerate(group.values()):
            y = place + (i - (len(group) - 1) / 2) * thickness
            if reading := read(row):
                bars.append((y, *reading, colours[row.provider]))
                _note(axes, show(reading[1]), max(reading[2], left), y)
            elif row.status != "ok" or row.timing == "empty":
                text = f"{_short(row.provider, 30)}: {'no launch' if row.status == 'ok' else row.status}"
                _note(axes, text, left, y, "#777777" if row.status in ("ok", "not run") else "#c1121f")
    if not bars:
        return 0.0
    ys, low, middle, high, fills = zip(*bars, strict=True)
    axes.barh(ys, middle, 0.9 * thickness, color=fills)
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


def _frame(
    title: str, gpu: str | None, columns: int, height: float, lines: int = 1, share: bool = True
) -> tuple[Figure, list[Axes]]:
    drawn = Figure(figsize=(7.5 if columns == 1 else 11, min(height + 1.5, 200)), layout="constrained")
    drawn.suptitle(f"{_short(title, 90)}\n{_short(gpu or tables.NOT_TIMED, 90)}", x=0.01, ha="left", fontsize=11)
    panels = list(drawn.subplots(lines, columns, sharey=share, squeeze=False).flat)
    for axes in panels:
        axes.grid(axis="x")
    return drawn, panels


def _name_rows(axes: Axes, names: Sequence[str]) -> None:
    axes.set_yticks(range(len(names)), [textwrap.fill(_short(name, 70), 38) for name in names])
    axes.set_ylim(len(names) - 0.5, -0.5)


def _note(axes: Axes, text: str, x: float, y: float, colour: str = "#333333") -> None:
    note = axes.annotate(text, (x, y), (3, 0), textcoords="offset points", va="center", fontsize=7.5, color=colour)
    note.set(in_layout=False, bbox={"facecolor": "white", "edgecolor": "none", "pad": 0})


def _colours(*parts: Section) -> dict[str, str]:
    providers = list(dict.fromkeys(name for part in parts for name in part.providers))
    ours = [name for name in providers if any(part.is_ours(name) for part in parts)]
    rivals = [name for name in providers if name not in ours and name not in _BASELINES]
    colours = _BASELINES | {name: _OURS[i % len(_OURS)] for i, name in enumerate(ours)}
    colours |= {name: _RIVALS[i % len(_RIVALS)] for i, name in enumerate(rivals)}
    return {name: colours[name] for name in providers}


def _legend(drawn: Figure, colours: dict[str, str]) -> None:
    patches = [Patch(color=colour) for colour in colours.values()]
    # The space keeps a name that starts with an underscore, which matplotlib would take for a hidden one.
    drawn.legend(patches, [f" {_short(name, 30)}" for name in colours], loc="outside lower center", ncols=6)


def _short(text: str, width: int) -> str:
    text = tables.printable(text)
    return text if len(text) <= width else f"{text[: width - 3]}..."
