"""Cross-entropy: one read of the logits forward, and one read and one write backward.

Class indices, probabilities, class weights and label smoothing all come to one form, for some a >= 0:

    loss = sum(a * -log_softmax(x))        dx = sum(a) * softmax(x) - a

`a` has a part at the row's label, and a part spread over all classes. A z-loss of z * logsumexp(x)^2 adds
2 * z * logsumexp(x) to the gradient's sum(a).

A program takes some rows of logits, and loops over their pieces as softmax does for long rows. The usual case has only
labels. Every other field of `Targets` and `Results` is then None or false, and its branches compile to nothing.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewise.kernels.activation import maths
from tilewise.kernels.blocks.addressing import Hinted, Place, Strided, pointers, unhint, unravel, unscalar
from tilewise.kernels.blocks.rows import View, load, locate, per_row, piece, piece_count, row_sum, store, tile_rows
from tilewise.kernels.softmax.long_rows import LOWEST, online_softmax, shift_for


class Targets(NamedTuple):
    labels: Strided | None  # a class index for each row
    probabilities: Strided | None  # or else a distribution for each row
    weight: Strided | None  # of each class
    sizes: tuple[Hinted, ...]  # for `unravel`, of the tensors that have one element a row
    order_ptr: tl.tensor | None  # where each row of the logits is in those tensors, if not in its own place
    first_class: int  # that of x's first column: backward may get a chunk of the classes
    classes: Hinted  # how many there are, in all chunks
    ignore_index: int
    smoothing: float
    z_loss: float | None
    scale: float | None  # the logits are scale * x, or cap * tanh(scale * x)
    cap: float | None
    SPREADS: tl.constexpr  # `a` has a part over all classes, from probabilities or smoothing
    PADDED: tl.constexpr  # x has columns beyond the last class, whose gradient is zero


class Results(NamedTuple):
    losses: Strided | None
    predicted: Strided | None  # each row's likeliest class
    entropies: Strided | None
    dx: Strided | None  # the gradient of the losses' sum, for which each row is read again, from cache


@triton.jit
def cross_entropy_kernel(
    x: Strided,
    targets: Targets,
    results: Results,
    partials_ptr: tl.tensor,  # [programs, 2]: the sums of the losses and of the rows' weights
    saved: tl.tuple,  # for each row: the maximum, log(sum(exp(x - maximum))) and sum(a)
    view: View,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    rows = tile_rows(tl.program_id(0), view, BLOCK_M)
    label, active, row_weight = _label(targets, view, rows)
    tl.device_assert(
        ~active | (label >= 0), "cross_entropy(): a target is out of bounds: it is no class, nor ignore_index"
    )
    # Over the pieces so far: top = max(x), total = sum(exp(x - top)), mass = sum(a) and loss = sum(a * (top - x)), in
    # which nothing cancels. For the predictions, depth = sum(exp(x - top) * (top - x)), and `best` is the argmax.
    top = tl.full((BLOCK_M, 1), LOWEST, view.COMPUTE)
    total, mass, loss, depth = tl.zeros_like(top), tl.zeros_like(top), tl.zeros_like(top), tl.zeros_like(top)
    last = unhint(targets.classes) - 1
    best = tl.zeros_like(rows) + last
    any_active = 1 if view.WHOLE else tl.max(active.to(tl.int32))  # 0 skips the loop over a long row that is ignored
    for edges in tl.static_range(1 + view.RAGGED):
        for step in tl.range(piece_count(view, edges, BLOCK_N) * any_active, num_stages=view.STAGES):
            place, cols = piece(view, rows, step, edges, BLOCK_N)
            at, logits, _ = _logits(x, targets, view, Place(place.coords, place.mask & active), cols)
            old_top, old_total = top, total
            top, total = online_softmax(top, total, logits)
            rise, gaps = shift_for(top) - shift_for(old_top), shift_for(top) - logits
            if targets.SPREADS:
                a = _spread(targets, view, at, cols)
                loss += mass * rise + row_sum(tl.where(at.mask, a * gaps, 0.0))
                mass += row_sum(a)
            if results.predicted is not None:
                first = tl.min(tl.where(logits == top, cols, last), axis=1, keep_dims=True)
                best = tl.minimum(tl.where(top > old_top, last, best), first)
                depth = (depth + old_total * rise) * tl.exp(old_top - shift_for(top))
                depth += row_sum(tl.where(logits == LOWEST, 0.0, gaps * tl.exp(-gaps)))
    if targets.labels is not None:  # the part of `a` at the label
        is_class = active & (label >= 0)
        logit = _logits(x, targets, view, Place(locate(view, rows, label).coords, is_class), label)[1]
        share = row_weight * (1 - unscalar(targets.smoothing, view.COMPUTE))
        loss += share * (shift_for(top) - tl.where(is_class, logit, 0.0))
        mass += share
    log_total = tl.log(total)
    loss += mass * log_total
    if targets.z_loss is not None:
        penalty = unscalar(targets.z_loss, view.COMPUTE) * row_weight * (top + log_total)
        loss += penalty * (top + log_total)
        mass += 2 * penalty
    loss, statistics = tl.where(active, loss, 0.0), (top, log_total, mass)

    origin = Place(_origin(targets, view, rows), rows < unhint(view.M))
    store(results.losses, origin, loss)
    store(results.predicted, origin, tl.where(active, best, -1))
    store(results.entropies, origin, tl.where(active, log_total + depth / total, 0.0))
    if partials_ptr is not None:
        tl.store(partials_ptr + 2 * tl.program_id(0).to(tl.int64), tl.sum(loss))
        tl.store(partials_ptr + 2 * tl.program_id(0).to(tl.int64) + 1, tl.sum(row_weight))
    if saved is not None:
        for i in tl.static_range(3):
            store(saved[i], per_row(view, rows), statistics[i])
    if results.dx is not None:
        tl.debug_barrier()  # dx may be x, from which every warp has read the label's logit
        _differentiate(x, targets, view, rows, statistics, 1.0, results.dx, None, False, False, BLOCK_N)


@triton.jit(do_not_specialize=["count"])
def total_loss_kernel(
    partials_ptr: tl.tensor,
    count: tl.tensor,
    loss_ptr: tl.tensor,
    divisor_ptr: tl.tensor,
    MEAN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program adds the partial sums, in a fixed order."""
    sums = tl.zeros((BLOCK, 2), partials_ptr.dtype.element_ty)
    for first in range(0, count, BLOCK):
        index = (first + tl.arange(0, BLOCK)).to(tl.int64)[:, None]
        sums += tl.load(partials_ptr + 2 * index + tl.arange(0, 2)[None, :], mask=index < count, other=0.0)
    loss, divisor = tl.split(tl.sum(sums, axis=0))
    tl.store(loss_ptr, loss / divisor if MEAN else loss)
    if divisor_ptr is not None:
        tl.store(divisor_ptr, divisor)


