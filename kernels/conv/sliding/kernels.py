"""Depthwise convolution in one pass over memory, forward or backward.

A thread owns a strip, a few columns wide, and slides down it. Each source row is loaded once, and goes into
every target row that it reaches while those wait in registers, as do the weights. The row that is complete is
stored, and the others move up by one.

The backward pass slides over dy, applying the activation's derivative as it loads. The same values give dx, and
with a window of x beside them, dw and db.

A column of a strip is one tensor, so that neighbours are other registers of the same thread. Its elements are
the program's lanes: [strips, channels] for channels-last tensors, and [channels * strips, 1] for planes, whose
rows are loaded in runs and split into columns.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewise.kernels.activation.device import Act, backpropagate, unpack
from tilewise.kernels.blocks.addressing import Strided, unhint, widen
from tilewise.kernels.blocks.epilogue import EpilogueArguments, finish
from tilewise.kernels.conv.window import offset


class Pattern(NamedTuple):
    """Which register meets which. The host works it out, and it is all compiled in."""

    PLANES: Any
    KERNEL_ROWS: Any
    KERNEL_COLUMNS: Any
    WIDTH: Any  # target columns of a strip
    SOURCE_WIDTH: Any  # source columns from one strip to the next
    GRAIN: Any  # divides that, and the source's width
    RUNS: Any  # (first column, length) of the loads that make a source row, its halo included
    RUN_COUNT: Any
    COLUMN: Any  # [target column][tap]: the index into the loaded row, or -1
    WINDOW: Any  # target rows in registers
    ROWS_IN: Any  # source rows a step
    ROWS_OUT: Any  # target rows a step
    TAP: Any  # [source row of the step][row of the window]: the filter's row, or -1
    WARM_UP: Any  # steps before the window's first row has all its terms
    SOURCE_SHIFT: Any  # step s reads from row s * ROWS_IN + SOURCE_SHIFT
    TARGET_SHIFT: Any  # and completes from row s * ROWS_OUT + TARGET_SHIFT


class Extent(NamedTuple):
    """Widths and channels are hinted."""

    source_height: int
    source_width: Any
    height: int
    width: Any
    channels: Any
    flat: Any  # the epilogue's rows from one image, row and channel to the next


@triton.jit(do_not_specialize=["strips", "strips_across", "first_step", "end_step", "chunk_steps"])
def sliding_kernel(
    source: Strided,  # like every activation here, [batch, height, width, channels]
    saved: Strided,  # with `act`: the source is a gradient that has yet to cross the activation
    weight: Strided,  # [channels, rows, columns]; None if there is no target
    bias: Strided,
    partner: Strided,  # x, in the target's place, for dw
    dw: Strided,  # [slices, channels, rows, columns]
    db: Strided,  # [slices, channels]
    extent: Extent,
    strips: tl.tensor,  # of all images
    strips_across: tl.tensor,
    first_step: tl.tensor,
    end_step: tl.tensor,
    chunk_steps: tl.tensor,  # a work item slides over this many
    pattern: Pattern,
    act: Act,
    epilogue: EpilogueArguments,
    FORWARD: tl.constexpr,
    DERIVATIVE: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_C: tl.constexpr,
    STAGES: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    # A program keeps its channels, and with them its weights and its sums, through all its work items.
    blocks_c = tl.cdiv(tl.cast(unhint(extent.channels), INDEX), BLOCK_C)
    block_c, slice_ = tl.program_id(0).to(INDEX) % blocks_c, tl.program_id(0).to(INDEX) // blocks_c
    ACROSS: tl.constexpr = 1 if pattern.PLANES else BLOCK_C
    DOWN: tl.constexpr = BLOCK_S * BLOCK_C // ACROSS
    own_strip, channel = _lanes(tl.arange(0, DOWN)[:, None], pattern, BLOCK_S)
    channel += block_c * BLOCK_C + tl.arange(0, ACROSS)[None, :]
    channel_exists = channel < unhint(extent.channels)
    zero = widen(tl.zeros((DOWN, ACROSS), source.ptr.dtype.element_ty))
    initial = zero
    if bias is not None:
        initial += widen(tl.load(bias.ptr + offset(bias, (channel,), 0), mask=channel_exists, other=0.0))
    weights: tl.tuple = ()
    if weight is not None:
        for ky in tl.static_range(pattern.KERNEL_ROWS):
            for kx in tl.static_range(pattern.KERNEL_COLUMNS):
                tap = tl.load(weight.ptr + offset(weight, (channel, ky, kx), 0), mask=channel_exists, other=0.0)
                weights = weights + (widen(tap),)
    dw_sums, db_sum = _repeat(zero, pattern.KERNEL_ROWS * pattern.KERNEL_COLUMNS), zero

    if pattern.PLANES:
        first_col, end_col = 0, 1
    else:
        first_col, end_col = block_c * BLOCK_C, unhint(extent.channels)
    NEW: tl.constexpr = pattern.ROWS_OUT * pattern.WIDTH
    WAITING: tl.constexpr = pattern.WINDOW * pattern.WIDTH - NEW
    blocks_s, chunks = tl.cdiv(strips.to(INDEX), BLOCK_S), tl.cdiv(end_step.to(INDEX) - first_step, chunk_steps)
    for item in range(slice_, blocks_s * chunks, tl.num_programs(0) // blocks_c):
        first_strip = tl.cast(item, INDEX) % blocks_s * BLOCK_S
        begin = first_step + tl.cast(item, INDEX) // blocks_s * chunk_steps
        strip = first_strip + own_strip
        lanes = (strip // strips_across, strip % strips_across, channel, channel_exists, strip < strips, block_c)
        # The epilogue's tile has a row for each pixel. For planes it has one for each element, and one column.
        place = tl.arange(0, DOWN * pattern.WIDTH)
        tile_strip, tile_channel = _lanes(place // pattern.WIDTH, pattern, BLOCK_S)
        tile_strip, tile_channel = first_strip + tile_strip, block_c * BLOCK_C + tile_channel
        xs = tile_strip % strips_across * pattern.WIDTH + place % pattern.WIDTH
        rows = tile_strip // strips_across * unhint(extent.flat[0]) + tile_channel * unhint(extent.flat[2]) + xs
        rows_exist = (tile_strip < strips) & (tile_channel < unhint(extent.channels)) & (xs < unhint(extent.width))
        waiting, partners = _repeat(initial, WAITING), _repeat(zero, WAITING)

        start = begin - pattern.WARM_UP
        if partner is None:  # the padding above the image adds nothing
            start = tl.maximum(start, -pattern.SOURCE_SHIFT // pattern.ROWS_IN)
        # With STAGES, the rows ahead travel to shared memory while this one is multiplied, and take no registers.
        for index in tl.range(start, tl.minimum(begin + chunk_steps, end_step), num_stages=STAGES):
            step = tl.cast(index, INDEX)
            top = step * pattern.ROWS_OUT + pattern.TARGET_SHIFT
            window = waiting + _repeat(initial, NEW)
            for i in tl.static_range(pattern.ROWS_IN):
                y = step * pattern.ROWS_IN + (pattern.SOURCE_SHIFT + i)
                row_exists = (y >= 0) & (y < extent.source_height)
                row, columns_exist = _source_row(source, saved, lanes, y, row_exists, extent, pattern, act, DERIVATIVE)
                if weight is not None:
                    window = _add_row(window, row, weights, i, pattern)

            # Chunks overlap by their warm-up. Each source row counts in one of them.
            owned = row_exists & ((step >= begin) | (begin == first_step))
            if partner is not None:
                # Adding 0 stands in for the move. Triton pipelines no loop that carries a value for two steps.
                beside: tl.tuple = ()
                for i in tl.static_range(WAITING):
                    beside = beside + (partners[i] + 0.0 if i >= NEW else partners[i],)
                for i in tl.static_range(pattern.WINDOW - pattern.ROWS_OUT, pattern.WINDOW):
                    beside = beside + _partner_row(partner, lanes, top + i, extent, pattern)
                if owned:
                    dw_sums = _add_products(dw_sums, row, columns_exist, beside, pattern)
                partners = beside[NEW:]
            if db is not None:
                own = row[-pattern.RUNS[0][0]]
                for i in tl.static_range(1, pattern.SOURCE_WIDTH):
                    own += row[i - pattern.RUNS[0][0]]
                db_sum += tl.where(owned, own, 0.0)
            if weight is not None:
                for i in tl.static_range(pattern.ROWS_OUT):
                    if (step >= begin) & (top + i >= 0) & (top + i < extent.height):
                        done = _as_tile(window[i * pattern.WIDTH : (i + 1) * pattern.WIDTH], pattern.WIDTH)
                        these = rows + (top + i) * unhint(extent.flat[1])
                        finish(done, these, rows_exist, first_col, end_col, epilogue, FORWARD, DERIVATIVE)
                waiting = window[NEW:]

    channels = block_c * BLOCK_C + tl.arange(0, BLOCK_C)
    exist = channels < unhint(extent.channels)
    if partner is not None:
        for ky in tl.static_range(pattern.KERNEL_ROWS):
            for kx in tl.static_range(pattern.KERNEL_COLUMNS):
                total = _sum_strips(dw_sums[ky * pattern.KERNEL_COLUMNS + kx], pattern, BLOCK_C)
                tl.store(dw.ptr + offset(dw, (slice_, channels, ky, kx), 0), total, mask=exist)
    if db is not None:
        tl.store(db.ptr + offset(db, (slice_, channels), 0), _sum_strips(db_sum, pattern, BLOCK_C), mask=exist)


@triton.jit
def _add_row(window: tl.tuple, row: tl.tuple, weights: tl.tuple, ROW: tl.constexpr, pattern: Pattern) -> tl.tuple:
    """The window, with the terms that one source row gives to each of its rows."""
    result: tl.tuple = ()
    for slot in tl.static_range(pattern.WINDOW):
        for x in tl.static_range(pattern.WIDTH):
            acc = window[slot * pattern.WIDTH + x]
            if pattern.ROWS_IN == 1 and pattern.TAP[ROW][slot] < 0:
                acc += 0.0  # between the rows of a dilated filter; see the move of x's window
            for tap in tl.static_range(pattern.KERNEL_COLUMNS):
                if pattern.TAP[ROW][slot] >= 0 and pattern.COLUMN[x][tap] >= 0:
                    acc += row[pattern.COLUMN[x][tap]] * weights[pattern.TAP[ROW][slot] * pattern.KERNEL_COLUMNS + tap]
            result = result + (acc,)
    return result


@triton.jit
def _add_products(sums: tl.tuple, row: tl.tuple, exist: tl.tuple, beside: tl.tuple, pattern: Pattern) -> tl.tuple:
    """The weight gradient's sums, with the terms of one row of dy and the window of x beside it."""
    result: tl.tuple = ()
    for slot in tl.static_range(pattern.WINDOW):
        if pattern.TAP[0][slot] >= 0:
            for tap in tl.static_range(pattern.KERNEL_COLUMNS):
                acc = sums[pattern.TAP[0][slot] * pattern.KERNEL_COLUMNS + tap]
                for x in tl.static_range(pattern.WIDTH):
                    if pattern.COLUMN[x][tap] >= 0:
                        # Beyond dy's edge there is no term at all, where 0 times an infinite x would give NaN.
                        added = acc + row[pattern.COLUMN[x][tap]] * beside[slot * pattern.WIDTH + x]
                        acc = tl.where(exist[pattern.COLUMN[x][tap]], added, acc)
                result = result + (acc,)
    return result


