"""Checking a converted model and its layers against the original in float64, as a suite's providers are checked.

It comes after the measuring, and whatever stops it, such as a dtype that the model fixes, leaves the figures standing.
"""

from collections.abc import Sequence

import torch

from tilewise.autograd.op import Op
from tilewise.benchmarks.declare import Case, Pass
from tilewise.benchmarks.layers import Arguments, Twins
from tilewise.benchmarks.report.results import Row
from tilewise.benchmarks.run.checking import Judge
from tilewise.benchmarks.run.counting import INTERPRETED
from tilewise.benchmarks.run.plan import Task
from tilewise.benchmarks.run.processes import Failure
from tilewise.benchmarks.run.workload import Contender, flatten
from tilewise.kernels.costs import Cost
from tilewise.kernels.runtime import INTERPRETING
from tilewise.kernels.runtime.introspection import tensors_in

_ON_CPU = Cost(bytes=2**30, multiplies=2**32)  # up to these, PyTorch checks a step in seconds


def check(tasks: Sequence[Task], twins: Twins) -> None:
    """Fills in the rows' errors. The twins are of no use for measuring afterwards."""
    twins.make_deterministic()
    for _, case, pass_, all_rows in tasks:
        rows = [row for row in all_rows if row.provider != "compile"]
        if all(row.status == "ok" for row in rows):
            try:
                _check(twins, case, pass_, rows)
            except Exception as error:
                _not_checked(rows, Failure.of(error).why)


def check_on_cpu(tasks: Sequence[Task], model: torch.nn.Module, arguments: Arguments, ops: Sequence[Op]) -> None:
    """For tasks that were counted. The first is the whole step."""
    whole = tasks[0].rows
    costs = (Cost(bytes=row.bytes_moved or 0, multiplies=row.multiplies or 0) for row in whole)
    if any(x.is_meta for x in (*model.parameters(), *tensors_in(arguments))):
        _not_checked(whole, "meta tensors have no values")
    elif not all(cost.fits(INTERPRETED if INTERPRETING else _ON_CPU) for cost in costs):
        _not_checked(whole, "the step is too large for the CPU")
    else:
        try:
            check(tasks, Twins(model, arguments, torch.device("cpu"), None, ops))
        except Exception as error:
            _not_checked(whole, Failure.of(error).why)


def _check(twins: Twins, case: Case, pass_: Pass, rows: Sequence[Row]) -> None:
    suite, device = twins.suite, twins.device.type
    contenders = {row.provider: Contender(suite, case, suite.provider(row.provider), device) for row in rows}
    judge = Judge(contenders["eager"], pass_, contenders["eager"].make_inputs())
    for row in reversed(rows):  # eager first
        with contenders[row.provider].active(pass_):
            found = flatten(contenders[row.provider].prepare(pass_, judge.inputs.copy())())
        if not judge.accepts(row, found, tolerance=0.0) and row.provider == "eager":
            _not_checked(rows, f"unconverted, {row.message}")
            row.status, row.message = "ok", ""
            return


def _not_checked(rows: Sequence[Row], why: str) -> None:
    rows[0].message = rows[0].message or f"not checked: {why}"
