"""Cross-entropy: one read of the logits forward, and one read and one write backward.

Class indices, probabilities, class weights and label smoothing all come to one form, for some a >= 0:

    loss = sum(a * -log_softmax(x))        dx = sum(a) * softmax(x) - a

`a` has a part at the row's label, and a part spread over all classes.

The logits may come a chunk of classes at a time. Each launch then hands its running sums to the next.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewise.kernels.activation import maths
from tilewise.kernels.blocks.addressing import Hinted, Strided, pointers, unhint, unravel, unscalar
from tilewise.kernels.blocks.rows import View, load, locate, per_row, piece, piece_count, row_sum, store, tile_rows
from tilewise.kernels.softmax.kernels import LOWEST, online_softmax, shift_for


class Targets(NamedTuple):
    labels: Strided | None  # one a row; or None, and then there are
    probabilities: Strided | None
    weight: Strided | None
    sizes: tuple[Hinted, ...]  # for `unravel`, of the tensors that have one element a row
    order_ptr: tl.tensor | None  # where each row of the logits is in those tensors, if not in its own place
    first_class: int  # that of the logits' first column
    classes: Hinted  # in all
    ignore_index: int
    smoothing: float
    SPREADS: tl.constexpr  # there are probabilities or smoothing


@triton.jit
def cross_entropy_kernel(
    x: Strided,
    targets: Targets,
    losses: Strided,
    partials_ptr: tl.tensor,  # [programs, 2]: the sums of the losses and of the rows' weights
    saved: tl.tuple,  # for each row: the maximum, log(sum(exp(x - maximum))) and sum(a)
    earlier: tl.tuple,  # for each row: the running sums that the chunk before left
    later: tl.tuple,  # receives them, if another chunk follows. Nothing else is written then
    view: View,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    rows = tile_rows(tl.program_id(0), view, BLOCK_M)
    label, counts, row_weight = _label(targets, view, rows)
    tl.device_assert(
        ~counts | (label >= 0), "cross_entropy(): a target is out of bounds: it is no class, nor ignore_index"
    )
    top = tl.full((BLOCK_M, 1), LOWEST, view.COMPUTE)
    total, mass, loss = tl.zeros_like(top), tl.zeros_like(top), tl.zeros_like(top)
    if earlier is not None:
        top, total = load(earlier[0], per_row(view, rows), view), load(earlier[1], per_row(view, rows), view)
        mass, loss = load(earlier[2], per_row(view, rows), view), load(earlier[3], per_row(view, rows), view)
    any_counts = 1 if view.WHOLE else tl.max(counts.to(tl.int32))  # a long ignored row costs no arithmetic either
    for edges in tl.static_range(1 + view.RAGGED):
        for step in tl.range(piece_count(view, edges, BLOCK_N) * any_counts, num_stages=view.STAGES):
            place, cols = piece(view, rows, step, edges, BLOCK_N)
            at = place[0], place[1] & counts
            logits = load(x, at, view, LOWEST)
            old_shift = shift_for(top)
            top, total = online_softmax(top, total, logits)
            # `loss` is sum(a * (top - x)) so far, in which nothing cancels.
            if targets.SPREADS or earlier is not None:
                loss += mass * (shift_for(top) - old_shift)
            if targets.SPREADS:
                a = _spread(targets, view, at, cols)
                loss += row_sum(tl.where(at[1], a * (shift_for(top) - logits), 0.0))
                mass += row_sum(a)
    if targets.labels is not None:
        col = label - targets.first_class
        place = locate(view, rows, col)
        is_here = counts & place[1] & (col >= 0)
        share = tl.where(is_here | (label < 0), row_weight * (1 - unscalar(targets.smoothing, view.COMPUTE)), 0.0)
        loss += share * (shift_for(top) - load(x, (place[0], is_here), view))
        mass += share

    if later is not None:
        sums = (top, total, mass, loss)
        for i in tl.static_range(4):
            store(later[i], per_row(view, rows), sums[i])
    else:
        log_total = tl.log(total)
        loss = tl.where(counts, loss + mass * log_total, 0.0)
        store(losses, (_origin(targets, view, rows), rows < unhint(view.M)), loss)
        if partials_ptr is not None:
            tl.store(partials_ptr + 2 * tl.program_id(0).to(tl.int64), tl.sum(loss))
            tl.store(partials_ptr + 2 * tl.program_id(0).to(tl.int64) + 1, tl.sum(row_weight))
        if saved is not None:
            store(saved[0], per_row(view, rows), top)
            store(saved[1], per_row(view, rows), log_total)
            store(saved[2], per_row(view, rows), mass)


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
    label, counts, row_weight = _label(targets, view, rows)
    FAST: tl.constexpr = x.ptr.dtype.element_ty.primitive_bitwidth == 16
    kept = 1 - unscalar(targets.smoothing, view.COMPUTE)
    top, log_total = load(saved[0], per_row(view, rows), view), load(saved[1], per_row(view, rows), view)
    mass = load(saved[2], per_row(view, rows), view)
    scale = load(dloss, (_origin(targets, view, rows), counts), view)
    if divisor_ptr is not None:
        scale /= tl.load(divisor_ptr)
    any_counts = tl.max(counts.to(tl.int32)) if CLEARED else 1
    for edges in tl.static_range(1 + view.RAGGED):
        for step in tl.range(piece_count(view, edges, BLOCK_N) * any_counts, num_stages=view.STAGES):
            place, cols = piece(view, rows, step, edges, BLOCK_N)
            at = place[0], place[1] & counts
            log_p = load(x, at, view) - top - log_total
            grad = mass * maths.exp(log_p, FAST)
            if targets.labels is not None:
                grad -= tl.where(cols == label - targets.first_class, row_weight * kept, 0.0)
            if targets.SPREADS:
                grad -= _spread(targets, view, at, cols)
            store(dx, place, tl.where(counts, grad * scale, 0.0), ACCUMULATE)
            if dprobabilities is not None:
                grad = _weighted(-log_p * (kept * scale), targets, view, targets.first_class + cols)
                store(dprobabilities, place, grad, ACCUMULATE)


@triton.jit
def _origin(targets: Targets, view: View, rows: tl.tensor) -> tl.tuple:
    """The rows' coordinates among the labels and the losses."""
    if targets.order_ptr is not None:
        rows = tl.load(targets.order_ptr + rows, mask=rows < unhint(view.M), other=0)
    return unravel(rows, targets.sizes)


