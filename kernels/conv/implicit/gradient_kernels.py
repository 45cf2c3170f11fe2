"""The weight gradient as an implicit GEMM: dw[(tap, channel), out] = im2col(x).T @ dy. It sums over the pixels."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewise.kernels.blocks.addressing import Strided, coords_of, unhint, unravel
from tilewise.kernels.blocks.dot import accumulate, is_finite, zeros_for
from tilewise.kernels.conv.implicit.boxes import Pixels, first_pixel, within
from tilewise.kernels.conv.implicit.edges import with_outside, with_step
from tilewise.kernels.conv.implicit.partials import Partials, store_slice
from tilewise.kernels.conv.window import Filter, corner_of, gather, offset, taps_of, unravel_quickly


class WeightTile(NamedTuple):
    """A program's part of dw, and of the reduction."""

    ks: tl.tensor  # [BLOCK_M, 1]: flat indices of (tap, input channel)
    cols: tl.tensor  # [1, BLOCK_N]: output channels
    group: tl.tensor
    split: tl.tensor


@triton.jit(do_not_specialize=["splits", "steps"])
def implicit_weight_gradient_kernel(
    x: Strided,  # [batch, *spatial, groups * DEPTH]
    dy: Strided,  # [*rows, groups, WIDTH]; with a BOX, the rows are (batch, *spatial)
    pixels: Pixels,  # of dy
    dy_sizes: tl.tuple,  # of dy's rows, for `unravel`
    splits: int,  # slices of the reduction
    steps: int,  # of BLOCK_K pixels in a slice
    axes: tl.tuple,  # a ConvAxis for each spatial dimension
    filter: Filter,
    dw: Strided,  # [groups, WIDTH, *kernel, channels]. None if even a single slice goes to `partials`
    partials: Partials,  # [splits, *dw.shape]
    IN_CHANNELS: tl.constexpr,  # DEPTH without its padding
    OUT_CHANNELS: tl.constexpr,  # WIDTH without its padding
    PRECISION: tl.constexpr,  # see blocks/dot.py
    BOX: tl.constexpr,  # (images, *sides) of a step's pixels, or None if they are a run: see boxes.py
    SPANS: tl.constexpr,  # with a BOX: the sizes of the region of x that it reads
    WORD: tl.constexpr,  # with a BOX: an integer type with a bit for each position along each span: see edges.py
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """A program sums BLOCK_M by BLOCK_N weights over one slice of the pixels, by one of these paths:

    `_sum_runs`   the usual one: a step takes consecutive pixels, and each thread finds its own addresses
    `_sum_boxes`  for large products: a step takes a box of pixels, and only the address of its corner changes

    What overflows "bf16x6" is summed again by `_sum_runs`, a pixel at a time and without tensor cores.
    """
    TILES_M: tl.constexpr = (filter.TAPS * filter.DEPTH + BLOCK_M - 1) // BLOCK_M
    TILES_N: tl.constexpr = (filter.WIDTH + BLOCK_N - 1) // BLOCK_N
    inner = (filter.GROUPS, TILES_M, TILES_N)
    split, group, pid_m, pid_n = coords_of(tl.program_id(0).to(INDEX), inner)
    ks = (pid_m * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    cols = (pid_n * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    tile = WeightTile(ks, cols, group, split)
    if BOX is None:
        acc = _sum_runs(x, dy, tile, pixels, dy_sizes, steps, axes, filter, PRECISION, BLOCK_K)
    else:
        acc = _sum_boxes(x, dy, tile, pixels, steps, axes, filter, PRECISION, BOX, SPANS, WORD, BLOCK_K)
    if PRECISION == "bf16x6":
        if not is_finite(acc):
            acc = _sum_runs(x, dy, tile, pixels, dy_sizes, steps * BLOCK_K, axes, filter, "outer", 1)
    channel = ks % filter.DEPTH
    mask = (ks < filter.TAPS * filter.DEPTH) & (channel < IN_CHANNELS) & (cols < OUT_CHANNELS)
    if dw is not None and splits == 1:
        coords = (group, cols) + taps_of(ks // filter.DEPTH, axes) + (channel,)
        tl.store(dw.ptr + offset(dw, coords, 0), acc, mask=mask)
    else:
        offsets = ((group * OUT_CHANNELS + cols) * filter.TAPS + ks // filter.DEPTH) * IN_CHANNELS + channel
        store_slice(partials, split, offsets, acc, mask)


@triton.jit
def _sum_runs(
    x: Strided,
    dy: Strided,
    tile: WeightTile,
    pixels: Pixels,
    dy_sizes: tl.tuple,
    steps: tl.tensor,
    axes: tl.tuple,
    filter: Filter,
    PRECISION: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """The usual path. With PRECISION "outer", a step is one column times one row, which takes few registers."""
    ks, cols, group = tile.ks, tile.cols, tile.group
    taps, channel = taps_of(ks // filter.DEPTH, axes), group * filter.DEPTH + ks % filter.DEPTH
    acc = zeros_for(x.ptr, ks.shape[0], cols.shape[1])
    for step in range(tl.maximum(steps, 1)):
        ms = (tile.split * steps + step) * BLOCK_K + tl.arange(0, BLOCK_K)
        pixel = unravel_quickly(ms[None, :], pixels.sizes)
        in_a = (ks < filter.TAPS * filter.DEPTH) & (ms[None, :] < unhint(pixels.total))
        a, _ = gather(x, corner_of(pixel, axes), taps, channel, in_a, axes, False)
        b_ptrs = dy.ptr + offset(dy, unravel(ms[:, None], dy_sizes) + (group, cols), 0)
        b = tl.load(b_ptrs, mask=(ms[:, None] < unhint(pixels.total)) & (cols < filter.WIDTH), other=0.0)
        acc = acc + a * b if PRECISION == "outer" else accumulate(acc, a, b, PRECISION)
    return acc


@triton.jit
def _sum_boxes(
    x: Strided,
    dy: Strided,
    tile: WeightTile,
    pixels: Pixels,
    steps: tl.tensor,
    axes: tl.tuple,
    filter: Filter,
    PRECISION: tl.constexpr,
    BOX: tl.constexpr,
    SPANS: tl.constexpr,
    WORD: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Each load keeps its offset from the box's corner, and its bit mask, in registers from step to step."""
    batch = unhint(pixels.images)
    ks, cols, group = tile.ks, tile.cols, tile.group
    offs = tl.arange(0, BLOCK_K).to(ks.dtype)
    taps, inner = taps_of(ks // filter.DEPTH, axes), within(offs[None, :], BOX)
    reach: tl.tuple = (inner[0],)
    word = with_step((ks // filter.DEPTH >= filter.TAPS).to(WORD), inner[0], SPANS[0])
    for dim in tl.static_range(len(axes)):
        reach = reach + (inner[dim + 1] * axes[dim].STRIDE + taps[dim] * axes[dim].DILATION,)
        word = with_step(word, reach[dim + 1], SPANS[dim + 1])
    a_offs = offset(x, reach + (group * filter.DEPTH + ks % filter.DEPTH,), 0)
    b_inner = within(offs[:, None], BOX)
    b_offs = offset(dy, b_inner + (group, cols), 0)

    acc = zeros_for(x.ptr, ks.shape[0], cols.shape[1])
    for step in range(tl.maximum(steps, 1)):
        pixel = first_pixel(tile.split * steps + step, pixels, BOX)
        corner = corner_of(pixel, axes)
        outside = with_outside(tl.full((), 1, WORD), corner[0], batch, SPANS[0], 1)
        for dim in tl.static_range(len(axes)):
            outside = with_outside(outside, corner[dim + 1], axes[dim].source, SPANS[dim + 1], 1)
        a = tl.load(x.ptr + offset(x, corner, 0) + a_offs, mask=(outside & word) == 0, other=0.0)
        in_b = (b_inner[0] < batch - pixel[0]) & (cols < filter.WIDTH)
        b = tl.load(dy.ptr + offset(dy, pixel, 0) + b_offs, mask=in_b, other=0.0)
        acc = accumulate(acc, a, b, PRECISION)
    return acc
