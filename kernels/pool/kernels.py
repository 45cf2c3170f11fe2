"""Pooling kernels. Each element that is written gathers what it needs, so backward needs no atomics.

A tile is channels by positions. Its index arithmetic is by position, and all its channels share it.
Windows overlap, but neighbours are in the same tile, so the repeated reads come from cache.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewise.kernels.blocks.addressing import Hinted, Strided, unhint, widen
from tilewise.kernels.blocks.rows import View, load, locate, row_sum, store, tile_cols, tile_count, tile_rows
from tilewise.kernels.conv.window import Divisors, offset, unravel_quickly

LOWEST = tl.constexpr(float("-inf"))


class PoolAxis(NamedTuple):
    """The windows along the height or the width."""

    inputs: int  # the input's size
    outputs: int
    SIZE: tl.constexpr  # 0 for adaptive windows
    STRIDE: tl.constexpr
    PADDING: tl.constexpr
    DILATION: tl.constexpr
    TAPS: tl.constexpr  # the most that one position gathers: elements forward, and windows backward
    UNROLL: tl.constexpr  # of the loop over those
    OVERHANGS: tl.constexpr  # some window has fewer elements at its end than TAPS


class Tiling(NamedTuple):
    """What the programs share out. Backward, a position is a cell of 2 x 2 elements."""

    channels: Hinted
    images: Hinted
    sizes: Divisors  # an image's positions, down and across
    blocks_m: Divisors  # the blocks of channels
    EVEN: tl.constexpr  # BLOCK_M divides the channels, so that they all share a mask
    INDEX: tl.constexpr


@triton.jit
def pool_kernel(
    x: Strided,  # like every tensor here, [batch, height, width, channels]
    y: Strided,
    saved: Strided,  # with MAX, or None: each maximum's number in its window (uint8), or index in its plane (int64)
    down: PoolAxis,
    across: PoolAxis,
    divisor: tl.tensor,  # None to divide by each window's size
    tiling: Tiling,
    MAX: tl.constexpr,
    COUNT_PADDING: tl.constexpr,  # in a window's size
    BLOCK_M: tl.constexpr,  # channels
    BLOCK_N: tl.constexpr,  # windows
) -> None:
    """The maximum of each window, or without MAX its mean."""
    image, i, j, channel, mask = _tile(tiling, BLOCK_M, BLOCK_N)
    top, bottom, height = _window(down, i, COUNT_PADDING)
    left, right, width = _window(across, j, COUNT_PADDING)
    bottom, right = tl.minimum(bottom, down.inputs), tl.minimum(right, across.inputs)
    acc = widen(tl.full((BLOCK_M, BLOCK_N), LOWEST if MAX else 0.0, x.ptr.dtype.element_ty))
    # If nothing exceeds -inf, the maximum is the first element that is no padding.
    best_y, best_x = tl.cdiv(tl.maximum(-top, 0), down.DILATION), tl.cdiv(tl.maximum(-left, 0), across.DILATION)
    is_empty = (top + best_y * down.DILATION >= bottom) | (left + best_x * across.DILATION >= right)
    best = tl.broadcast_to(tl.where(is_empty, -1, best_y * across.TAPS + best_x).to(tl.int32), acc.shape)
    for ky in tl.range(down.TAPS, loop_unroll_factor=down.UNROLL):
        for kx in tl.range(across.TAPS, loop_unroll_factor=across.UNROLL):
            inside = _is_inside(down, top, ky, bottom) & _is_inside(across, left, kx, right)
            if not tiling.EVEN:
                inside &= mask
            ptrs = _pointers(x, image, top + ky * down.DILATION, left, channel, kx * across.DILATION)
            value = widen(tl.load(ptrs, mask=inside, other=LOWEST if MAX else 0.0))
            if MAX:  # the first of equals and the last NaN, as in PyTorch
                wins = (value > acc) | (value != value)
                acc, best = tl.where(wins, value, acc), tl.where(wins, ky * across.TAPS + kx, best)
            else:
                acc += value
    if not MAX:
        acc /= height * width if divisor is None else divisor
    if saved is not None:  # before y, or ptxas keeps every comparison's result until y is stored
        if saved.ptr.dtype.element_ty == tl.int64:
            row, col = top + best // across.TAPS * down.DILATION, left + best % across.TAPS * across.DILATION
            where = tl.where(best < 0, -1, row.to(tl.int64) * across.inputs + col)
        else:
            where = best
        tl.store(_pointers(saved, image, i, j, channel), where, mask=mask)
    tl.store(_pointers(y, image, i, j, channel), acc, mask=mask)


@triton.jit
def pool_backward_kernel(
    dy: Strided,
    saved: Strided,  # from `pool_kernel` for a maximum, and None for a mean
    dx: Strided,
    down: PoolAxis,
    across: PoolAxis,
    divisor: tl.tensor,
    dx_width: tl.tuple,
    tiling: Tiling,
    COUNT_PADDING: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """A position is a cell of 2 x 2 elements of dx, which share the loads from the windows that reach any of them."""
    image, cell_y, cell_x, channel, mask = _tile(tiling, BLOCK_M, BLOCK_N)
    last_i, last_j = _last_window(down, cell_y), _last_window(across, cell_x)
    zero = widen(tl.zeros((BLOCK_M, BLOCK_N), dy.ptr.dtype.element_ty))
    sums = (zero, zero, zero, zero)
    for up in tl.range(down.TAPS, loop_unroll_factor=down.UNROLL):
        for back in tl.range(across.TAPS, loop_unroll_factor=across.UNROLL):
            i, j = last_i - up, last_j - back
            top, bottom, height = _window(down, i, COUNT_PADDING)
            left, right, width = _window(across, j, COUNT_PADDING)
            exists = (i >= 0) & (i < down.outputs) & (j >= 0) & (j < across.outputs)
            grad = widen(tl.load(_pointers(dy, image, i, last_j, channel, -back), mask=mask & exists, other=0.0))
            if saved is None:  # the channels share one division
                grad *= 1 / tl.cast(tl.where(exists, height * width, 1) if divisor is None else divisor, grad.dtype)
            else:
                where = tl.load(_pointers(saved, image, i, last_j, channel, -back), mask=mask & exists, other=0)
            added: tl.tuple = ()
            for k in tl.static_range(4):
                y, x = _distance(down, cell_y, top, up) + k // 2, _distance(across, cell_x, left, back) + k % 2
                takes = _holds(down, y, bottom - top) & _holds(across, x, right - left)
                if saved is not None:
                    if where.dtype == tl.int64:
                        takes &= where == (top + y).to(tl.int64) * across.inputs + left + x
                    else:
                        takes &= where == y // down.DILATION * across.SIZE + x // across.DILATION
                added = added + (tl.where(takes, sums[k] + grad, sums[k]),)
            sums = added

    columns = 2 * cell_x[:, :, None] + tl.arange(0, 2)[None, None, :]
    for k in tl.static_range(2):
        row = 2 * cell_y[:, :, None] + k
        inside = mask[:, :, None] & (row < down.inputs) & (columns < unhint(dx_width))
        ptrs = _pointers(dx, image[:, :, None], row, columns, channel[:, :, None])
        pair = tl.join(sums[2 * k], sums[2 * k + 1])
        if ACCUMULATE:
            pair += widen(tl.load(ptrs, mask=inside, other=0.0))
        tl.store(ptrs, pair, mask=inside)


@triton.jit
def mean_kernel(
    x: Strided, y: Strided, divisor: tl.tensor, view: View, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> None:
    """Global average pooling, in which a row is one channel of one image."""
    rows = tile_rows(tl.program_id(0), view, BLOCK_M)
    acc = tl.zeros((BLOCK_M, BLOCK_N), view.COMPUTE)
    for step in tl.range(1 if view.WHOLE else tile_count(view.N, BLOCK_N), num_stages=view.STAGES):
        acc += load(x, locate(view, rows, tile_cols(step, view, BLOCK_N)), view)
    store(y, locate(view, rows, tile_cols(0, view, 1)), row_sum(acc) / divisor)


@triton.jit
def mean_backward_kernel(
    dx: Strided,
    dy: Strided,
    divisor: tl.tensor,
    view: View,
    ACCUMULATE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    steps = 1 if view.WHOLE else tile_count(view.N, BLOCK_N)
    rows = tile_rows(tl.program_id(0) // steps, view, BLOCK_M)
    grad = load(dy, locate(view, rows, tile_cols(0, view, 1)), view) * (1 / tl.cast(divisor, view.COMPUTE))
    at = locate(view, rows, tile_cols(tl.program_id(0) % steps, view, BLOCK_N))
    store(dx, at, tl.broadcast_to(grad, (BLOCK_M, BLOCK_N)), ACCUMULATE)


@triton.jit
def _tile(tiling: Tiling, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tuple:
    """This program's (image, row, column) as [1, BLOCK_N], its channels as [BLOCK_M, 1], and the mask for stores.

    Beyond the last image, it repeats that one. So with EVEN, a load needs no mask but for the padding.
    """
    block_n, block_m = unravel_quickly(tl.program_id(0).to(tiling.INDEX), tiling.blocks_m)
    channel = (block_m * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    # Left to itself, the compiler would give each thread eight neighbours for the sake of the one store, and
    # scatter a warp's many loads over eight times as many cache lines.
    position = tl.max_contiguous(block_n * BLOCK_N + tl.arange(0, BLOCK_N), 1)[None, :]
    image, row, column = unravel_quickly(position, tiling.sizes)
    mask = image < unhint(tiling.images)
    if not tiling.EVEN:
        mask &= channel < unhint(tiling.channels)
    return tl.minimum(image, unhint(tiling.images) - 1), row, column, channel, mask


@triton.jit
def _pointers(
    x: Strided, image: tl.tensor, row: tl.tensor, column: tl.tensor, channel: tl.tensor, shift: tl.tensor = 0
) -> tl.tensor:
    """A row's loads share one address a channel. In planes, the `shift` across becomes a constant in each."""
    position = x.ptr + offset(x, (image, row, column), 0)
    return position + offset(x, (channel,), 3) + tl.cast(shift, tl.int64) * unhint(x.strides[2])


