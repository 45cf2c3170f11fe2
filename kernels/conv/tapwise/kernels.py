"""Kernels that visit a filter's taps one at a time, without tensor cores. They take any geometry and strides.

A tile's taps overlap, so the caches serve all reads of a pixel but the first.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewise.kernels.blocks.addressing import Strided, coords_of, unhint, unravel, widen
from tilewise.kernels.blocks.dot import zeros_for
from tilewise.kernels.blocks.epilogue import EpilogueArguments, finish
from tilewise.kernels.conv.window import Divisors, Filter, corner_of, gather, offset, phase_of, taps_of, unravel_quickly


class Spacing(NamedTuple):
    """The columns of an im2col matrix from one tap to the next, and from one channel to the next."""

    TAP: tl.constexpr
    CHANNEL: tl.constexpr


@triton.jit
def tapwise_kernel(
    source: Strided,
    weight: Strided,  # [groups, WIDTH, *kernel, DEPTH], or None for col2im
    M: tl.tuple,  # target pixels
    pixel_sizes: tl.tuple,  # the target's spatial sizes
    step_sizes: tl.tuple,  # the most taps that reach a pixel, in each dimension but the first; TAPS is the product
    spacing: Spacing,  # for col2im
    axes: tl.tuple,
    filter: Filter,
    epilogue: EpilogueArguments,
    FORWARD: tl.constexpr,
    DERIVATIVE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """A direct convolution, or else col2im. A program sums BLOCK_M pixels by BLOCK_N channels, one term a step."""
    N: tl.constexpr = filter.GROUPS * filter.WIDTH
    pid_m, pid_n = coords_of(tl.program_id(0).to(INDEX), ((N + BLOCK_N - 1) // BLOCK_N,))
    rows = pid_m * BLOCK_M + tl.arange(0, BLOCK_M)
    cols = (pid_n * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    pixel = unravel(rows[:, None], pixel_sizes)
    firsts: tl.tuple = ()
    counts: tl.tuple = ()
    if filter.TRANSPOSED:
        corner: tl.tuple = (pixel[0],)
        for dim in tl.static_range(len(axes)):
            first, count, start = phase_of(pixel[dim + 1], axes[dim])
            firsts, counts, corner = firsts + (first,), counts + (count,), corner + (start,)
    else:
        corner = corner_of(pixel, axes)

    acc = zeros_for(source.ptr, BLOCK_M, BLOCK_N)
    for step in range(filter.TAPS * filter.DEPTH):
        index = tl.cast(step, INDEX)
        steps, channel = unravel(index // filter.DEPTH, step_sizes), index % filter.DEPTH
        taps, mask = steps, cols < N
        if filter.TRANSPOSED:
            taps = ()
            for dim in tl.static_range(len(axes)):
                taps = taps + (firsts[dim] + steps[dim] * axes[dim].PERIOD,)
                mask &= steps[dim] < counts[dim]
        wanted = mask & (rows < unhint(M))[:, None]
        if weight is not None:  # convolution
            group = cols // filter.WIDTH
            x, inside = gather(source, corner, steps, group * filter.DEPTH + channel, wanted, axes, filter.TRANSPOSED)
            if filter.TRANSPOSED:  # beyond the source's edge there is no term, where 0 times inf would give NaN
                mask = inside
            w_ptrs = weight.ptr + offset(weight, (group, cols % filter.WIDTH) + taps + (channel,), 0)
            acc += widen(x) * widen(tl.load(w_ptrs, mask=mask, other=0.0))
        else:  # col2im, where each tap has source columns of its own
            tap = taps[0]
            for dim in tl.static_range(1, len(axes)):
                tap = tap * axes[dim].KERNEL + taps[dim]
            column = tap * spacing.TAP + cols * spacing.CHANNEL
            x, _ = gather(source, corner, steps, column, wanted, axes, filter.TRANSPOSED)
            acc += widen(x)
    finish(acc, rows, rows < unhint(M), pid_n * BLOCK_N, N, epilogue, FORWARD, DERIVATIVE)


@triton.jit(do_not_specialize=["M", "steps"])
def tapwise_weight_gradient_kernel(
    x: Strided,
    dy: Strided,
    M: tl.tensor,  # pixels of dy
    pixel_sizes: Divisors,  # its spatial sizes
    steps: int,  # in one slice of the pixels
    axes: tl.tuple,
    filter: Filter,
    partials_ptr: tl.tensor,  # [slices, out, taps, DEPTH]
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """A program sums one tap and one channel of a group, for BLOCK_N filters, over one slice of the pixels."""
    N: tl.constexpr = filter.GROUPS * filter.WIDTH
    K: tl.constexpr = filter.TAPS * filter.DEPTH
    split, pid_n, k = coords_of(tl.program_id(0).to(INDEX), ((N + BLOCK_N - 1) // BLOCK_N, K))
    cols = pid_n * BLOCK_N + tl.arange(0, BLOCK_N)
    taps = taps_of(k // filter.DEPTH, axes)
    channel = cols[None, :] // filter.WIDTH * filter.DEPTH + k % filter.DEPTH
    acc = zeros_for(x.ptr, BLOCK_M, BLOCK_N)
    for step in range(steps):
        rows = ((split * steps + step) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
        pixel = unravel_quickly(rows, pixel_sizes)
        mask = (rows < M) & (cols < N)[None, :]
        grad = tl.load(dy.ptr + offset(dy, pixel + (cols[None, :],), 0), mask=mask, other=0.0)
        values, _ = gather(x, corner_of(pixel, axes), taps, channel, mask, axes, False)
        acc += widen(values) * widen(grad)
    tl.store(partials_ptr + (split.to(tl.int64) * N + cols) * K + k, tl.sum(acc, axis=0), mask=cols < N)


@triton.jit
def unfold_kernel(
    x: Strided,
    columns: Strided,  # [batch, pixels, K]
    M: tl.tuple,  # batch * pixels
    pixels: tl.tuple,  # windows in one image
    pixel_sizes: tl.tuple,  # all but the first spatial size
    axes: tl.tuple,
    filter: Filter,
    TAPS_INNERMOST: tl.constexpr,
    ALONG_PIXELS: tl.constexpr,  # `columns` is contiguous along its pixels
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """im2col. A column is (channel, tap) as in PyTorch, or (tap, channel) as a channels-last weight has it."""
    K: tl.constexpr = filter.TAPS * filter.DEPTH
    pid_m, pid_n = coords_of(tl.program_id(0).to(INDEX), ((K + BLOCK_N - 1) // BLOCK_N,))
    rows, ks = pid_m * BLOCK_M + tl.arange(0, BLOCK_M), pid_n * BLOCK_N + tl.arange(0, BLOCK_N)
    # Where Triton sees nothing contiguous, it runs a warp along a tile's last dimension.
    if ALONG_PIXELS:
        rows, ks = rows[None, :], ks[:, None]
    else:
        rows, ks = rows[:, None], ks[None, :]
    if TAPS_INNERMOST:
        tap, channel = ks % filter.TAPS, ks // filter.TAPS
    else:
        tap, channel = ks // filter.DEPTH, ks % filter.DEPTH
    image, place = unravel(rows, (pixels,))
    mask = (rows < unhint(M)) & (ks < K)
    corner = corner_of((image,) + unravel(place, pixel_sizes), axes)
    values, _ = gather(x, corner, taps_of(tap, axes), channel, mask, axes, False)
    tl.store(columns.ptr + offset(columns, (image, place, ks), 0), values, mask=mask)
