"""Which of the norms' kernels run, and on which grid."""

from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from tilewise.kernels.activation import Activation
from tilewise.kernels.activation.device import MASK_BITS, bind
from tilewise.kernels.blocks.addressing import Strided, cdiv, compute_dtype, power_of_two, scalar, strided
from tilewise.kernels.blocks.broadcast import expanded
from tilewise.kernels.blocks.rows import Matrix, RowTile
from tilewise.kernels.norm.backward_kernels import (
    Flow,
    add_chunks_kernel,
    column_gradients_kernel,
    row_gradients_kernel,
)
from tilewise.kernels.norm.device import Operands
from tilewise.kernels.norm.forward_kernels import Running, moments_kernel, normalize_kernel, statistics_kernel
from tilewise.kernels.norm.op import Norm, backward_results, forward_results, packs_channels
from tilewise.kernels.runtime import Target, Workspace, replayed, target_of

_MOST_CHUNKS = 512  # one tile of the merging kernels holds them all


def choose_chunks(tiles: int, steps: int, warps: int, target: Target) -> int:
    """Into how many chunks to cut each of `tiles` walks of `steps` steps, for the card to be full.

    One chunk spares the launches that merge them, so it wins if the walks are short or already many.
    """
    wanted = target.processors * 16 // warps  # as many warps as have room for 128 registers a thread
    if steps <= 4 or tiles >= wanted * 3 // 4:
        return 1
    return cdiv(steps, cdiv(steps, min(max(wanted // tiles, 2), _MOST_CHUNKS)))


@replayed
def forward(
    workspace: Workspace,
    norm: Norm,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: Activation | None,
    mean: Tensor | None,
    variance: Tensor | None,
    dtype: torch.dtype | None,
    save: bool,
    momentum: Tensor | float,
    new_mean: Tensor | None,
    new_variance: Tensor | None,
    out: Tensor | None,
    saved: Tensor | None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """y, and with `save` the statistics and perhaps a mask. The running `mean` and `variance` advance into `new_*`."""
    y, saved, mask = forward_results(
        norm, x, weight, bias, residual, activation, mean, variance, dtype, save, out, saved
    )
    if not x.numel():
        return y, saved, mask
    compute = compute_dtype(y.dtype)
    matrix, operands, (output,), functions = _describe(norm, x, weight, bias, residual, activation, mask, [y], compute)
    given = None if norm.training else _pair([mean, variance])
    running = None
    if new_mean is not None:
        rate = momentum if isinstance(momentum, Tensor) else scalar(momentum, compute)
        running = Running(
            _pair([mean, variance]), _pair([new_mean, new_variance]), rate, tl.constexpr(isinstance(rate, Tensor))
        )
    recorded = None if saved is None else _pair(saved)

    chunks = choose_chunks(matrix.row_tiles, matrix.steps, matrix.tile.warps, target_of(x))
    grid, steps = (matrix.row_tiles, chunks), cdiv(matrix.steps, chunks)
    if chunks > 1 and norm.training:
        partials = _partials((matrix.M,), chunks, compute, workspace, count=3)
        matrix.launch(moments_kernel, operands, tuple(map(strided, partials)), steps, grid=grid)
        given = recorded or _pair(workspace.take((2, matrix.M), compute))
        merging = _merging(list(partials), compute)
        arguments = (given, running, matrix.N, steps * matrix.tile.block_n)
        merging.launch(statistics_kernel, *merging.operands, *arguments)
        recorded = running = None
    matrix.launch(normalize_kernel, operands, output, given, recorded, running, steps, grid=grid, **functions)
    return y, saved, mask


@replayed
def backward(
    workspace: Workspace,
    norm: Norm,
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: Activation | None,
    saved: Tensor,
    mask: Tensor | None,
    wanted: tuple[bool, ...],
    accumulate: bool,
    *given: Tensor | None,
) -> tuple[Tensor | None, ...]:
    """The `wanted` ones of (dx, dweight, dbias, dresidual). With a `mask`, the residual is not needed."""
    grads = dx, dweight, dbias, dresidual = backward_results(norm, dy, x, weight, bias, residual, saved, wanted, *given)
    if not x.numel() or not any(wanted):
        for grad in (dweight, dbias):
            if grad is not None and not accumulate:
                grad.zero_()
        return grads
    if activation is None:
        bias = residual = None
    # Walking along the rows reads them twice even if a tile holds them, so smaller tiles serve. Walking down the
    # columns holds the weight and both its sums: with an activation, 16 elements a thread pass 128 registers.
    options = {"longest": 4096} if norm.per_channel else {"per_thread": 16 if activation is None else 8}
    matrix, operands, streams, functions = _describe(
        norm, x, weight, bias, residual, activation, mask, [dy, dx, dresidual], saved.dtype, **options
    )
    flow = Flow._make([*streams, tl.constexpr(accumulate)])
    arguments = (matrix, operands, flow, saved, [dweight, dbias], accumulate, functions, workspace)
    if norm.per_channel:
        _along_rows(*arguments, norm.training)
    else:
        _down_columns(*arguments, norm.shape)
    return grads


def _along_rows(
    matrix: Matrix,
    operands: Operands,
    flow: Flow,
    saved: Tensor,
    grads: list[Tensor | None],
    accumulate: bool,
    functions: dict[str, Any],
    workspace: Workspace,
    training: bool,
) -> None:
    """BatchNorm's backward."""
    chunks = choose_chunks(matrix.row_tiles, matrix.steps, matrix.tile.warps, target_of(saved))

    def walk(flow: Flow, given: Any, sums: Any, add: bool = False) -> None:
        arguments = (operands, flow, _pair(saved), given, _pair(sums), cdiv(matrix.steps, chunks))
        flags = {"TRAINING": training, "ADD_SUMS": add}
        matrix.launch(row_gradients_kernel, *arguments, grid=(matrix.row_tiles, chunks), **flags, **functions)

    second_pass = training and flow.dx is not None
    if chunks == 1 or not (second_pass or any(grad is not None for grad in grads)):
        walk(flow, None, [None if grad is None else grad[:, None] for grad in grads], accumulate)
        return
    partials = _partials((matrix.M,), chunks, saved.dtype, workspace)
    walk(flow._replace(dx=None) if second_pass else flow, None, partials)
    totals = _pair(workspace.take((2, matrix.M), saved.dtype)) if second_pass else None
    _add_chunks(list(partials), grads, totals, accumulate, saved.dtype)
    if second_pass:
        walk(flow._replace(dresidual=None), totals, [None, None])


def _down_columns(
    matrix: Matrix,
    operands: Operands,
    flow: Flow,
    saved: Tensor,
    grads: list[Tensor | None],
    accumulate: bool,
    functions: dict[str, Any],
    workspace: Workspace,
    shape: Sequence[int],
) -> None:
    """LayerNorm's and RMSNorm's backward."""
    totals = None
    if matrix.steps > 1 and flow.dx is not None:
        pieces = choose_chunks(matrix.row_tiles, matrix.steps, matrix.tile.warps, target_of(saved))
        sums = _partials((matrix.M,), pieces, saved.dtype, workspace)
        arguments = (operands, flow._replace(dx=None, dresidual=None), _pair(saved), None, _pair(sums))
        named = {"grid": (matrix.row_tiles, pieces), "TRAINING": True, "ADD_SUMS": False, **functions}
        matrix.launch(row_gradients_kernel, *arguments, cdiv(matrix.steps, pieces), **named)
        totals = _pair(sums[..., 0] if pieces == 1 else workspace.take((2, matrix.M), saved.dtype))
        if pieces > 1:
            _add_chunks(list(sums), [None, None], totals, False, saved.dtype)
    chunks = choose_chunks(matrix.steps, matrix.row_tiles, matrix.tile.warps, target_of(saved))
    partials = [
        None if grad is None else _partials(shape, chunks, saved.dtype, workspace, count=1)[0] for grad in grads
    ]
    flat = _pair([None if partial is None else partial.flatten(0, -2) for partial in partials])
    grid = (matrix.steps, chunks)
    matrix.launch(column_gradients_kernel, operands, flow, _pair(saved), totals, flat, grid=grid, **functions)
    if any(grad is not None for grad in grads):
        _add_chunks(partials, grads, None, accumulate, saved.dtype)


def _describe(
    norm: Norm,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: Activation | None,
    mask: Tensor | None,
    others: Sequence[Tensor | None],
    compute: torch.dtype,
    **options: Any,
) -> tuple[Matrix, Operands, list[Strided | None], dict[str, Any]]:
    """The matrix, and as kernel arguments the operands, `others` of x's shape, and the activation's functions."""
    broadcast = [residual, None, None] if norm.per_channel else [residual, weight, bias]
    tensors = [x, *(expanded(tensor, x.shape) for tensor in broadcast), *others]
    across = None if mask is None else packs_channels(mask, x)
    options["least"] = 1 if mask is None else MASK_BITS
    matrix = Matrix(tensors, norm.row_dims(x), compute, across=across, **options)
    source, added, scale, shift, *rest = matrix.operands
    if norm.per_channel:
        scale, shift = strided(weight), strided(bias)
    functions = bind(activation, next(t.dtype for t in others if t is not None))
    flags = map(tl.constexpr, (norm.op != "rms_norm", norm.per_channel, bool(across)))
    terms = (source, scale, shift, added, strided(mask), scalar(norm.eps, compute), functions.pop("act"))
    return matrix, Operands._make([*terms, *flags]), rest, functions


def _pair(tensors: Any) -> tuple[Strided | None, ...]:
    return strided(tensors[0]), strided(tensors[1])


def _partials(shape: Sequence[int], chunks: int, dtype: torch.dtype, workspace: Workspace, count: int = 2) -> Tensor:
    """Scratch [count, *shape, chunks], in which each chunk's sums lie together."""
    return workspace.take((count, chunks, *shape), dtype).movedim(1, -1)


def _merging(tensors: Sequence[Tensor | None], compute: torch.dtype) -> Matrix:
    """Tensors [..., chunks] with a tile that holds all chunks."""
    first = next(tensor for tensor in tensors if tensor is not None)
    block_n = power_of_two(first.shape[-1], 32)
    return Matrix(tensors, range(first.dim() - 1), compute, tile=RowTile(4096 // block_n, block_n, 8, 1))


def _add_chunks(
    partials: Sequence[Tensor | None], grads: list[Tensor | None], totals: Any, accumulate: bool, compute: torch.dtype
) -> None:
    shape = next(partial.shape for partial in partials if partial is not None)
    matrix = _merging(
        [*partials, *(None if grad is None else grad[..., None].expand(shape) for grad in grads)], compute
    )
    operands = tuple(matrix.operands)
    matrix.launch(add_chunks_kernel, operands[:2], operands[2:], totals, ACCUMULATE=accumulate)