@triton.jit
def _source_row(
    source: Strided,
    saved: Strided,
    lanes: tl.tuple,
    y: tl.tensor,
    row_exists: tl.tensor,
    extent: Extent,
    pattern: Pattern,
    act: Act,
    DERIVATIVE: tl.constexpr,
) -> tl.tuple:
    """(The columns of a source row, whether each lies within the width)."""
    image, across, channel, channel_exists, strip_exists, block_c = lanes
    first = across * pattern.SOURCE_WIDTH
    row: tl.tuple = ()
    exist: tl.tuple = ()
    for run in tl.static_range(pattern.RUN_COUNT):
        xs = pattern.RUNS[run][0] + tl.arange(0, pattern.RUNS[run][1])[None, :]
        if pattern.RUNS[run][1] <= pattern.GRAIN:
            inside = strip_exists & _within(first, pattern.RUNS[run][0], extent, pattern)
        else:
            inside = strip_exists & (first + xs >= 0) & (first + xs < unhint(extent.source_width))
        mask = inside & channel_exists & row_exists
        values = widen(tl.load(_pointers(source, image, y, first, xs, channel), mask=mask, other=0.0))
        if act is not None:
            if saved.ptr.dtype.element_ty == tl.int32:  # the program's 32 channels are one word
                tl.static_assert(channel.shape[1] == 32)
                words = tl.load(_pointers(saved, image, y, first, xs, block_c), mask=inside & row_exists, other=0)
                kept = unpack(words, channel)
            else:
                kept = tl.load(_pointers(saved, image, y, first, xs, channel), mask=mask, other=0)
                if kept.dtype == tl.int8:
                    kept = kept != 0
            values = backpropagate(values, kept, act, DERIVATIVE)
            if kept.dtype != tl.int1:  # a derivative may be infinite at 0
                values = tl.where(mask, values, 0.0)
        row = row + _columns(values, pattern.RUNS[run][1])
        for i in tl.static_range(tl.constexpr(pattern.RUNS[run][1])):
            exist = exist + (_within(first, pattern.RUNS[run][0] + i, extent, pattern),)
    return row, exist


