"""What changed between two runs. Rows are matched by suite, case, dtype, pass and provider."""

from collections.abc import Callable, Sequence
from statistics import geometric_mean
from typing import NamedTuple

from tilewise.benchmarks.report import tables
from tilewise.benchmarks.report.analysis import counted, figure, sections
from tilewise.benchmarks.report.results import BenchmarkError, Environment, Results, Row
from tilewise.benchmarks.report.tables import Table


class Quantity(NamedTuple):
    """Less of each is better."""

    title: str
    show: Callable[[float], str]
    margin: float = 1.0  # the ratio up to which it counts as the same
    percentiles: tuple[str, str] | None = None  # the two runs' must not overlap either


QUANTITIES = {
    "median_ms": Quantity("device time", lambda ms: f"{tables.number(ms)} ms", 1.02, ("p20_ms", "p80_ms")),
    "wall_ms": Quantity("wall clock", lambda ms: f"{tables.number(ms)} ms", 1.1, ("wall_p20_ms", "wall_p80_ms")),
    "host_us": Quantity("host time", lambda us: f"{tables.number(us)} us", 1.1, ("host_p20_us", "host_p80_us")),
    "launches": Quantity("launches", tables.number),
    "multiplies": Quantity("multiplies", tables.scaled),
    "bytes_moved": Quantity("bytes moved", tables.size),
    "peak_bytes": Quantity("peak memory", tables.size, 1.01),
    "saved_bytes": Quantity("saved for backward", tables.size),
    "error": Quantity("error", tables.error, 2.0),
}


class Pair(NamedTuple):
    before: Row
    after: Row
    is_ours: bool

    def values(self, name: str) -> tuple[float, float] | None:
        before, after = figure(self.before, name), figure(self.after, name)
        return None if before is None or after is None else (before, after)

    def ratio(self, name: str) -> float | None:
        """After over before."""
        values = self.values(name)
        return values[1] / values[0] if values and all(values) else None

    def change(self, name: str) -> int:
        """1 if it clearly rose, -1 if it clearly fell, and otherwise 0."""
        if (values := self.values(name)) is None or max(values) <= QUANTITIES[name].margin * min(values):
            return 0
        rose = values[1] > values[0]
        if percentiles := QUANTITIES[name].percentiles:
            less, more = (self.before, self.after) if rose else (self.after, self.before)
            if (figure(less, percentiles[1]) or min(values)) >= (figure(more, percentiles[0]) or max(values)):
                return 0
        return 1 if rose else -1


class Comparison(NamedTuple):
    before: Results
    after: Results
    pairs: list[Pair]
    names: list[str]  # of the quantities that both runs have
    unmatched: list[tuple[Row, str]]  # and why

    @property
    def ours(self) -> list[Pair]:
        return [pair for pair in self.pairs if pair.is_ours]

    @property
    def is_timed(self) -> bool:
        return "median_ms" in self.names


def compare(before: Results, after: Results) -> Comparison:
    earlier, later = ({r.identity: r for r in run.rows if r.status != "not run"} for run in (before, after))
    ours = {row.identity for part in sections(after) for row in part.rows if part.is_ours(row.provider)}
    pairs, unmatched = [], [(row, "only before") for key, row in earlier.items() if key not in later]
    for key, row in later.items():
        if key not in earlier:
            unmatched.append((row, "only after"))
        elif "reference" in (earlier[key].status, row.status):
            unmatched.append((row, f"its status was {earlier[key].status}, and is {row.status}"))
        elif earlier[key].parameters != row.parameters:
            unmatched.append((row, "its parameters differ"))
        else:
            pairs.append(Pair(earlier[key], row, key in ours))
    if not pairs:
        sets = [run.environment.flags.get("cases") for run in (before, after)]
        reason = f": one ran the {sets[0]} cases, and the other the {sets[1]} ones" if sets[0] != sets[1] else ""
        raise BenchmarkError(f"the two runs have no measured row in common{reason}")
    names = [name for name in QUANTITIES if any(pair.values(name) for pair in pairs)]
    return Comparison(before, after, pairs, names, unmatched)