@triton.jit
def _window(axis: PoolAxis, index: tl.tensor, COUNT_PADDING: tl.constexpr) -> tl.tuple:
    """Where window `index` starts and stops, perhaps in the padding, and what an average counts."""
    if axis.SIZE == 0:
        wide = index.to(tl.int64)
        start = (wide * axis.inputs // axis.outputs).to(index.dtype)
        stop = tl.cdiv((wide + 1) * axis.inputs, axis.outputs).to(index.dtype)
        return start, stop, stop - start
    else:
        start = index * axis.STRIDE - axis.PADDING
        stop = start + ((axis.SIZE - 1) * axis.DILATION + 1)
        if COUNT_PADDING:
            return start, stop, tl.minimum(stop, axis.inputs + axis.PADDING) - start
        else:
            return start, stop, tl.minimum(stop, axis.inputs) - tl.maximum(start, 0)


@triton.jit
def _is_inside(axis: PoolAxis, start: tl.tensor, tap: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """Whether a window's element is no padding. For most, the compiler knows that."""
    distance = tl.cast(tap, start.dtype) * axis.DILATION
    inside = (distance >= axis.PADDING) | (start + distance >= 0)
    if axis.OVERHANGS:
        inside &= start + distance < stop
    return inside


@triton.jit
def _distance(axis: PoolAxis, cell: tl.tensor, start: tl.tensor, back: tl.tensor) -> tl.tensor:
    """From the `start` of the window that lies `back` before the cell's last, to the cell."""
    if axis.STRIDE == 1 or axis.STRIDE == 2:  # a constant, so the compiler knows which window holds which element
        return tl.cast(back, cell.dtype) * axis.STRIDE + ((1 + axis.PADDING) % axis.STRIDE - 1)
    else:
        return 2 * cell - start


@triton.jit
def _holds(axis: PoolAxis, distance: tl.tensor, length: tl.tensor) -> tl.tensor:
    """Whether a window that spans `length` has an element at `distance` from its start."""
    return (distance >= 0) & (distance < length) & (distance % axis.DILATION == 0)


@triton.jit
def _last_window(axis: PoolAxis, cell: tl.tensor) -> tl.tensor:
    """The last window that starts at or before the cell's second element. It may lie beyond the result."""
    if axis.SIZE == 0:
        return (((2 * cell.to(tl.int64) + 2) * axis.outputs - 1) // axis.inputs).to(cell.dtype)
    else:
        return (2 * cell + (1 + axis.PADDING)) // axis.STRIDE
