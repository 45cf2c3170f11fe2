"""What all plots share: their settings, grid, caption, legend, labels and ticks."""

import io
import math
import textwrap
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from matplotlib import rc_context
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from tilewise.benchmarks.report.text import printable

COLUMN, PAGE, SCREEN = 3.3, 6.9, 9.0  # inches: one column of a two-column paper, both, and a report's pictures
LETTERS_PER_INCH = 16  # of 8-point text
RULE: dict[str, Any] = {"color": "#555555", "linestyle": "--", "linewidth": 0.8, "zorder": 0.8}  # a ceiling, or parity

_SETTINGS: Any = {
    "text.parse_math": False,  # a name may hold dollar signs
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "figure.constrained_layout.use": True,
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e4e4e4",
    "lines.linewidth": 1.2,
    "hatch.linewidth": 0.6,
    "legend.frameon": False,
    "legend.handlelength": 2.6,
    "legend.columnspacing": 1.2,
    "ytick.major.size": 0,
    "savefig.dpi": 300,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "svg.hashsalt": "tilewise",  # the same bytes each time
}
styled = rc_context(_SETTINGS)  # decorates a function that draws


class Plot(Figure):
    """A Figure that keeps its settings when it is saved, and that a notebook shows without pyplot."""

    @styled
    def savefig(self, *args: Any, **kwargs: Any) -> None:
        super().savefig(*args, **kwargs)

    def png(self) -> bytes:
        """At a screen's resolution, and with our name in its metadata."""
        file = io.BytesIO()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # the page has the same names as text
            self.savefig(file, format="png", dpi=120, metadata={"Software": "tilewise"})
        return file.getvalue()

    _repr_png_ = png

    def add_panels(self, count: int, columns: int, sharey: Any) -> list[Axes]:
        """A grid of `count` panels, whose last line may be short."""
        grid = list(self.subplots(math.ceil(count / columns), columns, sharey=sharey, squeeze=False).flat)
        for axes in grid[count:]:
            axes.remove()
        return grid[:count]

    def add_legend(self, handles: Mapping[str, Artist]) -> list[Text]:
        """Below the panels, in as many columns as fit. Returns its texts."""
        # The space keeps a name that starts with an underscore, which matplotlib would take for a hidden one.
        names = [f" {short(name, 44)}" for name in handles]
        inches = 0.5 + 0.058 * max(map(len, names))
        columns = max(int(self.get_figwidth() / inches), 1)
        self.set_figheight(self.get_figheight() + 0.17 * (math.ceil(len(names) / columns) - 1))
        return self.legend(list(handles.values()), names, loc="outside lower center", ncols=columns).texts

    def add_caption(self, text: str) -> None:
        """Above the panels. It says what was measured and on what, since a picture travels without its page."""
        size = 7 if self.get_figwidth() <= PAGE else 9  # in points: for a paper, or for a screen
        if lines := textwrap.wrap(text, int(7 / size * (LETTERS_PER_INCH + 2) * self.get_figwidth())):
            self.suptitle("\n".join(lines), x=0.01, ha="left", fontsize=size, color="#444444")
            self.set_figheight(self.get_figheight() + 0.12 * len(lines))


def columns_for(panels: int) -> int:
    return 2 if panels == 4 else min(panels, 3)


def name_rows(axes: Axes, names: Sequence[str], letters: int) -> None:
    """Labels horizontal bars from the top down, each in about two lines of at most this many letters."""
    width = min(letters, 38)
    axes.set_yticks(range(len(names)), [textwrap.fill(short(name, 2 * width - 6), width) for name in names])
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.grid(axis="x")


def note(axes: Axes, text: str, x: float, y: float, colour: str = "#333333") -> None:
    """Writes `text` just right of a point."""
    added = axes.annotate(text, (x, y), (3, 0), textcoords="offset points", va="center", fontsize=7, color=colour)
    added.set(in_layout=False, bbox={"facecolor": "white", "edgecolor": "none", "pad": 0})


def set_ticks(axis: Axis, show: Callable[[float], str], values: Sequence[float], count: int) -> None:
    """About `count` round ticks, for an axis whose scale is set. Whole numbers get no fractions."""
    if axis.get_scale() == "log":
        is_wide = max(values) > 100 * min(values)
        axis.set_major_locator(LogLocator(subs=(1,) if is_wide else (1, 2, 5), numticks=2 * count))
    else:
        is_whole = all(type(value) is int for value in values)
        axis.set_major_locator(MaxNLocator(count, steps=[1, 2, 5, 10], integer=is_whole))
    axis.set(major_formatter=FuncFormatter(lambda value, _: show(value)), minor_locator=NullLocator())


def short(text: str, width: int) -> str:
    """One line of at most `width` letters. The middle is cut, since names that begin alike differ at their ends."""
    text, half = printable(text), (width - 3) // 2
    return text if len(text) <= width else f"{text[:half]}...{text[-half:]}"
