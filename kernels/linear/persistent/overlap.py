"""The persistent loop for a long epilogue, which would leave the tensor cores waiting.

A finished tile is rounded to 16 bits, as PyTorch rounds it between two operators, and so fits into the registers
beside the next tile's sums. Each of that tile's first steps starts its product, and meanwhile finishes one piece.
"""

import triton
import triton.language as tl

from tilewise.kernels.blocks.addressing import Strided, pointers, widen
from tilewise.kernels.blocks.epilogue import EpilogueArguments, finish, left_and_right
from tilewise.kernels.linear.operands import load_tile
from tilewise.kernels.linear.schedule import find_tile

PIECES = tl.constexpr(8)  # a tile must take more steps than this


@triton.jit
def multiply_and_finish(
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
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """One loop runs over the steps of all this program's tiles."""
    pid, programs = tl.program_id(0), tl.num_programs(0)
    tiles_m, tiles_n, steps = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N), tl.cdiv(K, BLOCK_K)
    count = tl.cdiv(tiles_m * tiles_n - pid, programs) * steps
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    work, step, first_m, first_n = pid - programs, -1, 0, 0
    held, held_m, held_n = _paired(acc.to(a_desc.dtype)), M, 0
    for i in tl.range(count, disable_licm=True):  # there are no registers for what would be hoisted
        step = tl.where(step == steps - 1, 0, step + 1)
        if step == 0:
            work += programs
            pid_m, pid_n, _ = find_tile(work, tiles_m, tiles_n)
            first_m, first_n = pid_m * BLOCK_M, pid_n * BLOCK_N
        a = load_tile(a_desc, first_m, step * BLOCK_K, A_TRANSPOSED)
        b = load_tile(b_desc, step * BLOCK_K, first_n, B_TRANSPOSED)
        acc = tl.dot(a, b, acc)

        if step == steps - 1:
            if bias is not None:
                cols = first_n + tl.arange(0, BLOCK_N)
                acc += widen(tl.load(pointers(bias, (cols,)), mask=cols < N, other=0.0))[None, :]
            held, held_m, held_n = _paired(acc.to(a_desc.dtype)), first_m, first_n
            acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)

        # The last tile is finished here too. After the loop, Triton would hold it in a second layout, and spill.
        for index in tl.static_range(PIECES):
            if (i == count - 1) | ((step == index) & (held_m < M)):
                piece, rows = _unpaired(_piece(held, index, PIECES.value), a_desc.dtype), held_m + tl.arange(0, BLOCK_M)
                finish(piece, rows, rows < M, held_n + index * piece.shape[1], N, epilogue, FORWARD, DERIVATIVE)


@triton.jit
def _piece(tile: tl.tensor, INDEX: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """One of COUNT runs of columns."""
    if COUNT == 1:
        return tile
    else:
        return _piece(left_and_right(tile)[2 * INDEX // COUNT], INDEX % (COUNT // 2), COUNT // 2)


@triton.jit
def _paired(tile: tl.tensor) -> tl.tensor:
    """Two 16-bit neighbours to a word. Left to itself, the compiler may give each a register."""
    even, odd = tl.split(tl.reshape(tile.to(tl.uint16, bitcast=True), (tile.shape[0], tile.shape[1] // 2, 2)))
    return even.to(tl.uint32) | (odd.to(tl.uint32) << 16)


@triton.jit
def _unpaired(words: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    halves = tl.interleave(words.to(tl.uint16), (words >> 16).to(tl.uint16))
    return widen(halves.to(dtype, bitcast=True))
