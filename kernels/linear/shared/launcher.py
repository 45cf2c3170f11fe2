"""The backward pass of layers that share their input.

With their gradients side by side and their weights one below the other, they are one wide layer: dx is written once,
x is read once, and the zero rows are found once. Where those copies would move more than they save, the layers take
turns, and each adds to dx.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from tilewise.kernels.blocks.addressing import cdiv, round_up
from tilewise.kernels.blocks.copy import EpilogueBackward
from tilewise.kernels.blocks.epilogue import Epilogue
from tilewise.kernels.linear.backward import gradients
from tilewise.kernels.linear.operands import as_matrix, bounded
from tilewise.kernels.linear.shared.kernels import copy_each_kernel
from tilewise.kernels.runtime import Workspace, launch, target_of

_BLOCK_M, _BLOCK_N = 32, 128
_LAUNCHES = 2**23  # 16-bit elements that an H100 could move while a layer's four launches start and end. Unmeasured


class Part(NamedTuple):
    """One of the layers. A gradient that is not wanted is None."""

    dy: Tensor
    weight: Tensor
    dweight: Tensor | None
    dbias: Tensor | None


def side_by_side(like: Sequence[Tensor], workspace: Workspace) -> tuple[Tensor, Sequence[Tensor]]:
    """Scratch with aligned rows that holds tensors [*rows, columns] like these, and its view for each."""
    first, widths = like[0], [x.shape[-1] for x in like]
    pitch = round_up(sum(widths), 16 // first.element_size())
    whole = workspace.take((*first.shape[:-1], pitch), first.dtype)[..., : sum(widths)]
    return whole, [whole[..., span] for span in _spans(widths)]


def shared_gradients(
    parts: Sequence[Part], dys: Tensor | None, x: Tensor, dx: Tensor | None, skip: Tensor | None, workspace: Workspace
) -> None:
    """`dys` holds the parts' gradients, if they are side by side already. dx includes `skip`."""
    if _is_worth_joining(parts, x, copies_gradients=dys is None):
        _as_one_layer(parts, dys, x, None if dx is None else Epilogue(dx, residual=skip), workspace)
        return
    for dy, weight, dweight, dbias in parts:
        to_dx = None if dx is None else Epilogue(dx, residual=skip)
        gradients(EpilogueBackward(dy, dbias=dbias), x, weight, to_dx, dweight, workspace)
        skip = dx


def _is_worth_joining(parts: Sequence[Part], x: Tensor, copies_gradients: bool) -> bool:
    """In elements moved. Each further turn reads x and dx, writes dx, and has launches of its own."""
    copied = sum(4 * part.weight.numel() + (2 * part.dy.numel() if copies_gradients else 0) for part in parts)
    return all(part.weight.numel() for part in parts) and copied < (len(parts) - 1) * (3 * x.numel() + _LAUNCHES)


def _as_one_layer(
    parts: Sequence[Part], dys: Tensor | None, x: Tensor, to_dx: Epilogue | None, workspace: Workspace
) -> None:
    widths = [len(part.weight) for part in parts]
    spans, shape = _spans(widths), (sum(widths), x.shape[-1])
    weight = None if to_dx is None else workspace.take(shape, x.dtype)
    dweight = workspace.take(shape, x.dtype) if any(part.dweight is not None for part in parts) else None
    dbias = workspace.take(shape[:1], x.dtype) if any(part.dbias is not None for part in parts) else None

    before = [] if weight is None else [(part.weight, weight[span]) for part, span in zip(parts, spans, strict=True)]
    if dys is None:
        sources = [as_matrix(part.dy, workspace)[:, : len(part.weight)] for part in parts]
        dys, targets = side_by_side(sources, workspace)
        before += zip(sources, targets, strict=True)
    after = []
    for part, span in zip(parts, spans, strict=True):
        if dweight is not None and part.dweight is not None:
            after.append((dweight[span], part.dweight))
        if dbias is not None and part.dbias is not None:
            after.append((dbias[None, span], part.dbias[None]))

    _copy_each(before)
    gradients(EpilogueBackward(dys, dbias=dbias), x, weight, to_dx, dweight, workspace)
    _copy_each(after)


def _copy_each(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """From each first matrix to its second."""
    if pairs:
        copies = tuple((bounded(source), bounded(target)) for source, target in pairs)
        tiles = max(cdiv(source.shape[0], _BLOCK_M) * cdiv(source.shape[1], _BLOCK_N) for source, _ in pairs)
        grid = (min(tiles, 8 * target_of(pairs[0][0]).sm_count),)
        launch(copy_each_kernel, grid, copies, BLOCK_M=_BLOCK_M, BLOCK_N=_BLOCK_N, num_warps=8)


def _spans(widths: Sequence[int]) -> list[slice]:
    return [slice(end - width, end) for width, end in zip(widths, accumulate(widths), strict=True)]
