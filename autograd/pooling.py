"""Differentiable pooling in two dimensions. The input is never saved: a maximum keeps one byte, a mean nothing."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewise.autograd import support
from tilewise.autograd.lazy.function import Function
from tilewise.autograd.library import opaque
from tilewise.kernels import checks
from tilewise.kernels.pool import launcher
from tilewise.kernels.pool import op as definition
from tilewise.kernels.pool.op import INDICES, Pool, Size, adaptive, sliding
from tilewise.kernels.runtime import uses_kernels


def max_pool2d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The largest element of each window of input [batch, channels, height, width], and if asked its index."""
    return _pool(sliding("max_pool2d", kernel_size, stride, padding, dilation, ceil_mode), input, return_indices)


def avg_pool2d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window of input [batch, channels, height, width]."""
    pool = sliding("avg_pool2d", kernel_size, stride, padding, 1, ceil_mode, count_include_pad, divisor_override)
    return _pool(pool, input)


def adaptive_avg_pool2d(input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
    """The means of windows that give [batch, channels, *output_size]. None keeps the input's size."""
    pool = adaptive(input, output_size)
    if pool.size == (1, 1) and (input.dim() == 2 or input.dim() > 4):  # PyTorch's global mean takes any rank
        planes = input.reshape(math.prod(input.shape[:-2]), *input.shape[-2:])
        return _pool(pool, planes).view(*input.shape[:-2], 1, 1).clone()
    return _pool(pool, input)


def _pool(pool: Pool, x: Tensor, return_indices: bool = False) -> Any:
    if not isinstance(x, Tensor):
        checks.check_tensors(pool.op, input=x)
    if not uses_kernels(x):
        return pool.reference(x, return_indices)
    if support.needs_graph(x):
        results = Pooling.apply(x, pool, INDICES if return_indices else pool.least_saved)
    else:
        results = _forward(x, INDICES if return_indices else None, *_flat(pool))
    return results if return_indices else results[0]


def _flat(pool: Pool) -> tuple[str, list[int], bool, bool, int | None]:
    return pool.op, [*pool.size, *pool.stride, *pool.padding, *pool.dilation], *pool[5:]


def _restore(op: str, sizes: list[int], *flags: Any) -> Pool:
    return Pool._make([op, *zip(sizes[::2], sizes[1::2], strict=True), *flags])


@opaque("pool", lambda x, save, *pool: definition.forward_results(_restore(*pool), x, save))
def _forward(
    x: Tensor, save: torch.dtype | None, op: str, sizes: list[int], ceil: bool, count_pad: bool, divisor: int | None
) -> tuple[Tensor | None, ...]:
    return launcher.forward(None, _restore(op, sizes, ceil, count_pad, divisor), x, save, None, None)


@opaque("pool_backward", lambda *arguments: (definition.backward_result(_restore(*arguments[4:]), *arguments[:4]),))
def _backward(
    dy: Tensor,
    saved: Tensor | None,
    shape: list[int],
    channels_last: bool,
    op: str,
    sizes: list[int],
    ceil: bool,
    count_pad: bool,
    divisor: int | None,
) -> tuple[Tensor | None, ...]:
    pool = _restore(op, sizes, ceil, count_pad, divisor)
    return (launcher.backward(None, pool, dy, saved, tuple(shape), channels_last, None, False),)


class Pooling(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, pool: Pool, save: torch.dtype | None) -> tuple[Any, Any]:
        y, saved = _forward(x, save, *_flat(pool))
        ctx.pool, ctx.shape = pool, list(x.shape)
        ctx.channels_last = x.dim() == 4 and x.stride(1) == 1 and x.shape[1] > 1
        support.save(ctx, saved)
        return y, saved if save == INDICES else None

    @staticmethod
    def backward(ctx: Any, dy: Tensor, _: Any) -> tuple[Tensor | None, ...]:
        (saved,) = ctx.saved_tensors
        if support.is_plain_backward(dy):
            return _backward(dy, saved, ctx.shape, ctx.channels_last, *_flat(ctx.pool))[0], None, None
        return definition.reference_gradient(ctx.pool, dy, saved, ctx.shape), None, None
