"""How providers are told apart: by colour, and for print in greyscale by marker, dashes and hatching too."""

import colorsys
import itertools
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

from matplotlib.colors import to_hex

from tilewise.benchmarks.report.results import Results


class Look(NamedTuple):
    colour: str
    marker: str
    dashes: tuple[float, ...]  # on and off, in line widths
    hatch: str

    @property
    def line(self) -> dict[str, Any]:
        """Keywords for `plot`. Only our own markers are filled, so that equal points still show."""
        fill = self.colour if self == OURS else "none"
        size = 3 if self == OURS else 5
        return {"color": self.colour, "marker": self.marker, "dashes": self.dashes, "mfc": fill, "markersize": size}

    @property
    def bar(self) -> dict[str, Any]:
        """Keywords for `barh`."""
        return {"facecolor": self.colour, "hatch": self.hatch, "edgecolor": "white", "linewidth": 0}


OURS = Look("#08519c", "o", (), "")
EAGER = Look("#999999", "s", (4, 2), "")
COMPILE = Look("#e69f00", "^", (1, 1.5), "//////")
WORSE = "#d55e00"

# From the palettes of Okabe and Ito and of Paul Tol, for colour-blind readers.
_COLOURS = ("#009e73", "#cc79a7", WORSE, "#56b4e9", "#882255", "#999933", "#7b5fc9", "#222222")
_MARKERS = "Dv+<xph>1"
_DASHES = [(6, 1.5, 1, 1.5), (2, 1), (8, 2), (3, 1, 1, 1, 1, 1), (1, 3), (6, 1, 3, 1), (3, 3), (9, 1, 1, 1)]
_HATCHES = ("\\" * 6, "xxxxx", ".....", "||||||", "++++", "ooo", "-----", "\\" * 3)


def looks_of(results: Results, more: Iterable[str] = ()) -> dict[str, Look]:
    """A look for each provider of the run, and each name in `more`. No two are alike.

    A name picks its place in the palette, so it keeps its look from run to run unless another has taken that.
    """
    looks = {results.suites[0].subject: OURS, "eager": EAGER, "compile": COMPILE}
    taken: set[int] = set()
    for name in dict.fromkeys([*(row.provider for row in results.rows), *more]):
        if name not in looks:
            first = zlib.crc32(name.encode(errors="replace"))
            palette = ((first + step) % len(_COLOURS) for step in range(len(_COLOURS)))
            place = next(place for place in itertools.chain(palette, [len(taken)]) if place not in taken)
            looks[name] = _look_at(place)
            taken.add(place)
    return looks


def _look_at(place: int) -> Look:
    """Past the palette's end, hues go round by the golden ratio, which keeps them apart."""
    turn, i = divmod(place, len(_COLOURS))
    colour = to_hex(colorsys.hsv_to_rgb(0.618 * place % 1, 0.9, 0.75)) if turn else _COLOURS[i]
    return Look(colour, _MARKERS[place % len(_MARKERS)], _DASHES[i], _HATCHES[(i + 3 * turn) % len(_HATCHES)])