@triton.jit
def cross_entropy_backward_kernel(
    x: Strided,
    targets: Targets,
    dloss: Strided,
    divisor_ptr: tl.tensor,
    saved: tl.tuple,
    dx: Strided,
    dprobabilities: Strided,
    view: View,
    ACCUMULATE: tl.constexpr,
    CLEARED: tl.constexpr,  # the ignored rows of dx hold their zeros already
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    rows = tile_rows(tl.program_id(0), view, BLOCK_M)
    at = per_row(view, rows)
    statistics = (load(saved[0], at, view), load(saved[1], at, view), load(saved[2], at, view))
    dy = load(dloss, Place(_origin(targets, view, rows), rows < unhint(view.M)), view)
    if divisor_ptr is not None:
        dy /= tl.load(divisor_ptr)
    _differentiate(x, targets, view, rows, statistics, dy, dx, dprobabilities, ACCUMULATE, CLEARED, BLOCK_N)


@triton.jit
def _differentiate(
    x: Strided,
    targets: Targets,
    view: View,
    rows: tl.tensor,
    statistics: tl.tuple,
    dy: tl.tensor,
    dx: Strided,
    dprobabilities: Strided,
    ACCUMULATE: tl.constexpr,
    CLEARED: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Write dx = dy * (sum(a) * softmax(x) - a), and the probabilities' gradient."""
    FAST: tl.constexpr = x.ptr.dtype.element_ty.primitive_bitwidth == 16
    label, active, row_weight = _label(targets, view, rows)
    top, log_total, mass = statistics
    unsmoothed = 1 - unscalar(targets.smoothing, view.COMPUTE)
    any_active = tl.max(active.to(tl.int32)) if CLEARED else 1
    for edges in tl.static_range(1 + view.RAGGED):
        for step in tl.range(piece_count(view, edges, BLOCK_N) * any_active, num_stages=view.STAGES):
            place, cols = piece(view, rows, step, edges, BLOCK_N)
            at, logits, slope = _logits(x, targets, view, Place(place.coords, place.mask & active), cols)
            log_p = logits - top - log_total
            grad = mass * maths.exp(log_p, FAST)
            if targets.labels is not None:
                grad -= tl.where(cols == label - targets.first_class, row_weight * unsmoothed, 0.0)
            if targets.SPREADS:
                grad -= _spread(targets, view, at, cols)
            store(dx, place, tl.where(at.mask if targets.PADDED else active, grad * (slope * dy), 0.0), ACCUMULATE)
            if dprobabilities is not None:
                grad = _weighted(-log_p * (unsmoothed * dy), targets, view, targets.first_class + cols)
                store(dprobabilities, place, grad, ACCUMULATE)


@triton.jit
def _logits(x: Strided, targets: Targets, view: View, at: Place, cols: tl.tensor) -> tl.tuple:
    """(`at` without the padding, the logits there and -inf elsewhere, their derivative by x)."""
    logits, slope, mask = load(x, at, view, LOWEST), 1.0, at.mask
    if targets.scale is not None:
        slope = unscalar(targets.scale, view.COMPUTE)
        logits *= slope
    if targets.cap is not None:
        cap = unscalar(targets.cap, view.COMPUTE)
        tanh = maths.tanh(logits, x.ptr.dtype.element_ty.primitive_bitwidth == 16)
        logits, slope = cap * tanh, (cap * slope) * (1 - tanh * tanh)
    if targets.PADDED:
        mask &= cols < unhint(targets.classes)
    if targets.PADDED or targets.scale is not None:
        logits = tl.where(mask, logits, LOWEST)
    return Place(at.coords, mask), logits, slope


@triton.jit
def _origin(targets: Targets, view: View, rows: tl.tensor) -> tl.tuple:
    """The rows' coordinates among the labels and the losses."""
    if targets.order_ptr is not None:
        rows = tl.load(targets.order_ptr + rows, mask=rows < unhint(view.M), other=0)
    return unravel(rows, targets.sizes)


@triton.jit
def _label(targets: Targets, view: View, rows: tl.tensor) -> tl.tuple:
    """Each row's (label, whether it is not ignored, weight). A label out of range becomes -1, and weighs NaN."""
    active = rows < unhint(view.M)
    if targets.labels is None:
        return rows, active, active.to(view.COMPUTE)
    else:
        label = tl.load(pointers(targets.labels, _origin(targets, view, rows)), mask=active, other=0).to(tl.int64)
        active &= label != targets.ignore_index
        label = tl.where((label >= 0) & (label < unhint(targets.classes)), label, -1).to(view.INDEX)
        weight = _weighted(tl.full(rows.shape, 1.0, view.COMPUTE), targets, view, label)
        return label, active, tl.where(active, tl.where(label < 0, float("nan"), weight), 0.0)


@triton.jit
def _spread(targets: Targets, view: View, at: Place, cols: tl.tensor) -> tl.tensor:
    """The part of `a` that is spread over all classes."""
    smoothing = unscalar(targets.smoothing, view.COMPUTE)
    a = tl.where(at.mask, smoothing / unhint(targets.classes), 0.0)
    if targets.probabilities is not None:
        a += (1 - smoothing) * load(targets.probabilities, at, view)
    return _weighted(a, targets, view, targets.first_class + cols)


@triton.jit
def _weighted(value: tl.tensor, targets: Targets, view: View, classes: tl.tensor) -> tl.tensor:
    if targets.weight is not None:
        value *= load(targets.weight, ((classes,), (classes >= 0) & (classes < unhint(targets.classes))), view)
    return value
