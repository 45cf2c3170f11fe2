"""From what the user asked for to the rows of a run, before anything is measured."""

import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

import torch

from tilewise.benchmarks.declare import Amount, Case, Goal, Measure, Pass, Role, Suite
from tilewise.benchmarks.report.results import BenchmarkError, GoalRecord, Row, SuiteRecord
from tilewise.benchmarks.run import sweeps
from tilewise.benchmarks.run.processes import Failure
from tilewise.benchmarks.run.provenance import digest_of
from tilewise.benchmarks.run.sweeps import Point, Sweep, Sweeps

DTYPES = {
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16"), torch.float16),
    **dict.fromkeys(("float32", "fp32"), torch.float32),
    **dict.fromkeys(("float64", "fp64"), torch.float64),
}
Work = tuple[Case, Pass]
T = TypeVar("T")


@dataclass(frozen=True)
class Selection:
    """Which part of the suites to run. Each field is an option of `tilewise bench`."""

    quick: bool = False
    tuning: bool = False
    cases: Sequence[str] = ()
    shapes: Sequence[str] = ()
    sweeps: Sweeps = ()
    dtypes: Sequence[str] = ()
    providers: Sequence[str] = ()
    compile: Literal["named", "all", "none"] = "named"

    def __post_init__(self) -> None:
        for name in ("cases", "shapes", "dtypes", "providers"):
            values = getattr(self, name)
            if not isinstance(values, list | tuple) or not all(isinstance(value, str) for value in values):
                raise BenchmarkError(f"{name} must be a list of strings, but got {values!r}")
        if self.compile not in ("named", "all", "none"):
            raise BenchmarkError(f"compile must be named, all or none, but got {self.compile!r}")
        if unknown := [name for name in self.dtypes if name not in DTYPES]:
            raise BenchmarkError(f"there is no dtype {unknown[0]!r}: choose among {', '.join(DTYPES)}")


class Task(NamedTuple):
    """The providers that are checked and timed together."""

    suite: Suite
    case: Case
    pass_: Pass
    rows: list[Row]


def plan(suites: Sequence[Suite], selection: Selection, on_gpu: bool) -> tuple[list[Task], list[SuiteRecord]]:
    """The tasks, whose rows are all "not run", and what the result file says of each suite."""
    if selection.tuning:  # not every suite has tiles of its own to tune
        suites = [suite for suite in suites if suite.cases_of("tune")] or suites
    swept = sweeps.parse(selection.sweeps)
    planners = [_Planner(suite, selection, swept, on_gpu) for suite in suites]
    tasks = [task for planner in planners for task in planner.tasks()]
    if not tasks:
        raise BenchmarkError(f"no case's name holds {' or '.join(map(repr, selection.cases))}")
    present = {row.provider for task in tasks for row in task.rows}
    for name in set(selection.providers) - present:
        known = dict.fromkeys([*(name for suite in suites for name in suite.providers), "compile"])
        if name in known:
            raise BenchmarkError(f"provider {name!r} cannot run here: it needs a GPU, a package or other cases")
        raise BenchmarkError(f"there is no provider {name!r}: choose among {', '.join(known)}")
    return tasks, [planner.record() for planner in planners]


