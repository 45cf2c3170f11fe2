"""The norms' forward kernels.

If a tile holds whole rows, as is usual for LayerNorm, `normalize_kernel` reads them once. Otherwise
`normalize_chunks_kernel` loops over the tiles of a chunk. It gets the rows' statistics in one of three ways:

- from the moments of their parts, which `moments_kernel` or a convolution has left. This is usual for BatchNorm;
- by a first loop of its own, if each row is one chunk;
- as they are given: in evaluation, and by GroupNorm.

The moments of some elements are their count, their mean, and the sum of their squared deviations from it. Those of a
row's parts merge into the row's. Means are taken about a pivot near the row's values, so a large mean cancels nothing.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tilewise.kernels.activation.device import apply, mask_of
from tilewise.kernels.blocks.addressing import Place, Strided, unhint, unscalar
from tilewise.kernels.blocks.moments import Parts
from tilewise.kernels.blocks.rows import (
    View,
    load,
    locate,
    per_chunk,
    per_row,
    row_sum,
    store,
    tile_cols,
    tile_count,
    tile_rows,
)
from tilewise.kernels.norm import device
from tilewise.kernels.norm.device import Operands
from tilewise.kernels.runtime import Variable


class Running(NamedTuple):
    """BatchNorm's running statistics. `old` and `new` are pairs (mean, variance), and may be the same."""

    old: tuple[Strided | None, ...]
    new: tuple[Strided | None, ...]
    momentum: Tensor | Variable
    IN_MEMORY: tl.constexpr  # `momentum` is a pointer


