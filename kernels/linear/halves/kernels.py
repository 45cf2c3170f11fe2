"""float32 accuracy from three float16 products, with a guard (after Ootomo and Yokota, arXiv 2203.03341).

Each line (a row of a, or a column of b) is scaled by a power of two that brings its largest magnitude near 2^15, and
split into two float16 planes: x = high + low / 2^11. That holds 22 bits of every value down to 2^-14, and any smaller
value to within 2^-36. A tile that the guard does not accept is computed again with six products.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewise.kernels.blocks.addressing import unhint
from tilewise.kernels.blocks.epilogue import EpilogueArguments, finish
from tilewise.kernels.linear.halves.split_kernels import LOSSY, NORM, PEAK, SCALE, stat_pointers
from tilewise.kernels.linear.operands import Bounded, load_tile
from tilewise.kernels.linear.pointer.kernels import tile_product
from tilewise.kernels.linear.schedule import Kept, extents, find_tile, first_term, kept_index, result_rows, steps_of


class Lines(NamedTuple):
    """A tile's rows or columns: the addresses of their statistics, and which of them exist."""

    ptrs: tl.tuple
    mask: tl.tensor
    count: tl.tensor


@triton.jit(do_not_specialize=["M", "K", "splits"])
def halves_matmul_kernel(
    a_high_desc: tl.tensor_descriptor,
    b_high_desc: tl.tensor_descriptor,
    a_low_desc: tl.tensor_descriptor,  # None for TF32, whose 11 bits the high plane holds alone
    b_low_desc: tl.tensor_descriptor,
    a_stats_ptr: tl.tensor,  # each line's scale, and what the guard needs: see split_kernels.py
    b_stats_ptr: tl.tensor,
    a: Bounded,  # the float32 operands, which only rejected tiles read
    b: Bounded,
    rejected_ptr: tl.tensor,  # [1 + work items a program, programs]: a count, then the work items left to repair
    kept: Kept,  # from here on, as in persistent/kernels.py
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
    height, terms = extents(kept, M, K)
    steps = steps_of(terms, splits, BLOCK_K)
    tiles_m, tiles_n = tl.cdiv(height, BLOCK_M), tl.cdiv(unhint(N), BLOCK_N)
    rejected = 0
    # With dropout, or in TF32's flattened loop, pieces of more than 32 columns spill on Triton 3.6.
    IS_TIGHT: tl.constexpr = a_low_desc is None or epilogue.dropping is not None
    STORES: tl.constexpr = max(PIECES, BLOCK_N // 32) if IS_TIGHT else PIECES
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

        a_lines = _lines(a_stats_ptr, split, pid_m * BLOCK_M, height, M, BLOCK_M)
        b_lines = _lines(b_stats_ptr, split, pid_n * BLOCK_N, unhint(N), unhint(N), BLOCK_N)
        accepted = _range_suffices(acc, small, a_lines, b_lines)
        if a_low_desc is not None:
            accepted &= ~_truncation_piles_up(a_lines, b_lines, tl.minimum(steps * BLOCK_K, terms))
        rejected += (~accepted).to(tl.int32)
        tl.store(rejected_ptr + rejected * programs + pid, work, mask=~accepted)

        acc = acc * _stat(a_lines, SCALE)[:, None] * _stat(b_lines, SCALE)[None, :]
        offs_m = pid_m * BLOCK_M + tl.arange(0, BLOCK_M)
        rows, stored = result_rows(kept, offs_m, height, split, splits), (offs_m < height) & accepted
        finish(acc, rows, stored, pid_n * BLOCK_N, unhint(N), epilogue, FORWARD, DERIVATIVE, STORES)
    tl.store(rejected_ptr + pid, rejected)

    # The rejected tiles, if any, are computed from the float32 operands, in parts that fit the registers.
    tl.debug_barrier()
    PART_N: tl.constexpr = min(BLOCK_N, 64)
    for i in range(rejected * (BLOCK_N // PART_N)):
        work = tl.load(rejected_ptr + (1 + i // (BLOCK_N // PART_N)) * programs + pid)
        pid_m, pid_n, split = find_tile(work, tiles_m, tiles_n)
        offs_m = pid_m * BLOCK_M + tl.arange(0, BLOCK_M)
        first_n = pid_n * BLOCK_N + i % (BLOCK_N // PART_N) * PART_N
        a_rows, cols = kept_index(kept, offs_m, height, False), first_n + tl.arange(0, PART_N)
        short_steps = tl.maximum(steps * (BLOCK_K // 16), 1)  # of one instruction's terms, which truncates the least
        part = tile_product(a, b, kept, a_rows, cols, split * short_steps, short_steps, terms, "bf16x6", 16)
        rows = result_rows(kept, offs_m, height, split, splits)
        finish(part, rows, offs_m < height, first_n, unhint(N), epilogue, FORWARD, DERIVATIVE)


@triton.jit
def _range_suffices(acc: tl.tensor, small: tl.tensor, a: Lines, b: Lines) -> tl.tensor:
    """Whether what each entry lost for want of range is within about 2^-22 of its sum of absolute terms.

    A lossy line costs an entry up to 2^-36 times the other line's norm. The sum of absolute terms is not known, but
    it is at least |acc|, and at least |small| / 3. Either may cancel by chance, but seldom both. For TF32, the loss
    and its allowance are both 2^11 times as large.
    """
    lossy_lines = tl.sum(_stat(a, LOSSY)) + tl.sum(_stat(b, LOSSY))
    accepted = lossy_lines == 0  # and with NaN: only plain sums put inf and NaN where PyTorch does
    size = tl.abs(acc)  # on Triton 3.6, ptxas serialises the products if a branch reads the accumulator itself
    if lossy_lines > 0:
        loss = _stat(a, LOSSY)[:, None] * _stat(b, NORM)[None, :] + _stat(a, NORM)[:, None] * _stat(b, LOSSY)[None, :]
        accepted = tl.min(tl.maximum(size, tl.abs(small) * (1 / 3)) - loss * 2.0**-14) >= 0
    return accepted


@triton.jit
def _truncation_piles_up(a: Lines, b: Lines, terms: tl.tensor) -> tl.tensor:
    """Whether all terms of each entry have one sign, and a few of them outweigh the others.

    Tensor cores cut each term off below the largest one's last bits. With mixed signs, those errors mostly cancel.
    """
    # How many times its mean the largest magnitude of a line is, on average. Any line of mixed signs makes it 0.
    a_peak = tl.maximum(tl.sum(_stat(a, PEAK)), 0.0) * terms / a.count
    b_peak = tl.maximum(tl.sum(_stat(b, PEAK)), 0.0) * terms / b.count
    return a_peak * b_peak > 64


@triton.jit
def _lines(
    stats_ptr: tl.tensor, split: tl.tensor, first: tl.tensor, end: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr
) -> Lines:
    """From `first` on. Of the operand's `size` lines, those before `end` were split."""
    offs = first + tl.arange(0, BLOCK)
    return Lines(stat_pointers(stats_ptr, split, offs, size), offs < end, tl.minimum(end - first, BLOCK))


@triton.jit
def _stat(lines: Lines, STAT: tl.constexpr) -> tl.tensor:
    return tl.load(lines.ptrs[STAT], mask=lines.mask, other=0.0)