class _Planner:
    """Applies a selection to one suite."""

    def __init__(self, suite: Suite, selection: Selection, swept: Sequence[Sweep], on_gpu: bool) -> None:
        self.suite, self.selection, self.swept, self.on_gpu = suite, selection, swept, on_gpu
        role: Role = "tune" if selection.tuning else "report"
        self.full_size, self.small = suite.cases_of(role), [] if on_gpu else suite.cases_of("small")
        if not (self.full_size or self.small or selection.shapes):
            raise BenchmarkError(f"suite {suite.name!r} has no case with role={role!r}")
        sets = (self.full_size, self.small) if selection.quick else ()
        self.sample = [work for cases in sets for work in quick_sample(suite, cases, on_gpu)]  # of a quick run

    def tasks(self) -> Iterator[Task]:
        cases = self._select(self.full_size or self.small)
        if self.full_size and not (self.selection.shapes or self.swept):
            cases += self._select(self.small)
        for point in sweeps.points(self.suite, cases, self.swept):
            case, passes = point.case, self.suite.passes_of(point.case)
            for pass_ in passes:
                if not self.selection.quick or pass_ == passes[-1] or (case, pass_) in self.sample:
                    rows = [self._row(point, pass_, name) for name in self._providers(case, pass_)]
                    yield Task(point.suite, case, pass_, rows)

    def record(self) -> SuiteRecord:
        suite, axes = self.suite, [sweep.names[0] for sweep in self.swept] or [self.suite.sweep]
        goals = [record for goal in suite.goals for record in self._goal_records(goal)]
        about = suite.name, suite.subject, suite.description, suite.plotted
        return SuiteRecord(*about, axes[0], goals, digest_of(suite), second_sweep=axes[1] if axes[1:] else "")

    def _select(self, cases: list[Case]) -> list[Case]:
        """The cases to run, or with a sweep those to vary."""
        suite, selection = self.suite, self.selection
        if selection.cases and not (cases := matching(cases, selection.cases)):
            return []
        if selection.shapes:
            cases = [sweeps.reshaped(suite, (cases or suite.cases)[0], shape) for shape in selection.shapes]
        elif self.swept and not selection.cases:
            cases = [sweeps.base_of(cases or suite.cases, self.swept)]
        elif selection.quick and not selection.cases:
            cases = [case for case, _ in self.sample if case in cases]
        if selection.dtypes:
            cases = [case for name in selection.dtypes for case in _in_dtype(cases, DTYPES[name])]
        return list({(case.name, case.dtype): case for case in cases}.values())

    def _providers(self, case: Case, pass_: Pass) -> list[str]:
        """Their names, with "compile" last."""
        suite = self.suite
        wanted = {suite.subject, "eager", *(self.selection.providers or suite.providers)} - {"compile"}
        names = [name for name in suite.providers if suite.provider(name).runs(case, pass_, self.on_gpu)]
        return [name for name in names if name in wanted] + (["compile"] if self._compiles(case, pass_) else [])

    def _compiles(self, case: Case, pass_: Pass) -> bool:
        """Whether `torch.compile` competes. It is slow to start, so by default it runs only where a goal needs it.

        A suite that declares the provider "compile" has it in every case, except in a quick run.
        """
        suite, selection = self.suite, self.selection
        is_declared = "compile" in suite.providers
        if not (suite.provider("compile").runs(case, pass_, self.on_gpu) if is_declared else self.on_gpu):
            return False
        if selection.providers:
            return "compile" in selection.providers
        if selection.compile != "named":
            return selection.compile == "all"
        if not selection.quick:
            is_judged = pass_ in (suite.passes_of(case)[-1], *(goal.pass_ for goal in suite.goals))
            return is_declared or (case.autotune and is_judged)
        if not suite.goals or suite.goals[0].against not in ("best", "compile"):
            return False
        judged = _covered(suite.goals[0], suite, [case for case, _ in self.sample], on_gpu=True)
        return case.autotune and [(case, pass_)] == judged[:1]

    def _row(self, point: Point, pass_: Pass, provider: str) -> Row:
        suite, case, pins = point
        row = Row(suite.name, self._label(case), case.dtype_name, pass_, provider, "not run")
        try:
            row.flops, row.bytes = _work_of(suite.flops, case, pass_), _work_of(suite.bytes, case, pass_)
        except Exception as error:  # as for a swept value that the suite does not know
            why = Failure.of(error).why
            raise BenchmarkError(f"suite {suite.name!r} cannot state the work of {case.name}: {why}") from error
        stored = json.dumps(case.parameters | pins, default=lambda x: getattr(x, "__name__", str(x)))
        row.parameters = json.loads(stored)  # as a resumed run will read them
        row.counted = not self.on_gpu and (case.role != "small" or not self.full_size)
        row.large = case.large and (row.counted or case.role != "small")
        row.comparable = provider not in suite.providers or not suite.provider(provider).tolerance
        return row

    def _goal_records(self, goal: Goal) -> list[GoalRecord]:
        """A goal covers all the declared cases, or a quick run's sample, so that selecting a few cannot meet it."""
        # Without a GPU, only the small cases have an error.
        cases = self.small if goal.of == "error" and self.small else self.full_size or self.small
        covered = _covered(goal, self.suite, cases, self.on_gpu)
        judged = [work for work in covered if not self.selection.quick or work in self.sample]
        has_two_clocks = self.on_gpu and goal.of == "time" and goal.against != "copy"
        measures: list[Measure] = ["time", "wall"] if has_two_clocks else [goal.of]
        keys = [[self._label(case), case.dtype_name, pass_] for case, pass_ in judged]
        scope = goal.each, goal.slack_us, goal.provider or self.suite.subject, keys, len(covered) - len(judged)
        return [GoalRecord(goal.text, goal.at_least, goal.against, of, *scope) for of in measures]

    def _label(self, case: Case) -> str:
        """The case's name in the results, where a small case must differ from a full-size one of the same name."""
        taken = (other.name for other in self.suite.cases_of("report", "tune"))
        return f"small {case.name}" if case.role == "small" and case.name in taken else case.name


def quick_sample(suite: Suite, cases: Sequence[Case], on_gpu: bool = True) -> list[Work]:
    """The last pass of the `autotune` cases, and a case for each goal that those would leave without a verdict."""
    named = ([case for case in cases if case.autotune] or cases[:3]) if on_gpu else cases[:1]
    sample = [(case, suite.passes_of(case)[-1]) for case in named]
    for goal in suite.goals if on_gpu else ():
        covered = sorted(_covered(goal, suite, cases, on_gpu), key=lambda work: not work[0].autotune)
        if not set(covered) & set(sample):
            sample += covered[:1]
    return sample


def matching(cases: Sequence[Case], texts: Sequence[str]) -> list[Case]:
    """Those whose name holds one of the texts, as `--case` asks."""
    return [case for case in cases if any(text.lower() in case.name.lower() for text in texts)]


def in_turns(items: Sequence[T], group: Callable[[T], str]) -> list[T]:
    """The first of every group, then the second of every group, and so on."""
    turns = {group(item): itertools.count() for item in items}
    return sorted(items, key=lambda item: next(turns[group(item)]))


def _in_dtype(cases: Sequence[Case], dtype: torch.dtype) -> list[Case]:
    return [case for case in cases if case.dtype == dtype] or [case.with_(dtype=dtype) for case in cases]


def _work_of(declared: Callable[[Case], Amount] | None, case: Case, pass_: Pass) -> float | None:
    amount = None if declared is None else declared(case)
    if not isinstance(amount, tuple):
        return float(amount) if amount is not None and pass_ == "forward" else None
    return float({"forward": amount[0], "backward": amount[1], "forward+backward": sum(amount)}[pass_])


def _covered(goal: Goal, suite: Suite, cases: Sequence[Case], on_gpu: bool) -> list[Work]:
    """The passes of `cases` that the goal judges."""
    names = [name for name in (goal.provider or suite.subject, goal.against) if name in suite.providers]
    found = []
    for case in cases:
        pass_ = goal.pass_ or suite.passes_of(case)[-1]
        if (case.large or case.role == "small") and pass_ in suite.passes_of(case) and goal.where(case):
            if all(suite.provider(name).runs(case, pass_, on_gpu) for name in names):
                found.append((case, pass_))
    return found
