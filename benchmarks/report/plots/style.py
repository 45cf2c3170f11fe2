"""What all plots share: their settings, frame, labels and legend, and how they are saved."""

import io
import math
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib import rc_context
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tilewise.benchmarks.report.text import NOT_TIMED, printable

COLUMN, PAGE, SCREEN = 3.3, 6.9, 9.0  # inches: one column of a two-column paper, both, and a report's pictures
RULE: dict[str, Any] = {"color": "#555555", "linestyle": "--", "linewidth": 0.8, "zorder": 0.8}  # a ceiling, or parity

_SETTINGS: Any = {
    "text.parse_math": False,  # a name may hold dollar signs
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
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
        """For a screen."""
        file = io.BytesIO()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # the page has the same names as text
            self.savefig(file, format="png", dpi=120, metadata={"Software": "tilewise"})
        return file.getvalue()

    _repr_png_ = png


def frame(title: str, gpu: str | None, columns: int, height: float, lines: int = 1) -> tuple[Plot, list[Axes]]:
    """A report's picture, with panels that share their rows. `height` is theirs, in inches."""
    drawn = Plot(figsize=(SCREEN, height + 1.4), layout="constrained")
    drawn.suptitle(f"{title}\n{short(gpu or NOT_TIMED, 90)}", x=0.01, ha="left", fontsize=9)
    panels = list(drawn.subplots(lines, columns, sharey=True, squeeze=False).flat)
    for axes in panels:
        axes.grid(axis="x")
    return drawn, panels


def columns_for(panels: int) -> int:
    return 2 if panels == 4 else min(panels, 3)


def name_rows(axes: Axes, names: Sequence[str], width: int = 38) -> None:
    """From the top down, each in about two lines of `width` letters at most."""
    axes.set_yticks(range(len(names)), [textwrap.fill(short(name, 2 * width - 6), width) for name in names])
    axes.set_ylim(len(names) - 0.5, -0.5)


def note(axes: Axes, text: str, x: float, y: float, colour: str = "#333333") -> None:
    """Just right of a point."""
    added = axes.annotate(text, (x, y), (3, 0), textcoords="offset points", va="center", fontsize=7, color=colour)
    added.set(in_layout=False, bbox={"facecolor": "white", "edgecolor": "none", "pad": 0})


def legend(drawn: Figure, handles: Mapping[str, Artist]) -> None:
    """Below the panels, in as many columns as fit."""
    # The space keeps a name that starts with an underscore, which matplotlib would take for a hidden one.
    names = [f" {short(name, 44)}" for name in handles]
    inches = 0.5 + 0.058 * max(map(len, names))
    columns = max(int(drawn.get_figwidth() / inches), 1)
    drawn.legend(list(handles.values()), names, loc="outside lower center", ncols=columns)
    drawn.set_figheight(drawn.get_figheight() + 0.17 * (math.ceil(len(names) / columns) - 1))


def short(text: str, width: int) -> str:
    """One line. The middle gives way, since names that begin alike differ at their ends."""
    text, half = printable(text), (width - 3) // 2
    return text if len(text) <= width else f"{text[:half]}...{text[-half:]}"
