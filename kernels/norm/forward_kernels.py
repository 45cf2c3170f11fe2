"""The norms' forward kernels.

A row that fits a tile is read once. A longer one is read twice, by one program or, where that would leave the
card idle, by `moments_kernel`, `statistics_kernel` and `normalize_kernel` in turn.

Sums are taken about a pivot near the row's values, and squares about the mean, so a large mean cancels nothing.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tilewise.kernels.activation.device import apply, mask_of
from tilewise.kernels.blocks.addressing import Place, Strided, unhint, unscalar
from tilewise.kernels.blocks.rows import View, load, locate, per_chunk, per_row, row_sum, store, tile_cols, tile_rows
from tilewise.kernels.norm.device import (
    Operands,
    ScaleShift,
    chunk_steps,
    inverse_deviation,
    load_affine,
    load_statistics,
    preactivation,
    store_mask,
)
from tilewise.kernels.runtime import Variable


class Running(NamedTuple):
    """BatchNorm's running statistics. `old` and `new` are pairs (mean, variance), and may be the same."""

    old: tuple[Strided | None, ...]
    new: tuple[Strided | None, ...]
    momentum: Tensor | Variable
    IN_MEMORY: tl.constexpr  # `momentum` is a pointer


@triton.jit(do_not_specialize=["steps"])
def normalize_kernel(
    norm: Operands,
    y: Strided,
    given: tl.tuple,  # (mean, variance), or None to compute them
    saved: tl.tuple,  # receives them
    running: Running,
    steps: int,
    view: View,
    FORWARD: tl.constexpr,
    DERIVATIVE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    rows = tile_rows(tl.program_id(0), view, BLOCK_M)
    if view.WHOLE and given is None:
        at = locate(view, rows, tile_cols(0, view, BLOCK_N))
        x = load(norm.x, at, view)
        mean, variance = _tile_statistics(x, at.mask, norm, view)
        xhat = (x - mean) * inverse_deviation(variance, norm)
        # Loaded last: they come from cache, and until now their registers let more programs run.
        affine = load_affine(norm, view, rows, tile_cols(0, view, BLOCK_N))
        _finish(xhat, affine, norm, y, view, at, rows, 0, FORWARD, DERIVATIVE)
    else:
        first, count = chunk_steps(view, steps, BLOCK_N)
        if given is None:
            mean, squares = _moments(norm, view, rows, first, count, BLOCK_N)
            mean, variance = mean + _pivot(norm, view, rows), squares / unhint(view.N)
        else:
            mean, variance = load_statistics(given, view, rows)
        rstd = inverse_deviation(variance, norm)
        affine = load_affine(norm, view, rows, tile_cols(0, view, BLOCK_N))
        for done in tl.range(count, num_stages=view.STAGES):
            step = first + count - 1 - done  # backwards: what was read last is still in the cache
            cols = tile_cols(step, view, BLOCK_N)
            at = locate(view, rows, cols)
            terms = affine if norm.PER_ROW else load_affine(norm, view, rows, cols)
            _finish((load(norm.x, at, view) - mean) * rstd, terms, norm, y, view, at, rows, step, FORWARD, DERIVATIVE)
    if tl.program_id(1) == 0:
        _record(mean, variance, unhint(view.N), saved, running, view, rows)


@triton.jit(do_not_specialize=["steps"])
def moments_kernel(
    norm: Operands, partials: tl.tuple, steps: int, view: View, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> None:
    """Each chunk's `_moments` and their pivot, into three matrices [M, chunks]."""
    rows = tile_rows(tl.program_id(0), view, BLOCK_M)
    first, count = chunk_steps(view, steps, BLOCK_N)
    mean, squares = _moments(norm, view, rows, first, count, BLOCK_N)
    at = per_chunk(view, rows)
    store(partials[0], at, mean)
    store(partials[1], at, squares)
    store(partials[2], at, _pivot(norm, view, rows))


@triton.jit(do_not_specialize=["length", "span"])
def statistics_kernel(
    means: Strided,
    squares: Strided,
    pivots: Strided,
    saved: tl.tuple,
    running: Running,
    length: tl.tensor,  # of the rows that were cut into chunks
    span: tl.tensor,  # of a chunk
    view: View,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Merge the chunks' moments. Here a column is a chunk."""
    rows, chunks = tile_rows(tl.program_id(0), view, BLOCK_M), tile_cols(0, view, BLOCK_N)
    at = locate(view, rows, chunks)
    counts = tl.maximum(tl.minimum(length - chunks.to(tl.int64) * span, span), 0).to(view.COMPUTE)
    mean, total = _merge(counts, load(means, at, view), load(squares, at, view))
    _record(mean + load(pivots, per_row(view, rows), view), total / length, length, saved, running, view, rows)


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
    """For rows that come in pieces: their first elements."""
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
def _merge(counts: tl.tensor, means: tl.tensor, squares: tl.tensor) -> tl.tuple:
    """The moments of a row, from those of its parts."""
    mean = row_sum(counts * means) / row_sum(counts)
    return mean, row_sum(squares + counts * (means - mean) * (means - mean))


@triton.jit
def _finish(
    xhat: tl.tensor,
    affine: ScaleShift,
    norm: Operands,
    y: Strided,
    view: View,
    at: Place,
    rows: tl.tensor,
    step: tl.tensor,
    FORWARD: tl.constexpr,
    DERIVATIVE: tl.constexpr,
) -> None:
    z = preactivation(xhat, affine, norm, view, at)
    if norm.mask is not None:
        store_mask(mask_of(z, norm.act, DERIVATIVE), norm, view, rows, step)
    if FORWARD is not None:
        z = apply(FORWARD, z, norm.act, at)
    store(y, at, z)


@triton.jit
def _record(
    mean: tl.tensor,
    variance: tl.tensor,
    length: tl.tensor,
    saved: tl.tuple,
    running: Running,
    view: View,
    rows: tl.tensor,
) -> None:
    at = per_row(view, rows)
    if saved is not None:
        store(saved[0], at, mean)
        store(saved[1], at, variance)
    if running is not None:
        if running.IN_MEMORY:
            momentum = tl.load(running.momentum).to(view.COMPUTE)
        else:
            momentum = unscalar(running.momentum, view.COMPUTE)
        old_mean, old_variance = load_statistics(running.old, view, rows)
        unbiased = variance + variance / (length - 1)
        store(running.new[0], at, (1 - momentum) * old_mean + momentum * mean)
        store(running.new[1], at, (1 - momentum) * old_variance + momentum * unbiased)
