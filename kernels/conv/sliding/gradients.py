"""The sliding kernel's gradients of the weight and the bias. Each lane keeps sums of its own."""

import triton
import triton.language as tl

from tilewise.kernels.blocks.addressing import Strided, unhint
from tilewise.kernels.conv.sliding.strips import Extent, Lanes, Pattern, weight_offset, x_row
from tilewise.kernels.conv.window import offset


@triton.jit
def next_x_window(
    waiting: tl.tuple, x: Strided, lanes: Lanes, top: tl.tensor, extent: Extent, pattern: Pattern
) -> tl.tuple:
    """The window of x from row `top`: the rows that are `waiting` from the step before, and new ones below."""
    window: tl.tuple = ()
    for i in tl.static_range((pattern.WINDOW - pattern.ROWS_OUT) * pattern.WIDTH):
        # Adding 0 stands in for the move. Triton pipelines no loop that carries a value for two steps.
        window = window + (waiting[i] + 0.0 if i >= pattern.ROWS_OUT * pattern.WIDTH else waiting[i],)
    for i in tl.static_range(pattern.WINDOW - pattern.ROWS_OUT, pattern.WINDOW):
        window = window + x_row(x, lanes, top + i, extent, pattern)
    return window


@triton.jit
def add_to_dw(sums: tl.tuple, dy: tl.tuple, dy_masks: tl.tuple, x_window: tl.tuple, pattern: Pattern) -> tl.tuple:
    """The sums, with the terms of one row of dy."""
    result: tl.tuple = ()
    for slot in tl.static_range(pattern.WINDOW):
        if pattern.TAP[0][slot] >= 0:
            for term in tl.static_range(pattern.TERMS):
                acc = sums[pattern.TAP[0][slot] * pattern.TERMS + term]
                for x in tl.static_range(pattern.WIDTH):
                    if pattern.COLUMN[x][term] >= 0:
                        # Beyond dy's edge there is no term at all, where 0 times an infinite x would give NaN.
                        added = acc + dy[pattern.COLUMN[x][term]] * x_window[slot * pattern.WIDTH + x]
                        acc = tl.where(dy_masks[pattern.COLUMN[x][term]], added, acc)
                result = result + (acc,)
    return result


@triton.jit
def sum_without_halo(dy: tl.tuple, pattern: Pattern) -> tl.tensor:
    """What one row of dy adds to db."""
    total = dy[-pattern.RUN_STARTS[0]]
    for i in tl.static_range(1, pattern.SOURCE_WIDTH):
        total += dy[i - pattern.RUN_STARTS[0]]
    return total


@triton.jit
def store_dw(
    dw: Strided, sums: tl.tuple, slice_: tl.tensor, channels: tl.tensor, extent: Extent, pattern: Pattern
) -> None:
    """Each program of a block of channels stores a slice of its own, and another launch adds the slices."""
    for partner in tl.static_range(1 + pattern.PAIRS):
        first = dw.ptr + offset(dw, (slice_,), 0) + weight_offset(dw, channels, partner, pattern)
        for ky in tl.static_range(pattern.KERNEL_ROWS):
            for kx in tl.static_range(pattern.KERNEL_COLUMNS):
                own = sums[ky * pattern.TERMS + partner * pattern.KERNEL_COLUMNS + kx]
                total = _sum_strips(own, pattern, channels.shape[0])
                tl.store(first + offset(dw, (ky, kx), 2), total, mask=channels < unhint(extent.channels))


@triton.jit
def store_db(
    db: Strided, sums: tl.tensor, slice_: tl.tensor, channels: tl.tensor, extent: Extent, pattern: Pattern
) -> None:
    total = _sum_strips(sums, pattern, channels.shape[0])
    tl.store(db.ptr + offset(db, (slice_, channels), 0), total, mask=channels < unhint(extent.channels))


@triton.jit
def _sum_strips(sums: tl.tensor, pattern: Pattern, BLOCK_C: tl.constexpr) -> tl.tensor:
    if pattern.PLANES:
        return tl.sum(tl.reshape(sums, (BLOCK_C, sums.shape[0] // BLOCK_C)), axis=1)
    else:
        return tl.sum(sums, axis=0)
