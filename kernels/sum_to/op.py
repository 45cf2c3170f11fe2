"""Summing over broadcast dimensions, in a fixed order: the gradient of a broadcast."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from tilewise.kernels import checks, reference
from tilewise.kernels.blocks.addressing import (
    Layout,
    cdiv,
    collapse,
    compute_dtype,
    hinted,
    power_of_two,
    scalar,
    strided,
)
from tilewise.kernels.blocks.broadcast import expanded, result_order
from tilewise.kernels.runtime import Target, Workspace, launch, pins, replayed, target_of, uses_kernels
from tilewise.kernels.sum_to.kernels import sum_to_kernel


def sum_to(
    input: Tensor,
    shape: Sequence[int],
    *,
    out: Tensor | None = None,
    accumulate: bool = False,
    workspace: Workspace | None = None,
) -> Tensor:
    """`input` summed over the dimensions along which `shape` broadcasts to it, as `Tensor.sum_to_size`.

    With `accumulate`, the sum is added to `out`.
    """
    checks.check_tensors("sum_to", input=input)
    checks.check_accumulate("sum_to", accumulate, out)
    checks.check_writable("sum_to", {"out": out}, {"input": input})
    if uses_kernels(input, out):
        total = forward(workspace, input, None, 1.0, tuple(shape), input.dtype, out, accumulate)
        checks.mark_written(out)
        return total
    check_summable(input, shape)
    with reference.as_launcher(input):
        total = input.sum_to_size(shape)
        return reference.deliver(total, checks.result_like("sum_to", "out", out, total, total.dtype), accumulate)


def check_summable(x: Tensor, shape: Sequence[int]) -> None:
    pairs = zip(reversed(shape), reversed(x.shape), strict=False)
    if len(shape) > x.dim() or any(size != 1 and size != whole for size, whole in pairs):
        raise RuntimeError(f"sum_to(): shape {tuple(shape)} does not broadcast to the input's, {tuple(x.shape)}")


def result(x: Tensor, factor: Tensor | None, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A new tensor for the sum, whose dimensions lie in the order of the terms'."""
    check_summable(x, shape)
    dropped = x.dim() - len(shape)
    order = [dim - dropped for dim in _order(x, factor) if dim >= dropped]
    return torch.empty_permuted(shape, order, dtype=dtype, device=x.device)


@replayed
def forward(
    workspace: Workspace,
    x: Tensor,
    factor: Tensor | None,
    scale: float,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    out: Tensor | None,
    accumulate: bool,
) -> Tensor:
    """scale * x * factor, summed to `shape`."""
    check_summable(x, shape)
    out = (
        result(x, factor, shape, dtype) if out is None else checks.result("sum_to", "out", out, shape, dtype, x.device)
    )
    sum_into(out, x, workspace, factor, scale, accumulate)
    return out


class SumTile(NamedTuple):
    summed: int  # elements a step, along each group of dimensions
    kept: int
    chunks: int  # programs that share one sum


def choose_tile(summed: int, kept: int, sums_innermost: bool, elements: int, target: Target) -> SumTile:
    """A tile of `elements` that is long where memory is contiguous, and about eight programs a processor."""
    # 64 kept elements make a whole 128-byte line in the narrowest dtype. More would leave fewer programs.
    block_k = 1 if sums_innermost else power_of_two(kept, most=64)
    block_s = power_of_two(summed, most=elements // block_k)
    block_k = elements // block_s
    steps = cdiv(summed, block_s)
    if steps <= 4:  # a second launch, to add the chunks' sums, would cost more than it gains
        return SumTile(block_s, block_k, 1)
    chunks = cdiv(8 * target.processors, cdiv(kept, block_k))
    return SumTile(block_s, block_k, cdiv(steps, cdiv(steps, chunks)))


def sum_into(
    out: Tensor,
    x: Tensor,
    workspace: Workspace,
    factor: Tensor | None = None,
    scale: float = 1.0,
    accumulate: bool = False,
    side: tuple[Tensor, Tensor] | None = None,
    split: bool = True,
) -> None:
    """For launchers: out = scale * x * factor, summed over the dimensions along which `out` broadcasts to x.

    `side` is (side_factor, side_out), shaped as `out` and as x, and asks for side_out = x * side_factor from the
    same pass over x. `accumulate` adds to both results.
    """
    if out.numel() == 0:
        return
    side_factor, side_out = side or (None, None)
    terms = [expanded(tensor, x.shape) for tensor in (x, factor, side_out)]
    padded = out[(None,) * (x.dim() - out.dim())]
    side_factor = expanded(side_factor, padded.shape)
    order = [dim for dim in _order(x, factor) if x.shape[dim] != 1]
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
        out_strides: Any = kept.strides[-1]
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
            scalar(scale, torch.float64),
            SCALED=scale != 1,
            ADD_TO_OUT=accumulate and chunks == 1,
            ADD_TO_SIDE=accumulate and side is not None,
            AXIS=int(sums_innermost),
            BLOCK_S=tile.summed,
            BLOCK_K=tile.kept,
            INDEX=tl.int64 if max(counts) >= 2**30 else tl.int32,
        )
        if chunks > 1:
            sum_into(out.as_strided(kept.sizes, out_strides), partials, workspace, accumulate=accumulate, split=False)


def _order(x: Tensor, factor: Tensor | None) -> list[int]:
    return result_order(x.shape, [x] if factor is None else [x, factor])


def _group(layout: Layout) -> tuple[Any, ...]:
    count = math.prod(layout.sizes)
    return hinted(count) if 0 < count < 2**31 else (count, tl.constexpr(1)), layout.inner_sizes
