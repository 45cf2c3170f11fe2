"""Counting the launches and bytes of a training step: ours, and PyTorch's by the layer that asks for them."""

import sys
import traceback
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import FrameType

import torch
from torch import Tensor

from tilewise.kernels.linear.zero_rows.kernels import compact_kernel, fill_kernel
from tilewise.kernels.op import Op
from tilewise.kernels.runtime import Launch, traffic
from tilewise.kernels.runtime.introspection import OperatorCall, OperatorMode, tensors_in, uncompiled
from tilewise.nn.convert.hollow import Values, hollow_copy
from tilewise.nn.convert.probe import in_isolation

_SHOWN = 5  # parts
_MOSTLY_IDLE = (compact_kernel, fill_kernel)  # they touch their matrices only if a gradient has rows of zeros


@dataclass
class Part:
    """Some of a step's work."""

    kind: str = ""  # the class of the layers that ask for it
    launches: int = 0
    bytes: int = 0
    operators: Counter[str] = field(default_factory=Counter)  # the bytes of each

    def add(self, operator: str, moved: int) -> None:
        self.launches += 1
        self.bytes += moved
        self.operators[operator] += moved


@dataclass(repr=False)
class StepCount:
    ours: Part
    left: list[Part]  # the most bytes first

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


def count_step(model: torch.nn.Module, inputs: Sequence[object], named: Mapping[str, object]) -> StepCount:
    """Forward, and backward from the result's `loss`, or without one from all its tensors."""
    if isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        model = model.module
    device = next((x.device for x in model.parameters() if x.is_cuda), torch.device("cpu"))
    ours, values = Part(), Values()

    def count(launch: Launch, moved: int) -> None:
        ours.add(launch.name, 0 if launch.kernel in _MOSTLY_IDLE else moved)

    try:
        with in_isolation(device), uncompiled(), traffic.fused_as_on_cuda(), traffic.counting_launches(count):
            twin, (inputs, named) = hollow_copy(model, (inputs, named), values)
            with _Counter(model, twin, values) as counter:
                roots = _roots(twin(*inputs, **named))
                torch.autograd.backward(roots, [torch.empty_like(root) for root in roots])
    except Exception as error:
        first_line = str(error).partition("\n")[0]
        raise RuntimeError(
            f"explain(): a step could not run on meta tensors ({type(error).__name__}: {first_line}). Check the "
            "inputs; a model that branches on its activations, or names a device, can be explained only without them"
        ) from error
    return StepCount(ours, sorted(counter.parts.values(), key=lambda part: -part.bytes))


def _roots(result: object) -> list[Tensor]:
    loss = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", None)
    return [y for y in tensors_in(result if loss is None else loss) if y.requires_grad]


class _Counter(OperatorMode):
    """PyTorch's operators. One in the backward pass belongs to the layer whose forward made its autograd node."""

    def __init__(self, model: torch.nn.Module, twin: torch.nn.Module, values: Values) -> None:
        super().__init__()
        self.values = values
        self.originals = {id(x) for x in (*model.parameters(), *model.buffers())}
        self.kinds = {id(layer): type(layer).__name__ for layer in twin.modules()}
        self.makers: dict[int | None, str] = {}
        self.parts: dict[str, Part] = {}

    def handle(self, call: OperatorCall) -> object:
        if any(id(x) in self.originals for x in tensors_in(call.arguments)):
            raise RuntimeError("a wrapper or a closure in the copy calls the model itself")
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
        if any(frame.f_code is Op.outputs.__code__ for frame in frames):  # it runs a reference only for its shapes
            return call.run()
        if kind := self._running_layer(frames):
            self.makers.setdefault(traffic.newest_node(), kind)
        elif call.name in ("add", "add_"):
            kind = "autograd's sums of gradients"
        else:
            kind = self.makers.get(traffic.running_node(), "autograd")
        result = self.values.run(call)
        if (moved := traffic.bytes_moved(call, result, "meta")) is not None:
            self.parts.setdefault(kind, Part(kind)).add(call.name, moved)
        return result

    def _running_layer(self, frames: list[FrameType]) -> str | None:
        """From the stack, since a hook would keep layers from fusing."""
        for frame in frames:
            if frame.f_code.co_varnames[:1] == ("self",) and (kind := self.kinds.get(id(frame.f_locals.get("self")))):
                return kind
        return None
