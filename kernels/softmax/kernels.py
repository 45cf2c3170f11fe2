"""Softmax and log-softmax. A row that fits a tile is read once; a longer one twice, the second time from cache."""

import triton
import triton.language as tl

from tilewise.kernels.activation import maths
from tilewise.kernels.blocks.addressing import Strided
from tilewise.kernels.blocks.rows import View, load, locate, piece, piece_count, row_sum, store, tile_cols, tile_rows

LOWEST = tl.constexpr(float("-inf"))


@triton.jit
def shift_for(top: tl.tensor) -> tl.tensor:
    """What to subtract before exp. A row may begin with masked logits, and -inf less -inf would be NaN."""
    return tl.where(top == LOWEST, 0.0, top)


@triton.jit
def online_softmax(top: tl.tensor, total: tl.tensor, x: tl.tensor) -> tl.tuple:
    """Extend each row's maximum, and its sum of exp(x - maximum), by one more piece."""
    new_top = tl.maximum(top, tl.max(x, axis=1, keep_dims=True))
    shift = shift_for(new_top)
    return new_top, total * tl.exp(top - shift) + row_sum(_term(x - shift))


@triton.jit
def _term(x: tl.tensor) -> tl.tensor:
    """exp(x), for a sum that is 1 or more. `tl.exp` spends three more instructions on subnormal results."""
    return tl.exp(x) if x.dtype == tl.float64 else tl.exp2(x * 1.4426950408889634)


@triton.jit
def softmax_kernel(
    x: Strided, y: Strided, view: View, LOG: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> None:
    FAST: tl.constexpr = y.ptr.dtype.element_ty.primitive_bitwidth == 16
    rows = tile_rows(tl.program_id(0), view, BLOCK_M)
    if view.WHOLE:
        at = locate(view, rows, tile_cols(0, view, BLOCK_N))
        logits = load(x, at, view, LOWEST)
        shifted = logits - tl.max(logits, axis=1, keep_dims=True)
        total = row_sum(maths.exp(shifted, FAST or LOG))  # small terms hardly count in a sum
        store(y, at, _normalized(shifted, total, LOG, FAST))
    else:
        top = tl.full((BLOCK_M, 1), LOWEST, view.COMPUTE)
        total = tl.zeros_like(top)
        for edges in tl.static_range(1 + view.RAGGED):
            for step in tl.range(piece_count(view, edges, BLOCK_N), num_stages=view.STAGES):
                at, _ = piece(view, rows, step, edges, BLOCK_N)
                top, total = online_softmax(top, total, load(x, at, view, LOWEST))
        for edges in tl.static_range(1 + view.RAGGED):
            count = piece_count(view, edges, BLOCK_N)
            for done in tl.range(count, num_stages=view.STAGES):
                at, _ = piece(view, rows, count - 1 - done, edges, BLOCK_N)
                store(y, at, _normalized(load(x, at, view) - top, total, LOG, FAST))


@triton.jit
def softmax_backward_kernel(
    y: Strided,
    dy: Strided,
    dx: Strided,
    view: View,
    LOG: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """dx = y * (dy - sum(dy * y)); with LOG, dx = dy - exp(y) * sum(dy)."""
    FAST: tl.constexpr = y.ptr.dtype.element_ty.primitive_bitwidth == 16
    rows = tile_rows(tl.program_id(0), view, BLOCK_M)
    if view.WHOLE:
        at = locate(view, rows, tile_cols(0, view, BLOCK_N))
        output, grad = load(y, at, view), load(dy, at, view)
        store(dx, at, _gradient(output, grad, row_sum(grad if LOG else grad * output), LOG, FAST), ACCUMULATE)
    else:
        total = tl.zeros((BLOCK_M, 1), view.COMPUTE)
        for edges in tl.static_range(1 + view.RAGGED):
            for step in tl.range(piece_count(view, edges, BLOCK_N), num_stages=view.STAGES):
                at, _ = piece(view, rows, step, edges, BLOCK_N)
                total += row_sum(load(dy, at, view) if LOG else load(dy, at, view) * load(y, at, view))
        for edges in tl.static_range(1 + view.RAGGED):
            count = piece_count(view, edges, BLOCK_N)
            for done in tl.range(count, num_stages=view.STAGES):
                at, _ = piece(view, rows, count - 1 - done, edges, BLOCK_N)
                store(dx, at, _gradient(load(y, at, view), load(dy, at, view), total, LOG, FAST), ACCUMULATE)


@triton.jit
def _normalized(shifted: tl.tensor, total: tl.tensor, LOG: tl.constexpr, FAST: tl.constexpr) -> tl.tensor:
    if LOG:
        return shifted - tl.log(total)
    else:
        return maths.exp(shifted, FAST) * (1 / total)


@triton.jit
def _gradient(y: tl.tensor, dy: tl.tensor, total: tl.tensor, LOG: tl.constexpr, FAST: tl.constexpr) -> tl.tensor:
    if LOG:
        return dy - maths.exp(y, FAST) * total
    else:
        return y * (dy - total)
