"""Measuring one pass of one case: check every provider against float64, then time those that are right.

Without a GPU, a full-size case is counted instead, and only a small one is checked.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from tilewise.benchmarks.declare import Case, Pass, Provider
from tilewise.benchmarks.report.results import Row
from tilewise.benchmarks.run import counting, credit
from tilewise.benchmarks.run.checking import Judge
from tilewise.benchmarks.run.plan import Task
from tilewise.benchmarks.run.processes import Failure
from tilewise.benchmarks.run.supervisor import Watch
from tilewise.benchmarks.run.timing import WARM_UP, Call, Entry, Timer
from tilewise.benchmarks.run.workload import Contender, Inputs, Outputs, flatten
from tilewise.kernels.runtime import INTERPRETING, introspection

_COMPILING = 5  # times the timeout, for torch.compile, which shows no progress for minutes


class Step(NamedTuple):
    """What a hang, a crash or a fault is blamed on."""

    suite: str
    case: str
    dtype: str
    pass_: str
    provider: str | None  # None for what they share

    def covers(self, row: Row) -> bool:
        """The case's other passes would only meet the same end."""
        same_case = (self.suite, self.case, self.dtype) == (row.suite, row.case, row.dtype)
        return same_case and self.provider in (None, row.provider)


def compiled(eager: Provider, pass_: Pass) -> Provider:
    """`torch.compile(mode="max-autotune")`, less its own CUDA graphs: the timer captures every provider alike."""

    def build(case: Case) -> Callable[..., object]:
        torch.compiler.reset()  # or the ninth shape of one function would silently run eagerly
        function, options = eager.function_for(case), introspection.max_autotune_options()
        options = options | {"triton.enable_persistent_tma_matmul": True, "triton.cudagraphs": False}
        return torch.compile(lambda *arguments: function(*arguments), dynamic=False, options={**options})

    @contextmanager
    def context() -> Iterator[None]:
        with eager.context(), introspection.repeatable_backward() if pass_ == "backward" else nullcontext():
            yield

    return Provider(build=build, context=context, tolerance=eager.tolerance)


