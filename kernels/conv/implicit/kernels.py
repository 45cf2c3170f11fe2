"""Implicit GEMM: a matrix product whose left operand, the im2col matrix, is gathered as it is needed.

The matrix's long side counts pixels, and its other side is (tap, channel) with the channel innermost. So 8
channels are one 16-byte load, and a tile may span several taps, which wastes nothing at widths such as 24.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewise.kernels.blocks.addressing import Strided, unhint, unravel, widen
from tilewise.kernels.blocks.dot import accumulate, is_finite, round_to_tf32, zeros_for
from tilewise.kernels.blocks.elementwise import block_coords
from tilewise.kernels.blocks.epilogue import EpilogueArguments, finish
from tilewise.kernels.conv.window import Filter, corner_of, gather, offset, phase_of, taps_of, unravel_quickly


class TargetTile(NamedTuple):
    """A program's pixels and channels, and the taps that reach them."""

    rows: tl.tensor  # of the epilogue
    row_mask: tl.tensor
    corner: tl.tuple  # where each pixel's first tap reads
    cols: tl.tensor
    group: tl.tensor
    firsts: tl.tuple  # transposed: for each dimension, the phase's first tap
    counts: tl.tuple  # and its number of taps
    K: tl.tensor


class WeightTile(NamedTuple):
    """A program's part of dw."""

    ks: tl.tensor  # (tap, channel)
    cols: tl.tensor
    group: tl.tensor


