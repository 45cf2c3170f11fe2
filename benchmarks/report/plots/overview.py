"""Every suite against eager, in one picture."""

from statistics import geometric_mean
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import NullLocator

from tilewise.benchmarks.report.analysis import Section, sections
from tilewise.benchmarks.report.plots.looks import OURS, WORSE
from tilewise.benchmarks.report.plots.style import RULE, Plot, frame, legend, name_rows, note, styled
from tilewise.benchmarks.report.results import Key, Results
from tilewise.benchmarks.report.tables import COUNTS

_BY_CASE = "models"  # the suite whose cases are too unlike to share a mean
_REACH = 8  # of every panel, each way from 1. A point beyond it lies on the edge
_TICKS = {1 / 4: "1/4", 1 / 2: "1/2", 1: "1", 2: "2", 4: "4"}
_TITLES = COUNTS | {"multiplies": "multiplies, with padding\n(float32 as 16-bit ones)"}
_LESS: dict[str, Any] = {"facecolor": OURS.colour, "alpha": 0.55}
_MORE: dict[str, Any] = {"facecolor": WORSE, "alpha": 0.75}
_CASE: dict[str, Any] = {"marker": ".", "markersize": 2.5, "color": "#222222", "linestyle": ""}
_LEAST: dict[str, Any] = {"marker": "|", "markersize": 9, "markeredgewidth": 1.4, "color": "#009e73", "linestyle": ""}


class _Line(NamedTuple):
    name: str
    part: Section
    keys: list[Key]

    def shares(self, name: str, against: str = "eager") -> list[float]:
        return [share for key, share in self.part.shares(name, against).items() if key in self.keys]


@styled
def overview(results: Results) -> Plot | None:
    """Each suite against eager: by speed, or without a GPU by what was counted."""
    parts, gpu = sections(results), results.environment.gpu
    if gpu is None:
        return _counts(parts)
    return _speeds(parts, gpu) if len(parts) > 1 else None


def _speeds(parts: list[Section], gpu: str) -> Plot:
    titles = {"time": "by graph replay", "wall": "by the wall clock"}
    titles = titles if any(part.has_wall for part in parts) else {"time": ""}
    title = "Speed over eager's: each large case, and the geometric mean"
    drawn, panels = frame(title, gpu, len(titles), 0.3 * len(parts))
    name_rows(panels[0], [part.suite.name for part in parts])
    for axes, clock in zip(panels, titles, strict=True):
        for y, part in enumerate(parts):
            if ratios := part.headline("eager", clock):
                axes.barh(y, geometric_mean(ratios), 0.6, color=OURS.colour, alpha=0.35)
                axes.plot(ratios, [y] * len(ratios), ".", color=OURS.colour, markersize=4)
                note(axes, f"mean {geometric_mean(ratios):.2f}x", max(ratios), y)
        axes.axvline(1, **RULE)
        axes.set(title=titles[clock], xlim=(0, 1.2 * axes.get_xlim()[1]))
    return drawn


def _counts(parts: list[Section]) -> Plot | None:
    models, suites = [], []
    for part in parts:
        if part.suite.name == _BY_CASE:
            models += [_Line(part.label(key).removesuffix(", bfloat16"), part, [key]) for key in part.counted_keys]
        elif part.counted_keys:
            suites.append(_Line(part.suite.name, part, part.counted_keys))
    lines = models + suites
    names = [name for name in COUNTS if any(line.shares(name) for line in lines)]
    if len(lines) < 2 or not names:
        return None
    title = "Ours over eager PyTorch's, counted for an H100: less is better"
    drawn, panels = frame(title, None, len(names), 0.21 * len(lines))
    name_rows(panels[0], [line.name for line in lines])
    for axes, name in zip(panels, names, strict=True):
        _panel(axes, lines, name)
        if models and suites:
            axes.axhline(len(models) - 0.5, color="#bbbbbb", linewidth=0.8)
    bars = {"less than eager": Patch(**_LESS), "more than eager": Patch(**_MORE)}
    marks = {"one case of a suite": Line2D([], [], **_CASE), "the least that the job needs": Line2D([], [], **_LEAST)}
    legend(drawn, {**bars, **marks})
    return drawn


def _panel(axes: Axes, lines: list[_Line], name: str) -> None:
    """A bar from 1 to each line's geometric mean, with the means in a column beside it."""
    for y, line in enumerate(lines):
        if not (shares := line.shares(name)):
            continue
        mean = geometric_mean(shares)
        is_more = round(mean, 2) > 1
        axes.barh(y, _within(mean) - 1, 0.66, left=1, **(_MORE if is_more else _LESS))
        if len(shares) > 1:
            axes.plot([_within(share) for share in shares], [y] * len(shares), **_CASE)
        if name in ("bytes_moved", "multiplies") and (over := line.shares(name, "least")):
            axes.plot(_within(mean / geometric_mean(over)), y, **_LEAST)
        beside = axes.get_yaxis_transform()
        axes.text(1.02, y, f"{mean:.2f}", transform=beside, va="center", color=WORSE if is_more else OURS.colour)
    axes.set(title=_TITLES[name], xscale="log", xlim=(1 / (1.1 * _REACH), 1.1 * _REACH))
    axes.set_xticks(list(_TICKS), list(_TICKS.values()))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.axvline(1, color="#555555", linewidth=0.8)


def _within(share: float) -> float:
    return min(max(share, 1 / _REACH), _REACH)
