"""Pooling kernels. Each element that is written gathers what it needs, so backward needs no atomics.

A tile is channels by positions. Its index arithmetic is by position, and all its channels share it.
Windows overlap, but neighbours are in the same tile, so the repeated reads come from cache.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewise.kernels.blocks.addressing import Place, Strided, pointers, unravel
from tilewise.kernels.blocks.rows import View, load, locate, row_sum, store, tile_cols, tile_count, tile_rows


class PoolAxis(NamedTuple):
    """The windows along the height or the width."""

    inputs: int
    outputs: int
    SIZE: tl.constexpr  # 0 for adaptive windows
    STRIDE: tl.constexpr
    PADDING: tl.constexpr
    DILATION: tl.constexpr
    TAPS: tl.constexpr  # the most elements that one written element gathers


@triton.jit
def pool_kernel(
    x: Strided,
    y: Strided,
    saved: Strided,
    down: PoolAxis,
    across: PoolAxis,
    divisor: tl.tensor,
    view: View,
    MAX: tl.constexpr,
    COUNT_PADDING: tl.constexpr,
    UNROLL: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    channels, at, image, i, j = _tile(view, down.outputs, across.outputs, BLOCK_M, BLOCK_N)
    top, bottom, height = _window(down, i, COUNT_PADDING)
    left, right, width = _window(across, j, COUNT_PADDING)
    acc = tl.full((BLOCK_M, BLOCK_N), float("-inf") if MAX else 0.0, view.COMPUTE)
    best = tl.full((BLOCK_M, BLOCK_N), -1, tl.int32)
    for tap in tl.range(down.TAPS * across.TAPS, loop_unroll_factor=UNROLL):
        h, w = _tap_position(tl.cast(tap, tl.int32), top, left, down, across)
        inside = at.mask & ((h >= 0) & (h < bottom) & (w >= 0) & (w < right))
        value = load(x, Place((image, h, w, channels), inside), view)
        if MAX:  # the first of equals and the last NaN, as in PyTorch
            wins = inside & ((value > acc) | (value != value) | (best < 0))
            acc, best = tl.where(wins, value, acc), tl.where(wins, tap, best)
        else:
            acc += value
    if not MAX:
        acc /= height * width if divisor is None else divisor
    store(y, at, acc)
    if saved is not None:
        if saved.ptr.dtype.element_ty == tl.int64:
            row, col = _tap_position(best, top, left, down, across)
            store(saved, at, tl.where(best < 0, -1, row.to(tl.int64) * across.inputs + col))
        else:
            store(saved, at, best)


@triton.jit
def pool_backward_kernel(
    dy: Strided,
    saved: Strided,
    dx: Strided,
    down: PoolAxis,
    across: PoolAxis,
    divisor: tl.tensor,
    view: View,
    COUNT_PADDING: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    UNROLL: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    channels, at, image, h, w = _tile(view, down.inputs, across.inputs, BLOCK_M, BLOCK_N)
    last_i, last_j = _last_window(down, h), _last_window(across, w)
    acc = tl.zeros((BLOCK_M, BLOCK_N), view.COMPUTE)
    for tap in tl.range(down.TAPS * across.TAPS, loop_unroll_factor=UNROLL):
        back = tl.cast(tap, tl.int32)
        i, j = last_i - back // across.TAPS, last_j - back % across.TAPS
        top, bottom, height = _window(down, i, COUNT_PADDING)
        left, right, width = _window(across, j, COUNT_PADDING)
        covers = (i >= 0) & (h < bottom) & ((h - top) % down.DILATION == 0)
        covers &= (j >= 0) & (w < right) & ((w - left) % across.DILATION == 0)
        window = Place((image, i, j, channels), at.mask & covers)
        grad = load(dy, window, view)
        if saved is None:
            acc += grad / (tl.where(covers, height * width, 1) if divisor is None else divisor)
        else:
            if saved.ptr.dtype.element_ty == tl.int64:
                here = h.to(tl.int64) * across.inputs + w
            else:
                here = (h - top) // down.DILATION * across.SIZE + (w - left) // across.DILATION
            acc += tl.where(tl.load(pointers(saved, window.coords), mask=window.mask, other=0) == here, grad, 0.0)
    store(dx, at, acc, ACCUMULATE)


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
def _tile(view: View, height: tl.tensor, width: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tuple:
    """This program's channels, its place in the tensor that is written, and its positions (image, row, column)."""
    row_tiles = tile_count(view.M, BLOCK_M)
    channels = tile_rows(tl.program_id(0) % row_tiles, view, BLOCK_M)
    # Left to itself, the compiler would give each thread eight neighbours for the sake of the one store, and
    # scatter a warp's many loads over eight times as many cache lines.
    positions = tl.cast(tl.program_id(0) // row_tiles, view.INDEX) * BLOCK_N + tl.arange(0, BLOCK_N)
    positions = tl.max_contiguous(positions, 1)[None, :]
    return (channels, locate(view, channels, positions)) + unravel(positions, ((height, 1), (width, 1)))


@triton.jit
def _window(axis: PoolAxis, index: tl.tensor, COUNT_PADDING: tl.constexpr) -> tl.tuple:
    """Where window `index` starts (perhaps in the padding), where its elements stop, and what an average counts."""
    if axis.SIZE == 0:
        wide = index.to(tl.int64)
        start = (wide * axis.inputs // axis.outputs).to(index.dtype)
        stop = tl.cdiv((wide + 1) * axis.inputs, axis.outputs).to(index.dtype)
        return start, stop, stop - start
    else:
        start = index * axis.STRIDE - axis.PADDING
        padded_stop = tl.minimum(start + (axis.SIZE - 1) * axis.DILATION + 1, axis.inputs + axis.PADDING)
        stop = tl.minimum(padded_stop, axis.inputs)
        return start, stop, padded_stop - start if COUNT_PADDING else stop - tl.maximum(start, 0)


@triton.jit
def _last_window(axis: PoolAxis, position: tl.tensor) -> tl.tensor:
    """The last window that starts at or before `position`."""
    if axis.SIZE == 0:
        return (((position.to(tl.int64) + 1) * axis.outputs - 1) // axis.inputs).to(position.dtype)
    else:
        return tl.minimum((position + axis.PADDING) // axis.STRIDE, axis.outputs - 1)


@triton.jit
def _tap_position(tap: tl.tensor, top: tl.tensor, left: tl.tensor, down: PoolAxis, across: PoolAxis) -> tl.tuple:
    """The row and column of a window's element number `tap`."""
    return top + tap // across.TAPS * down.DILATION, left + tap % across.TAPS * across.DILATION
