"""Differentiable dropout, which saves only its seed."""

from typing import Any

import torch
from torch import Tensor

from tilewise.autograd import support
from tilewise.autograd.lazy.function import Function
from tilewise.autograd.library import opaque
from tilewise.kernels import checks
from tilewise.kernels.dropout import op as launchers
from tilewise.kernels.runtime import uses_kernels


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zero each element with probability `p`, and scale the others by 1 / (1 - p).

    The seed is drawn on the device from PyTorch's generator. So `torch.manual_seed` and checkpointing repeat the
    mask, and each replay of a CUDA graph has a new one. It is not the mask that PyTorch's dropout would draw.
    """
    launchers.check_probability(p)
    if not isinstance(input, Tensor):
        checks.check_tensors("dropout", input=input)
    if not training or p == 0:
        return input
    if not uses_kernels(input):
        return torch.nn.functional.dropout(input, p, training, inplace)
    if inplace and torch.compiler.is_compiling():
        return input.copy_(dropout(input, p))
    if inplace:
        support.check_in_place("dropout", input)
        checks.check_writable("dropout", {"input": input}, {})
    seed = torch.randint(2**63 - 1, (1,), device=input.device)
    # Numbering the elements in the order of memory keeps channels-last tensors on 16-byte accesses.
    order = list(range(input.dim()))
    if input.dim() > 2 and input.stride(1) == 1 and input.shape[1] > 1:
        order = [0, *order[2:], 1]
    if inplace or support.needs_graph(input):
        return Dropout.apply(input, float(p), seed, order, inplace)
    return _dropout(input, float(p), seed, order)[0]


@opaque("dropout", lambda x, *_: (torch.empty_like(x),))
def _dropout(x: Tensor, p: float, seed: Tensor, order: list[int]) -> tuple[Tensor]:
    return (launchers.forward(None, x, p, seed, tuple(order), None, False),)


class Dropout(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, p: float, seed: Tensor, order: list[int], inplace: bool) -> Any:
        ctx.p, ctx.order = p, order
        support.save(ctx, seed)
        if not inplace:
            return _dropout(x, p, seed, order)[0]
        ctx.mark_dirty(x)
        return launchers.forward(None, x, p, seed, tuple(order), x, False)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (seed,) = ctx.saved_tensors
        if support.is_plain_backward(dy):
            return _dropout(dy, ctx.p, seed, ctx.order)[0], None, None, None, None
        ones = torch.ones((), dtype=dy.dtype, device=seed.device).expand(dy.shape)
        return dy * _dropout(ones, ctx.p, seed, ctx.order)[0], None, None, None, None
