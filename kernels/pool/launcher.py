"""Pooling at level 1, for input [batch, channels, height, width] or [channels, height, width].

Backward takes the forward call's arguments again, and uses only the shape and layout of `input`. With
`accumulate`, it adds the gradient to `out`.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from tilewise.kernels import checks, reference
from tilewise.kernels.blocks.addressing import Strided, cdiv, compute_dtype, power_of_two, strided
from tilewise.kernels.blocks.rows import Matrix, RowTile, runs_across
from tilewise.kernels.pool import op as definition
from tilewise.kernels.pool.kernels import Axis, mean_kernel, pool_backward_kernel, pool_kernel
from tilewise.kernels.pool.op import Pool, Size, adaptive, sliding
from tilewise.kernels.runtime import Workspace, replayed, uses_kernels


def max_pool2d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    *,
    out: Tensor | None = None,
    saved: Tensor | None = None,
) -> Tensor:
    """The largest element of each window.

    `saved`, of the result's shape, receives where it was: PyTorch's indices if it is int64, or, for windows of
    up to 255 elements, the element's number in its window if it is uint8.
    """
    return _apply(sliding("max_pool2d", kernel_size, stride, padding, dilation, ceil_mode), input, out, saved)


def avg_pool2d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """The mean of each window."""
    pool = sliding("avg_pool2d", kernel_size, stride, padding, 1, ceil_mode, count_include_pad, divisor_override)
    return _apply(pool, input, out, None)


def adaptive_avg_pool2d(input: Tensor, output_size: int | Sequence[int | None], *, out: Tensor | None = None) -> Tensor:
    """The means of windows that give `output_size`. None keeps the input's size."""
    return _apply(adaptive(input, output_size), input, out, None)


def max_pool2d_backward(
    grad_output: Tensor,
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    *,
    saved: Tensor,
    out: Tensor | None = None,
    accumulate: bool = False,
) -> Tensor:
    """The gradient of `max_pool2d`'s input, from the `saved` that it filled."""
    checks.check_tensors("max_pool2d_backward", saved=saved)
    pool = sliding("max_pool2d", kernel_size, stride, padding, dilation, ceil_mode)
    return _gradient(pool, grad_output, input, saved, out, accumulate)


def avg_pool2d_backward(
    grad_output: Tensor,
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    out: Tensor | None = None,
    accumulate: bool = False,
) -> Tensor:
    """The gradient of `avg_pool2d`'s input."""
    pool = sliding("avg_pool2d", kernel_size, stride, padding, 1, ceil_mode, count_include_pad, divisor_override)
    return _gradient(pool, grad_output, input, None, out, accumulate)


def adaptive_avg_pool2d_backward(
    grad_output: Tensor,
    input: Tensor,
    output_size: int | Sequence[int | None],
    *,
    out: Tensor | None = None,
    accumulate: bool = False,
) -> Tensor:
    """The gradient of `adaptive_avg_pool2d`'s input."""
    return _gradient(adaptive(input, output_size), grad_output, input, None, out, accumulate)


def _apply(pool: Pool, x: Tensor, out: Tensor | None, saved: Tensor | None) -> Tensor:
    checks.check_tensors(pool.op, input=x)
    checks.check_writable(pool.op, {"out": out, "saved": saved}, {"input": x})
    if uses_kernels(x, out):
        y, _ = forward(None, pool, x, None, out, saved)
        checks.mark_written(out, saved)
        return y
    y, _ = definition.forward_results(pool, x, None, out, saved)
    with reference.as_launcher(x):
        if saved is None:
            return y.copy_(pool.reference(x))
        values, indices = pool.reference(x, return_indices=True)
        saved.copy_(definition.as_saved(pool, indices, x.shape[-1], saved.dtype))
        return y.copy_(values)


def _gradient(pool: Pool, dy: Tensor, x: Tensor, saved: Tensor | None, out: Tensor | None, accumulate: bool) -> Tensor:
    op = f"{pool.op}_backward"
    checks.check_tensors(op, grad_output=dy, input=x)
    checks.check_accumulate(op, accumulate, out)
    checks.check_writable(op, {"out": out}, {"grad_output": dy, "saved": saved})
    arguments = (pool, dy, saved, tuple(x.shape), definition.is_channels_last(x), out)
    if uses_kernels(dy, out):
        dx = backward(None, *arguments, accumulate)
        checks.mark_written(out)
        return dx
    dx = definition.backward_result(*arguments)
    with reference.as_launcher(dy):
        return reference.deliver(definition.reference_gradient(pool, dy, saved, x.shape), dx, accumulate)


