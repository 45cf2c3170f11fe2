"""The sliding kernel's convolution, which in the backward pass gives the input gradient."""

import triton
import triton.language as tl

from tilewise.kernels.activation.device import Act
from tilewise.kernels.blocks.addressing import Strided, coords_of, unhint, widen
from tilewise.kernels.blocks.dot import is_finite
from tilewise.kernels.blocks.epilogue import EpilogueArguments, finish
from tilewise.kernels.conv.sliding.strips import Extent, Lanes, Pattern, Program, load_source, split_lane, weight_offset
from tilewise.kernels.conv.window import offset


@triton.jit
def load_weights(weight: Strided, channel: tl.tensor, extent: Extent, pattern: Pattern) -> tl.tuple:
    """Lanes beyond the last channel repeat it, so that the loads need no mask, and share one address."""
    channel = tl.minimum(channel, unhint(extent.channels) - 1)
    weights: tl.tuple = ()
    for ky in tl.static_range(pattern.KERNEL_ROWS):
        for partner in tl.static_range(1 + pattern.PAIRS):
            first = weight.ptr + weight_offset(weight, channel, partner, pattern)
            for kx in tl.static_range(pattern.KERNEL_COLUMNS):
                weights = weights + (widen(tl.load(first + offset(weight, (ky, kx), 1))),)
    return weights


@triton.jit
def add_row(window: tl.tuple, row: tl.tuple, weights: tl.tuple, ROW: tl.constexpr, pattern: Pattern) -> tl.tuple:
    """The window, with the terms that one source row gives to each of its rows. With SKIPS, only to the first."""
    result: tl.tuple = ()
    for slot in tl.static_range(pattern.WINDOW):
        sums = window[slot * pattern.WIDTH : (slot + 1) * pattern.WIDTH]
        if slot == 0 or not pattern.SKIPS:
            sums = _add_terms(sums, row, weights, pattern.TAP[ROW][slot], pattern)
        result = result + sums
    return result


@triton.jit
def add_to_waiting(
    window: tl.tuple, row: tl.tuple, weights: tl.tuple, first: tl.tensor, end: tl.tensor, pattern: Pattern
) -> tl.tuple:
    """The window's other rows with their terms, for SKIPS. Only those from `first` up to `end` will be stored.

    The others belong to another chunk or lie beyond the image: a fifth of all for 7 x 7, and more on small images.
    """
    wanted = (1 << tl.minimum(end, pattern.WINDOW).to(tl.int32)) - (1 << tl.maximum(first, 0).to(tl.int32))
    result: tl.tuple = ()
    for slot in tl.static_range(1, pattern.WINDOW):
        # If the row is not wanted, anything will do, and the row before lies in the right registers already.
        sums = window[(slot - 1) * pattern.WIDTH : slot * pattern.WIDTH]
        if wanted & (1 << slot):
            own = window[slot * pattern.WIDTH : (slot + 1) * pattern.WIDTH]
            sums = _add_terms(own, row, weights, pattern.TAP[0][slot], pattern)
        result = result + sums
    return result


@triton.jit
def _add_terms(sums: tl.tuple, row: tl.tuple, weights: tl.tuple, KY: tl.constexpr, pattern: Pattern) -> tl.tuple:
    """One row of the window, with the terms of the filter's row KY, which may be -1 for none."""
    result: tl.tuple = ()
    for x in tl.static_range(pattern.WIDTH):
        acc = sums[x]
        if pattern.ROWS_IN == 1 and KY < 0:
            acc += 0.0  # between the rows of a dilated filter; see `next_x_window`
        for term in tl.static_range(pattern.TERMS):
            if KY >= 0 and pattern.COLUMN[x][term] >= 0:
                acc += row[pattern.COLUMN[x][term]] * weights[KY * pattern.TERMS + term]
        result = result + (acc,)
    return result


