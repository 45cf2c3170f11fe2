"""Running the sum: which dimensions are summed, the tile, and the second launch that adds its chunks."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from tilewise.kernels.arithmetic.kernels import encode
from tilewise.kernels.blocks.addressing import (
    Hinted,
    Layout,
    cdiv,
    collapse,
    compute_dtype,
    hinted,
    power_of_two,
    strided,
)
from tilewise.kernels.blocks.broadcast import expanded, result_order
from tilewise.kernels.runtime import Target, Variable, Workspace, launch, pinnable, pins, target_of
from tilewise.kernels.sum_to.kernels import sum_to_kernel


class SumTile(NamedTuple):
    summed: int  # elements a step, along each group of dimensions
    kept: int
    chunks: int  # programs that share one sum


pinnable("sum_to", **SumTile.__annotations__)


def choose_tile(summed: int, kept: int, sums_innermost: bool, elements: int, target: Target) -> SumTile:
    """A tile of `elements` that is long where memory is contiguous, and about eight programs an SM."""
    # 64 kept elements make a whole 128-byte line in the narrowest dtype. More would leave fewer programs.
    block_k = 1 if sums_innermost else power_of_two(kept, most=64)
    block_s = power_of_two(summed, most=elements // block_k)
    block_k = elements // block_s
    steps = cdiv(summed, block_s)
    if steps <= 4:  # a second launch, to add the chunks' sums, would cost more than it gains
        return SumTile(block_s, block_k, 1)
    chunks = cdiv(8 * target.sm_count, cdiv(kept, block_k))
    return SumTile(block_s, block_k, cdiv(steps, cdiv(steps, chunks)))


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
    counts = math.prod(summed.sizes), math.prod(kept.sizes)
    sums_innermost = bool(order) and order[-1] not in kept_dims
    # Four 16-byte loads in flight for each of 128 threads, between x and its factor.
    elements = (8192 if factor is None else 4096) // x.element_size()
    tile = choose_tile(*counts, sums_innermost, elements, target_of(x))._replace(**pins("sum_to"))
    chunks = tile.chunks if split else 1

    with workspace.frame():
        out_strides = kept.strides[-1] or ()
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
            (cdiv(counts[1], tile.kept), chunks),
            *operands,
            strided(side_factor, kept.strides[-2]),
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
            INDEX=tl.int64 if max(counts) >= 2**30 else tl.int32,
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
                scratch = workspace.take([like.shape[dim] for dim in order], like.dtype)
                scratch = scratch.permute([order.index(dim) for dim in range(like.dim())])
                whole[i] = scratch.zero_() if accumulate else scratch
        yield whole
        for grad, terms in zip(grads, whole, strict=True):
            if grad is not None and terms is not None and terms is not grad:
                sum_into(grad, terms, workspace, accumulate=accumulate)


def term_order(x: Tensor, factor: Tensor | None) -> list[int]:
    return result_order(x.shape, [x] if factor is None else [x, factor])


def _group(layout: Layout) -> tuple[Hinted, tuple[Hinted, ...]]:
    count = math.prod(layout.sizes)
    return hinted(count) if 0 < count < 2**31 else (count, tl.constexpr(1)), layout.inner_sizes
