"""float32 accuracy from three float16 products, with a guard (after Ootomo and Yokota, arXiv 2203.03341).

Each operand is scaled by a power of two that brings its largest magnitude near 2^15, and split once into
two float16 planes: x = high + low / 2^11. That holds 22 bits of every value within 2^29 of the largest, and
any smaller value to within 2^-36. So over K terms, a sum is off by at most K 2^-20 for want of range.

The guard accepts a tile if each of its rows and columns has an entry of 16 K or more, so that this error
is below that entry's float32 rounding; typical entries are 2^26 sqrt(K). Rows and columns that are zero in
the operand need no test. Any other tile, and any with inf or NaN, is left to `repair_kernel`.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewise.kernels.blocks.addressing import unhint
from tilewise.kernels.blocks.epilogue import EpilogueArguments, finish
from tilewise.kernels.linear.halves.split_kernels import exp2
from tilewise.kernels.linear.persistent.kernels import load_tile
from tilewise.kernels.linear.pointer.kernels import Matrix, tile_product
from tilewise.kernels.linear.schedule import Kept, extents, find_tile, first_term, locate


class Scale(NamedTuple):
    """What the product needs of a `Halves`: `live_ptr` runs along the result's rows for a, its columns for b."""

    exponent_ptr: Any
    live_ptr: Any


@triton.jit(do_not_specialize=["M", "K", "splits"])
def halves_matmul_kernel(
    a_high_desc: tl.tensor_descriptor,
    b_high_desc: tl.tensor_descriptor,
    a_low_desc: tl.tensor_descriptor,  # None for TF32, whose 11 bits the high plane holds alone
    b_low_desc: tl.tensor_descriptor,
    a_scale: Scale,
    b_scale: Scale,
    rejected_ptr: tl.tensor,  # [1 + work items a program, programs]: a count, then the work items left to repair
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
) -> None:
    pid, programs = tl.program_id(0), tl.num_programs(0)
    height, terms, steps = extents(kept, M, K, splits, BLOCK_K)
    tiles_m, tiles_n = tl.cdiv(height, BLOCK_M), tl.cdiv(unhint(N), BLOCK_N)
    exponent = tl.load(a_scale.exponent_ptr) + tl.load(b_scale.exponent_ptr)
    rejected = 0
    # With several accumulators, a flattened loop would make ptxas serialise the products.
    for work in tl.range(pid, tiles_m * tiles_n * splits, programs, flatten=a_low_desc is None):
        pid_m, pid_n, split = find_tile(work, tiles_m, tiles_n)
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        small = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(steps):
            k = first_term(split, step, steps, terms, BLOCK_K)
            a_high = load_tile(a_high_desc, pid_m * BLOCK_M, k, A_TRANSPOSED)
            b_high = load_tile(b_high_desc, k, pid_n * BLOCK_N, B_TRANSPOSED)
            if a_low_desc is None:
                acc = tl.dot(a_high, b_high, acc)
            else:
                a_low = load_tile(a_low_desc, pid_m * BLOCK_M, k, A_TRANSPOSED)
                b_low = load_tile(b_low_desc, k, pid_n * BLOCK_N, B_TRANSPOSED)
                # Tensor cores truncate their accumulator, so the large terms are summed outside them. The small
                # ones can stay inside, and keep the tensor cores busy during that sum.
                large = tl.dot(a_high, b_high)
                small = tl.dot(a_high, b_low, tl.dot(a_low, b_high, small))
                acc += large * 2048
        if a_low_desc is not None:
            acc = (acc + small) * (1 / 2048)

        offs_m = pid_m * BLOCK_M + tl.arange(0, BLOCK_M)
        offs_n = pid_n * BLOCK_N + tl.arange(0, BLOCK_N)
        live_m = tl.load(a_scale.live_ptr + offs_m, mask=offs_m < height, other=0) != 0
        live_n = tl.load(b_scale.live_ptr + offs_n, mask=offs_n < unhint(N), other=0) != 0
        # From an exponent of 80 on, sums may overflow, and only the plain order gives PyTorch's inf and NaN.
        accepted = _is_accurate(acc, live_m, live_n, 16.0 * BLOCK_K * steps) & (exponent < 80)
        rejected += (~accepted).to(tl.int32)
        tl.store(rejected_ptr + rejected * programs + pid, work, mask=~accepted)

        acc = acc * exp2(exponent >> 1) * exp2(exponent - (exponent >> 1))
        rows, stored = split * M + locate(kept, offs_m, height, False), (offs_m < height) & accepted
        finish(acc, rows, stored, pid_n * BLOCK_N, unhint(N), epilogue, FORWARD, DERIVATIVE, PIECES)
    tl.store(rejected_ptr + pid, rejected)


@triton.jit(do_not_specialize=["M", "K", "splits"])
def repair_kernel(
    a: Matrix,
    b: Matrix,
    rejected_ptr: tl.tensor,
    kept: Kept,
    M: int,
    N: tl.tuple,
    K: int,
    splits: int,
    epilogue: EpilogueArguments,
    FORWARD: tl.constexpr,
    DERIVATIVE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PART: tl.constexpr,
) -> None:
    """Compute the rejected tiles from the float32 operands, a PART x PART piece to a program. Usually idle."""
    pid, programs = tl.program_id(0), tl.num_programs(0)
    height, terms, steps = extents(kept, M, K, splits, BLOCK_K)
    steps *= BLOCK_K // 32  # six products need shorter steps, to fit the registers
    for i in range(tl.load(rejected_ptr + pid)):
        work = tl.load(rejected_ptr + (i + 1) * programs + pid)
        pid_m, pid_n, split = find_tile(work, tl.cdiv(height, BLOCK_M), tl.cdiv(unhint(N), BLOCK_N))
        offs_m = pid_m * BLOCK_M + tl.program_id(1) * PART + tl.arange(0, PART)
        first_n = pid_n * BLOCK_N + tl.program_id(2) * PART
        rows, cols = locate(kept, offs_m, height, False), first_n + tl.arange(0, PART)
        acc = tile_product(a, b, kept, rows, cols, split * steps, tl.maximum(steps, 1), terms, "six", 32)
        finish(acc, split * M + rows, offs_m < height, first_n, unhint(N), epilogue, FORWARD, DERIVATIVE)


@triton.jit
def _is_accurate(acc: tl.tensor, live_m: tl.tensor, live_n: tl.tensor, least: tl.tensor) -> tl.tensor:
    size = acc.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    by_row, by_col = tl.max(size, axis=1), tl.max(size, axis=0)
    floor = least.to(tl.int32, bitcast=True)
    # The worst line: 0 is all zeros, 2 large enough, 3 too small, and 4 holds inf or NaN.
    rows = tl.max(tl.where(by_row >= 0x7F800000, 4, tl.where(live_m, 2 + (by_row < floor).to(tl.int32), 0)))
    cols = tl.max(tl.where(live_n, 2 + (by_col < floor).to(tl.int32), 0))
    return (rows < 4) & ((rows == 0) | (cols == 0) | ((rows == 2) & (cols == 2)))
