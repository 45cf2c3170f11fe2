"""From rows to ratios, losses and the verdicts of goals. A ratio is theirs over ours, so above 1 is in our favour."""

import math
from collections.abc import Sequence
from statistics import geometric_mean
from typing import Literal, NamedTuple

from tilewise.benchmarks.declare import Measure, is_variant
from tilewise.benchmarks.report.results import Environment, GoalRecord, Key, Results, Row, SuiteRecord
from tilewise.benchmarks.report.text import plural

_MICROSECOND = {"time": 1e-3, "wall": 1e-3, "host": 1.0}  # in the unit of each clock


class Ratio(NamedTuple):
    value: float
    against: str


class Verdict(NamedTuple):
    status: Literal["met", "missed", "met on a sample", "missed on a sample", "not measured"]
    evidence: str


class Section:
    """One suite's rows, and the ratios between its providers."""

    def __init__(self, suite: SuiteRecord, rows: Sequence[Row], environment: Environment) -> None:
        self.suite, self.rows = suite, rows
        self.ceilings, self.timed = environment.ceilings, environment.gpu is not None
        self.clock: Measure = "host" if suite.metric == "host" else "time"  # what its speed is judged by
        self.groups: dict[Key, dict[str, Row]] = {}  # each pass of each case, by provider
        for row in rows:
            self.groups.setdefault(row.key, {})[row.provider] = row
        # The report leads with each case's last pass, such as forward+backward.
        self.last_passes = list({key[:2]: key for key in self.groups}.values())
        self.last_rows = [row for key in self.last_passes for row in self.groups[key].values()]
        self._has_several_dtypes = len({row.dtype for row in rows}) > 1

    @property
    def summarised(self) -> list[Key]:
        """What enters the means: the large cases' last passes. Counts fall back to the small cases."""
        rows = [row for row in self.last_rows if row.provider == self.suite.subject and row.status != "reference"]
        if self.timed:
            return [row.key for row in rows if row.large]
        rows = [row for row in rows if row.launches is not None]
        return [row.key for row in rows if row.large] or [row.key for row in rows]

    def is_ours(self, provider: str) -> bool:
        return is_variant(provider, self.suite.subject)

    def label(self, key: Key) -> str:
        return f"{key[0]}, {key[1]}" if self._has_several_dtypes else key[0]

    def row(self, key: Key, provider: str = "") -> Row | None:
        """Here and below, the default provider is the one under test."""
        return self.groups.get(key, {}).get(provider or self.suite.subject)

    def value(self, key: Key, name: str, provider: str = "") -> float | None:
        row = self.row(key, provider)
        return reading.value if row and (reading := row.reading(name)) else None

    def pairs(self, name: str, keys: Sequence[Key]) -> dict[Key, tuple[float, float]]:
        """Our value and eager's, wherever both have one."""
        found = [(key, self.value(key, name), self.value(key, name, "eager")) for key in keys]
        return {key: (ours, eager) for key, ours, eager in found if ours is not None and eager is not None}

    def shares(self, name: str) -> dict[Key, float]:
        """Ours over eager's in the summarised cases, so less is better."""
        return {key: ours / eager for key, (ours, eager) in self.pairs(name, self.summarised).items() if ours and eager}

    def ratio(self, key: Key, against: str, of: str, provider: str = "", slack_us: float = 0.0) -> Ratio | None:
        """`against` is a provider, "copy" (the measured bandwidth) or "best" (eager, if nothing was compiled)."""
        row, ours, theirs = self.row(key, provider), self.value(key, of, provider), self.value(key, of, against)
        if against == "copy":
            rate = self.ceilings.copy_gb_per_s if self.ceilings else 0.0
            theirs = row.bytes / rate / 1e6 if row and row.bytes and rate and of == "time" else None
        elif against == "best":
            theirs, compiled = self.value(key, of, "eager"), self.value(key, of, "compile")
            if theirs is None or compiled is None:
                against = "eager"
            else:
                theirs = min(theirs, compiled)
        if ours is None or theirs is None:
            return None
        if 0 <= ours - theirs <= slack_us * _MICROSECOND.get(of, 0.0):
            return Ratio(1.0, against)
        least = 1.0 if of in ("saved", "peak") else 1e-17  # so that 0 bytes, or no error, can be divided by
        return Ratio(max(theirs, least) / max(ours, least), against)

    def speedups(self, against: str, clock: str) -> list[float]:
        """Our speed-up in each summarised case that has this baseline."""
        ratios = [self.ratio(key, against, clock) for key in self.summarised]
        return [ratio.value for ratio in ratios if ratio and ratio.against == against]

    def losses(self, clock: str) -> list[tuple[Key, Ratio]]:
        """The passes in which a competitor with eager's precision is faster than we are, the worst first."""
        found = []
        for key, group in self.groups.items():
            rivals = [name for name, row in group.items() if not self.is_ours(name) and row.comparable]
            ratios = [ratio for name in rivals if (ratio := self.ratio(key, name, clock))]
            if ratios and min(ratios).value < 1:
                found.append((key, min(ratios)))
        return sorted(found, key=lambda loss: loss[1])

    def judge(self, goal: GoalRecord) -> Verdict:
        if goal.of in _MICROSECOND and not self.timed:
            return Verdict("not measured", "")
        keys = [(case, dtype, pass_) for case, dtype, pass_ in goal.keys]
        ours = [row for key in keys if (row := self.row(key, goal.provider))]
        if broken := sum(row.is_broken for row in ours):
            return Verdict("missed", f"wrong or failed in {plural(broken, 'case')}")
        if goal.of == "time":  # what launches nothing has no device time to compare
            idle = {r.key for r in self.rows if r.timing == "empty" and r.provider in (goal.provider, goal.against)}
            keys = [key for key in keys if key not in idle]
        ratios = [r for key in keys if (r := self.ratio(key, goal.against, goal.of, goal.provider, goal.slack_us))]
        if not ratios:
            return Verdict("not measured", "")
        combine = min if goal.each else geometric_mean
        by_baseline = {r.against: [other.value for other in ratios if other.against == r.against] for r in ratios}
        evidence = "; ".join(
            f"{'at worst ' * goal.each}{_phrase(combine(values), against, goal.of)} in {plural(len(values), 'case')}"
            for against, values in sorted(by_baseline.items())
        )
        if by_pytorch := sum(row.by_pytorch for row in ours):
            evidence += f" ({by_pytorch} with PyTorch's product or convolution)"
        # A mean that mixes baselines flatters us, so the cases that have the real one must pass alone too.
        value = min(combine([r.value for r in ratios]), combine(by_baseline.get(goal.against, [math.inf])))
        is_met = value >= goal.at_least * (1 - 1e-9)
        could_change = is_met or not goal.each  # whether more cases could overturn the verdict
        if len(ratios) < len(keys) and could_change:
            return Verdict("not measured", f"{evidence}, of {len(keys)}")
        if is_met and goal.against not in by_baseline:
            return Verdict("not measured", f"{evidence}; nothing was compiled")
        if goal.left_out and could_change:
            evidence = f"{evidence}, of {len(goal.keys) + goal.left_out}"
            return Verdict("met on a sample" if is_met else "missed on a sample", evidence)
        return Verdict("met" if is_met else "missed", evidence)


def sections(results: Results) -> list[Section]:
    rows = [[row for row in results.rows if row.suite == suite.name] for suite in results.suites]
    return [Section(suite, its, results.environment) for suite, its in zip(results.suites, rows, strict=True) if its]


def whole_models(results: Results) -> Section | None:
    """The suite that a report leads with, if the run has measured any of it."""
    return next((found for found in sections(results) if found.suite.name == "models" and found.summarised), None)


def problems(results: Results) -> list[Row]:
    return [row for row in results.rows if row.status not in ("ok", "not run")]


def _phrase(value: float, against: str, of: str) -> str:
    if against == "copy":
        return f"{value:.0%} of copy bandwidth"
    if of in _MICROSECOND:
        return f"{value:.2f}x {against}"
    return f"{1 / value:.3g} of {against}'s {'error' if of == 'error' else f'{of} bytes'}"
