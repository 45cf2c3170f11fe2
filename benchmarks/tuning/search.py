"""One problem's search: prune its alternatives by their machine code, check the rest, and race them.

What is checked and timed is the whole launcher call that the problem belongs to, so an alternative is charged for
every repacking, split and reduction that it brings.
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
from tilewise.kernels.runtime import INTERPRETING, Launch, Target, compiling_for, offline, pins
from tilewise.kernels.runtime.introspection import OperatorCall, OperatorMode, tensors_in
from tilewise.kernels.runtime.tuning import Family, alternatives

MARGIN = 1.02  # a smaller gain may be noise, and is not worth compiling another kernel for


@dataclass
class Candidate:
    choice: Fields
    # "clean" has passed the compiler, and "listed" has not met it.
    status: Literal["listed", "clean", "pruned", "wrong", FailedStatus, "timed"] = "listed"
    why: str = ""
    speed: float = 0.0  # over the rules' choice, once timed


@dataclass
class Search:
    call: Call
    family: Family
    problem: Fields
    candidates: list[Candidate] = field(default_factory=list)
    winner: Fields | None = None  # None where the rules' choice stands
    ms: float | None = None  # of the whole call, with the winner
    rules_ms: float | None = None

    @property
    def key(self) -> str:
        return self.family.key(self.problem)

    @property
    def is_complete(self) -> bool:
        return all(candidate.status not in ("listed", "clean") for candidate in self.candidates)

    def name_of(self, candidate: Candidate | None) -> str:
        return f"{self.key}: {describe(candidate.choice) if candidate else 'by the rules'}"

    def trying(self, choice: Fields | None) -> AbstractContextManager[None]:
        """Answer this problem with `choice`, or with None by the rules, and every other as the table does."""
        asked = self.family, self.problem
        return self.call.answering(lambda family, problem, winner: choice if (family, problem) == asked else winner)


def describe(choice: Fields) -> str:
    """The fields that differ from their defaults, as `pinned` takes them."""
    fields = {name: value for name, value in choice._asdict().items() if value != choice._field_defaults.get(name)}
    return " ".join(f"{name}={value}" for name, value in fields.items())


@dataclass
class Searcher:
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
        """The problems that `call` looks up with the winners so far, in order, except those of pinned families."""
        asked: dict[tuple[Family, Fields], None] = {}

        def note(family: Family, problem: Fields, winner: Fields | None) -> Fields | None:
            if not pins(family.name):
                asked[family, problem] = None
            return winner

        with call.answering(note):
            self._launches(call)
        for family, problem in asked:
            if choices := alternatives(family, problem, self.target):
                yield Search(call, family, problem, [Candidate(choice) for choice in choices])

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
                    theirs, ours = timer.device_ms([rules, entry])
            except Failure as failure:
                candidate.status = "pruned" if failure.status == "out of memory" else failure.status
                candidate.why = failure.why
                continue
            candidate.status, candidate.speed = "timed", theirs.median / ours.median
            search.ms = search.rules_ms = theirs.median
            if candidate.speed > (best[0].speed if best else MARGIN):
                best = candidate, entry
            del entry
        if best is not None:  # the best of many noisy timings is partly luck, so it must win again
            with self.watch.step(search.name_of(best[0]), timer):
                theirs, ours = timer.device_ms([rules, best[1]])
            if theirs.median > MARGIN * ours.median:
                search.winner, search.ms, search.rules_ms = best[0].choice, ours.median, theirs.median

    def _launches(self, call: Call) -> list[Launch]:
        with compiling_for(self.target) as launches:
            call.launcher(None, *call.make_arguments("meta"))
        return launches

    def _variants(self, search: Search, choice: Fields | None) -> dict[Hashable, Launch]:
        with search.trying(choice):
            return {offline.variant(call, self.target): call for call in self._launches(search.call)}


def _results(search: Search, choice: Fields | None, device: str) -> list[Tensor]:
    """What the call returns, and its arguments afterwards."""
    arguments = search.call.make_arguments(device)
    with search.trying(choice), _Poison():
        return tensors_in((search.call.launcher(None, *arguments), arguments))


def _disagreement(found: Sequence[Tensor], expected: Sequence[Tensor], problem: Fields) -> str:
    """Two orders of summation differ by a few roundings. TF32 in the place of float32 differs by far more."""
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