class Measurement:
    """Fills in a task's rows, one for each provider. Whatever goes wrong becomes a row's status."""

    def __init__(self, task: Task, timer: Timer | None, watch: Watch[Step, Path], *, check: bool = True) -> None:
        self.suite, self.case, self.pass_, self.rows = task
        self.timer, self.watch, self.device = timer, watch, timer.device if timer else "cpu"
        self.check = check  # against float64, which `compare` does afterwards. Nor does that test a model's own Ops
        self.right: list[tuple[Row, Contender]] = []

    def run(self) -> None:
        if not any(row.counted for row in self.rows):
            self._check_and_time()
        else:
            is_small = self._count() or self.case.role == "small"
            if is_small and self.check and INTERPRETING:
                self._check_and_time()
        for row in self.rows:
            if row.status == "not run":
                row.status = "ok"

    def _count(self) -> bool:
        """Returns whether the case proves small enough to interpret."""
        try:
            with self._step(None):
                count = counting.Count(self.suite, self.case, self.pass_)
        except Failure as failure:
            _not_counted(self.rows, failure, "the inputs or the reference: ")
            return False
        for row in self.rows:
            try:
                with self._step(row.provider), credit.crediting(row, self.suite, self.check):
                    count.fill(row)
            except Failure as failure:
                _not_counted([row], failure)
        for row in self._credited():
            count.add_least(row)
        return count.is_small

    def _check_and_time(self) -> None:
        try:
            with self._step(None):
                eager = Contender(self.suite, self.suite.checked(self.case), self.suite.provider("eager"), self.device)
                inputs = eager.make_inputs()
                judge = Judge(eager, self.pass_, inputs) if self.check else None
        except Failure as failure:
            _fail(self._credited(), failure, "the inputs or the reference: ")
            return
        for row in self._credited():
            self._attempt(row, partial(self._check, row, judge, inputs))
        del judge  # the float64 results are the largest tensors here
        if self.timer is not None:
            self._time(inputs, self.timer)

    def _check(self, row: Row, judge: Judge | None, inputs: Inputs) -> None:
        suite, checked = self.suite, self.suite.checked(self.case)
        declared = row.provider in suite.providers
        provider = suite.provider(row.provider) if declared else compiled(suite.provider("eager"), self.pass_)
        contender = Contender(suite, checked, provider, self.device)
        found = self._observe(row, contender, inputs if judge is None else judge.inputs)
        if row.status == "reference" or (judge is not None and not judge.accepts(row, found, provider.tolerance)):
            return
        del found
        if checked is not self.case:
            contender = Contender(suite, self.case, provider, self.device)
            if any(y is not None and (~y.isfinite()).any() for y in self._observe(row, contender, inputs)):
                row.status, row.message = "wrong", "the case as it is timed gives NaN or inf"
        if row.status not in ("wrong", "reference"):
            self.right.append((row, contender))

    def _observe(self, row: Row, contender: Contender, inputs: Inputs) -> Outputs:
        """Run the pass and return its results and gradients. On a GPU, note its memory in `row`."""
        pass_ = self.pass_
        # Autograd's own thread lets go of a call's tensors late, which would hide as much of the next one's peak.
        with contender.active(pass_), torch.autograd.set_multithreading_enabled(False):
            if self.timer is None or credit.claims_kernels(row, self.suite):
                with credit.crediting(row, self.suite, self.check):
                    found = contender.prepare(pass_, inputs.copy())()
                if self.timer is None or row.status == "reference":
                    return flatten(found)
                del found
            # Early calls compile, search and record, with memory and code that later ones do not use. What is
            # checked must be what is timed.
            for _ in range(WARM_UP - 1):
                contender.prepare(pass_, inputs.copy())()
            inputs = inputs.copy()
            with counting.saved_sizes(inputs) as saved:
                found, row.peak_bytes = self.timer.with_peak_bytes(contender.prepare(pass_, inputs))
        if pass_ != "forward" and not contender.provider.by_hand:
            row.saved_bytes = sum(saved)
        return flatten(found)

    def _time(self, inputs: Inputs, timer: Timer) -> None:
        footprint = inputs.nbytes + min((row.peak_bytes or 0 for row, _ in self.right), default=0)
        rows: list[Row] = []
        entries: list[Entry] = []

        def enter(contender: Contender) -> None:
            def on_a_copy() -> Call:
                return contender.prepare(self.pass_, inputs.copy())

            entries.append(timer.enter(on_a_copy, footprint, partial(contender.active, self.pass_)))

        for row, contender in self.right:
            if self._attempt(row, partial(enter, contender)):
                rows.append(row)
        if not rows:
            return
        try:
            with self._step(None):
                device = timer.device_ms(entries)
                clocked = timer.clock(entries, max(spread.median for spread in device))
        except Failure as failure:
            _fail(rows, failure, "while the providers took turns: ")
            return
        for row, entry, on_device, (host, wall) in zip(rows, entries, device, clocked, strict=True):
            row.timing = entry.timing
            if entry.timing != "empty":
                row.p20_ms, row.median_ms, row.p80_ms = on_device
            row.host_p20_us, row.host_us, row.host_p80_us = host
            row.wall_p20_ms, row.wall_ms, row.wall_p80_ms = wall

    def _credited(self) -> list[Row]:
        return [row for row in self.rows if row.status != "reference"]

    def _attempt(self, row: Row, work: Callable[[], None]) -> bool:
        try:
            with self._step(row.provider):
                work()
        except Failure as failure:
            _fail([row], failure)
            return False
        return True

    def _step(self, provider: str | None) -> AbstractContextManager[None]:
        step = Step(self.suite.name, self.rows[0].case, self.case.dtype_name, self.pass_, provider)
        return self.watch.step(step, self.timer, _COMPILING if provider == "compile" else 1)


def _fail(rows: Sequence[Row], failure: Failure, prefix: str = "") -> None:
    for row in rows:
        row.status, row.message = failure.status, prefix + failure.why


def _not_counted(rows: Sequence[Row], failure: Failure, prefix: str = "") -> None:
    """Code that reads values cannot run on meta tensors, and is none the worse for it."""
    if failure.status == "failed" and re.search(r"\bmeta\b|^NotImplementedError", failure.why, re.IGNORECASE):
        for row in rows:
            row.message = f"not counted: {prefix}{failure.why}"
    else:
        _fail(rows, failure, prefix)
