"""From rows to statements: ratios, goals and losses. A ratio is theirs over ours, so above 1 is in our favour."""

from collections.abc import Sequence
from statistics import geometric_mean
from typing import Literal, NamedTuple

from tilewise.benchmarks.declare import Measure, is_variant
from tilewise.benchmarks.report.results import Environment, GoalRecord, Key, Results, Row, SuiteRecord

_FIELDS = {
    "time": "median_ms",
    "wall": "wall_ms",
    "host": "host_us",
    "saved": "saved_bytes",
    "peak": "peak_bytes",
    "error": "error",
}
_LEAST = {"bytes_moved": "least_bytes", "multiplies": "least_multiplies"}
_IN_A_MICROSECOND = {"time": 1e-3, "wall": 1e-3, "host": 1.0}

Providers = dict[str, Row]


class Ratio(NamedTuple):
    value: float
    against: str


class Counts(NamedTuple):
    ours: float
    theirs: float


class Verdict(NamedTuple):
    status: Literal["met", "missed", "met on a sample", "missed on a sample", "not measured"]
    evidence: str


def figure(row: Row | None, name: str) -> float | None:
    """A field of a row, or what a goal calls it. A wrong result has no figures that count."""
    return getattr(row, _FIELDS.get(name, name)) if row is not None and row.status == "ok" else None


