"""The 16-bit product for Hopper and later: programs stay resident, and TMA feeds them tile after tile.

A work item is one tile of the result, over one slice of the reduction. Each program takes every `num_programs`-th
item, along one of three paths:

    plain        the usual one, below: sum a tile, apply the epilogue, and store it
    overlapped   for an epilogue such as GELU: finish each tile while the next one is summed (overlap.py)
    gathered     for a gradient whose zero rows were dropped: load the others through pointers (gather.py)

The host chooses between the first two, by OVERLAP. Only the device knows whether any rows were dropped, so a launch
that is given `a` and `b` holds the third as well. An argument that is None compiles to nothing.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tilewise.kernels.blocks.addressing import Strided, unhint
from tilewise.kernels.blocks.epilogue import EpilogueArguments
from tilewise.kernels.linear.operands import Bounded, load_tile
from tilewise.kernels.linear.persistent.gather import multiply_gathered
from tilewise.kernels.linear.persistent.overlap import multiply_overlapped
from tilewise.kernels.linear.persistent.sums import Sums, add_step, bias_tile, finish_sums, rest_of, start_sums
from tilewise.kernels.linear.schedule import Kept, extents, find_tile, first_term, steps_of


@triton.jit(do_not_specialize=["M", "K", "splits"])
def persistent_matmul_kernel(
    a_desc: tl.tensor_descriptor,  # [M, K]
    b_desc: tl.tensor_descriptor,  # [K, N]
    b_rest_desc: tl.tensor_descriptor,  # b again, for a tile's columns beyond a power of two: see sums.py
    a: Bounded,  # the operands as pointers, for the gathered path
    b: Bounded,
    row_sums_ptr: tl.tensor,  # [splits, M]: receives the sums of a's rows, which are a bias gradient
    cut_sums_ptr: tl.tensor,  # room for one tile a program, with which the gathered path may cut the reduction
    slices_ptr: tl.tensor,  # receives into how many slices it did
    bias: Strided,  # taken out of the epilogue, for the paths that add it sooner: plain and overlapped
    kept: Kept,  # the rows of a gradient that are not zero
    M: int,
    N: tl.tuple,
    K: int,
    splits: int,  # slices of the reduction. With several, `epilogue` only stores them, one below the other
    epilogue: EpilogueArguments,  # this and the next two are for `finish`
    FORWARD: tl.constexpr,
    DERIVATIVE: tl.constexpr,
    A_TRANSPOSED: tl.constexpr,  # the descriptor is of the operand's transpose
    B_TRANSPOSED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PIECES: tl.constexpr,  # runs of columns that the epilogue finishes one after the other
    OVERLAP: tl.constexpr,
    DEPENDENT: tl.constexpr,  # the launch may start before the kernel in front of it has ended
) -> None:
    TILE: tl.constexpr = (BLOCK_M, BLOCK_N, BLOCK_K)
    REST_N: tl.constexpr = rest_of(BLOCK_N)
    if DEPENDENT:  # no memory may be touched until that kernel has ended
        gdc_wait()
        gdc_launch_dependents()
    width = unhint(N)
    height, terms = extents(kept, M, K)
    if a is None or (height >= M) & (terms >= K):  # there is nothing to gather
        if not OVERLAP:  # the plain path
            tiles_m, tiles_n = tl.cdiv(height, BLOCK_M), tl.cdiv(width, BLOCK_N)
            steps = steps_of(terms, splits, BLOCK_K)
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
        else:
            multiply_overlapped(
                a_desc, b_desc, bias, M, width, K, epilogue, FORWARD, DERIVATIVE, A_TRANSPOSED, B_TRANSPOSED, TILE
            )
    else:
        sizes = height, width, terms, splits
        multiply_gathered(
            a, b, kept, sizes, row_sums_ptr, cut_sums_ptr, slices_ptr, epilogue, FORWARD, DERIVATIVE, TILE, PIECES
        )
