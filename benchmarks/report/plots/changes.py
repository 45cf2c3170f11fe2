"""What changed between two runs."""

import math

from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from tilewise.benchmarks.report.comparison import Comparison, Pair
from tilewise.benchmarks.report.plots.looks import OURS, WORSE
from tilewise.benchmarks.report.plots.style import Plot, frame, legend, note, short, styled
from tilewise.benchmarks.report.quantities import QUANTITIES

_COLOURS = {"better": OURS.colour, "within noise": "#cccccc", "worse": WORSE}


@styled
def changes(compared: Comparison, most: int = 40) -> Plot | None:
    """Our rows after over before, with a panel for device time and for each other quantity that changed."""
    ours = compared.ours
    names = [name for name in compared.names if any(pair.change(name) for pair in ours) or name == "time"]

    def importance(pair: Pair) -> float:
        return max(abs(math.log(pair.ratio(name) or 1)) * (0.1 + abs(pair.change(name))) for name in names)

    moved = [pair for pair in ours if any(pair.change(name) or pair.ratio("time") for name in names)]
    largest = {id(pair) for pair in sorted(moved, key=importance)[-most:]}
    if not (pairs := [pair for pair in moved if id(pair) in largest]):
        return None
    title = "After over before: less is better" + f" (the {most} largest of {len(moved)})" * (len(moved) > most)
    cards = " to ".join(dict.fromkeys(run.environment.gpu or "no GPU" for run in compared[:2]))
    drawn, panels = frame(title, cards if compared.is_timed else None, len(names), 0.32 * len(pairs) + 0.3)
    labels = [
        f"{short(f'{row.suite}: {row.case}', 64)}\n{row.dtype}, {row.pass_}, {short(row.provider, 20)}"
        for row in (pair.after for pair in pairs)
    ]
    panels[0].set_yticks(range(len(pairs)), labels, fontsize=7)
    panels[0].set_ylim(len(pairs) - 0.5, -0.5)
    for axes, name in zip(panels, names, strict=True):
        ratios = [pair.ratio(name) or 1.0 for pair in pairs]
        fills = [list(_COLOURS.values())[1 + pair.change(name)] for pair in pairs]
        axes.barh(range(len(pairs)), [ratio - 1 for ratio in ratios], 0.6, left=1, color=fills)
        for y, (pair, ratio) in enumerate(zip(pairs, ratios, strict=True)):
            if pair.change(name) and (values := pair.values(name)):
                text = f"{ratio:.2f}x" if all(values) else " to ".join(map(QUANTITIES[name].show, values))
                note(axes, text, max(ratio, 1), y)
        low, high = min(*ratios, 0.9), max(*ratios, 1.1)
        axes.set(title=QUANTITIES[name].title, xlim=(low - 0.05 * (high - low), high + 0.1 * len(names) * (high - low)))
        axes.xaxis.set_major_locator(MaxNLocator(max(8 // len(names), 2)))
        axes.axvline(1, color="#555555", linewidth=1)
    legend(drawn, {name: Patch(color=colour) for name, colour in _COLOURS.items()})
    return drawn
