"""The tables and sentences that the terminal and the Markdown report share, as plain text."""

from collections.abc import Callable, Iterator
from statistics import geometric_mean
from typing import NamedTuple

from tilewise.benchmarks.report.analysis import Section, counted, figure, problems, sections
from tilewise.benchmarks.report.results import Key, Results, Row

NOT_TIMED = "Speed was not measured: no GPU was used."
MEASURES = {
    "time": "device time",
    "wall": "wall clock",
    "host": "host time",
    "saved": "saved for backward",
    "peak": "peak memory",
    "error": "error",
}
COUNTS = {
    "launches": "launches",
    "bytes_moved": "bytes moved",
    "multiplies": "multiplies",
    "peak": "peak memory",
    "saved": "saved for backward",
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


def prefix_of(value: float) -> tuple[str, int]:
    """The metric prefix that leaves at most three digits before the point, and what it stands for."""
    power = sum(value >= 999.5 * 1000**i for i in range(4))
    return " kMGT"[power].strip(), 1000**power


def scaled(value: float | None, unit: str = "") -> str:
    if value is None:
        return "-"
    prefix, factor = prefix_of(value)
    return f"{number(value / factor)} {prefix}{unit}".strip()


def size(value: float | None) -> str:
    return scaled(value, "B")


def error(value: float | None) -> str:
    return "-" if value is None else f"{value:.1e}" if value else "0"


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def times(ours: float | None, theirs: float | None) -> str:
    return f"{ours / theirs:.2f}x" if ours is not None and theirs else "-"


def throughput(row: Row, metric: str, ms: float | None) -> float | None:
    """TFLOP/s or GB/s."""
    amount = row.flops if metric == "flops" else row.bytes
    return amount / ms / (1e9 if metric == "flops" else 1e6) if amount and ms else None


def claim(results: Results) -> str:
    """What the run shows, in a sentence or two."""
    found = sections(results)
    ours = [row for part in found for row in part.rows if part.is_ours(row.provider) and row.status != "not run"]
    references, ours = sum(row.status == "reference" for row in ours), [r for r in ours if r.status != "reference"]
    checks = [row for row in ours if _is_check(row)]
    uncounted = sum(row.status != "ok" and not _is_check(row) for row in ours)
    right = f"Our results agree with float64 in {sum(row.status == 'ok' for row in checks)} of {len(checks)} checks."
    right = right if checks else "No result was checked."
    if results.environment.gpu is None:
        cases = {row.identity[:3] for row in ours if row.counted and row.launches is not None}
        sentences = [NOT_TIMED]
        sentences += (
            [f"The work of {counted(len(cases), 'case')} was counted, as an H100 would run it."] if cases else []
        )
        sentences += [f"Counting failed in {counted(uncounted, 'row')}."] if uncounted else []
        sentences += ["Small cases ran in Triton's interpreter."] if checks else []
        text = " ".join([*sentences, right])
    else:
        speed = "no large case was timed"
        if speeds := _speeds(found, ""):
            losses = counted(sum(len(part.losses()) for part in found), "timed comparison")
            speed = f"we run at {speeds} the speed of eager PyTorch, and lose {losses}"
        if speeds := _speeds(found, "wall"):
            losses = str(sum(len(part.losses("wall")) for part in found))
            speed += f". By the wall clock, which counts the host too, we run at {speeds}, and lose {losses}"
        text = f"On {printable(results.environment.gpu)} {speed}. {right}"
    if references:
        text += f" Left out: {counted(references, 'row')} in which the reference ran in the place of the kernels."
    if by_pytorch := sum(row.by_pytorch for row in ours):
        text += f" In {by_pytorch} of our {counted(len(ours), 'row')}, a product or convolution was PyTorch's."
    waiting = sum(row.status == "not run" for row in results.rows)
    return f"{text} The run is incomplete: {waiting} of its {len(results.rows)} rows were not run." if waiting else text


def _is_check(row: Row) -> bool:
    """A row that fails before its check has not passed it. One that is only counted has none."""
    return row.error is not None or row.status == "wrong" or (row.status != "ok" and not row.counted)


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

    if results.environment.gpu is None:
        rows = [[part.suite.name, *_counts(part), pair(part, "error", error)] for part in sections(results)]
        work = ["launches", "bytes moved", "bytes over least", "multiplies", "multiplies over least", "busy SMs"]
        return Table(["suite", "cases", *work, "peak memory", "saved for backward", "largest error"], rows, 1)
    rows = []
    for part in sections(results):
        speeds = [mean(part.headline(against, of)) for of in ("", "wall") for against in ("eager", "best")]
        shared = [pair(part, "error", error), pair(part, "peak", size), pair(part, "saved", size)]
        rows.append([part.suite.name, str(len(part.credited_keys)), *speeds, *shared])
    against = ["against eager", "against best", "wall against eager", "wall against best"]
    return Table(["suite", "cases", *against, "largest error", "peak memory", "saved for backward"], rows, 1)


def _counts(part: Section) -> list[str]:
    def mean(name: str, against: str = "eager") -> str:
        shares = part.shares(name, against).values()
        return f"{geometric_mean(shares):.2f}x" if shares else "-"

    busy = _busy(part).values()
    return [
        str(len(part.counted_keys)),
        mean("launches"),
        *(mean(name, against) for name in ("bytes_moved", "multiplies") for against in ("eager", "least")),
        percent(geometric_mean(busy) if busy else None),
        mean("peak"),
        mean("saved"),
    ]


def _busy(part: Section) -> dict[Key, float]:
    rows = {key: part.groups[key].get(part.suite.subject) for key in part.counted_keys}
    return {key: share for key, row in rows.items() if (share := figure(row, "busy_sms"))}


def summary_note(results: Results) -> str:
    if results.environment.gpu is None:
        return (
            "Each ratio is ours over eager's, or over the least that the job needs, so less is better. It is a "
            "geometric mean over the last pass of the large cases. Errors are ours / eager's."
        )
    return (
        "Speeds are geometric means over the stated number of large cases: by the suite's own clock, which is graph "
        "replay or host time, and by the wall clock. Best is the faster of eager and torch.compile with max-autotune. "
        "Pairs are ours / eager's, over each case's last pass."
    )


def goals(results: Results) -> Table:
    rows = [
        [part.suite.name, goal.text, MEASURES[goal.of], *part.judge(goal)]
        for part in sections(results)
        for goal in part.suite.goals
    ]
    return Table(["suite", "goal", "by", "verdict", "evidence"], rows, 5)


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
    rows = [[part.suite.name, *loss] for part in sections(results) for loss in _counted_losses(part)]
    return Table(["suite", "in", "worst case", "ours", "eager's", "cases lost"], rows, 3)


def _counted_losses(part: Section) -> Iterator[list[str]]:
    """A line for each count in which some case takes over 10% more than eager, or leaves over 15% of the SMs idle."""
    for name, title in (COUNTS | {"error": "error"}).items():
        show = {"launches": number, "multiplies": scaled, "error": error}.get(name, size)
        keys, margin = (part.leading, 2.0) if name == "error" else (part.counted_keys, 1.1)
        pairs = {key: pair for key in keys if (pair := part.pair(key, name))}
        if lost := [key for key, pair in pairs.items() if pair.ours > margin * pair.theirs]:
            worst = min(lost, key=lambda key: pairs[key].theirs / pairs[key].ours)
            yield [title, part.label(worst), *map(show, pairs[worst]), f"{len(lost)} of {len(pairs)}"]
    busy = _busy(part)
    if lost := [key for key, share in busy.items() if share < 0.85]:
        worst = min(lost, key=busy.__getitem__)
        yield ["busy SMs", part.label(worst), percent(busy[worst]), "-", f"{len(lost)} of {len(busy)}"]


def details(part: Section) -> Table:
    """A line a row."""
    metric, timed = part.suite.metric, part.timed
    rate = {"flops": ["TFLOP/s"], "bytes": ["GB/s"]}.get(metric, [])
    speed = "host speed" if metric == "host" else "speed"
    first = ["ms", "20th to 80th", *rate, "host us", "wall ms", f"{speed} against eager", "wall against eager"]
    if not timed:
        first = ["launches", "bytes moved", "bytes over least", "multiplies", "multiplies over least", "busy SMs"]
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
                figures = [
                    number(row.launches),
                    size(row.bytes_moved),
                    times(row.bytes_moved, row.least_bytes),
                    scaled(row.multiplies),
                    times(row.multiplies, row.least_multiplies),
                    percent(row.busy_sms),
                ]
            names = ["", "", row.provider] if i else [part.label(key), row.pass_, row.provider]
            rows.append([*names, *figures, size(row.peak_bytes), size(row.saved_bytes), error(row.error)])
    return Table(["case", "pass", "provider", *first, "peak", "saved", "error"], rows, 3)