@triton.jit
def epilogue_rows(
    first_strip: tl.tensor,
    strips: tl.tensor,
    strips_across: tl.tensor,
    block_c: tl.tensor,
    extent: Extent,
    pattern: Pattern,
    BLOCK_S: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> tl.tuple:
    """(rows, mask) of the epilogue's tile for the top row of BLOCK_S strips, as `as_tile` joins its columns."""
    place = tl.arange(0, BLOCK_S * (BLOCK_C if pattern.PLANES else 1) * pattern.WIDTH)
    strip, channel = split_lane(place // pattern.WIDTH, pattern, BLOCK_S)
    strip, channel = first_strip + strip, block_c * BLOCK_C + channel
    xs = strip % strips_across * pattern.WIDTH + place % pattern.WIDTH
    rows = strip // strips_across * unhint(extent.image_step) + channel * unhint(extent.channel_step) + xs
    return rows, (strip < strips) & (channel < unhint(extent.channels)) & (xs < unhint(extent.width))


@triton.jit
def store_tile(
    tile: tl.tensor,
    rows: tl.tensor,
    mask: tl.tensor,
    block_c: tl.tensor,
    extent: Extent,
    pattern: Pattern,
    epilogue: EpilogueArguments,
    FORWARD: tl.constexpr,
    DERIVATIVE: tl.constexpr,
) -> None:
    """The tile has a row for each pixel. For planes it has one for each element, and one column."""
    if pattern.PLANES:
        finish(tile, rows, mask, 0, 1, epilogue, FORWARD, DERIVATIVE)
    else:
        finish(tile, rows, mask, block_c * tile.shape[1], unhint(extent.channels), epilogue, FORWARD, DERIVATIVE)


@triton.jit
def all_finite(weights: tl.tuple) -> tl.tensor:
    total = weights[0]
    for i in tl.static_range(1, len(weights)):
        total += weights[i]
    return is_finite(total)


@triton.jit
def transpose_by_taps(
    source: Strided,
    saved: Strided,
    weight: Strided,
    bias: Strided,
    program: Program,
    images: tl.tensor,
    extent: Extent,
    pattern: Pattern,
    act: Act,
    epilogue: EpilogueArguments,
    FORWARD: tl.constexpr,
    DERIVATIVE: tl.constexpr,
) -> None:
    """The fallback: this program's share of a transposed convolution, a pixel to a lane and one tap at a time.

    It leaves out the terms beyond the source's edge. The window takes those for zeros, and 0 times inf is NaN.
    """
    block_c, channel, channel_mask = program.block_c, program.channel, program.channel_mask
    pixels = images * extent.height * unhint(extent.width)
    for first in range(program.number * program.strips, pixels, program.peers * program.strips):
        pixel = tl.cast(first, block_c.dtype) + program.strip
        image, y, x = coords_of(pixel, (extent.height, unhint(extent.width)))
        lanes = Lanes(image, x, pixel < pixels, program)
        acc = initial_sums(source, bias, program)
        for tap in tl.range(extent.taps, num_stages=1):
            ky, kx = coords_of(tl.cast(tap, block_c.dtype), (pattern.KERNEL_COLUMNS,))
            row, row_mask = _source_of(y, ky, extent.source_height, pattern, 0)
            col, col_mask = _source_of(x, kx, unhint(extent.source_width), pattern, 1)
            col_mask &= lanes.strip_mask
            for partner in tl.static_range(1 + pattern.PAIRS):
                values = load_source(source, saved, lanes, row, col, 0, col_mask, row_mask, act, DERIVATIVE, partner)
                ptrs = weight.ptr + weight_offset(weight, channel, partner, pattern) + offset(weight, (ky, kx), 1)
                factor = widen(tl.load(ptrs, mask=channel_mask, other=0.0))
                acc += tl.where(col_mask & row_mask, values * factor, 0.0)
        rows, mask = image * unhint(extent.image_step) + y * unhint(extent.row_step) + x, lanes.strip_mask
        if pattern.PLANES:
            rows, mask = rows + channel * unhint(extent.channel_step), mask & channel_mask
        store_tile(acc, tl.ravel(rows), tl.ravel(mask), block_c, extent, pattern, epilogue, FORWARD, DERIVATIVE)


@triton.jit
def initial_sums(source: Strided, bias: Strided, program: Program) -> tl.tensor:
    """A column before its first term: the bias, or zeros."""
    initial = widen(tl.zeros((program.strip.shape[0], program.channel.shape[1]), source.ptr.dtype.element_ty))
    if bias is not None:
        initial += widen(tl.load(bias.ptr + offset(bias, (program.channel,), 0), mask=program.channel_mask, other=0.0))
    return initial


@triton.jit
def _source_of(target: tl.tensor, tap: tl.tensor, size: tl.tensor, pattern: Pattern, DIM: tl.constexpr) -> tl.tuple:
    """Transposed: (the position that a tap reads, whether there is one)."""
    spread = target + pattern.PADDING[DIM] - tap * pattern.DILATION[DIM]
    position = spread // pattern.STRIDE[DIM]
    return position, (spread >= 0) & (spread % pattern.STRIDE[DIM] == 0) & (position < size)
