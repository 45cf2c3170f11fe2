"""Implicit GEMM: a matrix product whose left operand, the im2col matrix, is gathered as it is needed.

The matrix's long side counts pixels, and its other side is (tap, channel) with the channel innermost. So 8
channels are one 16-byte load, and a tile may span several taps, which wastes nothing at widths such as 24.
For a narrow result, that arithmetic would outlast the products. Then a tile is a box of pixels, and TMA gathers.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewise.kernels.blocks.addressing import Strided, unhint, unravel, widen
from tilewise.kernels.blocks.dot import accumulate, is_finite, round_to_tf32, zeros_for
from tilewise.kernels.blocks.elementwise import block_coords
from tilewise.kernels.blocks.epilogue import EpilogueArguments, finish, left_and_right
from tilewise.kernels.conv.implicit.boxes import first_pixel, within
from tilewise.kernels.conv.implicit.edges import with_outside, with_step
from tilewise.kernels.conv.implicit.partials import Partials, store_slice
from tilewise.kernels.conv.window import Filter, corner_of, gather, offset, phase_of, taps_of, unravel_quickly


class Phase(NamedTuple):
    """The taps that reach a program's pixels: all of them, or if transposed, those of its phase of the stride."""

    residues: tl.tuple  # transposed, for each dimension: the pixels' positions modulo the stride
    starts: tl.tuple  # where the first tap reads for the first pixel
    firsts: tl.tuple  # which tap that is
    counts: tl.tuple  # and the number of taps
    K: tl.tensor


class TargetTile(NamedTuple):
    """A program's pixels and channels."""

    rows: tl.tensor  # of the epilogue
    row_mask: tl.tensor
    corner: tl.tuple  # where each pixel's first tap reads
    cols: tl.tensor
    group: tl.tensor
    phase: Phase


