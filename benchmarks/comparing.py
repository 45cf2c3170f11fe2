"""`compare`: what `convert` does to a training step of your own model."""

from collections.abc import Sequence

import torch
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.nn.parameter import is_lazy

from tilewise.autograd.op import Op
from tilewise.benchmarks.layers import Arguments, Twins
from tilewise.benchmarks.report import gains, terminal
from tilewise.benchmarks.report.report import Report
from tilewise.benchmarks.report.results import BenchmarkError, Row
from tilewise.benchmarks.run import provenance
from tilewise.benchmarks.run.checking import Judge
from tilewise.benchmarks.run.counting import INTERPRETED
from tilewise.benchmarks.run.measure import Measurement
from tilewise.benchmarks.run.plan import Selection, Task, plan
from tilewise.benchmarks.run.processes import Failure
from tilewise.benchmarks.run.supervisor import Watch
from tilewise.benchmarks.run.timing import Timer
from tilewise.benchmarks.run.workload import Contender, flatten
from tilewise.kernels.costs import Cost
from tilewise.kernels.runtime import INTERPRETING, introspection
from tilewise.nn.graph import placing
from tilewise.nn.graph.capture import ops_in, outcomes_in
from tilewise.nn.graph.conversion import check_model
from tilewise.nn.graph.hollow import in_isolation

_CHECKED_ON_CPU = Cost(bytes=2**30, multiplies=2**32)  # up to these, PyTorch checks a step in seconds


def compare(model: torch.nn.Module, /, *inputs: object, ops: Sequence[Op] | None = None, **named: object) -> Report:
    """Measure a training step on these inputs, converted and not, whole and by layer, and print where it gains.

    On a GPU the step is timed, the whole of it under `torch.compile` too, and otherwise counted on the meta device. Its
    results and gradients are then checked against float64. It runs on copies, so the model, its gradients and
    buffers, and the random streams stay as they were. No file is written.

    With `ops`, by default those that the model was converted with, it measures only the whole step, also without them.
    """
    check_model("compare", model)
    ops = placing.checked("compare", ops_in(model) if ops is None else ops)
    if isinstance(model, DistributedDataParallel | DataParallel):
        model = model.module
    if any(map(is_lazy, model.parameters())):
        raise BenchmarkError("compare(): the model has lazy layers that lack their sizes: call it once first")
    device, arguments = _device_for(model), Arguments(inputs, named)
    autocast = torch.get_autocast_dtype("cuda") if device.type == "cuda" and torch.is_autocast_enabled("cuda") else None
    with (
        in_isolation(device if device.type == "cuda" else torch.device("cpu")),
        torch.cuda.device(device.index if device.type == "cuda" else -1),
        introspection.uncompiled(),
        introspection.cudnn_benchmark(),
    ):
        try:
            twins = Twins(model, arguments, device, autocast, ops)
        except Exception as error:
            why = Failure.of(error).why
            raise BenchmarkError(f"compare(): the model's step does not run on {device}: {why}") from error
        timer = Timer(seconds=0.1) if device.type == "cuda" else None
        tasks, (record,) = plan([twins.suite], Selection(), on_gpu=timer is not None)
        for task in terminal.track(tasks, len(tasks), twins.suite.name):
            Measurement(task, timer, Watch(), check=False).run()
        outcomes = outcomes_in(twins.models["tilewise"])
        if timer is not None:
            _check(tasks, twins)
        else:
            _check_on_cpu(tasks, model, arguments, ops)

    record.plotted = ["speedup", "peak/eager"] if timer else ["moved/eager", "peak/eager", "launches/eager"]
    # A layer that launches nothing, such as a dropout of rate 0, gets no line.
    busy = [t for t in tasks if t.case.large or any(row.launches != 0 and row.timing != "empty" for row in t.rows)]
    environment = provenance.environment(timer, quick=False, tuning=False)
    results = Report(environment, [row for task in busy for row in task.rows], [record])
    gains.show(results, [f"{op!r} has {outcome}." for op, outcome in outcomes.items()])
    return results


def _device_for(model: torch.nn.Module) -> torch.device:
    """Meta, if the step cannot be timed. Otherwise the model's own GPU, or else the current one."""
    devices = [x.device for x in model.parameters()]
    if INTERPRETING or not torch.cuda.is_available() or any(device.type == "meta" for device in devices):
        return torch.device("meta")
    return next((d for d in devices if d.type == "cuda"), torch.device("cuda", torch.cuda.current_device()))


def _check(tasks: Sequence[Task], twins: Twins) -> None:
    """Fills in the rows' errors against float64. It turns the twins' dropout off, so it comes after the measuring.

    Whatever stops a check, such as a dtype that the model fixes, is noted, and the measurements stand.
    """
    twins.make_deterministic()
    for task in tasks:
        rows = [row for row in task.rows if row.provider != "compile"]
        if all(row.status == "ok" for row in rows):
            try:
                _check_rows(task._replace(suite=twins.suite, rows=rows), twins.device.type)
            except Exception as error:
                _not_checked(rows, Failure.of(error).why)


def _check_on_cpu(tasks: Sequence[Task], model: torch.nn.Module, arguments: Arguments, ops: Sequence[Op]) -> None:
    """Counting gives no values to check, so this makes new twins on the CPU. The first task is the whole step."""
    whole = tasks[0].rows
    costs = (Cost(bytes=row.bytes_moved or 0, multiplies=row.multiplies or 0) for row in whole)
    if any(x.is_meta for x in (*model.parameters(), *introspection.tensors_in(arguments))):
        _not_checked(whole, "meta tensors have no values")
    elif not all(cost.fits(INTERPRETED if INTERPRETING else _CHECKED_ON_CPU) for cost in costs):
        _not_checked(whole, "the step is too large for the CPU")
    else:
        try:
            _check(tasks, Twins(model, arguments, torch.device("cpu"), None, ops))
        except Exception as error:
            _not_checked(whole, Failure.of(error).why)


def _check_rows(task: Task, device: str) -> None:
    suite, case, pass_, rows = task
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
