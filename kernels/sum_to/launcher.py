"""Running the sum: which dimensions are summed, and the second launch that adds its chunks."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from torch import Tensor

from tilewise.kernels.arithmetic.kernels import encode
from tilewise.kernels.blocks.addressing import (
    Hinted,
    Layout,
    cdiv,
    collapse,
    compute_dtype,
    hinted,
    index_type,
    plain,
    strided,
)
from tilewise.kernels.blocks.broadcast import expanded, result_order, unpermuted
from tilewise.kernels.runtime import Variable, Workspace, launch, pins, target_of
from tilewise.kernels.sum_to.kernels import sum_to_kernel
from tilewise.kernels.sum_to.tiles import choose_tile


def sum_into(
    out: Tensor,
    x: Tensor,
    workspace: Workspace,
    *,
    factor: Tensor | None = None,
    scale: Variable | None = None,
    accumulate: bool = False,
    side: tuple[Tensor, Tensor] | None = None,
    split: bool = True,
) -> None:
    """out = scale * x * factor, summed over the dimensions along which `out` broadcasts to x.

    `side` is (side_factor, side_out), shaped as `out` and as x, and asks for side_out = x * side_factor from the
    same pass over x. `accumulate` adds to both results.
    """
    if out.numel() == 0:
        return
    side_factor, side_out = side or (None, None)
    terms = [expanded(tensor, x.shape) for tensor in (x, factor, side_out)]
    padded = out[(None,) * (x.dim() - out.dim())]
    side_factor = expanded(side_factor, padded.shape)
    order = [dim for dim in term_order(x, factor) if x.shape[dim] != 1]
    kept_dims = [dim for dim in order if padded.shape[dim] != 1]
    summed = collapse(terms, [dim for dim in order if dim not in kept_dims])
    kept = collapse([*terms, side_factor, padded], kept_dims)
    summed_count, kept_count = math.prod(summed.sizes), math.prod(kept.sizes)
    sums_innermost = bool(order) and order[-1] not in kept_dims
    # Four 16-byte loads in flight for each of 128 threads, between x and its factor.
    elements = (8192 if factor is None else 4096) // x.element_size()
    tile = choose_tile(summed_count, kept_count, sums_innermost, elements, target_of(x))._replace(**pins("sum_to"))
    chunks = tile.chunks if split else 1

    with workspace.frame():
        *_, side_factor_strides, out_strides = kept.strides
        assert out_strides is not None
        if chunks == 1:
            destination = strided(out, (0, *out_strides))
        else:
            partials = workspace.take((chunks, *kept.sizes), compute_dtype(x.dtype))
            destination = strided(partials)
        operands = [
            strided(tensor, (*(first or ()), *(second or ())))
            for tensor, first, second in zip(terms, summed.strides, kept.strides, strict=False)
        ]
        launch(
            sum_to_kernel,
            (cdiv(kept_count, tile.kept), chunks),
            *operands,
            strided(side_factor, side_factor_strides),
            destination,
            _group(summed),
            _group(kept),
            0 if scale is None else scale.map(partial(encode, dtype=x.dtype)),
            SCALED=scale is not None,
            ADD_TO_OUT=accumulate and chunks == 1,
            ADD_TO_SIDE=accumulate and side is not None,
            AXIS=int(sums_innermost),
            BLOCK_S=tile.summed,
            BLOCK_K=tile.kept,
            INDEX=index_type(summed_count, kept_count),
        )
        if chunks > 1:
            sum_into(out.as_strided(kept.sizes, out_strides), partials, workspace, accumulate=accumulate, split=False)


@contextmanager
def summed_into(
    grads: Sequence[Tensor | None], like: Tensor, workspace: Workspace, accumulate: bool = False
) -> Iterator[list[Tensor | None]]:
    """For a kernel that writes gradients of `like`'s shape: `grads`, or scratch that is then summed into them."""
    whole = list(grads)
    with workspace.frame():
        for i, grad in enumerate(grads):
            if grad is not None and grad.shape != like.shape:
                order = term_order(like, None)
                scratch = unpermuted(workspace.take([like.shape[dim] for dim in order], like.dtype), order)
                whole[i] = scratch.zero_() if accumulate else scratch
        yield whole
        for grad, terms in zip(grads, whole, strict=True):
            if grad is not None and terms is not None and terms is not grad:
                sum_into(grad, terms, workspace, accumulate=accumulate)


def term_order(x: Tensor, factor: Tensor | None) -> list[int]:
    return result_order(x.shape, [x] if factor is None else [x, factor])


def _group(layout: Layout) -> tuple[Hinted, tuple[Hinted, ...]]:
    count = math.prod(layout.sizes)
    return hinted(count) if count else plain(count), layout.inner_sizes
