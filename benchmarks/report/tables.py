"""The tables and sentences that the terminal and the Markdown report share, as plain text."""

from collections.abc import Callable
from statistics import geometric_mean
from typing import NamedTuple

from tilewise.benchmarks.report.analysis import Section, counted, figure, problems, sections
from tilewise.benchmarks.report.results import Results, Row

NOT_TIMED = "Speed was not measured: no GPU was used."
MEASURES = {
    "time": "device time",
    "wall": "wall clock",
    "host": "host time",
    "saved": "saved for backward",
    "peak": "peak memory",
    "error": "error",
}


class Table(NamedTuple):
    headings: list[str]
    rows: list[list[str]]
    text_columns: int  # these come first and align left, and the figures after them right


def printable(text: str) -> str:
    """One line, without control characters."""
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())


def number(value: float | None) -> str:
    """Three digits, without an exponent."""
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 999.5 else f"{value:.3g}" if value >= 1e-4 or not value else f"{value:.6f}"


def scaled(value: float | None, unit: str = "") -> str:
    if value is None:
        return "-"
    power = min(sum(value >= 999.5 * 1000**i for i in range(4)), 4)
    return f"{number(value / 1000**power)} {' kMGT'[power].strip()}{unit}".strip()


def size(value: float | None) -> str:
    return scaled(value, "B")


def error(value: float | None) -> str:
    return "-" if value is None else f"{value:.1e}" if value else "0"


def throughput(row: Row, metric: str, ms: float | None) -> float | None:
    """TFLOP/s or GB/s."""
    amount = row.flops if metric == "flops" else row.bytes
    return amount / ms / (1e9 if metric == "flops" else 1e6) if amount and ms else None


def claim(results: Results) -> str:
    """What the run shows, in a sentence or two."""
    found = sections(results)
    ours = [row for part in found for row in part.rows if part.is_ours(row.provider) and row.status != "not run"]
    right = f"Our results agree with float64 in {sum(row.status == 'ok' for row in ours)} of {len(ours)} checks."
    if results.environment.gpu is None:
        text = f"{NOT_TIMED} Small cases ran in Triton's interpreter. {right}"
    else:
        speed = "no large case was timed"
        if speeds := _speeds(found, ""):
            losses = counted(sum(len(part.losses()) for part in found), "timed comparison")
            speed = f"we run at {speeds} the speed of eager PyTorch, and lose {losses}"
        if speeds := _speeds(found, "wall"):
            losses = str(sum(len(part.losses("wall")) for part in found))
            speed += f". By the wall clock, which counts the host too, we run at {speeds}, and lose {losses}"
        text = f"On {printable(results.environment.gpu)} {speed}. {right}"
    waiting = sum(row.status == "not run" for row in results.rows)
    return f"{text} The run is incomplete: {waiting} of its {len(results.rows)} rows were not run." if waiting else text


def _speeds(parts: list[Section], of: str) -> str:
    """Over eager's, from the slowest suite to the fastest."""
    means = sorted(
        (geometric_mean(ratios), part.suite.name) for part in parts if (ratios := part.headline("eager", of))
    )
    return " to ".join(dict.fromkeys(f"{mean:.2f}x ({name})" for mean, name in means[:1] + means[-1:]))


def summary(results: Results) -> Table:
    """A line a suite."""

    def mean(ratios: list[float]) -> str:
        return f"{geometric_mean(ratios):.2f}x in {len(ratios)}" if ratios else "-"

    def pair(part: Section, name: str, show: Callable[[float], str]) -> str:
        return " / ".join(map(show, total)) if (total := part.total(name)) else "-"

    timed = results.environment.gpu is not None
    rows = []
    for part in sections(results):
        speeds = [mean(part.headline(against, of)) for of in ("", "wall") for against in ("eager", "best")]
        work = [pair(part, "launches", number), pair(part, "multiplies", scaled)]
        shared = [pair(part, "error", error), pair(part, "peak", size), pair(part, "saved", size)]
        rows.append([part.suite.name, str(len(part.leading)), *(speeds if timed else work), *shared])
    first = (
        ["against eager", "against best", "wall against eager", "wall against best"]
        if timed
        else ["launches", "multiplies"]
    )
    return Table(["suite", "cases", *first, "largest error", "peak memory", "saved for backward"], rows, 1)


