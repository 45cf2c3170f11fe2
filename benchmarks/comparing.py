"""`compare`: what `convert` does to a training step of your own model."""

from collections.abc import Sequence

import torch
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.nn.parameter import is_lazy

from tilewise.autograd.op import Op
from tilewise.benchmarks import agreement
from tilewise.benchmarks.layers import Arguments, Twins
from tilewise.benchmarks.report import gains, terminal
from tilewise.benchmarks.report.report import Report
from tilewise.benchmarks.report.results import BenchmarkError
from tilewise.benchmarks.run import provenance
from tilewise.benchmarks.run.measure import Measurement
from tilewise.benchmarks.run.plan import Selection, plan
from tilewise.benchmarks.run.processes import Failure
from tilewise.benchmarks.run.supervisor import Watch
from tilewise.benchmarks.run.timing import Timer
from tilewise.kernels.runtime import INTERPRETING, introspection
from tilewise.nn.graph import placing
from tilewise.nn.graph.capture import ops_in, outcomes_in
from tilewise.nn.graph.conversion import check_model
from tilewise.nn.graph.hollow import in_isolation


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
            agreement.check(tasks, twins)
        else:
            agreement.check_on_cpu(tasks, model, arguments, ops)

    record.plotted = ["speedup", "peak/eager"] if timer else ["moved/eager", "peak/eager", "launches/eager"]
    # A layer that launches nothing, such as a dropout of rate 0, gets no line.
    busy = [t for t in tasks if t.case.large or any(row.launches != 0 and row.timing != "empty" for row in t.rows)]
    environment = provenance.environment(timer, quick=False, tuning=False)
    results = Report(environment, [row for task in busy for row in task.rows], [record])
    gains.show(results, [f"{op!r} has {outcome}." for op, outcome in outcomes.items()])
    return results


def _device_for(model: torch.nn.Module) -> torch.device:
    """The model's own card, or else the current one."""
    devices = [x.device for x in model.parameters()]
    if INTERPRETING or not torch.cuda.is_available() or any(device.type == "meta" for device in devices):
        return torch.device("meta")
    return next((d for d in devices if d.type == "cuda"), torch.device("cuda", torch.cuda.current_device()))