@triton.jit
def _within(first: tl.tensor, X: tl.constexpr, extent: Extent, pattern: Pattern) -> tl.tensor:
    """Whether the source has column first + X. Columns of one grain share the test, and so a predicate register."""
    x = first + X // pattern.GRAIN * pattern.GRAIN
    return (x >= 0) & (x < unhint(extent.source_width))


@triton.jit
def _partner_row(partner: Strided, lanes: tl.tuple, y: tl.tensor, extent: Extent, pattern: Pattern) -> tl.tuple:
    image, across, channel, channel_exists, strip_exists, _ = lanes
    LENGTH: tl.constexpr = pattern.WIDTH if pattern.PLANES else 1
    row: tl.tuple = ()
    for x in tl.static_range(0, pattern.WIDTH, LENGTH):
        first, xs = across * pattern.WIDTH, x + tl.arange(0, LENGTH)[None, :]
        mask = strip_exists & channel_exists & (first + xs < unhint(extent.width)) & ((y >= 0) & (y < extent.height))
        row = row + _columns(
            widen(tl.load(_pointers(partner, image, y, first, xs, channel), mask=mask, other=0.0)), LENGTH
        )
    return row


@triton.jit
def _lanes(index: tl.tensor, pattern: Pattern, BLOCK_S: tl.constexpr) -> tl.tuple:
    """(strip, channel) within the program, for the first index of a column."""
    if pattern.PLANES:
        return index % BLOCK_S, index // BLOCK_S
    else:
        return index, 0


@triton.jit
def _as_tile(row: tl.tuple, WIDTH: tl.constexpr) -> tl.tensor:
    """Columns [n, channels] as the epilogue's tile [n * WIDTH, channels]."""
    N: tl.constexpr = row[0].shape[0]
    CHANNELS: tl.constexpr = row[0].shape[1]
    joined = tl.reshape(_joined(row, 0, 1, WIDTH), (N, CHANNELS, WIDTH))
    return tl.reshape(tl.permute(joined, (0, 2, 1)), (N * WIDTH, CHANNELS))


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


@triton.jit
def _sum_strips(lanes: tl.tensor, pattern: Pattern, BLOCK_C: tl.constexpr) -> tl.tensor:
    if pattern.PLANES:
        return tl.sum(tl.reshape(lanes, (BLOCK_C, lanes.shape[0] // BLOCK_C)), axis=1)
    else:
        return tl.sum(lanes, axis=0)


@triton.jit
def _repeat(value: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    copies: tl.tuple = ()
    for _ in tl.static_range(COUNT):
        copies = copies + (value,)
    return copies
