"""The 16-bit product for Hopper and later: programs stay resident, and TMA feeds them tile after tile.

Triton's tiles have powers of two as sides, and those alone would often leave a quarter of the SMs idle. So a tile
96, 160 or 192 wide is two products that share their left operand: a main part, and the rest.
"""

import triton
import triton.language as tl

from tilewise.kernels.blocks.addressing import Strided, unhint
from tilewise.kernels.blocks.epilogue import EpilogueArguments, finish
from tilewise.kernels.linear.operands import load_tile
from tilewise.kernels.linear.persistent import overlap
from tilewise.kernels.linear.pointer.kernels import Bounded, load_at
from tilewise.kernels.linear.schedule import Kept, extents, find_tile, first_term, kept_index, result_rows, steps_of

LEAST_STEPS = tl.constexpr(4)  # of a slice that the device cuts


@triton.jit(do_not_specialize=["M", "K", "splits"])
def persistent_matmul_kernel(
    a_desc: tl.tensor_descriptor,
    b_desc: tl.tensor_descriptor,
    b_rest_desc: tl.tensor_descriptor,
    a: Bounded,  # TMA cannot gather, so once rows are dropped, the others come through pointers
    b: Bounded,
    row_sums_ptr: tl.tensor,  # [splits, M]: of a
    spare_ptr: tl.tensor,  # room for a tile a program, in case few rows are kept and the reduction is cut here
    slices_ptr: tl.tensor,  # receives into how many slices
    bias: Strided,  # with OVERLAP, it is not in the epilogue
    kept: Kept,
    M: int,
    N: tl.tuple,
    K: int,
    splits: int,
    epilogue: EpilogueArguments,
    FORWARD: tl.constexpr,
    DERIVATIVE: tl.constexpr,
    A_TRANSPOSED: tl.constexpr,
    B_TRANSPOSED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    REST_N: tl.constexpr,
    PIECES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    MAIN_N: tl.constexpr = BLOCK_N - REST_N
    pid, programs, width = tl.program_id(0), tl.num_programs(0), unhint(N)
    height, terms = extents(kept, M, K)
    tiles_m, tiles_n = tl.cdiv(height, BLOCK_M), tl.cdiv(width, BLOCK_N)
    is_dropping = (height < M) | (terms < K)
    slices = splits
    if spare_ptr is not None:
        slices = tl.minimum(programs // tl.maximum(tiles_m * tiles_n, 1), K // (LEAST_STEPS * BLOCK_K))
        slices = tl.where(is_dropping, tl.maximum(slices, 1), 1)
        tl.store(slices_ptr, slices, mask=pid == 0)
    steps = steps_of(terms, slices, BLOCK_K)

    # With `a`, the kernel holds a loop that gathers and one that does not, and one of the two runs.
    if OVERLAP:
        if a is None or not is_dropping:
            overlap.multiply_and_finish(
                a_desc,
                b_desc,
                bias,
                M,
                width,
                K,
                epilogue,
                FORWARD,
                DERIVATIVE,
                A_TRANSPOSED,
                B_TRANSPOSED,
                BLOCK_M,
                BLOCK_N,
                BLOCK_K,
            )
    for GATHER in tl.static_range(1 if OVERLAP else 0, 1 if a is None else 2):
        if a is None or is_dropping == (GATHER == 1):
            # Flattening makes the two loops one pipeline, so the next tile's loads run during this tile's epilogue.
            # With several accumulators, it would make ptxas serialise the products.
            items = tiles_m * tiles_n * slices
            for work in tl.range(pid, items, programs, flatten=REST_N + GATHER == 0 and row_sums_ptr is None):
                pid_m, pid_n, split = find_tile(work, tiles_m, tiles_n)
                first_m, first_n = pid_m * BLOCK_M, pid_n * BLOCK_N
                offs_m = first_m + tl.arange(0, BLOCK_M)
                acc = tl.zeros((BLOCK_M, MAIN_N), tl.float32)
                if REST_N:
                    rest = tl.zeros((BLOCK_M, REST_N), tl.float32)
                row_sums = tl.zeros((BLOCK_M, 16), tl.float32)
                if GATHER:
                    a_rows = kept_index(kept, offs_m, height, False)
                    ks = kept_index(kept, split * steps * BLOCK_K + tl.arange(0, BLOCK_K), terms, True)

                for step in range(steps):
                    if GATHER:
                        a_tile = load_at(a, a_rows, ks)
                        b_tile = load_at(b, ks, first_n + tl.arange(0, MAIN_N))
                        if REST_N:
                            b_rest = load_at(b, ks, first_n + MAIN_N + tl.arange(0, REST_N))
                        ks = kept_index(kept, (split * steps + step + 1) * BLOCK_K + tl.arange(0, BLOCK_K), terms, True)
                    else:
                        k = first_term(split, step, steps, terms, BLOCK_K)
                        a_tile = load_tile(a_desc, first_m, k, A_TRANSPOSED)
                        b_tile = load_tile(b_desc, k, first_n, B_TRANSPOSED)
                        if REST_N:
                            b_rest = load_tile(b_rest_desc, k, first_n + MAIN_N, B_TRANSPOSED)
                    acc = tl.dot(a_tile, b_tile, acc)
                    if REST_N:
                        rest = tl.dot(a_tile, b_rest, rest)
                    if row_sums_ptr is not None:  # the narrowest product there is, with ones
                        row_sums = tl.dot(a_tile, tl.full((BLOCK_K, 16), 1, a_tile.dtype), row_sums)

                rows, mask = result_rows(kept, offs_m, height, split, slices), offs_m < height
                if row_sums_ptr is not None:
                    _store(row_sums_ptr, row_sums, rows, mask & (pid_n == 0), 0, 1)
                if GATHER and spare_ptr is not None:
                    _store(spare_ptr, acc, rows, mask & (slices > 1), first_n, width)
                    if REST_N:
                        _store(spare_ptr, rest, rows, mask & (slices > 1), first_n + MAIN_N, width)
                    mask &= slices == 1
                finish(acc, rows, mask, first_n, width, epilogue, FORWARD, DERIVATIVE, PIECES, pid_m)
                if REST_N:
                    finish(rest, rows, mask, first_n + MAIN_N, width, epilogue, FORWARD, DERIVATIVE, 1, pid_m)


@triton.jit
def _store(
    ptr: tl.tensor, tile: tl.tensor, rows: tl.tensor, mask: tl.tensor, first_col: tl.tensor, width: tl.tensor
) -> None:
    """Into a contiguous matrix of `width` columns."""
    cols = first_col + tl.arange(0, tile.shape[1])
    tl.store(ptr + rows[:, None] * width + cols[None, :], tile, mask=mask[:, None] & (cols < width)[None, :])
