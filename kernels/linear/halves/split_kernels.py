"""Splitting float32 operands into the float16 planes that `kernels.py` multiplies.

A line is a row of the left operand or a column of the right one, within one slice of the reduction. Each line is
measured, and then scaled by a power of two of its own. Where lines are contiguous, one program does both and reads
them the second time from the cache. Elsewhere several programs share a line, and `measure_kernel` runs first.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewise.kernels.blocks.addressing import Hinted, pointers, unhint
from tilewise.kernels.linear.operands import Bounded
from tilewise.kernels.linear.schedule import Kept, extents, kept_index, steps_of

# The statistics that the split records of each line, for the product and its guard.
SCALE = tl.constexpr(0)  # the line is its planes times this
NORM = tl.constexpr(1)  # the sum of the planes' magnitudes
LOSSY = tl.constexpr(2)  # 1 if a value is too small to keep all its bits; NaN if one is not finite, or near overflow
PEAK = tl.constexpr(3)  # the largest magnitude's share of the norm, if the values have one sign; otherwise -inf
STATS = tl.constexpr(4)


class Halves(NamedTuple):
    """One operand as [lines, terms], and the scratch that its split fills."""

    source: Bounded
    kept: Kept | None
    high: Bounded  # float16 planes, padded with zeros to multiples of 16 elements
    low: Bounded | None
    stats_ptr: tl.tensor  # [splits, STATS, lines]
    partials_ptr: tl.tensor | None  # [splits, Measures, parts, lines]
    sums_ptr: tl.tensor | None  # [splits, lines]
    lines: Hinted
    parts: Hinted  # programs that share a line
    LINES: tl.constexpr  # of a tile
    TERMS: tl.constexpr


class Measures(NamedTuple):
    """Of the values of each line, or of a part of them."""

    largest: tl.tensor  # magnitude
    smallest: tl.tensor  # magnitude that is not 0
    norm: tl.tensor
    total: tl.tensor


class Share(NamedTuple):
    """What one program visits: `steps` tiles, `stride` terms apart."""

    lines: tl.tensor
    split: tl.tensor
    part: tl.tensor
    first: tl.tensor
    end: tl.tensor
    stride: tl.tensor
    steps: tl.tensor


@triton.jit(do_not_specialize=["a_programs", "K", "splits"])
def measure_kernel(a: Halves, b: Halves, a_programs: int, K: int, splits: int, BLOCK_K: tl.constexpr) -> None:
    if tl.program_id(0) < a_programs:
        _store_measures(a, tl.program_id(0), K, splits, BLOCK_K)
    else:
        _store_measures(b, tl.program_id(0) - a_programs, K, splits, BLOCK_K)


@triton.jit(do_not_specialize=["a_programs", "K", "splits"])
def split_kernel(a: Halves, b: Halves, a_programs: int, K: int, splits: int, BLOCK_K: tl.constexpr) -> None:
    # Backwards, here and within a program, because what was measured last is still in L2.
    pid = tl.num_programs(0) - 1 - tl.program_id(0)
    if pid < a_programs:
        _split(a, pid, K, splits, BLOCK_K)
    else:
        _split(b, pid - a_programs, K, splits, BLOCK_K)


@triton.jit
def _store_measures(x: Halves, pid: tl.tensor, K: tl.tensor, splits: tl.tensor, BLOCK_K: tl.constexpr) -> None:
    if x.partials_ptr is not None:
        share = _share_of(x, pid, K, splits, BLOCK_K)
        measures = _measure(x, share, K)
        for i in tl.static_range(4):
            ptrs = _partials(x, share.split, i, share.part, share.lines)
            tl.store(ptrs, measures[i], mask=share.lines < unhint(x.lines))


@triton.jit
def _split(x: Halves, pid: tl.tensor, K: tl.tensor, splits: tl.tensor, BLOCK_K: tl.constexpr) -> None:
    share = _share_of(x, pid, K, splits, BLOCK_K)
    measures = _measure(x, share, K) if x.partials_ptr is None else _load_measures(x, share)
    # The largest magnitude goes between 2^14 and 2^15. The floor keeps a scaled sum from underflowing halfway.
    exponent = tl.maximum((measures.largest.to(tl.int32, bitcast=True) >> 23) - 127 - 14, -90)
    if share.part == 0:
        _store_stats(x, share, measures, exponent)
    for step in range(share.steps):
        ks = share.first + (share.steps - 1 - step) * share.stride + tl.arange(0, x.TERMS)
        scaled = _load(x, share, ks, K) * _exp2(-exponent)[:, None]
        high = scaled.to(tl.float16)
        coords = (share.lines[:, None], ks[None, :])
        mask = (coords[0] < unhint(x.high.sizes[0])) & (coords[1] < tl.minimum(share.end, unhint(x.high.sizes[1])))
        tl.store(pointers(x.high, coords), high, mask=mask)
        if x.low is not None:
            tl.store(pointers(x.low, coords), (scaled - high.to(tl.float32)) * 2048, mask=mask)


@triton.jit
def _store_stats(x: Halves, share: Share, measures: Measures, exponent: tl.tensor) -> None:
    norm = measures.norm * _exp2(-exponent)
    lossy = (measures.smallest * _exp2(-exponent) < 2.0**-14).to(tl.float32)
    peak = tl.where(measures.norm > 0, measures.largest / measures.norm, 0.0)
    one_sign = tl.abs(measures.total) >= 0.875 * measures.norm
    ptrs, mask = stat_pointers(x.stats_ptr, share.split, share.lines, unhint(x.lines)), share.lines < unhint(x.lines)
    tl.store(ptrs[SCALE], _exp2(exponent), mask=mask)
    tl.store(ptrs[NORM], norm, mask=mask)
    tl.store(ptrs[LOSSY], tl.where(measures.norm < 2.0**62, lossy, float("nan")), mask=mask)
    tl.store(ptrs[PEAK], tl.where(one_sign, peak, float("-inf")), mask=mask)
    if x.sums_ptr is not None:
        tl.store(x.sums_ptr + share.split * unhint(x.lines) + share.lines, measures.total, mask=mask)


@triton.jit
def stat_pointers(stats_ptr: tl.tensor, split: tl.tensor, lines: tl.tensor, count: tl.tensor) -> tl.tuple:
    """For each of the STATS, its addresses for `lines`, out of `count` lines."""
    ptrs: tl.tuple = ()
    for stat in tl.static_range(STATS):
        ptrs = ptrs + (stats_ptr + tl.cast(split * STATS + stat, tl.int64) * count + lines,)
    return ptrs


@triton.jit
def _share_of(x: Halves, pid: tl.tensor, K: tl.tensor, splits: tl.tensor, BLOCK_K: tl.constexpr) -> Share:
    """Programs cover what a product may read: the kept lines and terms, and zeros to the end of their last tile."""
    height, terms = extents(x.kept, unhint(x.lines), K)
    steps = steps_of(terms, splits, BLOCK_K)
    blocks, parts = tl.cdiv(unhint(x.high.sizes[0]), x.LINES), unhint(x.parts)
    first_line, part, split = pid % blocks * x.LINES, pid // blocks % parts, pid // blocks // parts
    first = split * steps * BLOCK_K + part * x.TERMS
    end = tl.minimum((split + 1) * steps, tl.cdiv(terms, BLOCK_K)) * BLOCK_K
    visits = tl.where(first_line < tl.cdiv(height, 128) * 128, tl.cdiv(tl.maximum(end - first, 0), parts * x.TERMS), 0)
    return Share(first_line + tl.arange(0, x.LINES), split, part, first, end, parts * x.TERMS, visits)


@triton.jit
def _load(x: Halves, share: Share, ks: tl.tensor, K: tl.tensor) -> tl.tensor:
    height, terms = extents(x.kept, unhint(x.lines), K)
    rows, cols = kept_index(x.kept, share.lines, height, False), kept_index(x.kept, ks, terms, True)
    row_mask, col_mask = rows < unhint(x.source.sizes[0]), (ks < share.end) & (cols < unhint(x.source.sizes[1]))
    mask = row_mask[:, None] & col_mask[None, :]
    return tl.load(pointers(x.source, (rows[:, None], cols[None, :])), mask=mask, other=0.0)


@triton.jit
def _measure(x: Halves, share: Share, K: tl.tensor) -> Measures:
    zero = tl.zeros((x.LINES, x.TERMS), tl.float32)
    largest, smallest, norm, total = zero, zero + float("inf"), zero, zero
    for step in range(share.steps):
        values = _load(x, share, share.first + step * share.stride + tl.arange(0, x.TERMS), K)
        largest = tl.maximum(largest, tl.abs(values))
        smallest = tl.where(values == 0, smallest, tl.minimum(smallest, tl.abs(values)))
        norm += tl.abs(values)
        total += values
    return _reduced(largest, smallest, norm, total)


@triton.jit
def _load_measures(x: Halves, share: Share) -> Measures:
    """Join the parts that `measure_kernel` left. Only a line's first program needs more than the largest."""
    lines, parts = share.lines[:, None], tl.arange(0, x.TERMS)[None, :]
    mask = (lines < unhint(x.lines)) & (parts < unhint(x.parts))
    largest = tl.load(_partials(x, share.split, 0, parts, lines), mask=mask, other=0.0)
    mask &= share.part == 0
    smallest = tl.load(_partials(x, share.split, 1, parts, lines), mask=mask, other=float("inf"))
    norm = tl.load(_partials(x, share.split, 2, parts, lines), mask=mask, other=0.0)
    total = tl.load(_partials(x, share.split, 3, parts, lines), mask=mask, other=0.0)
    return _reduced(largest, smallest, norm, total)


@triton.jit
def _reduced(largest: tl.tensor, smallest: tl.tensor, norm: tl.tensor, total: tl.tensor) -> Measures:
    return Measures(tl.max(largest, axis=1), tl.min(smallest, axis=1), tl.sum(norm, axis=1), tl.sum(total, axis=1))


@triton.jit
def _partials(x: Halves, split: tl.tensor, MEASURE: tl.constexpr, part: tl.tensor, lines: tl.tensor) -> tl.tensor:
    return x.partials_ptr + ((split * 4 + MEASURE) * unhint(x.parts) + part).to(tl.int64) * unhint(x.lines) + lines


@triton.jit
def _exp2(exponent: tl.tensor) -> tl.tensor:
    """Exactly 2^exponent, for an integer from -126 to 127."""
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)
