"""Rotary position embedding, in one pass each way. Only the tables are saved."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tilewise.kernels.blocks.addressing import memory_order
from tilewise.kernels.blocks.elementwise import launch_elementwise
from tilewise.kernels.protocol import checks
from tilewise.kernels.protocol.op import OnlyInput, Op, Specs, Tensors
from tilewise.kernels.protocol.spec import Spec
from tilewise.kernels.rotary.kernels import rotary_kernel


class Rotary(Op):
    """input * cos + cat(-second half, first half) * sin, along the last dimension. The tables broadcast."""

    widens: bool = True  # the result has the widest dtype of the three, and not the input's

    replays = True
    strided = True
    Gradients = OnlyInput

    def reference(self, input: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        y = input * cos + _quarter_turn(input) * sin
        return y if self.widens else y.to(input.dtype)

    def outputs(self, input: Tensor, cos: Tensor, sin: Tensor) -> Spec:
        if input.dim() == 0 or input.shape[-1] % 2:
            raise RuntimeError(f"rotary(): the last dimension must be even, but input's shape is {tuple(input.shape)}")
        checks.check_broadcasts("rotary", input.shape, cos=cos, sin=sin)
        widest = torch.promote_types(torch.result_type(input, cos), torch.result_type(input, sin))
        return Spec.like(input, widest if self.widens else input.dtype)

    def forward(self, input: Tensor, cos: Tensor, sin: Tensor, out: Tensor) -> None:
        _rotate(input, cos, sin, out, transposed=False)

    def gradients(self, input: Tensor, cos: Tensor, sin: Tensor) -> Specs:
        return Spec.like(input), None, None

    def keep(self, wanted: Sequence[bool], input: Tensor, cos: Tensor, sin: Tensor, out: Tensor) -> Tensors:
        return cos, sin

    def backward(self, dy: Tensor, cos: Tensor, sin: Tensor, dx: Tensor, dcos: None, dsin: None) -> None:
        _rotate(dy, cos, sin, dx, transposed=True)

    def reference_backward(self, douts: Sequence[Tensor], kept: Sequence[Tensor], specs: Specs) -> Tensors:
        (dy,), (cos, sin) = douts, kept
        return dy * cos - _quarter_turn(dy * sin), None, None


def _quarter_turn(x: Tensor) -> Tensor:
    first, second = x.reshape(*x.shape[:-1], 2, x.shape[-1] // 2).unbind(-2)
    return torch.cat((-second, first), dim=-1)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, out: Tensor, *, transposed: bool) -> None:
    halves = [half for tensor in (x, cos, sin, out) for half in tensor.expand(x.shape).chunk(2, dim=-1)]
    launch_elementwise(rotary_kernel, halves, memory_order(out.stride()), TRANSPOSED=transposed)
