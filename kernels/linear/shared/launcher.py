"""The backward pass of layers that share their input.

With their gradients side by side and their weights one below the other, they are one wide layer: dx is written once,
x is read once, and the zero rows are found once. Where those copies would move more than they save, the layers take
turns, and each adds to dx.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from tilewise.kernels.blocks.addressing import Strided, cdiv, compute_dtype, opaque, round_up, strided
from tilewise.kernels.blocks.copy import EpilogueBackward
from tilewise.kernels.blocks.epilogue import Epilogue
from tilewise.kernels.linear.backward import gradients
from tilewise.kernels.linear.operands import as_matrix, bounded
from tilewise.kernels.linear.shared.kernels import Copy, copy_each_kernel
from tilewise.kernels.runtime import Workspace, launch, target_of

_BLOCK_M, _BLOCK_N = 32, 128


class Part(NamedTuple):
    """One of the layers. A gradient that is not wanted is None."""

    dy: Tensor
    weight: Tensor
    dweight: Tensor | None
    dbias: Tensor | None


class Move(NamedTuple):
    source: Tensor
    target: Tensor | None
    sums: Tensor | None = None  # [chunks, columns]: receives the column sums of as many chunks of rows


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
    """In elements moved. A bias's sums read the gradient anyway. Each further turn reads x and dx, and writes dx."""
    copied = sum(4 * part.weight.numel() for part in parts)
    if copies_gradients:
        copied += sum(part.dy.numel() * (2 if part.dbias is None else 1) for part in parts)
    return all(part.weight.numel() for part in parts) and copied < 3 * (len(parts) - 1) * x.numel()


def _as_one_layer(
    parts: Sequence[Part], dys: Tensor | None, x: Tensor, to_dx: Epilogue | None, workspace: Workspace
) -> None:
    widths, features = [len(part.weight) for part in parts], x.shape[-1]
    spans = _spans(widths)
    sources = [as_matrix(part.dy, workspace)[:, : len(part.weight)] for part in parts]
    dz, targets = (dys, [None] * len(parts)) if dys is not None else side_by_side(sources, workspace)
    chunks = _chunks(sources[0], len(parts))
    partials = [
        None if part.dbias is None else workspace.take((chunks, len(part.dbias)), compute_dtype(x.dtype))
        for part in parts
    ]
    weight = None if to_dx is None else workspace.take((sum(widths), features), x.dtype)
    wants_dweight = any(part.dweight is not None for part in parts)
    dweight = workspace.take((sum(widths), features), x.dtype) if wants_dweight else None

    moves = list(map(Move, sources, targets, partials))
    if weight is not None:
        moves += map(Move, [part.weight for part in parts], [weight[span] for span in spans])
    copy_each(moves)
    gradients(EpilogueBackward(dz), x, weight, to_dx, dweight, workspace)
    moves = (
        [] if dweight is None else [Move(dweight[span], part.dweight) for span, part in zip(spans, parts, strict=True)]
    )
    for partial, part in zip(partials, parts, strict=True):
        if partial is not None and part.dbias is not None:
            moves.append(Move(partial, None, part.dbias[None]))
    copy_each(moves)


def copy_each(moves: Sequence[Move]) -> None:
    moves = [move for move in moves if move.target is not None or move.sums is not None]
    if not moves:
        return
    chunks = [_chunks(move.source, len(moves)) if move.sums is None else move.sums.shape[0] for move in moves]
    copies = tuple(
        Copy(bounded(move.source), _operand(move.target), _operand(move.sums), opaque(count))
        for move, count in zip(moves, chunks, strict=True)
    )
    grid = max(cdiv(move.source.shape[1], _BLOCK_N) for move in moves), max(chunks), len(moves)
    launch(copy_each_kernel, grid, copies, COUNT=len(copies), BLOCK_M=_BLOCK_M, BLOCK_N=_BLOCK_N, num_warps=8)


def _spans(widths: Sequence[int]) -> list[slice]:
    return [slice(end - width, end) for width, end in zip(widths, accumulate(widths), strict=True)]


def _operand(x: Tensor | None) -> Strided | None:
    return None if x is None else strided(x, x.stride())


def _chunks(x: Tensor, count: int) -> int:
    """Of the rows of one among `count` matrices, for about eight programs an SM in all."""
    programs = cdiv(8 * target_of(x).sm_count, count * cdiv(x.shape[1], _BLOCK_N))
    return min(programs, cdiv(x.shape[0], _BLOCK_M))