@triton.jit
def normalize_kernel(
    norm: Operands,
    y: Strided,
    saved: tl.tuple,  # receives (mean, variance)
    running: Running,
    batches: tl.tuple,  # pointers to BatchNorm's old count of batches and to the new one
    view: View,
    FORWARD: tl.constexpr,
    DERIVATIVE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    rows = tile_rows(tl.program_id(0), view, BLOCK_M)
    at = locate(view, rows, tile_cols(0, view, BLOCK_N))
    x = load(norm.x, at, view)
    mean, variance = _tile_statistics(x, at.mask, norm, view)
    xhat = (x - mean) * device.inverse_deviation(variance, norm)
    # Loaded last: they come from cache, and until now their registers let more programs run.
    affine = device.load_affine(norm, view, rows, tile_cols(0, view, BLOCK_N))
    z = device.preactivation(xhat, affine, norm, view, at)
    if norm.mask is not None:
        device.store_mask(mask_of(z, norm.act, DERIVATIVE), norm, view, rows, 0)
    store(y, at, z if FORWARD is None else apply(FORWARD, z, norm.act, at))
    _store_statistics(mean, variance, saved, running, batches, view, rows)


@triton.jit(do_not_specialize=["steps"])
def normalize_chunks_kernel(
    norm: Operands,
    y: Strided,
    given: tl.tuple,  # (mean, variance), or None
    parts: Parts,  # or None
    saved: tl.tuple,
    running: Running,
    batches: tl.tuple,
    steps: int,
    view: View,
    FORWARD: tl.constexpr,
    DERIVATIVE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    rows = tile_rows(tl.program_id(0), view, BLOCK_M)
    first, count = device.chunk_steps(view, steps, BLOCK_N)
    if parts is not None:
        WIDTH: tl.constexpr = min(BLOCK_N, 256)  # the parts are few, and a wide tile of them would spill
        _, mean, squares = _merge_parts(parts, norm, view, rows, 0, tile_count(parts.length, WIDTH), WIDTH)
        variance = squares / unhint(view.N)
    elif given is None:
        mean, squares = _moments(norm, view, rows, first, count, BLOCK_N)
        mean, variance = mean + _pivot(norm, view, rows), squares / unhint(view.N)
    else:
        mean, variance = device.load_pair(given, view, rows)
    rstd = device.inverse_deviation(variance, norm)
    row_affine = device.load_affine(norm, view, rows, tile_cols(0, view, BLOCK_N))
    for done in tl.range(count, num_stages=view.STAGES):
        step = first + count - 1 - done  # backwards: what was read last is still in the cache
        cols = tile_cols(step, view, BLOCK_N)
        at = locate(view, rows, cols)
        affine = row_affine if norm.PER_ROW else device.load_affine(norm, view, rows, cols)
        z = device.preactivation((load(norm.x, at, view) - mean) * rstd, affine, norm, view, at)
        if norm.mask is not None:
            device.store_mask(mask_of(z, norm.act, DERIVATIVE), norm, view, rows, step)
        store(y, at, z if FORWARD is None else apply(FORWARD, z, norm.act, at))
    _store_statistics(mean, variance, saved, running, batches, view, rows)


@triton.jit(do_not_specialize=["steps"])
def moments_kernel(
    norm: Operands,
    parts: Parts,
    pivots: Strided,  # [M, chunks], if they are wanted
    steps: int,
    view: View,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Store the moments of each chunk, as one of its row's parts."""
    rows = tile_rows(tl.program_id(0), view, BLOCK_M)
    first, count = device.chunk_steps(view, steps, BLOCK_N)
    mean, squares = _moments(norm, view, rows, first, count, BLOCK_N)
    length = tl.minimum(unhint(view.N) - first.to(view.INDEX) * BLOCK_N, count.to(view.INDEX) * BLOCK_N)
    _store_part(parts, length, mean, squares, view, rows)
    store(pivots, per_chunk(view, rows), _pivot(norm, view, rows))


@triton.jit(do_not_specialize=["steps"])
def merge_parts_kernel(
    parts: Parts, merged: Parts, steps: int, view: View, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> None:
    """Merge every `steps` tiles of parts into one part, where they are too many for each program to merge."""
    rows = tile_rows(tl.program_id(0), view, BLOCK_M)
    count, mean, squares = _merge_parts(parts, None, view, rows, tl.program_id(1) * steps, steps, BLOCK_N)
    _store_part(merged, count, mean, squares, view, rows)


@triton.jit
def _tile_statistics(x: tl.tensor, mask: tl.tensor, norm: Operands, view: View) -> tl.tuple:
    """The mean and variance of whole rows. The pivot is a first, rough mean."""
    if norm.CENTER:
        pivot = row_sum(x) / unhint(view.N)
        x = tl.where(mask, x - pivot, 0.0)
        rest = row_sum(x) / unhint(view.N)
        variance = row_sum(x * x) / unhint(view.N) - rest * rest
        return pivot + rest, tl.where(variance < 0, 0.0, variance)
    else:
        return tl.zeros((x.shape[0], 1), view.COMPUTE), row_sum(x * x) / unhint(view.N)


@triton.jit
def _pivot(norm: Operands, view: View, rows: tl.tensor) -> tl.tensor:
    """The pivot of rows that no tile holds whole: their first elements."""
    if norm.CENTER:
        return load(norm.x, locate(view, rows, tile_cols(0, view, 1)), view)
    else:
        return tl.zeros(rows.shape, view.COMPUTE)


@triton.jit
def _moments(
    norm: Operands, view: View, rows: tl.tensor, first: tl.tensor, count: tl.tensor, BLOCK_N: tl.constexpr
) -> tl.tuple:
    """(mean less the pivot, sum of squared deviations) of `count` tiles.

    Each lane runs Welford's update on its own, so threads exchange nothing until the end.
    """
    pivot = _pivot(norm, view, rows)
    means = tl.zeros((rows.shape[0], BLOCK_N), view.COMPUTE)
    squares = tl.zeros_like(means)
    for done in tl.range(count, num_stages=view.STAGES):
        at = locate(view, rows, tile_cols(first + done, view, BLOCK_N))
        x = load(norm.x, at, view)
        if norm.CENTER:
            delta = tl.where(at.mask, x - pivot - means, 0.0)
            share = 1 / tl.cast(done + 1, view.COMPUTE)
            means += delta * share
            squares += delta * delta * (1 - share)
        else:
            squares += x * x
    if norm.CENTER:
        in_last = tile_cols(first + count - 1, view, BLOCK_N) < unhint(view.N)
        return _merge(tl.where(in_last, count, count - 1).to(view.COMPUTE), means, squares)
    else:
        return pivot, row_sum(squares)


@triton.jit
def _merge_parts(
    parts: Parts, norm: Operands, view: View, rows: tl.tensor, first: tl.tensor, steps: tl.tensor, BLOCK_N: tl.constexpr
) -> tl.tuple:
    """(count, mean, sum of squared deviations) of `steps` tiles of parts. Each lane merges on its own until the end."""
    origin = load(parts.means, Place((rows, first * BLOCK_N), rows < unhint(view.M)), view)
    counts = tl.zeros((1, BLOCK_N), view.COMPUTE)
    means = tl.zeros((rows.shape[0], BLOCK_N), view.COMPUTE)
    squares = tl.zeros_like(means)
    for step in tl.range(first, first + steps, num_stages=1):
        cols = tile_cols(step, view, BLOCK_N)
        exists = cols < unhint(parts.length)
        at = Place((rows, cols), (rows < unhint(view.M)) & exists)
        added = tl.load(parts.counts_ptr + cols, mask=exists, other=0.0)
        share = added / tl.maximum(counts + added, 1.0)
        delta = tl.where(exists, load(parts.means, at, view) - origin - means, 0.0)
        means += delta * share
        squares += load(parts.squares, at, view) + delta * delta * (counts * share)
        counts += added
    mean, total = _merge(counts, means, squares)
    mean += origin
    if parts.PIVOTED:
        mean += _pivot(norm, view, rows)
    return row_sum(counts), mean, total


@triton.jit
def _store_part(
    parts: Parts, count: tl.tensor, mean: tl.tensor, squares: tl.tensor, view: View, rows: tl.tensor
) -> None:
    at = per_chunk(view, rows)
    store(parts.means, at, mean)
    store(parts.squares, at, squares)
    tl.store(parts.counts_ptr + tl.program_id(1) + 0 * rows, count, mask=rows == 0)


@triton.jit
def _merge(counts: tl.tensor, means: tl.tensor, squares: tl.tensor) -> tl.tuple:
    """Each row's (mean, sum of squared deviations), from the moments of its parts."""
    mean = row_sum(counts * means) / row_sum(counts)
    return mean, row_sum(squares + counts * (means - mean) * (means - mean))


@triton.jit
def _store_statistics(
    mean: tl.tensor, var: tl.tensor, saved: tl.tuple, running: Running, batches: tl.tuple, view: View, rows: tl.tensor
) -> None:
    """Save them for backward, and update BatchNorm's state. Every chunk's program has them, and the first stores."""
    if tl.program_id(1) == 0:
        at = per_row(view, rows)
        if saved is not None:
            store(saved[0], at, mean)
            store(saved[1], at, var)
        if running is not None:
            if running.IN_MEMORY:
                momentum = tl.load(running.momentum).to(view.COMPUTE)
            else:
                momentum = unscalar(running.momentum, view.COMPUTE)
            old_mean, old_var = device.load_pair(running.old, view, rows)
            unbiased = var + var / (unhint(view.N) - 1)
            store(running.new[0], at, (1 - momentum) * old_mean + momentum * mean)
            store(running.new[1], at, (1 - momentum) * old_var + momentum * unbiased)
        if batches is not None:
            if tl.program_id(0) == 0:
                tl.store(batches[1], tl.load(batches[0]) + 1)
