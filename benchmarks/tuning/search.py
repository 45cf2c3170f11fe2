"""One problem's search: prune its alternatives by their machine code, check the rest, and race them.

What is checked and timed is the whole launcher call that the problem belongs to, so an alternative is charged for
every repacking, split and reduction that it brings, on the device and on the host.
"""

import itertools
import time
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Literal

import torch
from torch import Tensor

from tilewise.benchmarks.report.results import FailedStatus
from tilewise.benchmarks.run.checking import errors
from tilewise.benchmarks.run.inspection import Variant, examine_all
from tilewise.benchmarks.run.processes import Failure
from tilewise.benchmarks.run.supervisor import Watch
from tilewise.benchmarks.run.timing import Entry, Timer
from tilewise.benchmarks.tuning.calls import Call, Fields
from tilewise.kernels.runtime import INTERPRETING, Launch, Target, offline, pins
from tilewise.kernels.runtime.introspection import OperatorCall, OperatorMode, tensors_in
from tilewise.kernels.runtime.table import Entries
from tilewise.kernels.runtime.tuning import PYTORCH, Family, alternatives

# These thresholds are unmeasured.
MARGIN = 1.02  # a smaller gain may be noise, and is not worth compiling another kernel for
_HOST_NOISE = 1.1  # host times that are closer than this count as equal
_LONG_MS = 1.0  # a call that takes the device longer hides any host time


@dataclass
class Candidate:
    choice: Fields
    # It starts as "listed", and is "clean" once its kernels have compiled without a fault.
    status: Literal["listed", "clean", "pruned", "wrong", FailedStatus, "timed"] = "listed"
    why: str = ""
    speed: float = 0.0  # the rules' time over its own, once timed


@dataclass
class Search:
    """One problem of one call: the alternatives, and the outcome."""

    call: Call
    family: Family
    problem: Fields
    candidates: list[Candidate] = field(default_factory=list)
    winner: Fields | None = None  # None where the rules' choice stands
    ms: float | None = None  # of the whole call, with the winner; see `_compare`
    rules_ms: float | None = None

    @property
    def key(self) -> str:
        return self.family.key(self.problem)

    @property
    def is_complete(self) -> bool:
        return all(candidate.status not in ("listed", "clean") for candidate in self.candidates)

    def entries(self) -> Entries:
        """What the table keeps of this search."""
        choice = None if self.winner is None else self.winner._asdict()
        return {self.key: {"choice": choice, "ms": self.ms, "rules_ms": self.rules_ms, "complete": self.is_complete}}

    def name_of(self, candidate: Candidate | None) -> str:
        return f"{self.key}: {describe(candidate.choice) if candidate else 'by the rules'}"

    def trying(self, choice: Fields | None) -> AbstractContextManager[None]:
        """Answer this problem with `choice`, or with None by the rules, and every other as the table does."""
        asked = self.family, self.problem
        return self.call.answering(lambda family, problem, winner: choice if (family, problem) == asked else winner)


@dataclass
class WholeCall(Search):
    """PyTorch for all of a call's problems at once, against their own winners: the call's last search.

    Products share a scan or a repacking, which goes only with the last of them. So PyTorch may win all of them
    together, although it wins none alone.
    """

    asked: Sequence[tuple[Family, Fields]] = ()  # the call's problems that PyTorch can take

    @property
    def key(self) -> str:
        return "the call of " + " and ".join(family.key(problem) for family, problem in self.asked)

    def entries(self) -> Entries:
        entry = super().entries()[self.key]
        won = {family.key(problem): entry for family, problem in self.asked if self.winner is not None}
        return won | {self.key: entry | {"choice": None}}

    def trying(self, choice: Fields | None) -> AbstractContextManager[None]:
        chosen = dict.fromkeys(self.asked if choice else (), choice)
        return self.call.answering(lambda family, problem, winner: chosen.get((family, problem), winner))


def describe(choice: Fields) -> str:
    """The fields that differ from their defaults, as `pinned` takes them."""
    fields = {name: value for name, value in choice._asdict().items() if value != choice._field_defaults.get(name)}
    return " ".join(f"{name}={value}" for name, value in fields.items())