@replayed
def forward(
    _: Workspace, pool: Pool, x: Tensor, save: torch.dtype | None, out: Tensor | None, saved: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """y, and where the maxima were if `save` gives a dtype for that."""
    results = definition.forward_results(pool, x, save, out, saved)
    x, y, where = _batched(x, *results)
    if not y.numel():
        return results
    area, is_max = x.shape[2] * x.shape[3], pool.op == "max_pool2d"
    covers_all = pool.op == "adaptive_avg_pool2d" or (pool.size == x.shape[2:] and not any(pool.padding))
    if not is_max and covers_all and y.shape[2:] == (1, 1):
        matrix = Matrix([x, y.expand(x.shape)], [0, 1], compute_dtype(x.dtype))
        matrix.launch(mean_kernel, *matrix.operands, pool.divisor_override or area)
        return results
    matrix = _matrix([y, where])
    _launch(pool_kernel, matrix, pool, [_gathered(x), *matrix.operands], _axes(pool, x, y, False), MAX=is_max)
    return results


@replayed
def backward(
    _: Workspace,
    pool: Pool,
    dy: Tensor,
    saved: Tensor | None,
    shape: tuple[int, ...],
    channels_last: bool,
    out: Tensor | None,
    accumulate: bool,
) -> Tensor:
    result = definition.backward_result(pool, dy, saved, shape, channels_last, out)
    if not dy.numel():
        return result if accumulate else result.zero_()
    dy, saved, dx = _batched(dy, saved, result)
    matrix = _matrix([dx])
    operands = [_gathered(dy), _gathered(saved), *matrix.operands]
    _launch(pool_backward_kernel, matrix, pool, operands, _axes(pool, dx, dy, True), ACCUMULATE=accumulate)
    return result


def choose_tile(channels: int, channels_last: bool) -> RowTile:
    """A thread takes one position, and channels that share its index arithmetic.

    Channels-last, eight channels are one load. Otherwise each needs an address of its own, so four must do.
    """
    block_m = power_of_two(channels, most=64 if channels_last else 4)
    return RowTile(block_m, (1024 if channels_last and channels % 4 == 0 else 512) // block_m, 4, 1)


def _batched(*tensors: Tensor | None) -> list[Any]:
    return [tensor if tensor is None or tensor.dim() == 4 else tensor[None] for tensor in tensors]


def _gathered(tensor: Tensor | None) -> Strided | None:
    """With the channel as the last coordinate, so that a position's address is worked out once for all channels."""
    return None if tensor is None else strided(tensor.movedim(1, -1))


def _matrix(written: list[Any]) -> Matrix:
    first = written[0]
    return Matrix(written, [1], compute_dtype(first.dtype), tile=choose_tile(first.shape[1], runs_across(first, [1])))


def _axes(pool: Pool, x: Tensor, y: Tensor, backward: bool) -> list[Axis]:
    axes = []
    for inputs, outputs, size, stride, padding, dilation in zip(x.shape[2:], y.shape[2:], *pool[1:5], strict=True):
        if pool.op == "adaptive_avg_pool2d":  # even windows are ordinary ones, which need no divisions
            size = stride = 0 if inputs % outputs else inputs // outputs
        if size:
            taps = cdiv((size - 1) * dilation + 1, stride) if backward else size
        else:
            taps = 1 + (cdiv(outputs, inputs) if backward else cdiv(inputs, outputs))
        axes.append(Axis._make([inputs, outputs, *map(tl.constexpr, (size, stride, padding, dilation, taps))]))
    return axes


def _launch(kernel: Any, matrix: Matrix, pool: Pool, operands: list[Any], axes: list[Axis], **flags: bool) -> None:
    taps = axes[0].TAPS.value * axes[1].TAPS.value
    # A small window's loads are all in flight together. Backward has two loads a tap, so half the room.
    unroll = taps if taps <= (9 if kernel is pool_kernel else 4) else 2
    named = {"COUNT_PADDING": pool.count_include_pad, "UNROLL": unroll, **flags}
    matrix.launch(kernel, *operands, *axes, pool.divisor_override, grid=(matrix.row_tiles * matrix.steps,), **named)
