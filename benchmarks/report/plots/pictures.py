"""The pictures that the report chooses by itself. Each is None where the rows have nothing to show."""

import math

from matplotlib.artist import Artist
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from tilewise.benchmarks.report.analysis import Section, sections
from tilewise.benchmarks.report.charts import chart_of
from tilewise.benchmarks.report.comparison import Comparison, Pair
from tilewise.benchmarks.report.plots.figure import draw
from tilewise.benchmarks.report.plots.looks import OURS, WORSE, looks_of
from tilewise.benchmarks.report.plots.style import RULE, SCREEN, Plot, columns_for, note, set_ticks, short, styled
from tilewise.benchmarks.report.quantities import QUANTITIES, available, costs, speed, usual
from tilewise.benchmarks.report.results import BenchmarkError, Results
from tilewise.benchmarks.report.text import NOT_TIMED, number

_CHANGE_COLOURS = {"better": OURS.colour, "within noise": "#cccccc", "worse": WORSE}  # for -1, 0 and 1
_MOST_CHANGES = 40  # rows in a picture


def overview(results: Results, models: Section) -> Plot | None:
    """Whole models, beside eager and `torch.compile`."""
    counted = "counted for an H100, not timed. Eager is a weaker baseline than torch.compile"
    source = f"timed on {results.environment.gpu}" if models.timed else counted
    where = {"provider": [models.suite.subject, "eager", "compile"]}
    return _bars(results, models, costs(models), where, f"One training step, {source}")


def suite(results: Results, section: Section) -> Plot | None:
    """Each case's last pass. Counts are drawn over eager's, since the cases' sizes lie far apart."""
    names = [speed(section), "wall"] if section.timed else [f"{name}/eager" for name in costs(section)]
    return _bars(results, section, available(section, names) or ["error"], {})


def passes(results: Results, section: Section) -> Plot | None:
    """The speed of the passes before the last."""
    earlier = {key[2] for key in section.groups.keys() - section.last_passes}
    return _bars(results, section, [speed(section)], {"pass": earlier}) if earlier and section.timed else None


def sweep(results: Results, section: Section) -> Plot | None:
    """Lines or heat maps, if two of the suite's cases differ in the swept parameter alone."""
    first, last = ([], []) if section.suite.plotted else (["multiplies"], ["wall"])
    try:
        chart = chart_of(section, y=available(section, dict.fromkeys([*first, *usual(section), *last])))
    except BenchmarkError:
        return None
    is_swept = section.suite.sweep and not chart.is_scatter and len({(mark.x, mark.by) for mark in chart.marks}) > 1
    return draw(results, chart, SCREEN) if is_swept else None


def _bars(results: Results, section: Section, names: list[str], where: dict, title: str | None = None) -> Plot | None:
    try:
        return draw(results, chart_of(section, "case", available(section, names), where=where), SCREEN, title)
    except BenchmarkError:
        return None


@styled
def roofline(results: Results) -> Plot | None:
    """Throughput against arithmetic intensity under the measured ceilings, for suites that declare FLOPs and bytes."""
    ceilings = results.environment.ceilings
    points = {section.suite.name: found for section in sections(results) if (found := _roofline_points(section))}
    if ceilings is None or not (ceilings.copy_gb_per_s and ceilings.bf16_tflop_per_s and points):
        return None
    slope, peak = ceilings.copy_gb_per_s / 1e3, ceilings.bf16_tflop_per_s
    xs = [x for found in points.values() for its in found.values() for x, _ in its]
    left, right = min(*xs, peak / slope) / 2, max(*xs, peak / slope) * 2
    columns, looks = columns_for(len(points)), looks_of(results)
    drawn = Plot(figsize=(SCREEN, 2.6 * math.ceil(len(points) / columns) + 1.2))
    handles: dict[str, Artist] = {}
    for axes, (name, found) in zip(drawn.add_panels(len(points), columns, sharey=True), points.items(), strict=True):
        axes.loglog([left, peak / slope, right], [left * slope, peak, peak], **RULE)
        for provider, its in found.items():
            (handles[provider],) = axes.plot(*zip(*its, strict=True), **looks[provider].line, linewidth=0)
        axes.set(title=short(name, 40), xlabel="FLOPs a byte", xlim=(left, right))
        set_ticks(axes.xaxis, number, axes.get_xlim(), 5)
        set_ticks(axes.yaxis, number, axes.get_ylim(), 5)
        axes.grid()
    drawn.supylabel("TFLOP/s", fontsize=8)
    drawn.add_legend(handles)
    drawn.add_caption(f"Roofline: {ceilings.in_words()}. {short(results.environment.gpu or NOT_TIMED, 90)}")
    return drawn


