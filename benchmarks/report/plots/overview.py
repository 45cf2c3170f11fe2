"""Every suite against eager, in one picture."""

from statistics import geometric_mean
from typing import NamedTuple

from matplotlib.artist import Artist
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
_TICKS = {1 / 16: "1/16", 1 / 4: "1/4", 1: "1", 4: "4"}
_LESS, _MORE = {"facecolor": OURS.colour, "alpha": 0.55}, {"facecolor": WORSE, "alpha": 0.75}
_CASE = {"marker": ".", "markersize": 2.5, "color": "#222222", "linestyle": ""}
_LEAST = {"marker": "|", "markersize": 9, "markeredgewidth": 1.3, "color": "#009e73", "linestyle": ""}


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
    cases = [
        _Line(part.label(key), part, [key])
        for part in parts
        if part.suite.name == _BY_CASE
        for key in part.counted_keys
    ]
    suites = [_Line(p.suite.name, p, p.counted_keys) for p in parts if p.suite.name != _BY_CASE and p.counted_keys]
    lines = cases + suites
    names = [name for name in COUNTS if any(line.shares(name) for line in lines)]
    if len(lines) < 2 or not names:
        return None
    title = "What Tilewise takes, over what eager PyTorch takes: counted for an H100, and less is better"
    drawn, panels = frame(title, None, len(names), 0.21 * len(lines))
    name_rows(panels[0], [line.name for line in lines])
    for axes, name in zip(panels, names, strict=True):
        _panel(axes, lines, name)
        if cases and suites:
            axes.axhline(len(cases) - 0.5, color="#bbbbbb", linewidth=0.8)
    handles: dict[str, Artist] = {"less than eager": Patch(**_LESS), "more than eager": Patch(**_MORE)}  # type: ignore[arg-type]
    handles["one case of a suite"] = Line2D([], [], **_CASE)  # type: ignore[arg-type]
    handles["the least that the job needs"] = Line2D([], [], **_LEAST)  # type: ignore[arg-type]
    legend(drawn, handles)
    return drawn


def _panel(axes: Axes, lines: list[_Line], name: str) -> None:
    """A bar from 1 to each line's geometric mean, on a logarithmic axis, with the means in a column beside it."""
    for y, line in enumerate(lines):
        if not (shares := line.shares(name)):
            continue
        mean = geometric_mean(shares)
        axes.barh(y, mean - 1, 0.66, left=1, **(_MORE if mean > 1 else _LESS))  # type: ignore[arg-type]
        if len(shares) > 1:
            axes.plot(shares, [y] * len(shares), **_CASE)  # type: ignore[arg-type]
        if name in ("bytes_moved", "multiplies") and (over := line.shares(name, "least")):
            axes.plot(mean / geometric_mean(over), y, **_LEAST)  # type: ignore[arg-type]
        colour = WORSE if round(mean, 2) > 1 else "#333333"
        axes.text(1, y, f"{mean:.2f}", transform=axes.get_yaxis_transform(), va="center", fontsize=7.5, color=colour)
    axes.set(title=COUNTS[name], xscale="log")
    low, high = axes.get_xlim()
    axes.set_xticks(list(_TICKS), list(_TICKS.values()))
    axes.set_xlim(min(low, 1 / 4.5), max(high, 2))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.axvline(1, color="#555555", linewidth=0.8)
