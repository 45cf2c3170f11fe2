"""What changed between two runs. Rows are matched by suite, case, dtype, pass and provider."""

from collections.abc import Sequence
from statistics import geometric_mean
from typing import NamedTuple

from tilewise.benchmarks.report import tables
from tilewise.benchmarks.report.analysis import sections
from tilewise.benchmarks.report.quantities import QUANTITIES
from tilewise.benchmarks.report.results import IDENTITY, BenchmarkError, Environment, Results, Row
from tilewise.benchmarks.report.text import Table, plural, times

# What is compared, and the ratio up to which it counts as the same. Less of each is better.
_MARGINS = dict(time=1.02, wall=1.1, host=1.1, launches=1, multiplies=1, moved=1, peak=1.01, saved=1, error=2)  # noqa: C408


class Pair(NamedTuple):
    before: Row
    after: Row
    is_ours: bool

    def values(self, name: str) -> tuple[float, float] | None:
        before, after = self.before.reading(name), self.after.reading(name)
        return (before.value, after.value) if before and after else None

    def ratio(self, name: str) -> float | None:
        """After over before."""
        values = self.values(name)
        return values[1] / values[0] if values and all(values) else None

    def change(self, name: str) -> int:
        """1 if it clearly rose, -1 if it clearly fell, and otherwise 0. The percentiles must not overlap either."""
        before, after = self.before.reading(name), self.after.reading(name)
        if not (before and after) or max(before.value, after.value) <= _MARGINS[name] * min(before.value, after.value):
            return 0
        return (after.low > before.high) - (after.high < before.low)


class Comparison(NamedTuple):
    before: Results
    after: Results
    pairs: list[Pair]
    names: list[str]  # of the quantities that both runs have
    unmatched: list[tuple[Row, str]]  # the rows without a pair, and why

    @property
    def ours(self) -> list[Pair]:
        return [pair for pair in self.pairs if pair.is_ours]

    @property
    def is_timed(self) -> bool:
        return "time" in self.names


def compare(before: Results, after: Results) -> Comparison:
    earlier, later = ({r.identity: r for r in run.rows if r.status != "not run"} for run in (before, after))
    ours = {row.identity for section in sections(after) for row in section.rows if section.is_ours(row.provider)}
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
    names = [name for name in _MARGINS if any(pair.values(name) for pair in pairs)]
    return Comparison(before, after, pairs, names, unmatched)


def claim(compared: Comparison) -> str:
    ours = compared.ours
    if compared.is_timed:
        moves = [pair.change("time") for pair in ours if pair.ratio("time")]
        text = f"Our speed on the device is {_speed(ours)} what it was, as a geometric mean of "
        text += f"{plural(len(moves), 'row')}: {moves.count(-1)} faster, {moves.count(1)} slower and "
        text += f"{moves.count(0)} within noise."
        text = text if moves else "None of our rows was timed in both runs."
        if (control := _speed([pair for pair in compared.pairs if pair.after.provider == "eager"])) != "-":
            text += f" Eager's, which shows how far the machine itself changed, is {control}."
    else:
        changes = [{pair.change(name) for name in compared.names} for pair in ours]
        text = "Speed was not compared: that needs two timed runs. "
        text += f"Of our {plural(len(ours), 'row')} in both, {sum(-1 in moves for moves in changes)} got better in "
        text += f"work, memory or error, and {sum(1 in moves for moves in changes)} worse."
    broken = sum(pair.before.status == "ok" != pair.after.status for pair in ours)
    mended = sum(pair.before.status != "ok" == pair.after.status for pair in ours)
    return text + f" Newly wrong or failed: {broken}." * bool(broken) + f" Newly right: {mended}." * bool(mended)


def summary(compared: Comparison) -> Table:
    """A line for each suite, with the geometric means of our values after over those before."""
    rows = []
    for suite in dict.fromkeys(pair.after.suite for pair in compared.ours):
        pairs = [pair for pair in compared.ours if pair.after.suite == suite]
        rows.append([suite, str(len(pairs)), *(times(_mean(pairs, name)) for name in compared.names)])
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
                quantity, ratio = QUANTITIES[name], values[1] / values[0] if values[0] else None
                cells = [*pair.after.identity, quantity.title, *map(quantity.with_unit, values), times(ratio)]
                found.append((1e9 if ratio is None else ratio, cells))
    found.sort(key=lambda item: -item[0])
    return Table([*IDENTITY, "what", "before", "after", "ratio"], [row for _, row in found], 6)


def goals(compared: Comparison) -> Table:
    """The goals whose verdict changed."""
    before, after = ({tuple(r[:3]): r[3:] for r in tables.goals(run).rows} for run in (compared.before, compared.after))
    keys = [key for key in after if key in before and before[key][0] != after[key][0]]
    rows = [[*key, *(": ".join(filter(None, run[key])) for run in (before, after))] for key in keys]
    return Table(["suite", "goal", "by", "before", "after"], rows, 5)


def setups(compared: Comparison) -> Table:
    """What differs in the two runs' set-ups, and so may explain a change."""

    def settings(environment: Environment) -> dict[str, str]:
        found = {"GPU": environment.gpu, "commit": environment.commit, **environment.versions, **environment.flags}
        return {name: "none" if value is None else str(value) for name, value in found.items()}

    before, after = settings(compared.before.environment), settings(compared.after.environment)
    rows = [[name, before.get(name, "-"), after.get(name, "-")] for name in before | after]
    return Table(["set-up", "before", "after"], [row for row in rows if row[1] != row[2]], 3)


def unmatched(compared: Comparison) -> Table:
    return Table([*IDENTITY, "why"], [[*row.identity, why] for row, why in compared.unmatched], 6)


def _mean(pairs: Sequence[Pair], name: str) -> float | None:
    ratios = [ratio for pair in pairs if (ratio := pair.ratio(name))]
    return geometric_mean(ratios) if ratios else None


def _speed(pairs: Sequence[Pair]) -> str:
    mean = _mean(pairs, "time")
    return times(mean and 1 / mean)
