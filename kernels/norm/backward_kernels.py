"""The norms' backward kernels.

With rstd = 1 / sqrt(variance + eps), xhat = (x - mean) * rstd, dz the gradient before the activation, and
g = dz * weight:

    dx = (g - mean(g) - xhat * mean(g * xhat)) * rstd        the means run along a row
    dweight = sum(dz * xhat), dbias = sum(dz)                along a row for BatchNorm, else down a column

`row_gradients_kernel` loops along the rows, for BatchNorm and GroupNorm. `column_gradients_kernel` loops down the
columns, for LayerNorm and RMSNorm. Both compute the activation's input again from x, which they read anyway.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewise.kernels.activation.device import apply, backpropagate
from tilewise.kernels.blocks.addressing import Place, Strided, unhint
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
from tilewise.kernels.norm.device import Operands, ScaleShift


class Grads(NamedTuple):
    """The gradients that have x's shape, as a kernel argument. One that is not wanted is None."""

    dy: Strided
    dx: Strided | None
    dresidual: Strided | None
    skip: Strided | None  # a skip connection's gradient of x, which is added to dx
    ACCUMULATE: tl.constexpr


@triton.jit(do_not_specialize=["steps"])
def row_gradients_kernel(
    norm: Operands,
    grads: Grads,
    saved: tl.tuple,  # (mean, variance)
    given: tl.tuple,  # the two sums of every chunk, as matrices [M, chunks], or None
    sums: tl.tuple,  # receives this chunk's two sums, or the totals of those given
    steps: int,
    view: View,
    FORWARD: tl.constexpr,
    DERIVATIVE: tl.constexpr,
    TRAINING: tl.constexpr,
    ADD_SUMS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """A first loop over the chunk makes its sums of g * xhat and of g. A second writes dx, which needs the rows' sums.

    So rows of several chunks take two launches: one without dx, and one that is `given` the sums of the other.
    BatchNorm's weight is constant in a row, so it stays out of the sums, which are then dweight and dbias.
    """
    rows = tile_rows(tl.program_id(0), view, BLOCK_M)
    first, count = device.chunk_steps(view, steps, BLOCK_N)
    mean, variance = device.load_pair(saved, view, rows)
    rstd = device.inverse_deviation(variance, norm)
    row_affine = device.load_affine(norm, view, rows, tile_cols(0, view, BLOCK_N))
    if given is None:
        products = tl.zeros((BLOCK_M, BLOCK_N), view.COMPUTE)
        totals = tl.zeros_like(products)
        for step in tl.range(first, first + count, num_stages=view.STAGES):
            cols = tile_cols(step, view, BLOCK_N)
            at = locate(view, rows, cols)
            affine = row_affine if norm.PER_ROW else device.load_affine(norm, view, rows, cols)
            xhat, dz = recompute(mean, rstd, affine, norm, grads, view, at, rows, step, FORWARD, DERIVATIVE)
            store(grads.dresidual, at, dz, grads.ACCUMULATE)
            if not TRAINING:  # the statistics do not depend on x, so one pass does it all
                store_dx(grads, view, at, dz * (row_affine.weight * rstd))
            g = dz if norm.PER_ROW else dz * affine.weight
            products += g * xhat
            totals += g
        product, total = row_sum(products), row_sum(totals)
        place = per_chunk(view, rows)
    else:
        product, total = _add_given(given, view, rows, BLOCK_N)
        place = Place((rows, 0), (rows < unhint(view.M)) & (tl.program_id(1) == 0))
    store(sums[0], place, product, ADD_SUMS)
    store(sums[1], place, total, ADD_SUMS)

    if TRAINING and grads.dx is not None:
        slope, offset = product / unhint(view.N), total / unhint(view.N)
        for done in tl.range(count, num_stages=view.STAGES):
            back = first + count - 1 - done  # backwards: what was read last is still in the cache
            at = locate(view, rows, tile_cols(back, view, BLOCK_N))
            xhat, dz = recompute(mean, rstd, row_affine, norm, grads, view, at, rows, back, FORWARD, DERIVATIVE)
            store_dx(grads, view, at, (dz - offset - xhat * slope) * (row_affine.weight * rstd))


@triton.jit
def column_gradients_kernel(
    norm: Operands,
    grads: Grads,
    saved: tl.tuple,
    given: tl.tuple,  # the two sums of each row, if a tile does not hold whole rows
    sums: tl.tuple,  # receives the chunk's dweight and dbias: a pair of matrices [N, chunks]
    view: View,
    FORWARD: tl.constexpr,
    DERIVATIVE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """All the gradients in one pass. A program holds some columns, and takes every nth tile of rows as its chunk."""
    chunk = tl.program_id(1)
    cols = tile_cols(0 if view.WHOLE else tl.program_id(0), view, BLOCK_N)
    affine = device.load_affine(norm, view, tile_rows(0, view, BLOCK_M), cols)
    dweight = tl.zeros((BLOCK_M, BLOCK_N), view.COMPUTE)
    dbias = tl.zeros_like(dweight)
    for tile in tl.range(chunk, tile_count(view.M, BLOCK_M), tl.num_programs(1), num_stages=view.STAGES):
        rows = tile_rows(tile, view, BLOCK_M)
        at = locate(view, rows, cols)
        mean, variance = device.load_pair(saved, view, rows)
        rstd = device.inverse_deviation(variance, norm)
        xhat, dz = recompute(mean, rstd, affine, norm, grads, view, at, rows, 0, FORWARD, DERIVATIVE)
        store(grads.dresidual, at, dz, grads.ACCUMULATE)
        if grads.dx is not None:
            g = dz * affine.weight
            if given is None:
                product, total = row_sum(g * xhat), row_sum(g)
            else:
                product, total = device.load_pair(given, view, rows)
            g -= xhat * (product / unhint(view.N))
            if norm.CENTER:
                g -= total / unhint(view.N)
            store_dx(grads, view, at, g * rstd)
        dweight += dz * xhat
        dbias += dz
    place = Place((cols, chunk), cols < unhint(view.N))
    store(sums[0], place, tl.sum(dweight, axis=0, keep_dims=True))
    store(sums[1], place, tl.sum(dbias, axis=0, keep_dims=True))


@triton.jit
def add_chunks_kernel(
    partials: tl.tuple,
    gradients: tl.tuple,
    totals: tl.tuple,
    view: View,
    ACCUMULATE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Sum a pair of matrices [M, chunks] into dweight and dbias, and into `totals`, which are not rounded."""
    rows = tile_rows(tl.program_id(0), view, BLOCK_M)
    at = locate(view, rows, tile_cols(0, view, BLOCK_N))
    for i in tl.static_range(2):
        if partials[i] is not None:
            total = row_sum(load(partials[i], at, view))
            store(gradients[i], locate(view, rows, tile_cols(0, view, 1)), total, ACCUMULATE)
            if totals is not None:
                store(totals[i], per_row(view, rows), total)


@triton.jit
def _add_given(given: tl.tuple, view: View, rows: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tuple:
    """Every program adds up all chunks' sums for its rows. They come from L2, and it spares a launch."""
    products = tl.zeros((rows.shape[0], BLOCK_N), view.COMPUTE)
    totals = tl.zeros_like(products)
    for step in tl.range(tl.cdiv(tl.num_programs(1), BLOCK_N), num_stages=1):
        chunks = tile_cols(step, view, BLOCK_N)
        at = Place((rows, chunks), (rows < unhint(view.M)) & (chunks < tl.num_programs(1)))
        products += load(given[0], at, view)
        totals += load(given[1], at, view)
    return row_sum(products), row_sum(totals)


@triton.jit
def store_dx(grads: Grads, view: View, at: Place, dx: tl.tensor) -> None:
    if grads.skip is not None:
        dx += load(grads.skip, at, view)
    store(grads.dx, at, dx, grads.ACCUMULATE)


@triton.jit
def recompute(
    mean: tl.tensor,
    rstd: tl.tensor,
    affine: ScaleShift,
    norm: Operands,
    grads: Grads,
    view: View,
    at: Place,
    rows: tl.tensor,
    step: tl.tensor,
    FORWARD: tl.constexpr,
    DERIVATIVE: tl.constexpr,
) -> tl.tuple:
    """(xhat, dz) of a tile, with zeros where no element exists."""
    x, dz = load(norm.x, at, view), load(grads.dy, at, view)
    xhat = tl.where(at.mask, (x - mean if norm.CENTER else x) * rstd, 0.0)
    if norm.mask is not None:
        dz = backpropagate(dz, device.load_mask(norm, view, rows, step, dz.shape[1]), norm.act, DERIVATIVE)
    elif FORWARD is not None:
        z = device.preactivation(xhat, affine, norm, view, at)
        kept = apply(FORWARD, z, norm.act) if norm.act.FROM_OUTPUT else z
        dz = tl.where(at.mask, backpropagate(dz, kept, norm.act, DERIVATIVE), 0.0)
    return xhat, dz
