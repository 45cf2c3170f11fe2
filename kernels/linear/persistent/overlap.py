"""The persistent product's overlapped path, for an epilogue so long that it would leave the tensor cores waiting.

A finished tile is rounded to 16 bits, as PyTorch rounds it between two operators, and so fits into the registers
beside the next tile's sums. Each of that tile's first steps starts its product, and meanwhile finishes one piece.
In the backward direction, it also starts to load what was saved for the next piece.
"""

import triton
import triton.language as tl

from tilewise.kernels.blocks.addressing import Strided, pointers, unravel, widen
from tilewise.kernels.blocks.epilogue import EpilogueArguments, finish, left_and_right
from tilewise.kernels.linear.operands import load_tile
from tilewise.kernels.linear.persistent.sums import bias_tile
from tilewise.kernels.linear.schedule import find_tile

PIECES = tl.constexpr(8)  # one is finished at each step, so a tile must take more steps than this


@triton.jit
def multiply_overlapped(
    a_desc: tl.tensor_descriptor,
    b_desc: tl.tensor_descriptor,
    bias: Strided,  # it is added before the rounding, so `epilogue` has none
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    epilogue: EpilogueArguments,
    FORWARD: tl.constexpr,
    DERIVATIVE: tl.constexpr,
    A_TRANSPOSED: tl.constexpr,
    B_TRANSPOSED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One loop runs over the steps of all this program's tiles. `held` is the tile before, at (held_m, held_n)."""
    BLOCK_M: tl.constexpr = TILE[0]
    BLOCK_N: tl.constexpr = TILE[1]
    BLOCK_K: tl.constexpr = TILE[2]
    WIDTH: tl.constexpr = BLOCK_N // PIECES
    pid, programs = tl.program_id(0), tl.num_programs(0)
    tiles_m, tiles_n, steps = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N), tl.cdiv(K, BLOCK_K)
    count = tl.cdiv(tiles_m * tiles_n - pid, programs) * steps
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    work, step, first_m, first_n = pid - programs, -1, 0, 0
    held, held_m, held_n = _cut(_paired(acc.to(a_desc.dtype)), PIECES.value), M, 0
    saved = tl.zeros_like(held[0])
    for i in tl.range(count, disable_licm=True):  # there are no registers for what would be hoisted
        step = tl.where(step == steps - 1, 0, step + 1)
        if step == 0:  # a tile starts
            work += programs
            pid_m, pid_n, _ = find_tile(work, tiles_m, tiles_n)
            first_m, first_n = pid_m * BLOCK_M, pid_n * BLOCK_N
        a = load_tile(a_desc, first_m, step * BLOCK_K, A_TRANSPOSED)
        b = load_tile(b_desc, step * BLOCK_K, first_n, B_TRANSPOSED)
        acc = tl.dot(a, b, acc)

        if step == steps - 1:  # it ends: round it, and hold it
            if bias is not None:
                acc += bias_tile(bias, first_n, N, BLOCK_M, BLOCK_N)
            held, held_m, held_n = _cut(_paired(acc.to(a_desc.dtype)), PIECES.value), first_m, first_n
            acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
            if epilogue.BACKWARD:
                saved = _load_saved(epilogue, held_m + tl.arange(0, BLOCK_M), held_n + tl.arange(0, WIDTH), M, N)

        # Finish this step's piece of the held tile, or at the very end all of them. After the loop, Triton would hold
        # the last tile in a second layout, and spill.
        for index in tl.static_range(PIECES):
            if (i == count - 1) | ((step == index) & (held_m < M)):
                rows, first_col = held_m + tl.arange(0, BLOCK_M), held_n + index * WIDTH
                piece = _unpaired(_pin_layout(held[index]), a_desc.dtype)
                loaded = _unpaired(saved, a_desc.dtype) if epilogue.BACKWARD else None
                finish(piece, rows, rows < M, first_col, N, epilogue, FORWARD, DERIVATIVE, saved=loaded)
                held = _without(held, index)
                if epilogue.BACKWARD and index + 1 < PIECES:
                    saved = _load_saved(epilogue, rows, first_col + WIDTH + tl.arange(0, WIDTH), M, N)


@triton.jit
def _load_saved(epilogue: EpilogueArguments, rows: tl.tensor, cols: tl.tensor, M: tl.tensor, N: tl.tensor) -> tl.tensor:
    """Without `other=`, for which the machine code would wait for the load at once. No masked element is stored."""
    ptrs = pointers(epilogue.saved, unravel(rows[:, None], epilogue.row_sizes) + (cols[None, :],))
    return _paired(tl.load(ptrs, mask=(rows < M)[:, None] & (cols < N)[None, :]))


@triton.jit
def _cut(tile: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """Into COUNT runs of columns."""
    if COUNT == 1:
        return (tile,)
    else:
        left, right = left_and_right(tile)
        return _cut(left, COUNT // 2) + _cut(right, COUNT // 2)


@triton.jit
def _without(pieces: tl.tuple, INDEX: tl.constexpr) -> tl.tuple:
    """With zeros for one piece, whose registers are then free while it is finished."""
    return pieces[:INDEX] + (tl.zeros_like(pieces[INDEX]),) + pieces[INDEX + 1 :]


@triton.jit
def _pin_layout(piece: tl.tensor) -> tl.tensor:
    """`piece`, as a sum of one term. Triton would move its change of layout to where the tensor cores wait."""
    return tl.sum(tl.reshape(piece, (piece.shape[0], piece.shape[1], 1)), axis=2)


@triton.jit
def _paired(tile: tl.tensor) -> tl.tensor:
    """Two 16-bit neighbours to a word. Left to itself, the compiler may give each a register."""
    even, odd = tl.split(tl.reshape(tile.to(tl.uint16, bitcast=True), (tile.shape[0], tile.shape[1] // 2, 2)))
    return even.to(tl.uint32) | (odd.to(tl.uint32) << 16)


@triton.jit
def _unpaired(words: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    halves = tl.interleave(words.to(tl.uint16), (words >> 16).to(tl.uint16))
    return widen(halves.to(dtype, bitcast=True))
