"""From what the user asked for to the rows of a run, before anything is measured."""

import itertools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

import torch

from tilewise.benchmarks.declare import Amount, Case, Goal, Measure, Pass, Suite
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
    role = "tune" if selection.tuning else "report"
    tasks, records, swept = [], [], sweeps.parse(selection.sweeps)
    if selection.tuning:  # not every suite has tiles of its own to tune
        suites = [suite for suite in suites if any(case.role == role for case in suite.cases)] or suites
    for suite in suites:
        declared = [case for case in suite.cases if case.role == role]
        small = [] if on_gpu else [case for case in suite.cases if case.role == "small"]
        if not (declared or small or selection.shapes):
            raise BenchmarkError(f"suite {suite.name!r} has no case with role={role!r}")
        sample = quick_sample(suite, declared, on_gpu) + quick_sample(suite, small, on_gpu) if selection.quick else None
        goals = []
        for goal in suite.goals:  # without a GPU, only the small cases have an error
            goals += _goal_records(
                goal, suite, small if goal.of == "error" and small else declared or small, sample, on_gpu
            )
        first, second, *_ = [sweep.names[0] for sweep in swept] + [""] * 2
        about = suite.name, suite.subject, suite.description, suite.plotted
        records.append(SuiteRecord(*about, first or suite.sweep, goals, digest_of(suite), second))
        cases = _cases(suite, declared or small, selection, sample, swept)
        if declared and not (selection.shapes or swept):
            cases += _cases(suite, small, selection, sample, swept)
        for point in sweeps.points(suite, cases, swept):
            case = point.case
            passes = suite.passes_of(case)
            if sample is not None:
                passes = tuple(pass_ for pass_ in passes if pass_ == passes[-1] or (case, pass_) in sample)
            for pass_ in passes:
                names = _providers(suite, case, pass_, selection, on_gpu)
                if _compiles(suite, case, pass_, selection, sample, on_gpu):
                    names.append("compile")
                counted = not on_gpu and (case.role != "small" or not declared)
                tasks.append(Task(point.suite, case, pass_, [_row(point, pass_, name, counted) for name in names]))
    if not tasks:
        raise BenchmarkError(f"no case's name holds {' or '.join(map(repr, selection.cases))}")
    present = {row.provider for task in tasks for row in task.rows}
    for name in set(selection.providers) - present:
        known = dict.fromkeys([*(name for suite in suites for name in suite.providers), "compile"])
        if name in known:
            raise BenchmarkError(f"provider {name!r} cannot run here: it needs a GPU, a package or other cases")
        raise BenchmarkError(f"there is no provider {name!r}: choose among {', '.join(known)}")
    return tasks, records


def in_turns(items: Sequence[T], group: Callable[[T], str]) -> list[T]:
    """The first of every group, then the second of every group, and so on."""
    turns = {group(item): itertools.count() for item in items}
    return sorted(items, key=lambda item: next(turns[group(item)]))


def _label(suite: Suite, case: Case) -> str:
    """The case's name in the results, where a small case must differ from a full-size one of the same name."""
    is_taken = case.role == "small" and any(other.role != "small" and other.name == case.name for other in suite.cases)
    return f"small {case.name}" if is_taken else case.name


def quick_sample(suite: Suite, cases: Sequence[Case], on_gpu: bool = True) -> list[Work]:
    """The last pass of the named cases, and something for each goal that those would leave without a verdict."""
    named = ([case for case in cases if case.autotune] or cases[:3]) if on_gpu else cases[:1]
    sample = [(case, suite.passes_of(case)[-1]) for case in named]
    for goal in suite.goals if on_gpu else ():
        covered = sorted(_covered(goal, suite, cases, on_gpu), key=lambda work: not work[0].autotune)
        if not set(covered) & set(sample):
            sample += covered[:1]
    return sample