class Section:
    """One suite's rows."""

    def __init__(self, suite: SuiteRecord, rows: Sequence[Row], environment: Environment) -> None:
        self.suite, self.rows = suite, rows
        self.ceilings, self.timed = environment.ceilings, environment.gpu is not None
        self.groups: dict[Key, Providers] = {}
        for row in rows:
            self.groups.setdefault(row.key, {})[row.provider] = row
        self.providers = list(dict.fromkeys(row.provider for row in rows))
        self.passes = list(dict.fromkeys(row.pass_ for row in rows))
        self.speed: Measure = "host" if suite.metric == "host" else "time"
        self.has_wall = any(row.wall_ms for row in rows)  # files of format 1 have none
        self._several_dtypes = len({row.dtype for row in rows}) > 1

    @property
    def leading(self) -> list[Key]:
        """Each case's last pass."""
        return list({key[:2]: key for key in self.groups}.values())

    @property
    def credited_keys(self) -> list[Key]:
        """Those of `leading` in which no reference stood in for the provider under test."""
        left_out = {row.key for row in self.rows if row.provider == self.suite.subject and row.status == "reference"}
        return [key for key in self.leading if key not in left_out]

    def label(self, key: Key) -> str:
        return f"{key[0]}, {key[1]}" if self._several_dtypes else key[0]

    def ratio(self, key: Key, against: str, of: str, provider: str = "", slack_us: float = 0.0) -> Ratio | None:
        """Against "best" is labelled "eager" where nothing was compiled."""
        group = self.groups.get(key, {})
        row = group.get(provider or self.suite.subject)
        ours = figure(row, of)
        if row is None or ours is None:
            return None
        if against == "copy":
            rate = self.ceilings.copy_gb_per_s if self.ceilings else 0.0
            theirs = row.bytes / rate / 1e6 if row.bytes and rate and of == "time" else None
        elif against == "best":
            eager, compiled = figure(group.get("eager"), of), figure(group.get("compile"), of)
            theirs, against = eager, "eager"
            if eager is not None and compiled is not None:
                theirs, against = min(eager, compiled), "best"
        else:
            theirs = figure(group.get(against), of)
        if theirs is None:
            return None
        if 0 <= ours - theirs <= slack_us * _IN_A_MICROSECOND.get(of, 0.0):
            return Ratio(1.0, against)
        least = 1.0 if of in ("saved", "peak") else 1e-17  # no memory, or no error, has no ratio
        return Ratio(max(theirs, least) / max(ours, least), against)

    def headline(self, against: str, of: str = "") -> list[float]:
        """The speed ratios of the large cases that have such a baseline."""
        keys = [key for key in self.leading if any(row.large for row in self.groups[key].values())]
        ratios = [self.ratio(key, against, of or self.speed) for key in keys]
        return [ratio.value for ratio in ratios if ratio and ratio.against == against]

    @property
    def counted_keys(self) -> list[Key]:
        """The last pass of the large cases that have counts, or of all that have them if none is large."""
        keys = [key for key in self.credited_keys if any(row.launches is not None for row in self.groups[key].values())]
        return [key for key in keys if any(row.large for row in self.groups[key].values())] or keys

    def pair(self, key: Key, name: str, against: str = "eager") -> Counts | None:
        """Our figure with eager's, or with the "least" that the job needs."""
        row, eager = (self.groups[key].get(provider) for provider in (self.suite.subject, "eager"))
        ours, theirs = figure(row, name), figure(row, _LEAST[name]) if against == "least" else figure(eager, name)
        return None if ours is None or theirs is None else Counts(ours, theirs)

    def shares(self, name: str, against: str = "eager") -> dict[Key, float]:
        """Ours over theirs, so less is better. Where either has none of it, there is no share."""
        pairs = {key: self.pair(key, name, against) for key in self.counted_keys}
        return {key: pair.ours / pair.theirs for key, pair in pairs.items() if pair and pair.ours and pair.theirs}

    def total(self, name: str) -> tuple[float, float] | None:
        """Ours and eager's, summed over the leading passes that have both."""
        both = [pair for key in self.leading if (pair := self.pair(key, name))]
        combine = max if name == "error" else sum
        return (combine(pair.ours for pair in both), combine(pair.theirs for pair in both)) if both else None

    def judge(self, goal: GoalRecord) -> Verdict:
        if goal.of in _IN_A_MICROSECOND and not self.timed:
            return Verdict("not measured", "")
        keys = [(case, dtype, pass_) for case, dtype, pass_ in goal.keys]
        ours = [self.groups.get(key, {}).get(goal.provider) for key in keys]
        if broken := sum(row is not None and row.is_broken for row in ours):
            return Verdict("missed", f"wrong or failed in {counted(broken, 'case')}")
        if goal.of == "time":  # what launches nothing has no device time to compare
            keys = [
                key for key in keys if not self._is_empty(key, goal.provider) and not self._is_empty(key, goal.against)
            ]
        ratios = [r for key in keys if (r := self.ratio(key, goal.against, goal.of, goal.provider, goal.slack_us))]
        if not ratios:
            return Verdict("not measured", "")
        combine = min if goal.each else geometric_mean
        parts = {r.against: [other.value for other in ratios if other.against == r.against] for r in ratios}
        evidence = "; ".join(
            f"{'at worst ' * goal.each}{_phrase(combine(values), against, goal.of)} in {counted(len(values), 'case')}"
            for against, values in sorted(parts.items())
        )
        if by_pytorch := sum(row is not None and row.by_pytorch for row in ours):
            evidence += f" ({by_pytorch} with PyTorch's product or convolution)"
        # A mean that mixes baselines flatters us, so the cases that have the real one must pass alone too.
        value = min(combine([r.value for r in ratios]), combine(parts.get(goal.against, [float("inf")])))
        is_met = value >= goal.at_least * (1 - 1e-9)
        if len(ratios) < len(keys) and (is_met or not goal.each):
            return Verdict("not measured", f"{evidence}, of {len(keys)}")
        if is_met and goal.against not in parts:
            return Verdict("not measured", f"{evidence}; nothing was compiled")
        if goal.left_out and (is_met or not goal.each):
            evidence = f"{evidence}, of {len(goal.keys) + goal.left_out}"
            return Verdict("met on a sample" if is_met else "missed on a sample", evidence)
        return Verdict("met" if is_met else "missed", evidence)

    def _is_empty(self, key: Key, provider: str) -> bool:
        row = self.groups.get(key, {}).get(provider)
        return row is not None and row.timing == "empty"

    def losses(self, of: str = "") -> list[tuple[Key, Ratio]]:
        """Where a competitor that keeps eager's precision is faster, the worst first."""
        found = []
        for key, group in self.groups.items():
            rivals = [name for name, row in group.items() if not self.is_ours(name) and row.comparable]
            ratios = [ratio for name in rivals if (ratio := self.ratio(key, name, of or self.speed))]
            if ratios and min(ratios).value < 1:
                found.append((key, min(ratios)))
        return sorted(found, key=lambda loss: loss[1])

    def is_ours(self, provider: str) -> bool:
        return is_variant(provider, self.suite.subject)


def sections(results: Results) -> list[Section]:
    rows = [[row for row in results.rows if row.suite == suite.name] for suite in results.suites]
    return [Section(suite, its, results.environment) for suite, its in zip(results.suites, rows, strict=True) if its]


def problems(results: Results) -> list[Row]:
    return [row for row in results.rows if row.status not in ("ok", "not run")]


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _phrase(value: float, against: str, of: str) -> str:
    if against == "copy":
        return f"{value:.0%} of copy bandwidth"
    if of in _IN_A_MICROSECOND:
        return f"{value:.2f}x {against}"
    return f"{1 / value:.3g} of {against}'s {'error' if of == 'error' else f'{of} bytes'}"
