"""How a strip lies in registers, and how its rows get there.

A column of a strip is one tensor, so that neighbours are other registers of the same thread. Its elements are
the program's lanes: [strips, channels] for channels-last tensors, and [channels * strips, 1] for planes, whose
rows are loaded in runs and split into columns.

With PAIRS, a group has two channels, each the other's partner. A source row then goes on with its partner's
columns, and a row of the filter with the weights for those.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewise.kernels.activation.device import Act, backpropagate
from tilewise.kernels.blocks.addressing import Hinted, Strided, unhint, widen
from tilewise.kernels.blocks.bits import bit_of
from tilewise.kernels.conv.window import offset


class Pattern(NamedTuple):
    """Which loaded value each weight multiplies, and which sum it goes to. `tiles.pattern_of` works it out."""

    PLANES: tl.constexpr
    TRANSPOSED: tl.constexpr
    KERNEL_ROWS: tl.constexpr
    KERNEL_COLUMNS: tl.constexpr
    PAIRS: tl.constexpr
    TERMS: tl.constexpr  # weights in a row of the filter: one a column, or with PAIRS two
    STRIDE: tl.constexpr  # like the next two, (down, across)
    PADDING: tl.constexpr
    DILATION: tl.constexpr
    WIDTH: tl.constexpr  # target columns of a strip
    SOURCE_WIDTH: tl.constexpr  # source columns from one strip to the next
    GRAIN: tl.constexpr  # divides that, and the source's width
    RUN_COUNT: tl.constexpr  # the loads that make a source row, its halo included
    RUN_STARTS: tl.constexpr  # the first column of each
    RUN_LENGTHS: tl.constexpr
    COLUMN: tl.constexpr  # [target column][term]: the index into the loaded row, or -1
    WINDOW: tl.constexpr  # target rows in registers
    ROWS_IN: tl.constexpr  # source rows a step
    ROWS_OUT: tl.constexpr  # target rows a step
    TAP: tl.constexpr  # [source row of the step][row of the window]: the filter's row, or -1
    WARM_UP: tl.constexpr  # steps before the window's first row has all its terms
    SKIPS: tl.constexpr  # it pays to test whether a row of the window belongs to the chunk
    SOURCE_SHIFT: tl.constexpr  # step s reads from row s * ROWS_IN + SOURCE_SHIFT
    TARGET_SHIFT: tl.constexpr  # and completes from row s * ROWS_OUT + TARGET_SHIFT


class Extent(NamedTuple):
    """The sizes that are not compiled in. `height` and `width` are the target's."""

    source_height: int
    source_width: Hinted
    height: int
    width: Hinted
    channels: Hinted
    taps: int  # as a constant, it would have `transpose_by_taps` unrolled, which takes more registers
    image_step: Hinted  # the epilogue's rows from one image to the next
    row_step: Hinted
    channel_step: Hinted


class Program(NamedTuple):
    """What a program keeps through all its work items."""

    block_c: tl.tensor  # its block of channels
    number: tl.tensor  # among the programs of that block
    peers: tl.tensor  # how many those are
    strips: tl.tensor  # that it takes at a time
    strip: tl.tensor  # of each element of a column, within the program
    channel: tl.tensor  # of each element of a column
    channel_mask: tl.tensor


class Lanes(NamedTuple):
    """Where the elements of a column lie in the tensors."""

    image: tl.tensor
    across: tl.tensor  # the strip's number within the image
    strip_mask: tl.tensor
    program: Program


@triton.jit
def split_lane(index: tl.tensor, pattern: Pattern, BLOCK_S: tl.constexpr) -> tl.tuple:
    """(strip, channel) within the program, for the first index of a column."""
    if pattern.PLANES:
        return index % BLOCK_S, index // BLOCK_S
    else:
        return index, 0