@triton.jit(do_not_specialize=["splits", "steps"])
def implicit_gemm_kernel(
    source: Strided,  # [batch, *spatial, groups * DEPTH]
    weight: Strided,  # [groups, WIDTH, *kernel, DEPTH]
    source_desc: tl.tensor_descriptor,  # with a BOX: the source again
    weight_desc: tl.tensor_descriptor,  # and the weight, as [WIDTH, taps * DEPTH] or [DEPTH, taps * WIDTH]
    M: tl.tuple,  # target pixels in one phase; with a BOX, images
    pixel_sizes: tl.tuple,  # their spatial sizes, in boxes if there is a BOX: hinted, or from `divisors`
    splits: int,  # slices of the reduction
    partials: Partials,  # [splits, rows, groups * WIDTH]. None for a kernel that never splits
    steps: int,  # in one slice of all taps. As a constant, it would have loops unrolled, which takes more registers
    axes: tl.tuple,
    filter: Filter,
    epilogue: EpilogueArguments,
    FORWARD: tl.constexpr,
    DERIVATIVE: tl.constexpr,
    PRECISION: tl.constexpr,
    BOX: tl.constexpr,
    DEPTH_INNERMOST: tl.constexpr,  # in `weight_desc`
    PLANAR: tl.constexpr,  # the result's channels lie apart
    WORD: tl.constexpr,  # see edges.py
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    splits = 1 if partials is None else splits
    # Programs that read the same pixels are neighbours, and meet in L2.
    TILES_N: tl.constexpr = (filter.WIDTH + BLOCK_N - 1) // BLOCK_N
    inner = ((splits, 1), (filter.PHASES, 1), (filter.GROUPS, 1), (TILES_N, 1))
    pid_m, split, phase_index, group, pid_n = unravel(tl.program_id(0).to(INDEX), inner)
    phase = _phase(phase_index, axes, filter)
    offs_n = pid_n * BLOCK_N + tl.arange(0, BLOCK_N)
    pixel = _pixels(pid_m, tl.arange(0, BLOCK_M), pixel_sizes, BOX, BLOCK_M)
    tile = _target_tile(pid_m * BLOCK_M + tl.arange(0, BLOCK_M), pixel, offs_n, group, phase, M, axes, filter, BOX)
    if filter.PHASES > 1:  # a phase has fewer taps. The minimum keeps the compiler from finding a constant
        steps = tl.minimum(steps, tl.cdiv(tl.cdiv(phase.K, BLOCK_K), splits))
    if BOX is None:
        acc = _sum_taps(source, weight, tile, split * steps, steps, axes, filter, PRECISION, WORD, BLOCK_K)
    else:
        corner = _corner(first_pixel(pid_m, pixel_sizes, BOX), phase, axes, filter)
        # The product is transposed. As the left operand, a reshaped box would go through registers, which Triton 3.6
        # and 3.8 load again while the tensor cores may still read them. The right one stays in shared memory.
        acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
        for step in range(tl.maximum(steps, 1)):
            k = (split * steps + step) * BLOCK_K
            a = _load_tap(source_desc, corner, k, phase, axes, filter, BLOCK_M, BLOCK_K)
            b = _load_filter(weight_desc, k, pid_n * BLOCK_N, phase, axes, filter, DEPTH_INNERMOST)
            acc = tl.dot(b.T, a.T, acc)
        acc = acc.T

    MAY_FAIL: tl.constexpr = PRECISION == "bf16x6" or filter.TRANSPOSED
    if MAY_FAIL:
        accepted = is_finite(acc)  # with bf16x6, false for inf, NaN and the top of the exponent range
    if PRECISION != "bf16x6" and filter.TRANSPOSED:
        # Beyond the source's edge there are no terms. The loop took them for zeros, and 0 times inf is NaN.
        if not accepted:
            accepted = _weights_are_finite(weight, tile, split * steps * BLOCK_K, steps * BLOCK_K, axes, filter)
    first_col, end_col = group * filter.WIDTH + pid_n * BLOCK_N, (group + 1) * filter.WIDTH
    if not MAY_FAIL or accepted:
        if partials is not None and splits > 1:
            _store_partial(acc, tile, first_col, end_col, split, partials, filter)
        else:
            # Wider pieces spill where the elements are large, or the stores narrow.
            PIECES: tl.constexpr = max(BLOCK_N // (32 if PRECISION == "tf32" or filter.WIDTH % 8 or PLANAR else 64), 1)
            finish(acc, tile.rows, tile.row_mask, first_col, end_col, epilogue, FORWARD, DERIVATIVE, PIECES, pid_m)
    else:
        # Rare, so 8 rows and one term at a time, which takes no registers from the usual path. It is one loop,
        # because ptxas would favour a nested one over the tensor cores' loop.
        sums, terms = zeros_for(source.ptr, 8, BLOCK_N), tl.maximum(steps, 1) * BLOCK_K
        for i in range(BLOCK_M // 8 * terms):
            offs = i // terms * 8 + tl.arange(0, 8)
            few = _pixels(pid_m, offs, pixel_sizes, BOX, BLOCK_M)
            part = _target_tile(pid_m * BLOCK_M + offs, few, offs_n, group, phase, M, axes, filter, BOX)
            k = split * terms + i % terms + tl.arange(0, 1)
            column, inside = _load_source(source, part, k[None, :], axes, filter)
            term = widen(column) * widen(_load_weights(weight, part, k[:, None], axes, filter))
            sums += tl.where(inside, term, 0.0) if filter.TRANSPOSED else term
            if i % terms == terms - 1:
                if partials is not None and splits > 1:
                    _store_partial(sums, part, first_col, end_col, split, partials, filter)
                else:
                    finish(sums, part.rows, part.row_mask, first_col, end_col, epilogue, FORWARD, DERIVATIVE)
                sums = tl.zeros_like(sums)


@triton.jit
def _store_partial(
    sums: tl.tensor,
    tile: TargetTile,
    first_col: tl.tensor,
    end_col: tl.tensor,
    split: tl.tensor,
    partials: Partials,
    filter: Filter,
) -> None:
    if sums.shape[1] > 32:
        left, right = left_and_right(sums)
        _store_partial(left, tile, first_col, end_col, split, partials, filter)
        _store_partial(right, tile, first_col + left.shape[1], end_col, split, partials, filter)
    else:
        cols = first_col + tl.arange(0, sums.shape[1])[None, :]
        offsets = tile.rows[:, None].to(tl.int64) * (filter.GROUPS * filter.WIDTH) + cols
        store_slice(partials, split, offsets, sums, tile.row_mask[:, None] & (cols < end_col))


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
        counts, taps = counts + ((tl.maximum(count, 1), 1),), taps * count
    return Phase(residues, starts, firsts, counts, taps * filter.DEPTH)


@triton.jit
def _pixels(pid_m: tl.tensor, offs: tl.tensor, sizes: tl.tuple, BOX: tl.constexpr, BLOCK_M: tl.constexpr) -> tl.tuple:
    """(image, *position) of a tile's rows `offs`, among the pixels of one phase."""
    if BOX is None:
        return unravel_quickly(pid_m * BLOCK_M + offs, sizes)
    else:
        first, inner = first_pixel(pid_m, sizes, BOX), within(offs, BOX)
        pixel: tl.tuple = ()
        for dim in tl.static_range(len(BOX)):
            pixel = pixel + (first[dim] + inner[dim],)
        return pixel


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
def _target_tile(
    offs_m: tl.tensor,
    pixel: tl.tuple,
    offs_n: tl.tensor,
    group: tl.tensor,
    phase: Phase,
    M: tl.tuple,
    axes: tl.tuple,
    filter: Filter,
    BOX: tl.constexpr,
) -> TargetTile:
    rows, row_mask = offs_m, (offs_m if BOX is None else pixel[0]) < unhint(M)
    if filter.PHASES > 1 or BOX is not None:
        rows = pixel[0]
        for dim in tl.static_range(len(axes)):
            position = pixel[dim + 1]
            if filter.PHASES > 1:
                position = position * axes[dim].STRIDE + phase.residues[dim]
                row_mask &= position < axes[dim].target
            rows = rows * axes[dim].target + position
        if filter.PHASES == 1:  # for wide stores to planes
            RUN: tl.constexpr = min(BOX[len(axes)], rows.shape[0])
            rows = tl.max_contiguous(tl.multiple_of(rows, RUN), RUN)
    column: tl.tuple = ()
    for dim in tl.static_range(len(pixel)):
        column = column + (pixel[dim][:, None],)
    return TargetTile(rows, row_mask, _corner(column, phase, axes, filter), offs_n[None, :], group, phase)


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
    WORD: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    acc = zeros_for(source.ptr, tile.row_mask.shape[0], tile.cols.shape[1])
    outside = None if WORD is None else _taps_outside(tile, axes, filter, WORD)
    # Without the maximum, Triton 3.6 allows for an empty loop in a way that makes ptxas serialise the products.
    for step in range(tl.maximum(steps, 1)):
        ks = (first_step + step) * BLOCK_K + tl.arange(0, BLOCK_K)
        a, _ = _load_source(source, tile, ks[None, :], axes, filter, outside)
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
def _taps_outside(tile: TargetTile, axes: tl.tuple, filter: Filter, WORD: tl.constexpr) -> tl.tensor:
    """Each pixel's word of the taps that miss the source. All of them do for a pixel that does not exist."""
    word = tl.full((1, 1), 1, WORD)
    for dim in tl.static_range(len(axes)):
        if axes[dim].CHECKED:
            corner = tile.corner[dim + 1]
            if filter.TRANSPOSED:  # the taps run backwards, so look from the other end
                corner = axes[dim].source - 1 - corner
            word = with_outside(word, corner, axes[dim].source, axes[dim].KERNEL, axes[dim].STEP)
    return tl.where(tile.row_mask[:, None], word, -1)


@triton.jit
def _load_source(
    source: Strided, tile: TargetTile, ks: tl.tensor, axes: tl.tuple, filter: Filter, outside: tl.tensor = None
) -> tl.tuple:
    """(Columns `ks` of the im2col matrix, which of their elements lie within the source)."""
    taps, channel = _split_depth(ks, tile.phase, axes, filter)
    if outside is None:
        mask = tile.row_mask[:, None] & (ks < tile.phase.K)
    else:
        word = (ks // filter.DEPTH >= tile.phase.K // filter.DEPTH).to(outside.dtype)
        for dim in tl.static_range(len(axes)):
            if axes[dim].CHECKED:
                word = with_step(word, taps[dim], axes[dim].KERNEL)
        mask = (outside & word) == 0
    channel += tile.group * filter.DEPTH
    return gather(source, tile.corner, taps, channel, mask, axes, filter.TRANSPOSED, outside is None)


@triton.jit
def _load_weights(weight: Strided, tile: TargetTile, ks: tl.tensor, axes: tl.tuple, filter: Filter) -> tl.tensor:
    taps, channel = _split_depth(ks, tile.phase, axes, filter)
    along = channel * unhint(weight.strides[len(axes) + 2])
    for dim in tl.static_range(len(axes)):
        if axes[dim].KERNEL > 1:
            along += _tap(taps[dim], tile.phase, axes, filter, dim) * unhint(weight.strides[dim + 2])
    columns = weight.ptr + offset(weight, (tile.group, tile.cols), 0)
    mask = ks < tile.phase.K
    if filter.WIDTH % tile.cols.shape[1] != 0:
        mask &= tile.cols < filter.WIDTH
    return tl.load(columns + along, mask=mask, other=0.0)


@triton.jit
def _load_tap(
    desc: tl.tensor_descriptor,
    corner: tl.tuple,
    k: tl.tensor,
    phase: Phase,
    axes: tl.tuple,
    filter: Filter,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """A box's columns of the im2col matrix from `k` on. Past the last, it points outside the source, at zeros."""
    taps, channel = _split_depth(k, phase, axes, filter)
    coords: tl.tuple = (corner[0].to(tl.int32),)
    for dim in tl.static_range(len(axes)):
        shift = taps[dim] * (-axes[dim].STEP if filter.TRANSPOSED else axes[dim].STEP)
        coords = coords + ((corner[dim + 1] + shift).to(tl.int32),)
    return desc.load(coords + (tl.where(k < phase.K, channel, 2**30).to(tl.int32),)).reshape(BLOCK_M, BLOCK_K)


@triton.jit
def _load_filter(
    desc: tl.tensor_descriptor,
    k: tl.tensor,
    first_col: tl.tensor,
    phase: Phase,
    axes: tl.tuple,
    filter: Filter,
    DEPTH_INNERMOST: tl.constexpr,
) -> tl.tensor:
    """The weights that `_load_tap`'s tile meets."""
    taps, channel = _split_depth(k, phase, axes, filter)
    tap = 0
    for dim in tl.static_range(len(axes)):
        tap = tap * axes[dim].KERNEL + _tap(taps[dim], phase, axes, filter, dim)
    row, col = (
        (first_col, tap * filter.DEPTH + channel) if DEPTH_INNERMOST else (channel, tap * filter.WIDTH + first_col)
    )
    weights = desc.load([tl.where(k < phase.K, row, 2**30).to(tl.int32), col.to(tl.int32)])
    return weights.T if DEPTH_INNERMOST else weights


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
def _split_depth(ks: tl.tensor, phase: Phase, axes: tl.tuple, filter: Filter) -> tl.tuple:
    """Indices into the reduction as (the phase's taps, channel)."""
    if filter.PHASES > 1:
        return unravel(ks // filter.DEPTH, phase.counts[1:]), ks % filter.DEPTH
    else:
        return taps_of(ks // filter.DEPTH, axes), ks % filter.DEPTH


@triton.jit
def _tap(step: tl.tensor, phase: Phase, axes: tl.tuple, filter: Filter, DIM: tl.constexpr) -> tl.tensor:
    """The filter's tap that is so many of the phase's on from its first."""
    return phase.firsts[DIM] + step * axes[DIM].PERIOD if filter.TRANSPOSED else step


@triton.jit
def round_kernel(x: Strided, walk: tl.tuple, BLOCK: tl.constexpr) -> None:
    """Round to TF32 in place."""
    coords, mask = block_coords(walk, BLOCK)
    ptrs = x.ptr + offset(x, coords, 0)
    tl.store(ptrs, round_to_tf32(tl.load(ptrs, mask=mask)), mask=mask)