@triton.jit(do_not_specialize=["steps"])
def implicit_gemm_kernel(
    source: Strided,  # [batch, *spatial, groups * DEPTH]
    weight: Strided,  # [groups, WIDTH, *kernel, DEPTH]
    M: tl.tuple,  # target pixels in one phase
    pixel_sizes: tl.tuple,  # their spatial sizes
    splits: tl.tensor,  # slices of the reduction
    split_rows: tl.tensor,  # of each one's partial result
    steps: int,  # in one slice. As a constant, it would have the loop unrolled, which takes more registers
    axes: tl.tuple,
    filter: Filter,
    epilogue: EpilogueArguments,
    FORWARD: tl.constexpr,
    DERIVATIVE: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    # Programs that read the same pixels are neighbours, and meet in L2.
    TILES_N: tl.constexpr = (filter.WIDTH + BLOCK_N - 1) // BLOCK_N
    inner = ((splits, 1), (filter.PHASES, 1), (filter.GROUPS, 1), (TILES_N, 1))
    pid_m, split, phase, group, pid_n = unravel(tl.program_id(0).to(INDEX), inner)
    offs_n = pid_n * BLOCK_N + tl.arange(0, BLOCK_N)
    tile = _target_tile(pid_m * BLOCK_M + tl.arange(0, BLOCK_M), offs_n, group, phase, M, pixel_sizes, axes, filter)
    if filter.PHASES > 1:
        steps = tl.cdiv(tl.cdiv(tile.K, BLOCK_K), splits)
    acc = _sum_taps(source, weight, tile, split * steps, steps, axes, filter, PRECISION, BLOCK_K)

    accepted = True  # with bf16x6, false for inf, NaN and the top of the exponent range
    if PRECISION == "bf16x6" or filter.TRANSPOSED:
        accepted = is_finite(acc)
    if PRECISION != "bf16x6" and filter.TRANSPOSED:
        # Beyond the source's edge there are no terms. The loop took them for zeros, and 0 times inf is NaN.
        if not accepted:
            accepted = _weights_are_finite(weight, tile, split * steps * BLOCK_K, steps * BLOCK_K, axes, filter)
    first_col, end_col = group * filter.WIDTH + pid_n * BLOCK_N, (group + 1) * filter.WIDTH
    if accepted:
        rows = tile.rows + split * split_rows
        PIECES: tl.constexpr = (BLOCK_N + 63) // 64
        finish(acc, rows, tile.row_mask, first_col, end_col, epilogue, FORWARD, DERIVATIVE, PIECES, pid_m)
    else:
        # Rare, so 8 rows and one term at a time, which takes no registers from the usual path. It is one loop,
        # because ptxas would favour a nested one over the tensor cores' loop.
        sums, terms = zeros_for(source.ptr, 8, BLOCK_N), tl.maximum(steps, 1) * BLOCK_K
        for i in range(BLOCK_M // 8 * terms):
            offs_m = pid_m * BLOCK_M + i // terms * 8 + tl.arange(0, 8)
            part = _target_tile(offs_m, offs_n, group, phase, M, pixel_sizes, axes, filter)
            k = split * terms + i % terms + tl.arange(0, 1)
            column, inside = _load_source(source, part, k[None, :], axes, filter)
            term = widen(column) * widen(_load_weights(weight, part, k[:, None], axes, filter))
            sums += tl.where(inside, term, 0.0) if filter.TRANSPOSED else term
            if i % terms == terms - 1:
                part_rows = part.rows + split * split_rows
                finish(sums, part_rows, part.row_mask, first_col, end_col, epilogue, FORWARD, DERIVATIVE)
                sums = tl.zeros_like(sums)


@triton.jit
def _target_tile(
    offs_m: tl.tensor,
    offs_n: tl.tensor,
    group: tl.tensor,
    phase: tl.tensor,
    M: tl.tuple,
    pixel_sizes: tl.tuple,
    axes: tl.tuple,
    filter: Filter,
) -> TargetTile:
    """Forward, all taps reach a pixel. Transposed, those of its phase do."""
    rows, row_mask = offs_m, offs_m < unhint(M)
    pixel = unravel(offs_m[:, None], pixel_sizes)
    firsts: tl.tuple = ()
    counts: tl.tuple = ()
    if filter.TRANSPOSED:
        corner: tl.tuple = (pixel[0],)
        place = unravel(offs_m, pixel_sizes)
        flat, taps = place[0], 1
        for dim in tl.static_range(len(axes)):
            residue = phase % axes[dim].STRIDE
            phase = phase // axes[dim].STRIDE
            first, count, start = phase_of(residue, axes[dim])
            if axes[dim].STRIDE == 1:  # as constants, which keep divisions out of the loop
                first, count, start = 0, axes[dim].KERNEL, axes[dim].padding
            firsts, counts, taps = firsts + (first,), counts + ((tl.maximum(count, 1), 1),), taps * count
            corner = corner + (pixel[dim + 1] + start,)
            if filter.PHASES > 1:
                position = place[dim + 1] * axes[dim].STRIDE + residue
                row_mask &= position < axes[dim].target
                flat = flat * axes[dim].target + position
        if filter.PHASES > 1:
            rows = flat
    else:
        corner, taps = corner_of(pixel, axes), filter.TAPS
    K = taps * filter.DEPTH
    return TargetTile(rows, row_mask, corner, offs_n[None, :], group, firsts, counts, K)


@triton.jit
def _sum_taps(
    source: Strided,
    weight: Strided,
    tile: TargetTile,
    first_step: tl.tensor,
    steps: tl.tensor,
    axes: tl.tuple,
    filter: Filter,
    PRECISION: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    acc = zeros_for(source.ptr, tile.row_mask.shape[0], tile.cols.shape[1])
    # Without the maximum, Triton 3.6 allows for an empty loop in a way that makes ptxas serialise the products.
    for step in range(tl.maximum(steps, 1)):
        ks = (first_step + step) * BLOCK_K + tl.arange(0, BLOCK_K)
        a, _ = _load_source(source, tile, ks[None, :], axes, filter)
        b = _load_weights(weight, tile, ks[:, None], axes, filter)
        if PRECISION == "tf32":  # the weights were rounded when they were packed
            summed = tl.dot(round_to_tf32(a), b, acc, input_precision="tf32")
            # Using the sum, at no cost, makes Triton wait for the step's products together. Otherwise it rounds
            # half of `a` while the other half is in flight, and ptxas serialises every instruction (C7513).
            acc = tl.where(step >= 0, summed, acc)
        else:
            acc = accumulate(acc, a, b, PRECISION)
    return acc


@triton.jit
def _load_source(source: Strided, tile: TargetTile, ks: tl.tensor, axes: tl.tuple, filter: Filter) -> tl.tuple:
    """(Columns `ks` of the im2col matrix, which of their elements lie within the source)."""
    taps, channel = _split_depth(ks, tile.counts, axes, filter)
    mask = tile.row_mask[:, None] & (ks < tile.K)
    return gather(source, tile.corner, taps, tile.group * filter.DEPTH + channel, mask, axes, filter.TRANSPOSED)


@triton.jit
def _load_weights(weight: Strided, tile: TargetTile, ks: tl.tensor, axes: tl.tuple, filter: Filter) -> tl.tensor:
    taps, channel = _split_depth(ks, tile.counts, axes, filter)
    within = channel * unhint(weight.strides[len(axes) + 2])
    for dim in tl.static_range(len(axes)):
        if axes[dim].KERNEL > 1:
            tap = taps[dim]
            if filter.TRANSPOSED:
                tap = tile.firsts[dim] + tap * axes[dim].PERIOD
            within += tap * unhint(weight.strides[dim + 2])
    columns = weight.ptr + offset(weight, (tile.group, tile.cols), 0)
    return tl.load(columns + within, mask=(ks < tile.K) & (tile.cols < filter.WIDTH), other=0.0)


@triton.jit
def _weights_are_finite(
    weight: Strided, tile: TargetTile, first: tl.tensor, terms: tl.tensor, axes: tl.tuple, filter: Filter
) -> tl.tensor:
    """Asked first, so that a gradient which has overflowed, as under a GradScaler, does not take the slow path."""
    total = zeros_for(weight.ptr, 8, tile.cols.shape[1])
    for k in tl.range(0, terms, 8, num_stages=1):
        total += widen(_load_weights(weight, tile, first + k + tl.arange(0, 8)[:, None], axes, filter))
    return is_finite(total)


@triton.jit
def _split_depth(ks: tl.tensor, counts: tl.tuple, axes: tl.tuple, filter: Filter) -> tl.tuple:
    """Indices into the reduction as (taps, channel)."""
    if filter.TRANSPOSED:
        return unravel(ks // filter.DEPTH, counts[1:]), ks % filter.DEPTH
    else:
        return taps_of(ks // filter.DEPTH, axes), ks % filter.DEPTH


@triton.jit(do_not_specialize=["steps"])
def implicit_weight_gradient_kernel(
    x: Strided,  # [batch, *spatial, groups * DEPTH]
    dy: Strided,  # [*rows, groups, WIDTH]
    M: tl.tuple,  # pixels of dy
    pixel_sizes: tl.tuple,  # their spatial sizes: hinted, or from `divisors`
    dy_sizes: tl.tuple,
    steps: int,  # in one slice of the reduction
    axes: tl.tuple,
    filter: Filter,
    dw: Strided,  # [slices, groups, WIDTH, *kernel, channels]
    IN_CHANNELS: tl.constexpr,  # DEPTH and WIDTH without their padding
    OUT_CHANNELS: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """dw[(tap, channel), out] = im2col(x).T @ dy, over one slice of the pixels."""
    TILES_M: tl.constexpr = (filter.TAPS * filter.DEPTH + BLOCK_M - 1) // BLOCK_M
    TILES_N: tl.constexpr = (filter.WIDTH + BLOCK_N - 1) // BLOCK_N
    inner = ((filter.GROUPS, 1), (TILES_M, 1), (TILES_N, 1))
    split, group, pid_m, pid_n = unravel(tl.program_id(0).to(INDEX), inner)
    ks = (pid_m * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    cols = (pid_n * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    tile = WeightTile(ks, cols, group)
    acc = _sum_pixels(x, dy, tile, M, pixel_sizes, dy_sizes, split * steps, steps, axes, filter, PRECISION, BLOCK_K)
    if PRECISION == "bf16x6":
        if not is_finite(acc):
            first, count = split * steps * BLOCK_K, steps * BLOCK_K
            acc = _sum_pixels(x, dy, tile, M, pixel_sizes, dy_sizes, first, count, axes, filter, "outer", 1)
    channel = ks % filter.DEPTH
    mask = (ks < filter.TAPS * filter.DEPTH) & (channel < IN_CHANNELS) & (cols < OUT_CHANNELS)
    coords = (group, cols) + taps_of(ks // filter.DEPTH, axes) + (channel,)
    tl.store(dw.ptr + split.to(tl.int64) * unhint(dw.strides[0]) + offset(dw, coords, 1), acc, mask=mask)


@triton.jit
def _sum_pixels(
    x: Strided,
    dy: Strided,
    tile: WeightTile,
    M: tl.tuple,
    pixel_sizes: tl.tuple,
    dy_sizes: tl.tuple,
    first_step: tl.tensor,
    steps: tl.tensor,
    axes: tl.tuple,
    filter: Filter,
    PRECISION: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """An "outer" step is one column times one row. It is slow, but takes no registers from the usual path."""
    ks, cols, group = tile.ks, tile.cols, tile.group
    taps, channel = taps_of(ks // filter.DEPTH, axes), group * filter.DEPTH + ks % filter.DEPTH
    acc = zeros_for(x.ptr, ks.shape[0], cols.shape[1])
    for step in range(tl.maximum(steps, 1)):
        ms = (first_step + step) * BLOCK_K + tl.arange(0, BLOCK_K)
        pixel = unravel_quickly(ms[None, :], pixel_sizes)
        in_a = (ks < filter.TAPS * filter.DEPTH) & (ms[None, :] < unhint(M))
        a, _ = gather(x, corner_of(pixel, axes), taps, channel, in_a, axes, False)
        b_ptrs = dy.ptr + offset(dy, unravel(ms[:, None], dy_sizes) + (group, cols), 0)
        b = tl.load(b_ptrs, mask=(ms[:, None] < unhint(M)) & (cols < filter.WIDTH), other=0.0)
        acc = acc + a * b if PRECISION == "outer" else accumulate(acc, a, b, PRECISION)
    return acc


@triton.jit
def round_kernel(x: Strided, walk: tl.tuple, BLOCK: tl.constexpr) -> None:
    """Round to TF32 in place."""
    coords, mask = block_coords(walk, BLOCK)
    ptrs = x.ptr + offset(x, coords, 0)
    tl.store(ptrs, round_to_tf32(tl.load(ptrs, mask=mask)), mask=mask)
