"""Measuring one pass of one case: check every provider against float64, then time those that are right.

Without a GPU, a full-size case is counted instead, and only a small one is checked.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch

from tilewise.benchmarks.compiling import autotuned
from tilewise.benchmarks.report.results import Reading, Row
from tilewise.benchmarks.run import counting, credit
from tilewise.benchmarks.run.checking import Judge
from tilewise.benchmarks.run.plan import Task
from tilewise.benchmarks.run.processes import Failure
from tilewise.benchmarks.run.supervisor import Watch
from tilewise.benchmarks.run.timing import WARM_UP, Clocked, Entry, Timer
from tilewise.benchmarks.run.workload import Contender, Inputs, Outputs, flatten
from tilewise.kernels.runtime import INTERPRETING

T = TypeVar("T")

_SHARED = "the inputs or the reference: "
_COMPILE_PATIENCE = 5  # times the timeout, for torch.compile, which shows no progress for minutes


class Step(NamedTuple):
    """What a hang, a crash or a fault is blamed on."""

    suite: str
    case: str
    dtype: str
    pass_: str
    provider: str | None  # None for work that all the providers share, such as making the inputs

    def covers(self, row: Row) -> bool:
        """Whether the row is lost with this step. The case's other passes are, since they would end the same way."""
        same_case = (self.suite, self.case, self.dtype) == (row.suite, row.case, row.dtype)
        return same_case and self.provider in (None, row.provider)


class Measurement:
    """Fills in a task's rows, one for each provider. Whatever goes wrong becomes a row's status."""

    def __init__(self, task: Task, timer: Timer | None, watch: Watch[Step, Path], *, check: bool = True) -> None:
        self.suite, self.case, self.pass_, self.rows = task
        self.timer, self.watch, self.device = timer, watch, timer.device if timer else "cpu"
        self.check = check  # False for `compare`, which checks results afterwards and lets a model's Ops fall back
        self.passed: list[tuple[Row, Contender]] = []  # the providers whose results are right, which are timed

    def run(self) -> None:
        is_counted = any(row.counted for row in self.rows)
        is_small = is_counted and (self._count() or self.case.role == "small")
        if not is_counted or (is_small and self.check and INTERPRETING):
            self._check_and_time()
        for row in self.rows:
            if row.status == "not run":
                row.status = "ok"

    def _count(self) -> bool:
        """Returns whether the case proves small enough to interpret."""
        count = self._attempt(partial(counting.Count, self.suite, self.case, self.pass_), self.rows, _SHARED)
        if count is not None:
            for row in self.rows:
                fill = credit.crediting(row, self.suite, self.check)(count.fill)
                self._attempt(partial(fill, row), [row])
            for row in self._credited():
                count.add_least(row)
        for row in self.rows:
            # Code that reads values cannot run on meta tensors, and is none the worse for it.
            if row.status == "failed" and re.search(r"\bmeta\b|NotImplementedError: ", row.message, re.IGNORECASE):
                row.status, row.message = "not run", f"not counted: {row.message}"
        return count is not None and count.is_small

    def _check_and_time(self) -> None:
        def prepare() -> tuple[Inputs, Judge | None]:
            eager = Contender(self.suite, self.suite.checked(self.case), self.suite.provider("eager"), self.device)
            inputs = eager.make_inputs()
            return inputs, Judge(eager, self.pass_, inputs) if self.check else None

        inputs, judge = self._attempt(prepare, self._credited(), _SHARED) or (None, None)
        if inputs is None:
            return
        for row in self._credited():
            self._attempt(partial(self._check, row, judge, inputs), [row])
        del judge  # the float64 results are the largest tensors here
        if self.timer is not None:
            self._time(inputs, self.timer)

    def _check(self, row: Row, judge: Judge | None, inputs: Inputs) -> None:
        suite, checked = self.suite, self.suite.checked(self.case)
        declared = row.provider in suite.providers
        provider = suite.provider(row.provider) if declared else autotuned(suite.provider("eager"), self.pass_)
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
            self.passed.append((row, contender))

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
            with counting.noting_saved_bytes(row, inputs, contender.provider):
                found, row.peak_bytes = self.timer.with_peak_bytes(contender.prepare(pass_, inputs))
        return flatten(found)

    def _time(self, inputs: Inputs, timer: Timer) -> None:
        footprint = inputs.nbytes + min((row.peak_bytes or 0 for row, _ in self.passed), default=0)

        def enter(contender: Contender) -> Entry:
            active = partial(contender.active, self.pass_)
            return timer.enter(lambda: contender.prepare(self.pass_, inputs.copy()), footprint, active)

        def take_turns() -> list[tuple[Reading, Clocked]]:
            device = timer.device_ms(entries)
            return list(zip(device, timer.clock(entries, max(ms.value for ms in device)), strict=True))

        entered = [(row, self._attempt(partial(enter, contender), [row])) for row, contender in self.passed]
        rows, entries = [row for row, entry in entered if entry], [entry for _, entry in entered if entry]
        times = self._attempt(take_turns, rows, "while the providers took turns: ") if rows else None
        for row, entry, (on_device, (host, wall)) in zip(rows, entries, times or (), strict=False):
            row.timing = entry.timing
            if entry.timing != "empty":
                row.p20_ms, row.median_ms, row.p80_ms = on_device
            row.host_p20_us, row.host_us, row.host_p80_us = host
            row.wall_p20_ms, row.wall_ms, row.wall_p80_ms = wall

    def _credited(self) -> list[Row]:
        """The rows other than those in which an Op fell back to its reference."""
        return [row for row in self.rows if row.status != "reference"]

    def _attempt(self, work: Callable[[], T], rows: Sequence[Row], shared: str = "") -> T | None:
        """What `work` returns, or None if it fails, which becomes the rows' status.

        It is one provider's work, unless `shared` describes what is being done for all of them.
        """
        provider = None if shared else rows[0].provider
        step = Step(self.suite.name, self.rows[0].case, self.case.dtype_name, self.pass_, provider)
        try:
            with self.watch.step(step, self.timer, _COMPILE_PATIENCE if provider == "compile" else 1):
                return work()
        except Failure as failure:
            for row in rows:
                row.status, row.message = failure.status, shared + failure.why
            return None
