"""Throughput against arithmetic intensity, under the measured ceilings."""

from typing import NamedTuple

from matplotlib.artist import Artist

from tilewise.benchmarks.report import tables
from tilewise.benchmarks.report.analysis import Section, figure, sections
from tilewise.benchmarks.report.plots.looks import looks_of
from tilewise.benchmarks.report.plots.scales import set_ticks
from tilewise.benchmarks.report.plots.style import RULE, Plot, frame, grid_of, legend, short, styled
from tilewise.benchmarks.report.results import Results


class _Point(NamedTuple):
    provider: str
    intensity: float  # FLOPs a byte
    tflops: float


@styled
def roofline(results: Results) -> Plot | None:
    """With a panel for each suite that declares FLOPs and bytes."""
    ceilings, gpu = results.environment.ceilings, results.environment.gpu
    points = {part: found for part in sections(results) if (found := _points(part))}
    if ceilings is None or not (ceilings.copy_gb_per_s and ceilings.bf16_tflop_per_s and points):
        return None
    slope, peak = ceilings.copy_gb_per_s / 1e3, ceilings.bf16_tflop_per_s
    _, xs, ys = zip(*(point for found in points.values() for point in found), strict=True)
    left, right = min(*xs, peak / slope) / 2, max(*xs, peak / slope) * 2
    lines, columns = grid_of(len(points))
    title = f"Roofline: {ceilings.copy_gb_per_s:,.0f} GB/s for a copy, {peak:,.0f} TFLOP/s for a bfloat16 product"
    drawn, panels = frame(title, gpu, columns, 2.6 * lines, lines)
    looks = looks_of(results)
    handles: dict[str, Artist] = {}
    for i, (axes, (part, found)) in enumerate(zip(panels, points.items(), strict=False)):
        axes.plot([left, peak / slope, right], [left * slope, peak, peak], **RULE)
        for provider in part.providers:
            if its := [(point.intensity, point.tflops) for point in found if point.provider == provider]:
                (handles[provider],) = axes.plot(*zip(*its, strict=True), **looks[provider].line, linewidth=0)
        axes.set(title=short(part.suite.name, 40), xlabel="FLOPs a byte", xscale="log", yscale="log")
        axes.set(xlim=(left, right), ylim=(min(*ys, left * slope) / 1.5, max(*ys, peak) * 1.5))
        axes.set_ylabel("TFLOP/s" * (i % columns == 0))
        set_ticks(axes.xaxis, tables.number, axes.get_xlim(), 5)
        set_ticks(axes.yaxis, tables.number, axes.get_ylim(), 5)
        axes.grid(axis="y")
    for axes in panels[len(points) :]:
        axes.remove()
    legend(drawn, handles)
    return drawn


def _points(part: Section) -> list[_Point]:
    rows = [row for key in part.leading for row in part.groups[key].values()]
    rates = [(row, tables.throughput(row, "flops", figure(row, "time"))) for row in rows]
    return [_Point(r.provider, r.flops / r.bytes, rate) for r, rate in rates if rate and r.flops and r.bytes]