def summary_note(results: Results) -> str:
    speeds = (
        "Speeds are geometric means over the stated number of large cases: by the suite's own clock, which is graph "
        "replay or host time, and by the wall clock. Best is the faster of eager and torch.compile with max-autotune. "
    )
    return speeds * (results.environment.gpu is not None) + "Pairs are ours / eager's, over each case's last pass."


def goals(results: Results) -> Table:
    rows = [
        [part.suite.name, goal.text, MEASURES[goal.of], *part.judge(goal)]
        for part in sections(results)
        for goal in part.suite.goals
    ]
    evidence = "evidence" if results.environment.gpu else "on the small cases"
    return Table(["suite", "goal", "by", "verdict", evidence], rows, 5)


def failures(results: Results) -> Table:
    """And the rows that passed with a reservation."""
    rows = [[*row.identity, row.status, row.message] for row in problems(results)]
    rows += [[*row.identity, row.status, row.message] for row in results.rows if row.status == "ok" and row.message]
    return Table(["suite", "case", "dtype", "pass", "provider", "status", "why"], rows, 7)


def losses(results: Results) -> Table:
    """With a GPU, where we are slower. Without one, where we take clearly more of something than eager does."""
    if results.environment.gpu is not None:
        rows = [
            [part.suite.name, part.label(key), key[2], MEASURES[of], ratio.against, f"{ratio.value:.2f}x"]
            for part in sections(results)
            for of in (part.speed, "wall")
            for key, ratio in part.losses(of)
        ]
        return Table(["suite", "case", "pass", "by", "to", "our speed"], rows, 5)
    rows = []
    for part in sections(results):
        for key in part.leading:
            worse = []
            for name, margin, show in _COSTS:
                ours, eager = (figure(part.groups[key].get(p), name) for p in (part.suite.subject, "eager"))
                if ours is not None and eager is not None and ours > margin * eager:
                    worse.append(f"{name} {show(ours)} against {show(eager)}")
            rows += [[part.suite.name, part.label(key), key[2], "; ".join(worse)]] * bool(worse)
    return Table(["suite", "case", "pass", "more than eager"], rows, 4)


_COSTS = (
    ("launches", 1.0, number),
    ("peak", 1.1, size),
    ("saved", 1.1, size),
    ("error", 2.0, error),
)


def details(part: Section) -> Table:
    """A line a row."""
    metric, timed = part.suite.metric, part.timed
    rate = {"flops": ["TFLOP/s"], "bytes": ["GB/s"]}.get(metric, [])
    speed = "host speed" if metric == "host" else "speed"
    first = ["ms", "20th to 80th", *rate, "host us", "wall ms", f"{speed} against eager", "wall against eager"]
    first = first if timed else ["launches", "multiplies", "bytes moved"]
    rows = []
    for key, group in part.groups.items():
        for i, row in enumerate(group.values()):
            if row.status != "ok":
                figures = [row.status, *[""] * (len(first) - 1)]
            elif timed:
                ratios = [part.ratio(key, "eager", of, row.provider) for of in (part.speed, "wall")]
                figures = [
                    "no launch"
                    if row.timing == "empty"
                    else number(row.median_ms) + " (events)" * (row.timing == "events"),
                    f"{number(row.p20_ms)} to {number(row.p80_ms)}" if row.median_ms else "-",
                    *(number(throughput(row, metric, row.median_ms)) for _ in rate),
                    number(row.host_us),
                    number(row.wall_ms),
                    *(f"{ratio.value:.2f}x" if ratio else "-" for ratio in ratios),
                ]
            else:
                figures = [number(row.launches), scaled(row.multiplies), size(row.bytes_moved)]
            names = ["", "", row.provider] if i else [part.label(key), row.pass_, row.provider]
            rows.append([*names, *figures, size(row.peak_bytes), size(row.saved_bytes), error(row.error)])
    return Table(["case", "pass", "provider", *first, "peak", "saved", "error"], rows, 3)