@triton.jit
def _label(targets: Targets, view: View, rows: tl.tensor) -> tl.tuple:
    """Each row's label, whether it counts, and its weight. A label out of range becomes -1, and weighs NaN."""
    counts = rows < unhint(view.M)
    if targets.labels is None:
        return rows, counts, counts.to(view.COMPUTE)
    else:
        label = tl.load(pointers(targets.labels, _origin(targets, view, rows)), mask=counts, other=0).to(tl.int64)
        counts &= label != targets.ignore_index
        label = tl.where((label >= 0) & (label < unhint(targets.classes)), label, -1).to(view.INDEX)
        weight = _weighted(tl.full(rows.shape, 1.0, view.COMPUTE), targets, view, label)
        return label, counts, tl.where(counts, tl.where(label < 0, float("nan"), weight), 0.0)


@triton.jit
def _spread(targets: Targets, view: View, at: tl.tuple, cols: tl.tensor) -> tl.tensor:
    smoothing = unscalar(targets.smoothing, view.COMPUTE)
    a = tl.where(at[1], smoothing / unhint(targets.classes), 0.0)
    if targets.probabilities is not None:
        a += (1 - smoothing) * load(targets.probabilities, at, view)
    return _weighted(a, targets, view, targets.first_class + cols)


@triton.jit
def _weighted(value: tl.tensor, targets: Targets, view: View, classes: tl.tensor) -> tl.tensor:
    if targets.weight is not None:
        value *= load(targets.weight, ((classes,), (classes >= 0) & (classes < unhint(targets.classes))), view)
    return value
