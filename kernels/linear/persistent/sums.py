"""A tile's accumulators.

Triton's tiles have powers of two as sides, and those alone would often leave a quarter of the SMs idle. So a tile
192 or 288 wide, say, is two products that share their left operand: a main part, and the rest. A third one, with ones,
sums that operand's rows. The compiler drops an accumulator that nothing is added to.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewise.kernels.blocks.addressing import Strided, pointers
from tilewise.kernels.blocks.epilogue import EpilogueArguments, finish, left_and_right


@triton.constexpr_function
def rest_of(width: int) -> int:
    """How many columns lie beyond the largest power of two."""
    return width - (1 << width.bit_length() - 1)


class Sums(NamedTuple):
    main: tl.tensor
    rest: tl.tensor
    of_rows: tl.tensor  # 16 equal columns, which is the narrowest product there is


@triton.jit
def start_sums(
    bias: Strided, first_n: tl.tensor, N: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, REST_N: tl.constexpr
) -> Sums:
    """Starting from the bias spares the epilogue its load, and an addition an element."""
    main = bias_tile(bias, first_n, N, BLOCK_M, BLOCK_N - REST_N)
    rest = bias_tile(bias, first_n + BLOCK_N - REST_N, N, BLOCK_M, max(REST_N, 16))
    return Sums(main, rest, tl.zeros((BLOCK_M, 16), tl.float32))


@triton.jit
def bias_tile(bias: Strided, first_n: tl.tensor, N: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr) -> tl.tensor:
    if bias is None:
        return tl.zeros((ROWS, COLS), tl.float32)
    else:
        cols = first_n + tl.arange(0, COLS)
        row = tl.load(pointers(bias, (cols,)), mask=cols < N, other=0.0).to(tl.float32)
        return tl.broadcast_to(row[None, :], (ROWS, COLS))


@triton.jit
def add_step(sums: Sums, a: tl.tensor, b: tl.tensor, b_rest: tl.tensor, SUMS_ROWS: tl.constexpr) -> Sums:
    main, rest, of_rows = tl.dot(a, b, sums.main), sums.rest, sums.of_rows
    if b_rest is not None:
        rest = tl.dot(a, b_rest, rest)
    if SUMS_ROWS:
        of_rows = tl.dot(a, tl.full((a.shape[1], 16), 1, a.dtype), of_rows)
    return Sums(main, rest, of_rows)


@triton.jit
def finish_sums(
    sums: Sums,
    rows: tl.tensor,
    mask: tl.tensor,
    first_n: tl.tensor,
    N: tl.tensor,
    row_sums_ptr: tl.tensor,
    epilogue: EpilogueArguments,
    FORWARD: tl.constexpr,
    DERIVATIVE: tl.constexpr,
    REST_N: tl.constexpr,
    PIECES: tl.constexpr,
    pid_m: tl.tensor,
) -> None:
    if row_sums_ptr is not None:
        store_tile(row_sums_ptr, sums.of_rows, rows, mask & (first_n == 0), 0, 1)
    finish(sums.main, rows, mask, first_n, N, epilogue, FORWARD, DERIVATIVE, PIECES, pid_m)
    if REST_N:
        finish(sums.rest, rows, mask, first_n + sums.main.shape[1], N, epilogue, FORWARD, DERIVATIVE, 1, pid_m)


@triton.jit
def store_tile(
    ptr: tl.tensor, tile: tl.tensor, rows: tl.tensor, mask: tl.tensor, first_col: tl.tensor, width: tl.tensor
) -> None:
    """Into a contiguous matrix of `width` columns. A wide tile would spill while it changes its layout."""
    if tile.shape[1] > 32:
        left, right = left_and_right(tile)
        store_tile(ptr, left, rows, mask, first_col, width)
        store_tile(ptr, right, rows, mask, first_col + left.shape[1], width)
    else:
        cols = first_col + tl.arange(0, tile.shape[1])
        tl.store(ptr + rows[:, None] * width + cols[None, :], tile, mask=mask[:, None] & (cols < width)[None, :])