@dataclass
class Searcher:
    """Finds, prunes and races the searches of one tuning run."""

    target: Target
    timer: Timer | None
    watch: Watch
    jobs: int
    deadline: float
    faults: dict[Hashable, list[str]] = field(default_factory=dict)  # by compiled variant, which many problems share

    @property
    def has_time(self) -> bool:
        return time.monotonic() < self.deadline

    def searches(self, call: Call) -> Iterator[Search]:
        """A search for each problem that `call` looks up, given the winners so far. Pinned families have none."""
        winners = self._answers(call, by_pytorch=False)
        for family, problem in winners:
            if choices := alternatives(family, problem, self.target):
                yield Search(call, family, problem, [Candidate(choice) for choice in choices])
        asked = [(family, problem) for family, problem in self._answers(call, by_pytorch=True) if family.races_pytorch]
        has_been_raced = len(asked) == 1 and not any(winners.values())
        if not has_been_raced and any(winners.get(each) != PYTORCH for each in asked):
            yield WholeCall(call, *asked[0], [Candidate(PYTORCH)], asked=asked)

    def prune(self, search: Search) -> None:
        """Compile what each candidate launches beyond the rules' choice, which also fills Triton's cache on disk."""
        if INTERPRETING or not self.has_time:
            return
        needs: list[tuple[Candidate, dict[Hashable, Launch]]] = []
        with self.watch.step(search.name_of(None), self.timer):
            usual = self._variants(search, None)
        for candidate in search.candidates:
            try:
                found = self._variants(search, candidate.choice)
                needs.append((candidate, {key: call for key, call in found.items() if key not in usual}))
            except Exception as error:
                candidate.status, candidate.why = "failed", Failure.of(error).why
        new = {key: Variant(call, "") for _, calls in needs for key, call in calls.items() if key not in self.faults}
        keys, to_launch = list(new), self.timer is not None
        limits = {"timeout": self.watch.timeout, "deadline": self.deadline}
        for index, finding in examine_all(list(new.values()), self.target, self.jobs, to_launch=to_launch, **limits):
            self.faults[keys[index]] = finding.faults
        for candidate, calls in needs:
            if faults := [fault for key in calls for fault in self.faults.get(key, ())]:
                candidate.status, candidate.why = "pruned", faults[0]
            elif calls.keys() <= self.faults.keys():
                candidate.status = "clean"

    def race(self, search: Search, timer: Timer) -> None:
        """Each candidate takes turns with the rules' choice, so only three graphs hold memory at a time."""
        call = search.call
        inputs = cache(lambda copy: call.make_arguments(timer.device))

        def enter(choice: Fields | None) -> Entry:
            copies = itertools.count()
            return timer.enter(
                lambda: partial(call.launcher, None, *inputs(next(copies))), call.nbytes, partial(search.trying, choice)
            )

        with self.watch.step(search.name_of(None), timer):
            expected, rules = _results(search, None, timer.device), enter(None)
        best: tuple[Candidate, Entry] | None = None
        for candidate in search.candidates:
            # The interpreter, which tests race with a pretend clock, compiles nothing.
            if candidate.status != ("listed" if INTERPRETING else "clean") or not self.has_time:
                continue
            try:
                with self.watch.step(search.name_of(candidate), timer):
                    if why := _disagreement(_results(search, candidate.choice, timer.device), expected, search.problem):
                        candidate.status, candidate.why = "wrong", why
                        continue
                    entry = enter(candidate.choice)
                    theirs, ours = _compare(rules, entry, timer)
            except Failure as failure:
                candidate.status = "pruned" if failure.status == "out of memory" else failure.status
                candidate.why = failure.why
                continue
            candidate.status, candidate.speed = "timed", theirs / ours
            search.ms = search.rules_ms = theirs
            if candidate.speed > (best[0].speed if best else MARGIN):
                best = candidate, entry
            del entry
        if best is not None:  # the best of many noisy timings is partly luck, so it must win again
            with self.watch.step(search.name_of(best[0]), timer):
                theirs, ours = _compare(rules, best[1], timer)
            if theirs > MARGIN * ours:
                search.winner, search.ms, search.rules_ms = best[0].choice, ours, theirs

    def _answers(self, call: Call, by_pytorch: bool) -> dict[tuple[Family, Fields], Fields | None]:
        """What `call` looks up, with the table's answers, or with PyTorch wherever it can be one."""
        answers: dict[tuple[Family, Fields], Fields | None] = {}

        def note(family: Family, problem: Fields, winner: Fields | None) -> Fields | None:
            if pins(family.name):
                return winner
            return answers.setdefault((family, problem), PYTORCH if by_pytorch and family.races_pytorch else winner)

        with call.answering(note):
            call.launches(self.target)
        return answers

    def _variants(self, search: Search, choice: Fields | None) -> dict[Hashable, Launch]:
        with search.trying(choice):
            return {offline.variant(call, self.target): call for call in search.call.launches(self.target)}


def _compare(first: Entry, second: Entry, timer: Timer) -> tuple[float, float]:
    """The milliseconds that an eager caller waits for each: the longer of its device time and its host time.

    Where the host takes as long for both, the device decides, since a CUDA graph or a full queue hides the host.
    """
    device = [ms.value for ms in timer.device_ms([first, second])]
    if min(device) < _LONG_MS:
        host = [clocked.host_us.value / 1e3 for clocked in timer.clock([first, second], max(device))]
        if max(host) > _HOST_NOISE * min(host):
            return max(device[0], host[0]), max(device[1], host[1])
    return device[0], device[1]


def _results(search: Search, choice: Fields | None, device: str) -> list[Tensor]:
    """What the call returns, and its arguments afterwards."""
    arguments = search.call.make_arguments(device)
    with search.trying(choice), _Poison():
        return tensors_in((search.call.launcher(None, *arguments), arguments))


def _disagreement(found: Sequence[Tensor], expected: Sequence[Tensor], problem: Fields) -> str:
    """Why `found` is wrong, if it is. Another order of summation passes, but TF32 in the place of float32 does not."""
    dtype, tf32 = problem._asdict()["dtype"], getattr(problem, "tf32", False)
    limit = {torch.float64: 1e-12, torch.float32: 4e-3 if tf32 else 3e-5}.get(dtype) or 2 * torch.finfo(dtype).eps
    for i, (x, y) in enumerate(zip(found, expected, strict=True)):
        if x.is_floating_point():
            if (error := errors([x], [y])[0].largest) > limit:
                return f"tensor {i} differs from the rules' result by {error:.2g}, over {limit:.2g}"
        elif int((x != y).sum()) > 2 + x.numel() / 25:  # a mask's bit flips where a sum is nearly 0
            return f"tensor {i}, a mask, differs from the rules' result"
    return ""


class _Poison(OperatorMode):
    """Fills new memory. The allocator would otherwise hand a candidate the right result of the one before."""

    def handle(self, call: OperatorCall) -> object:
        result = call.run()
        if "empty" in call.name and isinstance(result, Tensor):
            result.fill_(torch.nan if result.is_floating_point() else 1)
        return result
