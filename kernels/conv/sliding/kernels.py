"""Depthwise convolution in one pass over memory, forward or backward.

A thread owns a strip, a few columns wide, and slides down it. Each source row is loaded once, and goes into
every target row that it reaches while those wait in registers, as do the weights. The row that is complete is
stored, and the others move up by one.

The backward pass slides over dy, applying the activation's derivative as it loads. The same values give dx, and
with a window of x beside them, dw and db.

This file has the loops. strips.py has the loads, convolution.py the target, and gradients.py dw and db.
"""

import triton
import triton.language as tl

from tilewise.kernels.activation.device import Act
from tilewise.kernels.blocks.addressing import Strided, unhint
from tilewise.kernels.blocks.epilogue import EpilogueArguments
from tilewise.kernels.conv.sliding import convolution, gradients
from tilewise.kernels.conv.sliding.strips import Extent, Lanes, Pattern, as_tile, repeat, source_row, this_program


@triton.jit(do_not_specialize=["strips", "strips_across", "first_step", "end_step", "chunk_steps"])
def sliding_kernel(
    source: Strided,  # like every activation here, [batch, height, width, channels]
    saved: Strided,  # with `act`: what its derivative needs
    weight: Strided,  # [channels, rows, columns, channels of a group]; None if there is no target
    bias: Strided,
    x: Strided,  # for dw; it has the target's shape
    dw: Strided,  # [programs of a block of channels, *weight]
    db: Strided,  # [programs of a block of channels, channels]
    extent: Extent,
    strips: tl.tensor,  # of all images
    strips_across: tl.tensor,  # one image
    first_step: tl.tensor,  # a strip's steps run from here up to `end_step`
    end_step: tl.tensor,
    chunk_steps: tl.tensor,  # a work item is a chunk of so many steps, of BLOCK_S strips
    pattern: Pattern,
    act: Act,  # backward: the activation whose derivative multiplies the source
    epilogue: EpilogueArguments,  # for the target
    FORWARD: tl.constexpr,
    DERIVATIVE: tl.constexpr,
    BLOCK_S: tl.constexpr,  # strips
    BLOCK_C: tl.constexpr,  # channels
    STAGES: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One pass over the source, which does up to three jobs. The arguments that are not None select them:

    `weight`   the convolution, and the only job of a forward pass
    `x`, `dw`  the weight gradient
    `db`       the bias gradient

    A transposed convolution whose weights hold inf or NaN falls back to `transpose_by_taps`.
    """
    # A program keeps its channels, and with them its weights and its sums, through all its work items.
    program = this_program(extent, pattern, BLOCK_S, BLOCK_C, INDEX)
    block_c = program.block_c
    zero, initial = convolution.initial_sums(source, None, program), convolution.initial_sums(source, bias, program)
    dw_sums, db_sum = repeat(zero, pattern.KERNEL_ROWS * pattern.TERMS), zero
    if weight is not None:
        weights = convolution.load_weights(weight, program.channel, extent, pattern)
        stores_target = convolution.all_finite(weights) if pattern.TRANSPOSED else True
    if weight is not None and pattern.TRANSPOSED:
        if not stores_target:  # the loops below then store only dw and db
            images = strips.to(INDEX) // strips_across
            convolution.transpose_by_taps(
                source, saved, weight, bias, program, images, extent, pattern, act, epilogue, FORWARD, DERIVATIVE
            )

    # The window is a tuple of columns, row after row. A step completes its first NEW, and the others wait.
    NEW: tl.constexpr = pattern.ROWS_OUT * pattern.WIDTH
    WAITING: tl.constexpr = pattern.WINDOW * pattern.WIDTH - NEW
    blocks_s, chunks = tl.cdiv(strips.to(INDEX), BLOCK_S), tl.cdiv(end_step.to(INDEX) - first_step, chunk_steps)
    for item in range(program.number, blocks_s * chunks, program.peers):
        first_strip = tl.cast(item, INDEX) % blocks_s * BLOCK_S
        begin = first_step + tl.cast(item, INDEX) // blocks_s * chunk_steps
        strip = first_strip + program.strip
        lanes = Lanes(strip // strips_across, strip % strips_across, strip < strips, program)
        rows, mask = convolution.epilogue_rows(
            first_strip, strips, strips_across, block_c, extent, pattern, BLOCK_S, BLOCK_C
        )
        waiting, waiting_x = repeat(initial, WAITING), repeat(zero, WAITING)

        start, end = begin - pattern.WARM_UP, tl.minimum(begin + chunk_steps, end_step)
        if x is None:  # the padding above the image adds nothing
            start = tl.maximum(start, -pattern.SOURCE_SHIFT // pattern.ROWS_IN)
        # With STAGES, the rows ahead travel to shared memory while this one is multiplied, and take no registers.
        for index in tl.range(start, end, num_stages=STAGES):
            step = tl.cast(index, INDEX)
            top = step * pattern.ROWS_OUT + pattern.TARGET_SHIFT
            window = waiting + repeat(initial, NEW)
            for i in tl.static_range(pattern.ROWS_IN):
                y = step * pattern.ROWS_IN + (pattern.SOURCE_SHIFT + i)
                row_mask = (y >= 0) & (y < extent.source_height)
                row, column_masks = source_row(source, saved, lanes, y, row_mask, extent, pattern, act, DERIVATIVE)
                if weight is not None:
                    window = convolution.add_row(window, row, weights, i, pattern)

            # Chunks overlap by their warm-up. Each source row counts in one of them.
            owned = row_mask & ((step >= begin) | (begin == first_step))
            if x is not None:
                x_window = gradients.next_x_window(waiting_x, x, lanes, top, extent, pattern)
                if owned:
                    dw_sums = gradients.add_to_dw(dw_sums, row, column_masks, x_window, pattern)
                waiting_x = x_window[NEW:]
            if db is not None:
                db_sum += tl.where(owned, gradients.sum_without_halo(row, pattern), 0.0)
            if weight is not None:
                for i in tl.static_range(pattern.ROWS_OUT):
                    if (step >= begin) & (top + i >= 0) & (top + i < extent.height):
                        done = as_tile(window[i * pattern.WIDTH : (i + 1) * pattern.WIDTH], pattern.WIDTH)
                        these = rows + (top + i) * unhint(extent.row_step)
                        convolution.store_tile(
                            done, these, mask & stores_target, block_c, extent, pattern, epilogue, FORWARD, DERIVATIVE
                        )
                if pattern.SKIPS:
                    waiting = convolution.add_to_waiting(window, row, weights, begin - step, end - step, pattern)
                else:
                    waiting = window[NEW:]

    channels = block_c * BLOCK_C + tl.arange(0, BLOCK_C)
    if x is not None:
        gradients.store_dw(dw, dw_sums, program.number, channels, extent, pattern)
    if db is not None:
        gradients.store_db(db, db_sum, program.number, channels, extent, pattern)
