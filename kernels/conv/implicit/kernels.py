"""Implicit GEMM: a matrix product whose left operand, the im2col matrix, is gathered as it is needed.

The matrix's long side counts pixels, and its other side is (tap, channel) with the channel innermost. So 8
channels are one 16-byte load, and a tile may span several taps, which wastes nothing at widths such as 24.
"""

import triton
import triton.language as tl

from tilewise.kernels.blocks.addressing import Strided, unhint, unravel
from tilewise.kernels.blocks.dot import accumulate, needs_exact, round_to_tf32, zeros_for
from tilewise.kernels.blocks.elementwise import locate
from tilewise.kernels.blocks.epilogue import EpilogueArguments, finish
from tilewise.kernels.conv.window import Filter, corner_of, gather, offset, phase_of, taps_of, unravel_quickly


@triton.jit(do_not_specialize=["steps"])
def implicit_gemm_kernel(
    source: Strided,  # [batch, *spatial, groups * DEPTH]
    weight: Strided,  # [groups, WIDTH, *kernel, DEPTH]
    M: tl.tuple,  # target pixels in one phase
    pixel_sizes: tl.tuple,  # their spatial sizes
    slices: tl.tuple,  # of the reduction: how many, and the rows of each one's partial result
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
    splits = slices[0]
    inner = ((splits, 1), (filter.PHASES, 1), (filter.GROUPS, 1), (TILES_N, 1))
    pid_m, split, phase, group, pid_n = unravel(tl.program_id(0).to(INDEX), inner)
    offs_m = pid_m * BLOCK_M + tl.arange(0, BLOCK_M)
    offs_n = pid_n * BLOCK_N + tl.arange(0, BLOCK_N)
    rows, row_exists = offs_m, offs_m < unhint(M)
    pixel = unravel(offs_m[:, None], pixel_sizes)

    # The taps of this tile: all of them, or those of its phase.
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
                row_exists &= position < axes[dim].target
                flat = flat * axes[dim].target + position
        if filter.PHASES > 1:
            rows = flat
    else:
        corner, taps = corner_of(pixel, axes), filter.TAPS

    K = taps * filter.DEPTH
    if filter.PHASES > 1:
        steps = tl.cdiv(tl.cdiv(K, BLOCK_K), splits)
    tile = (corner, row_exists[:, None], offs_n[None, :], group, firsts, counts, K)
    acc = _sum_taps(source, weight, tile, split * steps, steps, axes, filter, PRECISION, BLOCK_K)
    if PRECISION == "bf16x6":
        if needs_exact(acc):  # rare: inf, NaN, or the top of the exponent range
            acc = _sum_taps(source, weight, tile, split * steps * BLOCK_K, steps * BLOCK_K, axes, filter, "outer", 1)
    first_col, end_col = group * filter.WIDTH + pid_n * BLOCK_N, (group + 1) * filter.WIDTH
    rows += split * slices[1]
    finish(acc, rows, row_exists, first_col, end_col, epilogue, FORWARD, DERIVATIVE, (BLOCK_N + 63) // 64)


@triton.jit
def _sum_taps(
    source: Strided,
    weight: Strided,
    tile: tl.tuple,
    first_step: tl.tensor,
    steps: tl.tensor,
    axes: tl.tuple,
    filter: Filter,
    PRECISION: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    corner, row_exists, cols, group, firsts, counts, K = tile
    columns = weight.ptr + offset(weight, (group, cols), 0)
    acc = zeros_for(source.ptr, row_exists.shape[0], cols.shape[1])
    # Without the maximum, Triton 3.6 allows for an empty loop in a way that makes ptxas serialise the products.
    for step in range(tl.maximum(steps, 1)):
        ks = (first_step + step) * BLOCK_K + tl.arange(0, BLOCK_K)
        a_steps, a_channel = _split_depth(ks[None, :], counts, axes, filter)
        in_a = row_exists & (ks[None, :] < K)
        a = gather(source, corner, a_steps, group * filter.DEPTH + a_channel, in_a, axes, filter.TRANSPOSED)

        b_steps, b_channel = _split_depth(ks[:, None], counts, axes, filter)
        within = b_channel * unhint(weight.strides[len(axes) + 2])
        for dim in tl.static_range(len(axes)):
            if axes[dim].KERNEL > 1:
                tap = b_steps[dim]
                if filter.TRANSPOSED:
                    tap = firsts[dim] + tap * axes[dim].PERIOD
                within += tap * unhint(weight.strides[dim + 2])
        b = tl.load(columns + within, mask=(ks[:, None] < K) & (cols < filter.WIDTH), other=0.0)

        if PRECISION == "tf32":  # the weights were rounded when they were packed
            summed = tl.dot(round_to_tf32(a), b, acc, input_precision="tf32")
            # Using the sum, at no cost, makes Triton wait for the step's products together. Otherwise it rounds
            # half of `a` while the other half is in flight, and ptxas serialises every instruction (C7513).
            acc = tl.where(step >= 0, summed, acc)
        else:
            acc = _accumulate(acc, a, b, PRECISION)
    return acc


@triton.jit
def _split_depth(ks: tl.tensor, counts: tl.tuple, axes: tl.tuple, filter: Filter) -> tl.tuple:
    """Indices into the reduction as (taps, channel)."""
    if filter.TRANSPOSED:
        return unravel(ks // filter.DEPTH, counts[1:]), ks % filter.DEPTH
    else:
        return taps_of(ks // filter.DEPTH, axes), ks % filter.DEPTH


@triton.jit
def _accumulate(acc: tl.tensor, a: tl.tensor, b: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """An "outer" step is one column times one row. It is slow, but takes no registers from the usual path."""
    if PRECISION == "outer":
        return acc + a * b
    else:
        return accumulate(acc, a, b, PRECISION)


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
    CHANNELS: tl.tuple,  # DEPTH and WIDTH without their padding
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
    tile = (ks, cols, group)
    acc = _sum_pixels(x, dy, tile, M, pixel_sizes, dy_sizes, split * steps, steps, axes, filter, PRECISION, BLOCK_K)
    if PRECISION == "bf16x6":
        if needs_exact(acc):
            first, count = split * steps * BLOCK_K, steps * BLOCK_K
            acc = _sum_pixels(x, dy, tile, M, pixel_sizes, dy_sizes, first, count, axes, filter, "outer", 1)
    channel = ks % filter.DEPTH
    exists = (ks < filter.TAPS * filter.DEPTH) & (channel < CHANNELS[0]) & (cols < CHANNELS[1])
    coords = (group, cols) + taps_of(ks // filter.DEPTH, axes) + (channel,)
    tl.store(dw.ptr + split.to(tl.int64) * unhint(dw.strides[0]) + offset(dw, coords, 1), acc, mask=exists)


@triton.jit
def _sum_pixels(
    x: Strided,
    dy: Strided,
    tile: tl.tuple,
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
    ks, cols, group = tile
    taps, channel = taps_of(ks // filter.DEPTH, axes), group * filter.DEPTH + ks % filter.DEPTH
    acc = zeros_for(x.ptr, ks.shape[0], cols.shape[1])
    for step in range(tl.maximum(steps, 1)):
        ms = (first_step + step) * BLOCK_K + tl.arange(0, BLOCK_K)
        pixel = unravel_quickly(ms[None, :], pixel_sizes)
        in_a = (ks < filter.TAPS * filter.DEPTH) & (ms[None, :] < unhint(M))
        a = gather(x, corner_of(pixel, axes), taps, channel, in_a, axes, False)
        b_ptrs = dy.ptr + offset(dy, unravel(ms[:, None], dy_sizes) + (group, cols), 0)
        b = tl.load(b_ptrs, mask=(ms[:, None] < unhint(M)) & (cols < filter.WIDTH), other=0.0)
        acc = _accumulate(acc, a, b, PRECISION)
    return acc


@triton.jit
def round_kernel(x: Strided, walk: tl.tuple, BLOCK: tl.constexpr) -> None:
    """Round to TF32 in place."""
    _, coords, exists = locate(walk, BLOCK)
    ptrs = x.ptr + offset(x, coords, 0)
    tl.store(ptrs, round_to_tf32(tl.load(ptrs, mask=exists)), mask=exists)
