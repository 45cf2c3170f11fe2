"""Counting the launches and bytes of a training step: ours, and PyTorch's by the layer that asks for them."""

import sys
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tilewise.kernels.costs import Cost, Tally, as_on_h100
from tilewise.kernels.protocol.op import Op
from tilewise.kernels.runtime import Launch
from tilewise.kernels.runtime.introspection import OperatorCall, newest_node, running_node, tensors_in, uncompiled
from tilewise.nn.graph.hollow import Values, hollow_copy, in_isolation

_SHOWN = 5  # parts


@dataclass
class Part:
    """Some of a step's work."""

    kind: str = ""  # the class of the layers that ask for it
    launches: int = 0
    bytes: int = 0
    operators: Counter[str] = field(default_factory=Counter)  # the bytes of each

    def add(self, operator: str, cost: Cost) -> None:
        self.launches += cost.launches
        self.bytes += cost.bytes
        self.operators[operator] += cost.bytes


@dataclass(repr=False)
class StepCount:
    ours: Part
    left: list[Part]  # the most bytes first
    model: torch.nn.Module  # the copy that ran
    ops: Mapping[int, set[str]]  # by the id of one of its layers, the user's Ops that this ran

    @property
    def launches(self) -> int:
        return self.ours.launches + sum(part.launches for part in self.left)

    @property
    def bytes(self) -> int:
        return self.ours.bytes + sum(part.bytes for part in self.left)

    def __repr__(self) -> str:
        lines = [f"A step: {self.launches} launches, which move {self.bytes / 1e6:,.1f} MB"]
        lines.append(f"{self._shares(self.ours)} on Tilewise's kernels")
        for part in self.left[:_SHOWN]:
            operators = ", ".join(name.strip("_") for name, _ in part.operators.most_common(3))
            lines.append(f"{self._shares(part)} left in {part.kind} ({operators})")
        return "\n".join(lines)

    def _shares(self, part: Part) -> str:
        launches, moved = part.launches / max(self.launches, 1), part.bytes / max(self.bytes, 1)
        return f"  {launches:4.0%} of launches, {moved:4.0%} of bytes"


def count_step(
    model: torch.nn.Module,
    inputs: Sequence[object],
    named: Mapping[str, object],
    modes: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> StepCount:
    """Forward, and backward from the result's `loss`, or without one from all its tensors.

    The caller's modes do not reach the step, which runs inside `modes()`.
    """
    if isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        model = model.module
    device = next((x.device for x in model.parameters() if x.is_cuda), torch.device("cpu"))
    values = Values()
    try:
        with in_isolation(device), uncompiled(), as_on_h100():
            twin, (inputs, named) = hollow_copy(model, (inputs, named), values)
            with modes(), _Counter(twin, values) as counter:
                roots = roots_of(twin(*inputs, **named))
                torch.autograd.backward(roots, [torch.empty_like(root) for root in roots])
    except Exception as error:
        first_line = str(error).partition("\n")[0]
        raise RuntimeError(
            f"explain(): a step could not run on meta tensors ({type(error).__name__}: {first_line}). Check the "
            "inputs; a model that branches on its activations, or names a device, can be explained only without them"
        ) from error
    return StepCount(counter.ours, sorted(counter.parts.values(), key=lambda part: -part.bytes), twin, counter.ops)


def roots_of(result: object) -> list[Tensor]:
    loss = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", None)
    return [y for y in tensors_in(result if loss is None else loss) if y.requires_grad]


class _Counter(Tally):
    """One of PyTorch's operators in the backward pass belongs to the layer whose forward made its autograd node."""

    def __init__(self, twin: torch.nn.Module, values: Values) -> None:
        super().__init__()
        self.values = values
        self.kinds = {id(layer): type(layer).__name__ for layer in twin.modules()}
        self.makers: dict[int | None, str] = {}
        self.ours = Part()
        self.ops: dict[int, set[str]] = defaultdict(set)
        self.parts: dict[str, Part] = {}

    def run(self, call: OperatorCall) -> object:
        if kind := self._running_layer():
            self.makers.setdefault(newest_node(), kind)
        return self.values.run(call)

    def add(self, source: Launch | OperatorCall, cost: Cost) -> None:
        if isinstance(source, Launch):
            self.ours.add(source.name, cost)
            op = next((x for x in _callers() if isinstance(x, Op)), None)
            if op is not None and not type(op).__module__.startswith("tilewise."):
                self.ops[id(next((x for x in _callers() if id(x) in self.kinds), None))].add(type(op).__name__)
            return
        kind = self._running_layer()
        if kind is None:
            is_sum = source.name in ("add", "add_")
            kind = "autograd's sums of gradients" if is_sum else self.makers.get(running_node(), "autograd")
        self.parts.setdefault(kind, Part(kind)).add(source.name, cost)

    def _running_layer(self) -> str | None:
        for caller in _callers():
            if isinstance(caller, torch.fx.Node) and (stack := caller.meta.get("nn_module_stack")):
                return list(stack.values())[-1][1].__name__
            if id(caller) in self.kinds:
                return self.kinds[id(caller)]
        return None


def _callers() -> Iterator[object]:
    """The objects and graph nodes that are running, the innermost first. A hook would keep layers from fusing."""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if frame.f_code.co_varnames[:1] == ("self",):
            yield frame.f_locals.get("n" if frame.f_code is torch.fx.Interpreter.run_node.__code__ else "self")
