"""Throughput against arithmetic intensity, under the measured ceilings."""

import math

from matplotlib.artist import Artist

from tilewise.benchmarks.report.analysis import Section, sections
from tilewise.benchmarks.report.plots.looks import looks_of
from tilewise.benchmarks.report.plots.scales import set_ticks
from tilewise.benchmarks.report.plots.style import RULE, Plot, columns_for, frame, legend, short, styled
from tilewise.benchmarks.report.quantities import QUANTITIES
from tilewise.benchmarks.report.results import Results
from tilewise.benchmarks.report.text import number


@styled
def roofline(results: Results) -> Plot | None:
    """With a panel for each suite that declares FLOPs and bytes."""
    ceilings, gpu = results.environment.ceilings, results.environment.gpu
    points = {section: found for section in sections(results) if (found := _points(section))}
    if ceilings is None or not (ceilings.copy_gb_per_s and ceilings.bf16_tflop_per_s and points):
        return None
    slope, peak = ceilings.copy_gb_per_s / 1e3, ceilings.bf16_tflop_per_s
    xs, ys = zip(*(point for found in points.values() for its in found.values() for point in its), strict=True)
    left, right = min(*xs, peak / slope) / 2, max(*xs, peak / slope) * 2
    columns = columns_for(len(points))
    lines = math.ceil(len(points) / columns)
    title = f"Roofline: {ceilings.copy_gb_per_s:,.0f} GB/s for a copy, {peak:,.0f} TFLOP/s for a bfloat16 product"
    drawn, panels = frame(title, gpu, columns, 2.6 * lines, lines)
    looks = looks_of(results)
    handles: dict[str, Artist] = {}
    for i, (axes, (section, found)) in enumerate(zip(panels, points.items(), strict=False)):
        axes.plot([left, peak / slope, right], [left * slope, peak, peak], **RULE)
        for provider, its in found.items():
            (handles[provider],) = axes.plot(*zip(*its, strict=True), **looks[provider].line, linewidth=0)
        axes.set(title=short(section.suite.name, 40), xlabel="FLOPs a byte", xscale="log", yscale="log")
        axes.set(xlim=(left, right), ylim=(min(*ys, left * slope) / 1.5, max(*ys, peak) * 1.5))
        axes.set_ylabel("TFLOP/s" * (i % columns == 0))
        set_ticks(axes.xaxis, number, axes.get_xlim(), 5)
        set_ticks(axes.yaxis, number, axes.get_ylim(), 5)
        axes.grid(axis="y")
    for axes in panels[len(points) :]:
        axes.remove()
    legend(drawn, handles)
    return drawn


def _points(section: Section) -> dict[str, list[tuple[float, float]]]:
    """Each provider's FLOPs a byte and TFLOP/s."""
    found: dict[str, list[tuple[float, float]]] = {}
    for row in section.last_rows:
        if row.flops and row.bytes and (tflops := QUANTITIES["tflops"].read(section, row)):
            found.setdefault(row.provider, []).append((row.flops / row.bytes, tflops.value))
    return found