def _cases(
    suite: Suite, cases: list[Case], selection: Selection, sample: Sequence[Work] | None, swept: Sequence[Sweep]
) -> list[Case]:
    if selection.cases:
        cases = [case for case in cases if any(text.lower() in case.name.lower() for text in selection.cases)]
    if selection.shapes:
        if selection.cases and not cases:
            return []
        cases = [sweeps.reshaped(suite, (cases or suite.cases)[0], shape) for shape in selection.shapes]
    elif swept and not selection.cases:
        cases = [sweeps.base_of(cases or suite.cases, swept)]
    elif sample is not None and not selection.cases:
        cases = [case for case, _ in sample if case in cases]
    if selection.dtypes:
        cases = [
            case
            for dtype in map(DTYPES.get, selection.dtypes)
            for case in [case for case in cases if case.dtype == dtype] or [case.with_(dtype=dtype) for case in cases]
        ]
    return list({(case.name, case.dtype): case for case in cases}.values())


def _providers(suite: Suite, case: Case, pass_: Pass, selection: Selection, on_gpu: bool) -> list[str]:
    names = [name for name in suite.providers if suite.provider(name).runs(case, pass_, on_gpu)]
    wanted = {suite.subject, "eager", *(selection.providers or names)} - {"compile"}
    return [name for name in names if name in wanted]


def _compiles(
    suite: Suite, case: Case, pass_: Pass, selection: Selection, sample: Sequence[Work] | None, on_gpu: bool
) -> bool:
    """Compiling takes far longer than timing, so by default it serves only what goals judge.

    A suite that declares the provider "compile" has it in every case, except in a quick run.
    """
    is_declared = "compile" in suite.providers
    if not (suite.provider("compile").runs(case, pass_, on_gpu) if is_declared else on_gpu):
        return False
    if selection.providers:
        return "compile" in selection.providers
    if selection.compile != "named":
        return selection.compile == "all"
    if sample is None:
        is_judged = pass_ in (suite.passes_of(case)[-1], *(goal.pass_ for goal in suite.goals))
        return is_declared or (case.autotune and is_judged)
    headlines = [goal for goal in suite.goals[:1] if goal.against in ("best", "compile")]
    judged = [work for goal in headlines for work in _covered(goal, suite, [case for case, _ in sample], True)]
    return case.autotune and [(case, pass_)] == judged[:1]


def _row(point: Point, pass_: Pass, provider: str, counted: bool) -> Row:
    suite, case, pins = point
    try:
        flops, nbytes = (_work_of(count(case), pass_) if count else None for count in (suite.flops, suite.bytes))
    except Exception as error:  # as for a swept value that the suite does not know
        why = Failure.of(error).why
        raise BenchmarkError(f"suite {suite.name!r} cannot state the work of {case.name}: {why}") from error
    parameters = json.loads(json.dumps(case.parameters | pins, default=lambda x: getattr(x, "__name__", str(x))))
    row = Row(suite.name, _label(suite, case), case.dtype_name, pass_, provider, "not run", parameters=parameters)
    row.flops, row.bytes, row.counted = flops, nbytes, counted
    row.large = case.large and (counted or case.role != "small")
    row.comparable = provider not in suite.providers or not suite.provider(provider).tolerance
    return row


def _work_of(amount: Amount, pass_: Pass) -> float | None:
    if not isinstance(amount, tuple):
        return float(amount) if pass_ == "forward" else None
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


def _goal_records(
    goal: Goal, suite: Suite, cases: Sequence[Case], sample: Sequence[Work] | None, on_gpu: bool
) -> list[GoalRecord]:
    """A goal covers the declared cases or a quick run's sample, so that selecting some cannot meet it."""
    covered = _covered(goal, suite, cases, on_gpu)
    judged = [work for work in covered if sample is None or work in sample]
    has_two_clocks = on_gpu and goal.of == "time" and goal.against != "copy"
    measures: list[Measure] = ["time", "wall"] if has_two_clocks else [goal.of]
    keys = [[_label(suite, case), case.dtype_name, pass_] for case, pass_ in judged]
    scope = goal.each, goal.slack_us, goal.provider or suite.subject, keys, len(covered) - len(judged)
    return [GoalRecord(goal.text, goal.at_least, goal.against, of, *scope) for of in measures]
