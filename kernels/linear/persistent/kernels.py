"""The 16-bit product for Hopper and later: programs stay resident, and TMA feeds them tile after tile."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tilewise.kernels.blocks.addressing import Strided, unhint
from tilewise.kernels.blocks.epilogue import EpilogueArguments
from tilewise.kernels.linear.operands import load_tile
from tilewise.kernels.linear.persistent.gather import gathered_tile, multiply_kept
from tilewise.kernels.linear.persistent.overlap import multiply_and_finish
from tilewise.kernels.linear.persistent.sums import Sums, add_step, bias_tile, finish_sums, rest_of, start_sums
from tilewise.kernels.linear.pointer.kernels import Bounded
from tilewise.kernels.linear.schedule import Kept, extents, find_tile, first_term, steps_of


@triton.jit(do_not_specialize=["M", "K", "splits"])
def persistent_matmul_kernel(
    a_desc: tl.tensor_descriptor,
    b_desc: tl.tensor_descriptor,
    b_rest_desc: tl.tensor_descriptor,  # for the last REST_N columns of a tile: see sums.py
    a: Bounded,  # this and the next, only if rows may be dropped
    b: Bounded,
    row_sums_ptr: tl.tensor,  # [splits, M]: of a
    spare_ptr: tl.tensor,  # room for a tile a program, in case few rows are kept and the reduction is cut here
    slices_ptr: tl.tensor,  # receives into how many slices, if any rows are dropped
    bias: Strided,  # in the place of the epilogue's, unless rows may be dropped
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
    PIECES: tl.constexpr,
    OVERLAP: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Each program takes every `num_programs`-th work item, sums it step by step, and finishes it.

    Two cases have loops of their own: a gradient that has lost rows (gather.py), and a long epilogue (overlap.py).
    """
    REST_N: tl.constexpr = rest_of(BLOCK_N)
    if DEPENDENT:  # no memory may be touched before the earlier kernel has ended
        gdc_wait()
        gdc_launch_dependents()
    width = unhint(N)
    height, terms = extents(kept, M, K)
    if a is not None and (height < M) | (terms < K):
        TILE: tl.constexpr = gathered_tile(BLOCK_M, BLOCK_N)
        multiply_kept(
            a,
            b,
            row_sums_ptr,
            spare_ptr,
            slices_ptr,
            kept,
            height,
            width,
            terms,
            splits,
            epilogue,
            FORWARD,
            DERIVATIVE,
            TILE[0],
            TILE[1],
            BLOCK_K,
            PIECES,
        )
    elif OVERLAP:
        multiply_and_finish(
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
    else:
        tiles_m, tiles_n, steps = tl.cdiv(height, BLOCK_M), tl.cdiv(width, BLOCK_N), steps_of(terms, splits, BLOCK_K)
        # Flattening makes the two loops one pipeline, so the next tile's loads run during this tile's epilogue.
        # With several accumulators, it would make ptxas serialise the products.
        FLATTEN: tl.constexpr = REST_N == 0 and row_sums_ptr is None
        for work in tl.range(tl.program_id(0), tiles_m * tiles_n * splits, tl.num_programs(0), flatten=FLATTEN):
            pid_m, pid_n, split = find_tile(work, tiles_m, tiles_n)
            first_m, first_n = pid_m * BLOCK_M, pid_n * BLOCK_N
            sums = start_sums(None if FLATTEN else bias, first_n, width, BLOCK_M, BLOCK_N, REST_N)
            for step in range(steps):
                k = first_term(split, step, steps, terms, BLOCK_K)
                a_tile = load_tile(a_desc, first_m, k, A_TRANSPOSED)
                b_tile = load_tile(b_desc, k, first_n, B_TRANSPOSED)
                b_rest = load_tile(b_rest_desc, k, first_n + BLOCK_N - REST_N, B_TRANSPOSED) if REST_N else None
                sums = add_step(sums, a_tile, b_tile, b_rest, row_sums_ptr is not None)
            if FLATTEN and bias is not None:  # starting from it would serialise that pipeline too
                sums = Sums(sums.main + bias_tile(bias, first_n, width, BLOCK_M, BLOCK_N), sums.rest, sums.of_rows)
            offs_m = first_m + tl.arange(0, BLOCK_M)
            rows, mask = split * height + offs_m, offs_m < height
            finish_sums(
                sums, rows, mask, first_n, width, row_sums_ptr, epilogue, FORWARD, DERIVATIVE, REST_N, PIECES, pid_m
            )