def _roofline_points(section: Section) -> dict[str, list[tuple[float, float]]]:
    """Each provider's FLOPs a byte and TFLOP/s."""
    found: dict[str, list[tuple[float, float]]] = {}
    for row in section.last_rows:
        if row.flops and row.bytes and (tflops := QUANTITIES["tflops"].read(section, row)):
            found.setdefault(row.provider, []).append((row.flops / row.bytes, tflops.value))
    return found


@styled
def changes(compared: Comparison) -> Plot | None:
    """Our rows after over before, with a panel for device time and for each other quantity that changed."""
    names = [name for name in compared.names if any(pair.change(name) for pair in compared.ours) or name == "time"]

    def importance(pair: Pair) -> float:
        return max(abs(math.log(pair.ratio(name) or 1)) * (0.1 + abs(pair.change(name))) for name in names)

    moved = [pair for pair in compared.ours if any(pair.change(name) or pair.ratio("time") for name in names)]
    if not (pairs := sorted(sorted(moved, key=importance)[-_MOST_CHANGES:], key=moved.index)):
        return None
    drawn = Plot(figsize=(SCREEN, 0.32 * len(pairs) + 1.5))
    labels = [
        f"{short(f'{row.suite}: {row.case}', 64)}\n{row.dtype}, {row.pass_}, {short(row.provider, 20)}"
        for row in (pair.after for pair in pairs)
    ]
    for axes, name in zip(drawn.add_panels(len(names), len(names), sharey=True), names, strict=True):
        ratios = [pair.ratio(name) or 1.0 for pair in pairs]
        fills = [list(_CHANGE_COLOURS.values())[1 + pair.change(name)] for pair in pairs]
        axes.barh(range(len(pairs)), [ratio - 1 for ratio in ratios], 0.6, left=1, color=fills, tick_label=labels)
        for y, (pair, ratio) in enumerate(zip(pairs, ratios, strict=True)):
            if pair.change(name) and (values := pair.values(name)):
                text = f"{ratio:.2f}x" if all(values) else " to ".join(map(QUANTITIES[name].show, values))
                note(axes, text, max(ratio, 1), y)
        low, high = min(*ratios, 0.9), max(*ratios, 1.1)
        axes.set_xlim(low - 0.05 * (high - low), high + 0.1 * len(names) * (high - low))
        axes.set(title=QUANTITIES[name].title, ylim=(len(pairs) - 0.5, -0.5))
        axes.xaxis.set_major_locator(MaxNLocator(max(8 // len(names), 2)))
        axes.axvline(1, **RULE)
        axes.grid(axis="x")
    drawn.add_legend({name: Patch(color=colour) for name, colour in _CHANGE_COLOURS.items()})
    shown = f" (the {len(pairs)} largest of {len(moved)})" if len(pairs) < len(moved) else ""
    cards = " to ".join(dict.fromkeys(run.environment.gpu or "no GPU" for run in (compared.before, compared.after)))
    source = short(cards, 90) if compared.is_timed else NOT_TIMED
    drawn.add_caption(f"After over before: less is better{shown}. {source}")
    return drawn
