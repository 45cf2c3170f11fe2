"""Every suite against eager, in one picture."""

from statistics import geometric_mean

from tilewise.benchmarks.report.analysis import sections
from tilewise.benchmarks.report.plots.looks import OURS
from tilewise.benchmarks.report.plots.style import RULE, Plot, frame, name_rows, note, styled
from tilewise.benchmarks.report.results import Results

_COUNTS = {
    "launches": "launches",
    "multiplies": "multiplies, with padding",
    "peak": "peak memory",
    "saved": "saved for backward",
}


@styled
def overview(results: Results) -> Plot | None:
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
    drawn, panels = frame(title, gpu, len(titles), 0.3 * len(parts))
    name_rows(panels[0], [part.suite.name for part in parts])
    for axes, name in zip(panels, titles, strict=True):
        for y, part in enumerate(parts):
            if gpu:
                ratios = part.headline("eager", name or "time")
            else:
                ratios = [total[0] / total[1]] if (total := part.total(name)) and total[1] else []
            if ratios:
                mean = geometric_mean(ratios) if gpu else ratios[0]
                axes.barh(y, mean, 0.6, color=OURS.colour, alpha=0.35 if gpu else 1)
                axes.plot(ratios * bool(gpu), [y] * len(ratios) * bool(gpu), ".", color=OURS.colour, markersize=4)
                note(axes, f"{'mean ' * bool(gpu)}{mean:.2f}x", max(ratios), y)
        axes.axvline(1, **RULE)
        axes.set_xlim(0, 1.2 * axes.get_xlim()[1])
        axes.set_title(titles[name])
    return drawn
