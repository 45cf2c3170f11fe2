"""Softmax and log-softmax of rows that are longer than a tile.

A program reads its rows twice, piece by piece: once for their sums, and once to write the result. The second pass runs
backwards, so that it starts with what is still in the cache. `rows.piece` explains the loop over `edges`.
"""

import triton
import triton.language as tl

from tilewise.kernels.activation import maths
from tilewise.kernels.blocks.addressing import Strided
from tilewise.kernels.blocks.rows import View, load, piece, piece_count, row_sum, store, tile_rows
from tilewise.kernels.softmax.kernels import input_gradient

LOWEST = tl.constexpr(float("-inf"))


@triton.jit
def long_softmax_kernel(
    x: Strided, y: Strided, view: View, LOG: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> None:
    FAST: tl.constexpr = y.ptr.dtype.element_ty.primitive_bitwidth == 16
    rows = tile_rows(tl.program_id(0), view, BLOCK_M)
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
            shifted = load(x, at, view) - top
            store(y, at, shifted - tl.log(total) if LOG else maths.exp(shifted, FAST) * (1 / total))


@triton.jit
def long_softmax_backward_kernel(
    y: Strided,
    dy: Strided,
    dx: Strided,
    view: View,
    LOG: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    FAST: tl.constexpr = y.ptr.dtype.element_ty.primitive_bitwidth == 16
    rows = tile_rows(tl.program_id(0), view, BLOCK_M)
    total = tl.zeros((BLOCK_M, 1), view.COMPUTE)
    for edges in tl.static_range(1 + view.RAGGED):
        for step in tl.range(piece_count(view, edges, BLOCK_N), num_stages=view.STAGES):
            at, _ = piece(view, rows, step, edges, BLOCK_N)
            total += row_sum(load(dy, at, view) if LOG else load(dy, at, view) * load(y, at, view))
    for edges in tl.static_range(1 + view.RAGGED):
        count = piece_count(view, edges, BLOCK_N)
        for done in tl.range(count, num_stages=view.STAGES):
            at, _ = piece(view, rows, count - 1 - done, edges, BLOCK_N)
            store(dx, at, input_gradient(load(y, at, view), load(dy, at, view), total, LOG, FAST), ACCUMULATE)


@triton.jit
def online_softmax(top: tl.tensor, total: tl.tensor, x: tl.tensor) -> tl.tuple:
    """Extend each row's maximum `top`, and its `total` of exp(x - top), by the piece x."""
    new_top = tl.maximum(top, tl.max(x, axis=1, keep_dims=True))
    shift = shift_for(new_top)
    rescaled = total * tl.exp(top - shift)
    # `tl.exp` spends three more instructions on subnormal results, which vanish in a total of 1 or more.
    terms = tl.exp(x - shift) if x.dtype == tl.float64 else tl.exp2((x - shift) * 1.4426950408889634)
    return new_top, rescaled + row_sum(terms)


@triton.jit
def shift_for(top: tl.tensor) -> tl.tensor:
    """What to subtract before exp. A row may begin with masked logits, and -inf less -inf would be NaN."""
    return tl.where(top == LOWEST, 0.0, top)
