"""Implicit GEMM: a matrix product whose left operand, the im2col matrix, is gathered as it is needed.

The matrix has a row for each target pixel, and its columns are (tap, channel) with the channel innermost. So 8
channels are one 16-byte load, and a tile may span several taps, which wastes nothing at widths such as 24.

Transposed, only the taps of a pixel's phase reach it (see window.py). Each phase is then a product of its own.

DEPTH counts the source's channels in one group, and WIDTH the target's. Neither is a spatial size.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewise.kernels.blocks.addressing import Strided, coords_of, unhint, widen
from tilewise.kernels.blocks.dot import accumulate, is_finite, round_to_tf32, zeros_for
from tilewise.kernels.blocks.elementwise import block_coords
from tilewise.kernels.blocks.epilogue import EpilogueArguments, finish, left_and_right
from tilewise.kernels.conv.implicit.boxes import Pixels, first_pixel, within
from tilewise.kernels.conv.implicit.edges import with_outside, with_step
from tilewise.kernels.conv.implicit.partials import Partials, store_slice
from tilewise.kernels.conv.window import Filter, corner_of, gather, offset, phase_of, taps_of, unravel_quickly

_OUT_OF_BOUNDS = tl.constexpr(2**30)  # a coordinate at which TMA reads zeros


class Phase(NamedTuple):
    """The taps that reach a program's pixels: all of them, unless transposed. A tuple has one entry a dimension."""

    residues: tl.tuple  # transposed: the pixels' positions modulo the stride
    starts: tl.tuple  # transposed: where the first tap reads for the first pixel
    firsts: tl.tuple  # transposed: which tap that is
    counts: tl.tuple  # the number of taps along each axis
    K: tl.tensor  # terms of the reduction: taps times channels


class Work(NamedTuple):
    """A program's channels and terms."""

    split: tl.tensor  # its slice of the reduction
    group: tl.tensor
    phase: Phase
    cols: tl.tensor  # [1, BLOCK_N]: its target channels, within the group
    first_col: tl.tensor


class Rows(NamedTuple):
    """Some of a program's pixels."""

    flat: tl.tensor  # their indices among all the target's pixels, as the epilogue takes them
    mask: tl.tensor
    corner: tl.tuple  # (image, *position), each [rows, 1]: where the first tap reads


