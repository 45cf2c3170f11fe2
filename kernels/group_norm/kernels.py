"""What GroupNorm adds to BatchNorm's kernels.

Those see each channel of each image as a row, which suits both memory formats, and walk it in chunks. The kernels
here merge the chunks of a group's channels, and hand the outcome back to each channel. In their matrix a row is a
group, and a column is (channel, chunk).
"""

import triton
import triton.language as tl

from tilewise.kernels.blocks.addressing import Place, Strided, unhint
from tilewise.kernels.blocks.rows import View, load, locate, row_sum, store, tile_cols, tile_count, tile_rows
from tilewise.kernels.norm.backward_kernels import Grads, recompute, store_dx
from tilewise.kernels.norm.device import Operands, chunk_steps, inverse_deviation, load_affine, load_pair


@triton.jit(do_not_specialize=["length", "span", "chunks"])
def group_statistics_kernel(
    means: Strided,
    squares: Strided,
    pivots: Strided,
    weight: Strided,
    bias: Strided,
    statistics: tl.tuple,  # receives each channel's mean, variance, weight and bias
    length: tl.tensor,  # elements in a channel
    span: tl.tensor,  # elements in a chunk
    chunks: int,
    view: View,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Each group's mean and variance, from the moments of its chunks."""
    rows = tile_rows(tl.program_id(0), view, BLOCK_M)
    steps, count = tile_count(view.N, BLOCK_N), (unhint(view.N) // chunks).to(view.COMPUTE) * length
    # Everything is taken about the first channel's pivot, so a large mean cancels nothing.
    pivot = load(pivots, locate(view, rows, tile_cols(0, view, 1)), view)
    mean = tl.zeros((BLOCK_M, 1), view.COMPUTE)
    for step in range(steps):
        at, counts, part = _part(means, pivots, pivot, rows, tile_cols(step, view, BLOCK_N), length, span, chunks, view)
        mean += row_sum(counts * part) / count
    variance = tl.zeros_like(mean)
    for step in range(steps):
        at, counts, part = _part(means, pivots, pivot, rows, tile_cols(step, view, BLOCK_N), length, span, chunks, view)
        variance += row_sum(load(squares, at, view) + counts * (part - mean) * (part - mean)) / count
    for step in range(steps):
        first = _first_chunks(view, rows, tile_cols(step, view, BLOCK_N), chunks)
        store(statistics[0], first, mean + pivot)
        store(statistics[1], first, variance)
        store(statistics[2], first, 1.0 if weight is None else load(weight, first, view))
        store(statistics[3], first, 0.0 if bias is None else load(bias, first, view))


@triton.jit(do_not_specialize=["length", "chunks"])
def group_sums_kernel(
    sums: tl.tuple,  # of dz * xhat, and of dz
    weight: Strided,
    means: tl.tuple,  # receives for each channel its group's means of those two times the weight
    length: tl.tensor,
    chunks: int,
    view: View,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    rows = tile_rows(tl.program_id(0), view, BLOCK_M)
    steps, count = tile_count(view.N, BLOCK_N), (unhint(view.N) // chunks).to(view.COMPUTE) * length
    for i in tl.static_range(2):
        total = tl.zeros((BLOCK_M, 1), view.COMPUTE)
        for step in range(steps):
            at = locate(view, rows, tile_cols(step, view, BLOCK_N))
            total += row_sum(load(sums[i], at, view) * load(weight, at, view))
        for step in range(steps):
            store(means[i], _first_chunks(view, rows, tile_cols(step, view, BLOCK_N), chunks), total / count)


@triton.jit(do_not_specialize=["steps"])
def group_gradient_kernel(
    norm: Operands,
    grads: Grads,
    saved: tl.tuple,
    means: tl.tuple,
    steps: int,
    view: View,
    FORWARD: tl.constexpr,
    DERIVATIVE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Write dx, given the `means` from `group_sums_kernel`. Here a row is a channel of an image again."""
    rows = tile_rows(tl.program_id(0), view, BLOCK_M)
    first, count = chunk_steps(view, steps, BLOCK_N)
    mean, variance = load_pair(saved, view, rows)
    rstd = inverse_deviation(variance, norm)
    affine = load_affine(norm, view, rows, tile_cols(0, view, BLOCK_N))
    slope, offset = load_pair(means, view, rows)
    for done in tl.range(count, num_stages=view.STAGES):
        step = first + count - 1 - done  # what was read last is still in the cache
        at = locate(view, rows, tile_cols(step, view, BLOCK_N))
        xhat, dz = recompute(mean, rstd, affine, norm, grads, view, at, rows, step, FORWARD, DERIVATIVE)
        store_dx(grads, view, at, (dz * affine.weight - offset - xhat * slope) * rstd)


@triton.jit
def _part(
    means: Strided,
    pivots: Strided,
    pivot: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    length: tl.tensor,
    span: tl.tensor,
    chunks: tl.tensor,
    view: View,
) -> tl.tuple:
    """For these chunks: their place, their counts of elements, and their means less `pivot`."""
    at = locate(view, rows, cols)
    counts = tl.where(at.mask, tl.minimum(length - (cols % chunks).to(tl.int64) * span, span), 0).to(view.COMPUTE)
    return at, counts, tl.where(at.mask, load(pivots, at, view) - pivot + load(means, at, view), 0.0)


@triton.jit
def _first_chunks(view: View, rows: tl.tensor, cols: tl.tensor, chunks: tl.tensor) -> Place:
    """A place that holds each channel once."""
    coords, mask = locate(view, rows, cols)
    return Place(coords, mask & (cols % chunks == 0))
