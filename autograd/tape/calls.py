"""What a tape holds. A tensor's slot is its number on the tape, where the inputs come first."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilewise.kernels.protocol.backward import Backward
from tilewise.kernels.protocol.op import Op
from tilewise.kernels.runtime import Number
from tilewise.kernels.runtime.source import Code

Slots = tuple[int | None, ...]
Numbers = tuple[Number, ...]


class OpCall(NamedTuple):
    op: Op
    inputs: Slots
    numbers: Numbers
    outputs: Slots
    plan: Backward | None = None  # if a gradient is wanted
    kept: Slots = ()  # the tensors that it saves for backward
    forks: bool = False  # the last of the outputs is the first input again, for a skip connection


class TorchCall(NamedTuple):
    """A call that stays outside the nodes, and that autograd follows as usual."""

    function: Callable[..., object]
    args: Sequence[object]  # with `variable(slot)` for each tensor
    kwargs: dict[str, object]
    inputs: Slots
    outputs: Slots
    gives_tuple: bool
    gives_views: bool
    allocates: Slots  # those of the outputs whose layout PyTorch has chosen


Call = OpCall | TorchCall


def variable(slot: int | None) -> Code:
    """What a program calls the tensor."""
    return Code("None" if slot is None else f"v{slot}")