@triton.jit(do_not_specialize=["splits", "steps"])
def implicit_gemm_kernel(
    source: Strided,  # [batch, *spatial, groups * DEPTH]
    weight: Strided,  # [groups, WIDTH, *kernel, DEPTH]
    source_desc: tl.tensor_descriptor,  # with a BOX: the source again
    weight_desc: tl.tensor_descriptor,  # with a BOX: the weight again, as a matrix
    pixels: Pixels,  # the target's, in one phase
    splits: int,  # slices of the reduction
    partials: Partials,  # [splits, pixels, groups * WIDTH]. None for a kernel that never splits
    steps: int,  # of BLOCK_K terms in a slice. As a constant, it would have loops unrolled, which takes more registers
    axes: tl.tuple,  # a ConvAxis for each spatial dimension
    filter: Filter,
    epilogue: EpilogueArguments,
    FORWARD: tl.constexpr,
    DERIVATIVE: tl.constexpr,
    PRECISION: tl.constexpr,  # see blocks/dot.py
    BOX: tl.constexpr,  # (images, *sides) of a tile's pixels, or None if they are a run: see boxes.py
    DEPTH_INNERMOST: tl.constexpr,  # `weight_desc` is [WIDTH, taps * DEPTH], and otherwise [DEPTH, taps * WIDTH]
    PLANAR: tl.constexpr,  # the result's channels are not contiguous
    WORD: tl.constexpr,  # the integer type of the padding's bit masks, or None to compare positions: see edges.py
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """A convolution, plain or transposed. A program sums BLOCK_M pixels by BLOCK_N channels, by one of three paths:

    `_sum_run`   the usual one: each thread finds its own addresses in the source
    `_sum_box`   for a narrow result, whose products are too short to hide that arithmetic: TMA loads the tiles
    `_one_term`  the fallback, without tensor cores, for a tile that inf or NaN has spoilt on one of the others

    With one slice the sums go through the epilogue. With several they go to `partials`, for another launch to add.
    """
    splits = 1 if partials is None else splits
    # Programs that read the same pixels are neighbours, and meet in L2.
    TILES_N: tl.constexpr = (filter.WIDTH + BLOCK_N - 1) // BLOCK_N
    inner = (splits, filter.PHASES, filter.GROUPS, TILES_N)
    pid_m, split, phase_index, group, pid_n = coords_of(tl.program_id(0).to(INDEX), inner)
    phase = _phase(phase_index, axes, filter)
    cols = pid_n * BLOCK_N + tl.arange(0, BLOCK_N)
    rows = _rows(tl.arange(0, BLOCK_M), pid_m, phase, pixels, axes, filter, BOX, BLOCK_M)
    work = Work(split, group, phase, cols[None, :], pid_n * BLOCK_N)
    if filter.PHASES > 1:  # a phase has fewer taps. `steps` stays in the minimum, or a constant would unroll the loop
        steps = tl.minimum(steps, tl.cdiv(tl.cdiv(phase.K, BLOCK_K), splits))
    if BOX is None:
        acc = _sum_run(source, weight, rows, work, steps, axes, filter, PRECISION, WORD, BLOCK_K)
    else:
        corner = _corner(first_pixel(pid_m, pixels, BOX), phase, axes, filter)
        acc = _sum_box(source_desc, weight_desc, corner, work, steps, axes, filter, DEPTH_INNERMOST, BLOCK_M, BLOCK_K)

    HAS_FALLBACK: tl.constexpr = PRECISION == "bf16x6" or filter.TRANSPOSED
    if HAS_FALLBACK:
        is_right = is_finite(acc)  # with bf16x6, false for inf, NaN and the top of the exponent range
    if PRECISION != "bf16x6" and filter.TRANSPOSED:
        # Beyond the source's edge there are no terms. The loop took them for zeros, and 0 times inf is NaN.
        if not is_right:
            is_right = _weights_are_finite(weight, work, split * steps * BLOCK_K, steps * BLOCK_K, axes, filter)
    first_col, end_col = group * filter.WIDTH + pid_n * BLOCK_N, (group + 1) * filter.WIDTH
    if not HAS_FALLBACK or is_right:
        if partials is not None and splits > 1:
            _store_partial(acc, rows, first_col, end_col, work, partials, filter)
        else:
            # Wider pieces spill where the elements are large, or the stores narrow.
            PIECES: tl.constexpr = max(BLOCK_N // (32 if PRECISION == "tf32" or filter.WIDTH % 8 or PLANAR else 64), 1)
            finish(acc, rows.flat, rows.mask, first_col, end_col, epilogue, FORWARD, DERIVATIVE, PIECES, pid_m)
    else:
        # The fallback is rare, so it takes 8 rows and one term at a time, which needs no registers of the other paths.
        # It is one loop, because ptxas would favour a nested one over the tensor cores' loop.
        sums, terms = zeros_for(source.ptr, 8, BLOCK_N), tl.maximum(steps, 1) * BLOCK_K
        for i in range(BLOCK_M // 8 * terms):
            few = _rows(i // terms * 8 + tl.arange(0, 8), pid_m, phase, pixels, axes, filter, BOX, BLOCK_M)
            sums += _one_term(source, weight, few, work, split * terms + i % terms, axes, filter)
            if i % terms == terms - 1:
                if partials is not None and splits > 1:
                    _store_partial(sums, few, first_col, end_col, work, partials, filter)
                else:
                    finish(sums, few.flat, few.mask, first_col, end_col, epilogue, FORWARD, DERIVATIVE)
                sums = tl.zeros_like(sums)


@triton.jit
def _sum_run(
    source: Strided,
    weight: Strided,
    rows: Rows,
    work: Work,
    steps: tl.tensor,
    axes: tl.tuple,
    filter: Filter,
    PRECISION: tl.constexpr,
    WORD: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """The usual path: the sums of consecutive pixels, through pointers."""
    first_step = work.split * steps
    acc = zeros_for(source.ptr, rows.mask.shape[0], work.cols.shape[1])
    outside = None if WORD is None else _taps_outside(rows, axes, filter, WORD)
    # Without the maximum, Triton 3.6 allows for an empty loop in a way that makes ptxas serialise the products.
    for step in range(tl.maximum(steps, 1)):
        ks = (first_step + step) * BLOCK_K + tl.arange(0, BLOCK_K)
        a, _ = _load_source(source, rows, work, ks[None, :], axes, filter, outside)
        b = _load_weights(weight, work, ks[:, None], axes, filter)
        if PRECISION == "tf32":  # the weights were rounded when they were packed
            summed = tl.dot(round_to_tf32(a), b, acc, input_precision="tf32")
            # Using the sum, at no cost, makes Triton wait for the step's products together. Otherwise it rounds
            # half of `a` while the other half is in flight, and ptxas serialises every instruction (C7513).
            acc = tl.where(step >= 0, summed, acc)
        else:
            acc = accumulate(acc, a, b, PRECISION)
    return acc


@triton.jit
def _sum_box(
    source: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    corner: tl.tuple,  # where the first tap reads for the box's first pixel
    work: Work,
    steps: tl.tensor,
    axes: tl.tuple,
    filter: Filter,
    DEPTH_INNERMOST: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """The sums of a box of pixels, through TMA. A step takes BLOCK_K channels of one tap, or zeros past the last."""
    # The product is transposed. As the left operand, a reshaped box would go through registers, which Triton 3.6
    # and 3.8 load again while the tensor cores may still read them. The right one stays in shared memory.
    acc = tl.zeros((work.cols.shape[1], BLOCK_M), tl.float32)
    for step in range(tl.maximum(steps, 1)):
        k = (work.split * steps + step) * BLOCK_K
        taps, channel = _taps_and_channel(k, work.phase, axes, filter)
        coords: tl.tuple = (corner[0].to(tl.int32),)
        for dim in tl.static_range(len(axes)):
            shift = taps[dim] * (-axes[dim].STEP if filter.TRANSPOSED else axes[dim].STEP)
            coords = coords + ((corner[dim + 1] + shift).to(tl.int32),)
        coords = coords + (tl.where(k < work.phase.K, channel, _OUT_OF_BOUNDS).to(tl.int32),)
        a = source.load(coords).reshape(BLOCK_M, BLOCK_K)

        tap = 0
        for dim in tl.static_range(len(axes)):
            tap = tap * axes[dim].KERNEL + _filter_tap(taps[dim], work.phase, axes, filter, dim)
        if DEPTH_INNERMOST:
            row, col = work.first_col, tap * filter.DEPTH + channel
        else:
            row, col = channel, tap * filter.WIDTH + work.first_col
        b = weight.load([tl.where(k < work.phase.K, row, _OUT_OF_BOUNDS).to(tl.int32), col.to(tl.int32)])
        acc = tl.dot(b if DEPTH_INNERMOST else b.T, a.T, acc)
    return acc.T


@triton.jit
def _one_term(
    source: Strided, weight: Strided, rows: Rows, work: Work, k: tl.tensor, axes: tl.tuple, filter: Filter
) -> tl.tensor:
    """The fallback's step: column k of the im2col matrix times row k of the weights."""
    ks = k + tl.arange(0, 1)
    column, inside = _load_source(source, rows, work, ks[None, :], axes, filter)
    term = widen(column) * widen(_load_weights(weight, work, ks[:, None], axes, filter))
    return tl.where(inside, term, 0.0) if filter.TRANSPOSED else term


@triton.jit
def _weights_are_finite(
    weight: Strided, work: Work, first: tl.tensor, terms: tl.tensor, axes: tl.tuple, filter: Filter
) -> tl.tensor:
    """If they are, the source caused the inf or NaN. That is common under a GradScaler, and needs no fallback."""
    total = zeros_for(weight.ptr, 8, work.cols.shape[1])
    for k in tl.range(0, terms, 8, num_stages=1):
        total += widen(_load_weights(weight, work, first + k + tl.arange(0, 8)[:, None], axes, filter))
    return is_finite(total)


@triton.jit
def _phase(index: tl.tensor, axes: tl.tuple, filter: Filter) -> Phase:
    residues: tl.tuple = ()
    starts: tl.tuple = ()
    firsts: tl.tuple = ()
    counts: tl.tuple = ()
    taps = 1
    for dim in tl.static_range(len(axes)):
        # Constants keep divisions out of the loop.
        residue, first, count, start = 0, 0, axes[dim].KERNEL, axes[dim].padding
        if filter.TRANSPOSED and axes[dim].STRIDE > 1:
            residue, index = index % axes[dim].STRIDE, index // axes[dim].STRIDE
            first, count, start = phase_of(residue, axes[dim])
        residues, starts, firsts = residues + (residue,), starts + (start,), firsts + (first,)
        counts, taps = counts + (tl.maximum(count, 1),), taps * count
    return Phase(residues, starts, firsts, counts, taps * filter.DEPTH)


@triton.jit
def _rows(
    offs: tl.tensor,
    pid_m: tl.tensor,
    phase: Phase,
    pixels: Pixels,
    axes: tl.tuple,
    filter: Filter,
    BOX: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> Rows:
    """The rows `offs` of tile `pid_m`."""
    if BOX is None:
        flat = pid_m * BLOCK_M + offs
        pixel = unravel_quickly(flat, pixels.sizes)
        mask = flat < unhint(pixels.total)
    else:
        first, inner = first_pixel(pid_m, pixels, BOX), within(offs, BOX)
        pixel = ()
        for dim in tl.static_range(len(BOX)):
            pixel = pixel + (first[dim] + inner[dim],)
        mask = pixel[0] < unhint(pixels.images)
    if filter.PHASES > 1 or BOX is not None:  # the pixels are not consecutive in the target
        flat = pixel[0]
        for dim in tl.static_range(len(axes)):
            position = pixel[dim + 1]
            if filter.PHASES > 1:
                position = position * axes[dim].STRIDE + phase.residues[dim]
                mask &= position < axes[dim].target
            flat = flat * axes[dim].target + position
        if filter.PHASES == 1:  # but those of a box's row are, which allows wide stores to planes
            RUN: tl.constexpr = min(BOX[len(axes)], flat.shape[0])
            flat = tl.max_contiguous(tl.multiple_of(flat, RUN), RUN)
    column: tl.tuple = ()
    for dim in tl.static_range(len(pixel)):
        column = column + (pixel[dim][:, None],)
    return Rows(flat, mask, _corner(column, phase, axes, filter))


@triton.jit
def _corner(pixel: tl.tuple, phase: Phase, axes: tl.tuple, filter: Filter) -> tl.tuple:
    """Where the phase's first tap reads for `pixel`."""
    if filter.TRANSPOSED:
        corner: tl.tuple = (pixel[0],)
        for dim in tl.static_range(len(axes)):
            corner = corner + (pixel[dim + 1] + phase.starts[dim],)
        return corner
    else:
        return corner_of(pixel, axes)


@triton.jit
def _taps_outside(rows: Rows, axes: tl.tuple, filter: Filter, WORD: tl.constexpr) -> tl.tensor:
    """Each pixel's bit mask of the taps that miss the source. All of them do for a pixel that does not exist."""
    word = tl.full((1, 1), 1, WORD)
    for dim in tl.static_range(len(axes)):
        if axes[dim].CHECKED:
            corner = rows.corner[dim + 1]
            if filter.TRANSPOSED:  # the taps run backwards, so look from the other end
                corner = axes[dim].source - 1 - corner
            word = with_outside(word, corner, axes[dim].source, axes[dim].KERNEL, axes[dim].STEP)
    return tl.where(rows.mask[:, None], word, -1)


@triton.jit
def _load_source(
    source: Strided, rows: Rows, work: Work, ks: tl.tensor, axes: tl.tuple, filter: Filter, outside: tl.tensor = None
) -> tl.tuple:
    """(Columns `ks` of the im2col matrix, which elements lie within the source). `outside` is from `_taps_outside`."""
    taps, channel = _taps_and_channel(ks, work.phase, axes, filter)
    if outside is None:
        mask = rows.mask[:, None] & (ks < work.phase.K)
    else:
        # The highest bit, for a column past the last tap. Compared as taps, it is the same for a tap's channels.
        word = (ks // filter.DEPTH >= work.phase.K // filter.DEPTH).to(outside.dtype)
        for dim in tl.static_range(len(axes)):
            if axes[dim].CHECKED:
                word = with_step(word, taps[dim], axes[dim].KERNEL)
        mask = (outside & word) == 0
    channel += work.group * filter.DEPTH
    return gather(source, rows.corner, taps, channel, mask, axes, filter.TRANSPOSED, outside is None)


@triton.jit
def _load_weights(weight: Strided, work: Work, ks: tl.tensor, axes: tl.tuple, filter: Filter) -> tl.tensor:
    """The weights that columns `ks` of the im2col matrix meet."""
    taps, channel = _taps_and_channel(ks, work.phase, axes, filter)
    along = channel * unhint(weight.strides[len(axes) + 2])
    for dim in tl.static_range(len(axes)):
        if axes[dim].KERNEL > 1:
            along += _filter_tap(taps[dim], work.phase, axes, filter, dim) * unhint(weight.strides[dim + 2])
    columns = weight.ptr + offset(weight, (work.group, work.cols), 0)
    mask = ks < work.phase.K
    if filter.WIDTH % work.cols.shape[1] != 0:
        mask &= work.cols < filter.WIDTH
    return tl.load(columns + along, mask=mask, other=0.0)


@triton.jit
def _taps_and_channel(ks: tl.tensor, phase: Phase, axes: tl.tuple, filter: Filter) -> tl.tuple:
    """Indices into the reduction as (the number of the phase's tap in each dimension, channel)."""
    if filter.PHASES > 1:
        return coords_of(ks // filter.DEPTH, phase.counts[1:]), ks % filter.DEPTH
    else:
        return taps_of(ks // filter.DEPTH, axes), ks % filter.DEPTH


@triton.jit
def _filter_tap(tap: tl.tensor, phase: Phase, axes: tl.tuple, filter: Filter, DIM: tl.constexpr) -> tl.tensor:
    """A tap's index in the filter, from its number among the phase's taps."""
    return phase.firsts[DIM] + tap * axes[DIM].PERIOD if filter.TRANSPOSED else tap


@triton.jit
def _store_partial(
    sums: tl.tensor, rows: Rows, first: tl.tensor, end: tl.tensor, work: Work, partials: Partials, filter: Filter
) -> None:
    """Store one slice's sums for the channels from `first` up to `end`, at most 32 of them at a time."""
    if sums.shape[1] > 32:
        left, right = left_and_right(sums)
        _store_partial(left, rows, first, end, work, partials, filter)
        _store_partial(right, rows, first + left.shape[1], end, work, partials, filter)
    else:
        cols = first + tl.arange(0, sums.shape[1])[None, :]
        offsets = rows.flat[:, None].to(tl.int64) * (filter.GROUPS * filter.WIDTH) + cols
        store_slice(partials, work.split, offsets, sums, rows.mask[:, None] & (cols < end))


@triton.jit
def round_kernel(x: Strided, walk: tl.tuple, BLOCK: tl.constexpr) -> None:
    """Round to TF32 in place."""
    coords, mask = block_coords(walk, BLOCK)
    ptrs = x.ptr + offset(x, coords, 0)
    tl.store(ptrs, round_to_tf32(tl.load(ptrs, mask=mask)), mask=mask)