@triton.jit
def this_program(
    extent: Extent, pattern: Pattern, BLOCK_S: tl.constexpr, BLOCK_C: tl.constexpr, INDEX: tl.constexpr
) -> Program:
    blocks_c = tl.cdiv(tl.cast(unhint(extent.channels), INDEX), BLOCK_C)
    block_c, number = tl.program_id(0).to(INDEX) % blocks_c, tl.program_id(0).to(INDEX) // blocks_c
    peers = tl.num_programs(0) // blocks_c
    ACROSS: tl.constexpr = 1 if pattern.PLANES else BLOCK_C
    strip, channel = split_lane(tl.arange(0, BLOCK_S * BLOCK_C // ACROSS)[:, None], pattern, BLOCK_S)
    channel += block_c * BLOCK_C + tl.arange(0, ACROSS)[None, :]
    return Program(block_c, number, peers, BLOCK_S, strip, channel, channel < unhint(extent.channels))


@triton.jit
def source_row(
    source: Strided,
    saved: Strided,
    lanes: Lanes,
    y: tl.tensor,
    row_mask: tl.tensor,
    extent: Extent,
    pattern: Pattern,
    act: Act,
    DERIVATIVE: tl.constexpr,
) -> tl.tuple:
    """(The columns of a source row, whether each lies within the width)."""
    first = lanes.across * pattern.SOURCE_WIDTH
    row: tl.tuple = ()
    partners: tl.tuple = ()
    masks: tl.tuple = ()
    for run in tl.static_range(pattern.RUN_COUNT):
        xs = pattern.RUN_STARTS[run] + tl.arange(0, pattern.RUN_LENGTHS[run])[None, :]
        if pattern.RUN_LENGTHS[run] <= pattern.GRAIN:
            inside = lanes.strip_mask & _within(first, pattern.RUN_STARTS[run], extent, pattern)
        else:
            inside = lanes.strip_mask & (first + xs >= 0) & (first + xs < unhint(extent.source_width))
        values = load_source(source, saved, lanes, y, first, xs, inside, row_mask, act, DERIVATIVE)
        row = row + _columns(values, pattern.RUN_LENGTHS[run])
        if pattern.PAIRS:
            if pattern.PLANES:
                values = load_source(source, saved, lanes, y, first, xs, inside, row_mask, act, DERIVATIVE, True)
            else:  # a thread holds both channels
                even, odd = tl.split(tl.reshape(values, (values.shape[0], values.shape[1] // 2, 2)))
                values = tl.reshape(tl.join(odd, even), values.shape)
            partners = partners + _columns(values, pattern.RUN_LENGTHS[run])
        for i in tl.static_range(tl.constexpr(pattern.RUN_LENGTHS[run])):
            masks = masks + (_within(first, pattern.RUN_STARTS[run] + i, extent, pattern),)
    return row + partners, masks + masks


@triton.jit
def weight_offset(weight: Strided, channel: tl.tensor, PARTNER: tl.constexpr, pattern: Pattern) -> tl.tensor:
    """The offset of the first tap between the target's `channel` and the same one of the source, or its partner."""
    source = channel ^ 1 if PARTNER else channel
    out, within = (source, channel) if pattern.TRANSPOSED else (channel, source)
    return offset(weight, (out, 0, 0, within & 1), len(weight.strides) - 4)


@triton.jit
def load_source(
    source: Strided,
    saved: Strided,
    lanes: Lanes,
    y: tl.tensor,
    first: tl.tensor,
    xs: tl.tensor,
    column_mask: tl.tensor,
    row_mask: tl.tensor,
    act: Act,
    DERIVATIVE: tl.constexpr,
    PARTNER: tl.constexpr = False,  # load the other channel of each pair
) -> tl.tensor:
    """The source at row y and columns first + xs. With `act`, that gradient times the activation's derivative."""
    channel = lanes.program.channel ^ 1 if PARTNER else lanes.program.channel
    mask = column_mask & lanes.program.channel_mask & row_mask
    values = widen(tl.load(_pointers(source, lanes.image, y, first, xs, channel), mask=mask, other=0.0))
    if act is not None:
        if saved.ptr.dtype.element_ty == tl.int32:  # the program's 32 channels are one word
            tl.static_assert(channel.shape[1] == 32)
            ptrs = _pointers(saved, lanes.image, y, first, xs, lanes.program.block_c)
            kept = bit_of(tl.load(ptrs, mask=column_mask & row_mask, other=0), channel)
        else:
            kept = tl.load(_pointers(saved, lanes.image, y, first, xs, channel), mask=mask, other=0)
            if kept.dtype == tl.int8:
                kept = kept != 0
        values = backpropagate(values, kept, act, DERIVATIVE)
        if kept.dtype != tl.int1:  # a derivative may be infinite at 0
            values = tl.where(mask, values, 0.0)
    return values


@triton.jit
def x_row(x: Strided, lanes: Lanes, y: tl.tensor, extent: Extent, pattern: Pattern) -> tl.tuple:
    """The columns of a row of x, which lies as the target does."""
    LENGTH: tl.constexpr = pattern.WIDTH if pattern.PLANES else 1
    row: tl.tuple = ()
    for start in tl.static_range(0, pattern.WIDTH, LENGTH):
        first, xs = lanes.across * pattern.WIDTH, start + tl.arange(0, LENGTH)[None, :]
        mask = lanes.strip_mask & lanes.program.channel_mask & (first + xs < unhint(extent.width))
        mask &= (y >= 0) & (y < extent.height)
        values = tl.load(_pointers(x, lanes.image, y, first, xs, lanes.program.channel), mask=mask, other=0.0)
        row = row + _columns(widen(values), LENGTH)
    return row


@triton.jit
def as_tile(row: tl.tuple, WIDTH: tl.constexpr) -> tl.tensor:
    """Columns [n, channels] as the epilogue's tile [n * WIDTH, channels]."""
    N: tl.constexpr = row[0].shape[0]
    CHANNELS: tl.constexpr = row[0].shape[1]
    joined = tl.reshape(_joined(row, 0, 1, WIDTH), (N, CHANNELS, WIDTH))
    return tl.reshape(tl.permute(joined, (0, 2, 1)), (N * WIDTH, CHANNELS))


@triton.jit
def repeat(value: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    copies: tl.tuple = ()
    for _ in tl.static_range(COUNT):
        copies = copies + (value,)
    return copies


@triton.jit
def _within(first: tl.tensor, X: tl.constexpr, extent: Extent, pattern: Pattern) -> tl.tensor:
    """Whether the source has column first + X. Columns of one grain share the test, and so a predicate register."""
    x = first + X // pattern.GRAIN * pattern.GRAIN
    return (x >= 0) & (x < unhint(extent.source_width))


@triton.jit
def _pointers(
    tensor: Strided, image: tl.tensor, y: tl.tensor, first: tl.tensor, xs: tl.tensor, channel: tl.tensor
) -> tl.tensor:
    """A row's loads share one address, and `xs` becomes a constant in each instruction."""
    fixed = offset(tensor, (image,), 0) + offset(tensor, (first, channel), 2)
    return tensor.ptr + (fixed + y * unhint(tensor.strides[1])) + tl.cast(xs, tl.int64) * unhint(tensor.strides[2])


@triton.jit
def _columns(run: tl.tensor, LENGTH: tl.constexpr) -> tl.tuple:
    """[lanes, LENGTH] as a tuple of [lanes, 1]. Where a thread holds a whole run, this only renames registers."""
    if LENGTH == 1:
        return (run,)
    else:
        even, odd = tl.split(tl.reshape(run, (run.shape[0], LENGTH // 2, 2)))
        evens, odds = _columns(even, LENGTH // 2), _columns(odd, LENGTH // 2)
        columns: tl.tuple = ()
        for i in tl.static_range(LENGTH // 2):
            columns = columns + (evens[i], odds[i])
        return columns


@triton.jit
def _joined(columns: tl.tuple, FIRST: tl.constexpr, STEP: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """The inverse of `_columns`."""
    if COUNT == 1:
        return tl.reshape(columns[FIRST], (columns[FIRST].numel, 1))
    else:
        evens = _joined(columns, FIRST, 2 * STEP, COUNT // 2)
        odds = _joined(columns, FIRST + STEP, 2 * STEP, COUNT // 2)
        return tl.reshape(tl.join(evens, odds), (evens.shape[0], COUNT))
