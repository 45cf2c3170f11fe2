"""The persistent product's gathered path: only the rows of a gradient that are not zero.

TMA cannot gather, so it loads through pointers. If so few rows are left that their tiles would not fill the card, it
cuts the reduction, and leaves the slices at `cut_sums_ptr` for `add_slices`.
"""

import triton
import triton.language as tl

from tilewise.kernels.blocks.epilogue import EpilogueArguments
from tilewise.kernels.linear.operands import Bounded, load_at
from tilewise.kernels.linear.persistent.sums import add_step, finish_sums, rest_of, start_sums, store_tile
from tilewise.kernels.linear.schedule import Kept, find_tile, kept_index, result_rows, steps_of

LEAST_STEPS = tl.constexpr(4)  # in each slice, where the device cuts the reduction. Unmeasured


@triton.constexpr_function
def gathered_tile(block_m: int, block_n: int) -> tuple[int, int]:
    """The largest tiles are halved: the addresses need registers, and fewer rows must still fill the card."""
    if block_m * block_n <= 128 * 256:
        return block_m, block_n
    return (block_m // 2, block_n) if block_m > block_n else (block_m, block_n // 2)


@triton.jit
def multiply_gathered(
    a: Bounded,
    b: Bounded,
    kept: Kept,
    sizes: tl.tuple,
    row_sums_ptr: tl.tensor,
    cut_sums_ptr: tl.tensor,
    slices_ptr: tl.tensor,
    epilogue: EpilogueArguments,
    FORWARD: tl.constexpr,
    DERIVATIVE: tl.constexpr,
    TILE: tl.constexpr,
    PIECES: tl.constexpr,
) -> None:
    height, N, terms, splits = sizes
    BLOCK_M: tl.constexpr = gathered_tile(TILE[0], TILE[1])[0]
    BLOCK_N: tl.constexpr = gathered_tile(TILE[0], TILE[1])[1]
    BLOCK_K: tl.constexpr = TILE[2]
    REST_N: tl.constexpr = rest_of(BLOCK_N)
    MAIN_N: tl.constexpr = BLOCK_N - REST_N
    pid, programs = tl.program_id(0), tl.num_programs(0)
    tiles_m, tiles_n = tl.cdiv(height, BLOCK_M), tl.cdiv(N, BLOCK_N)
    if cut_sums_ptr is not None:  # as many slices as it takes to fill the card with the tiles that are left
        splits = tl.minimum(programs // tl.maximum(tiles_m * tiles_n, 1), terms // (LEAST_STEPS * BLOCK_K))
        splits = tl.maximum(splits, 1)
        tl.store(slices_ptr, splits, mask=pid == 0)
    steps = steps_of(terms, splits, BLOCK_K)

    for work in range(pid, tiles_m * tiles_n * splits, programs):
        pid_m, pid_n, split = find_tile(work, tiles_m, tiles_n)
        offs_m, first_n = pid_m * BLOCK_M + tl.arange(0, BLOCK_M), pid_n * BLOCK_N
        a_rows = kept_index(kept, offs_m, height, False)
        ks = kept_index(kept, split * steps * BLOCK_K + tl.arange(0, BLOCK_K), terms, True)
        sums = start_sums(None, first_n, N, BLOCK_M, BLOCK_N, REST_N)
        for step in range(steps):
            a_tile, b_tile = load_at(a, a_rows, ks), load_at(b, ks, first_n + tl.arange(0, MAIN_N))
            b_rest = load_at(b, ks, first_n + MAIN_N + tl.arange(0, REST_N)) if REST_N else None
            sums = add_step(sums, a_tile, b_tile, b_rest, row_sums_ptr is not None)
            # Found a step ahead: a load that depends on another in the same step halves the pipeline's depth.
            ks = kept_index(kept, (split * steps + step + 1) * BLOCK_K + tl.arange(0, BLOCK_K), terms, True)

        rows, mask = result_rows(kept, offs_m, height, split, splits), offs_m < height
        if cut_sums_ptr is not None:  # by masks: on Triton 3.6, a branch that reads the sums serialises the products
            store_tile(cut_sums_ptr, sums.main, rows, mask & (splits > 1), first_n, N)
            if REST_N:
                store_tile(cut_sums_ptr, sums.rest, rows, mask & (splits > 1), first_n + MAIN_N, N)
            mask &= splits == 1
        finish_sums(sums, rows, mask, first_n, N, row_sums_ptr, epilogue, FORWARD, DERIVATIVE, REST_N, PIECES, pid_m)