def claim(compared: Comparison) -> str:
    ours = compared.ours
    if compared.is_timed:
        moves = [pair.change("median_ms") for pair in ours if pair.ratio("median_ms")]
        text = f"Our speed on the device is {_speed(ours)} what it was, as a geometric mean of "
        text += f"{counted(len(moves), 'row')}: {moves.count(-1)} faster, {moves.count(1)} slower and "
        text += f"{moves.count(0)} within noise."
        text = text if moves else "None of our rows was timed in both runs."
        if (control := _speed([pair for pair in compared.pairs if pair.after.provider == "eager"])) != "-":
            text += f" Eager's, which shows how far the machine itself changed, is {control}."
    else:
        changes = [{pair.change(name) for name in compared.names} for pair in ours]
        text = "Speed was not compared: that needs two timed runs. "
        text += f"Of our {counted(len(ours), 'row')} in both, {sum(-1 in moves for moves in changes)} got better in "
        text += f"work, memory or error, and {sum(1 in moves for moves in changes)} worse."
    broken = sum(pair.before.status == "ok" != pair.after.status for pair in ours)
    mended = sum(pair.before.status != "ok" == pair.after.status for pair in ours)
    return text + f" Newly wrong or failed: {broken}." * bool(broken) + f" Newly right: {mended}." * bool(mended)


def summary(compared: Comparison) -> Table:
    """A line a suite: our figures after, over those before."""
    rows = []
    for suite in dict.fromkeys(pair.after.suite for pair in compared.ours):
        pairs = [pair for pair in compared.ours if pair.after.suite == suite]
        means = [_mean(pairs, name) for name in compared.names]
        rows.append([suite, str(len(pairs)), *("-" if mean is None else f"{mean:.2f}x" for mean in means)])
    return Table(["suite", "rows", *(QUANTITIES[name].title for name in compared.names)], rows, 1)


def changes(compared: Comparison) -> Table:
    """Every change of ours beyond noise, and every change of status. The worst come first."""
    found = []
    for pair in compared.pairs:
        if pair.before.status != pair.after.status:
            rank = float("inf") if pair.after.status != "ok" else -1.0
            found.append((rank, [*pair.after.identity, "status", pair.before.status, pair.after.status, "-"]))
        for name in compared.names:
            if pair.is_ours and pair.change(name) and (values := pair.values(name)):
                title, show = QUANTITIES[name][:2]
                ratio = values[1] / values[0] if values[0] else 1e9
                found.append(
                    (ratio, [*pair.after.identity, title, *map(show, values), f"{ratio:.2f}x" if values[0] else "-"])
                )
    headings = ["suite", "case", "dtype", "pass", "provider", "what", "before", "after", "ratio"]
    return Table(headings, [row for _, row in sorted(found, key=lambda item: -item[0])], 6)


def goals(compared: Comparison) -> Table:
    """Those whose verdict changed."""
    before, after = ({tuple(r[:3]): r[3:] for r in tables.goals(run).rows} for run in compared[:2])
    keys = [key for key in after if key in before and before[key][0] != after[key][0]]
    rows = [[*key, *(": ".join(filter(None, run[key])) for run in (before, after))] for key in keys]
    return Table(["suite", "goal", "by", "before", "after"], rows, 5)


def setups(compared: Comparison) -> Table:
    """What differs, and may explain a change."""

    def facts(environment: Environment) -> dict[str, str]:
        found = {"GPU": environment.gpu, "commit": environment.commit, **environment.versions, **environment.flags}
        return {name: "none" if value is None else str(value) for name, value in found.items()}

    before, after = facts(compared.before.environment), facts(compared.after.environment)
    rows = [[name, before.get(name, "-"), after.get(name, "-")] for name in before | after]
    return Table(["set-up", "before", "after"], [row for row in rows if row[1] != row[2]], 3)


def unmatched(compared: Comparison) -> Table:
    rows = [[*row.identity, why] for row, why in compared.unmatched]
    return Table(["suite", "case", "dtype", "pass", "provider", "why"], rows, 6)


def _mean(pairs: Sequence[Pair], name: str) -> float | None:
    ratios = [ratio for pair in pairs if (ratio := pair.ratio(name))]
    return geometric_mean(ratios) if ratios else None


def _speed(pairs: Sequence[Pair]) -> str:
    mean = _mean(pairs, "median_ms")
    return "-" if mean is None else f"{1 / mean:.2f}x"
