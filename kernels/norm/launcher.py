"""Which of the norms' kernels run, and on which grid."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewise.kernels.activation import Activation
from tilewise.kernels.activation.device import bind
from tilewise.kernels.blocks.addressing import (
    Strided,
    cdiv,
    compute_dtype,
    hinted,
    opaque,
    power_of_two,
    scalar,
    strided,
)
from tilewise.kernels.blocks.bits import MASK_BITS, unpack_in_pytorch
from tilewise.kernels.blocks.broadcast import expanded
from tilewise.kernels.blocks.moments import Parts
from tilewise.kernels.blocks.rows import Matrix, RowTile, choose_chunks
from tilewise.kernels.norm.backward_kernels import (
    Flow,
    add_chunks_kernel,
    column_gradients_kernel,
    row_gradients_kernel,
)
from tilewise.kernels.norm.device import Operands
from tilewise.kernels.norm.forward_kernels import Running, merge_parts_kernel, moments_kernel, normalize_kernel
from tilewise.kernels.protocol.op import Tensors
from tilewise.kernels.runtime import Workspace, target_of

Pair = tuple[Strided | None, ...]

# BatchNorm gives smaller batches this one's tile, so that a short last batch compiles nothing. A lone image and a few
# channels keep their own.
_USUAL_BATCH, _MANY_CHANNELS = 32, 64
_LONG_ROW = 1024  # from here on, a loop over pieces of a row is as fast as a tile that holds it, if both read it once
_MOST_PARTS = 256  # that every program merges for itself. A launch that merges them once costs about as much


class Terms(NamedTuple):
    """activation((x - mean) / sqrt(variance + eps) * weight + bias + residual), for x as a matrix."""

    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    residual: Tensor | None
    mask: Tensor | None
    parameters: Sequence[Tensor]
    activation: Activation | None
    eps: float
    row_dims: Sequence[int]  # they tell apart the groups with a mean and a variance of their own
    per_row: bool  # weight and bias have one element a row. Otherwise they have one a column
    centers: bool


class Sweep:
    """`terms` and `others` of x's shape as kernel arguments, with each row cut into enough chunks to fill the card."""

    def __init__(
        self,
        terms: Terms,
        others: Tensors,
        compute: torch.dtype,
        workspace: Workspace,
        loops: bool = False,
        **options: int,
    ) -> None:
        """`loops` says that a tile which holds a whole row would save no pass over it."""
        x, mask = terms.x, terms.mask
        self.shape, self.compute, self.workspace = x.shape, compute, workspace
        broadcast = [terms.residual, *([None, None] if terms.per_row else [terms.weight, terms.bias])]
        tensors = [x, *(expanded(tensor, x.shape) for tensor in (*broadcast, *terms.parameters)), *others]
        across = None if mask is None else packs_channels(mask, x)
        least = 1 if mask is None else MASK_BITS
        if terms.per_row and list(terms.row_dims) == [1] and x.shape[0] > 1 and x.shape[1] >= _MANY_CHANNELS:
            options["as_wide_as"] = usual = _USUAL_BATCH * math.prod(x.shape[2:])
            if loops and usual >= _LONG_ROW:  # then larger batches share the tile too
                options |= {"as_wide_as": 2**30, "piece": power_of_two(usual, most=4096)}
        self.matrix = matrix = Matrix(tensors, terms.row_dims, compute, across=across, least=least, **options)  # type: ignore[arg-type]
        source, added, scale, shift, *rest = matrix.operands
        if terms.per_row:
            scale, shift = strided(terms.weight), strided(terms.bias)
        parameters, self.others = rest[: len(terms.parameters)], rest[len(terms.parameters) :]
        self.functions = bind(terms.activation, next(t.dtype for t in others if t is not None), parameters)
        self.operands = Operands(
            x=source,
            weight=scale,
            bias=shift,
            residual=added,
            mask=strided(mask) if mask is None or across else _words(mask),
            eps=scalar(terms.eps, compute),
            act=self.functions.pop("act"),
            CENTER=tl.constexpr(terms.centers),
            PER_ROW=tl.constexpr(terms.per_row),
            PACK_ROWS=tl.constexpr(bool(across)),
        )
        self.target = target_of(x)
        self.chunks = choose_chunks(matrix.row_tiles, matrix.steps, matrix.tile.warps, self.target)
        self.steps = cdiv(matrix.steps, self.chunks)
        self.span = self.steps * matrix.tile.block_n  # columns in a chunk

    def walk(self, kernel: triton.JITFunction, *arguments: object, **named: object) -> None:
        """Run `kernel(operands, *arguments, steps, ...)`, with a program for each tile of rows and chunk."""
        grid = (self.matrix.row_tiles, self.chunks)
        self.matrix.launch(kernel, self.operands, *arguments, self.steps, grid=grid, **named)

    def scratch(self, shape: Sequence[int]) -> Tensor:
        return self.workspace.take(shape, self.compute)

    def partials(self, count: int, shape: Sequence[int], chunks: int) -> Tensor:
        """Scratch [count, *shape, chunks], in which each chunk's sums lie together."""
        return self.scratch((count, chunks, *shape)).movedim(1, -1)

    def moments(self, pivots: Tensor | None = None) -> Parts:
        """Of each chunk, about its row's pivot. `pivots`, [rows, chunks], receives those."""
        parts = Parts.empty(self.matrix.M, self.chunks, self.scratch, pivoted=True)
        self.walk(moments_kernel, parts, strided(pivots))
        return parts

    def fewer(self, parts: Parts) -> Parts:
        """`parts`, merged if they are too many."""
        if len(parts.counts_ptr) <= _MOST_PARTS:
            return parts
        matrix = self.matrix
        tiles = cdiv(len(parts.counts_ptr), matrix.tile.block_n)
        steps = cdiv(tiles, _MOST_PARTS // 4)
        merged = Parts.empty(matrix.M, cdiv(tiles, steps), self.scratch)
        matrix.launch(merge_parts_kernel, parts, merged, steps, grid=(matrix.row_tiles, cdiv(tiles, steps)))
        return merged

    def sum_rows(self, flow: Flow, statistics: Tensor, given: Pair | None, sums: Tensors, **flags: bool) -> None:
        flags = {"TRAINING": True, "ADD_SUMS": False} | flags
        self.walk(row_gradients_kernel, flow, pair(statistics), given, pair(sums), **flags, **self.functions)


def normalize(
    terms: Terms,
    y: Tensor,
    workspace: Workspace,
    *,
    given: Tensors | None = None,
    parts: Parts | None = None,
    saved: Tensor | None = None,
    running: Running | None = None,
    batches: tuple[Tensor, Tensor] | None = None,
) -> None:
    """With the (mean, variance) that are `given`, or else with x's own, whose `parts` may be known.

    `saved` receives them. `batches` are the old count of batches and the new one.
    """
    sweep = Sweep(terms, [y], compute_dtype(y.dtype), workspace, loops=parts is not None, alone=not terms.per_row)
    if parts is not None:
        parts = sweep.fewer(parts)
    elif given is None and sweep.chunks > 1:
        parts = sweep.moments()
    known, recorded = None if given is None else pair(given), None if saved is None else pair(saved)
    sweep.walk(normalize_kernel, *sweep.others, known, parts, recorded, running, batches, **sweep.functions)


def backward_sweep(
    terms: Terms, streams: Tensors, compute: torch.dtype, workspace: Workspace, accumulate: bool
) -> tuple[Sweep, Flow]:
    """For the `streams` dy, dx, dresidual and skip.

    Walking along the rows reads them twice even if a tile holds them, so smaller tiles serve. Walking down the columns
    holds the weight and both its sums: with an activation, 16 elements a thread pass 128 registers.
    """
    options = {"longest": 4096} if terms.per_row else {"per_thread": 16 if terms.activation is None else 8}
    sweep = Sweep(terms, streams, compute, workspace, loops=terms.per_row, **options)
    dy, dx, dresidual, skip = sweep.others
    return sweep, Flow(dy, dx, dresidual, skip, tl.constexpr(accumulate))


def along_rows(sweep: Sweep, flow: Flow, statistics: Tensor, grads: Tensors, training: bool) -> None:
    """BatchNorm's backward. `grads` are dweight and dbias."""
    accumulate, second_pass = flow.ACCUMULATE.value, training and flow.dx is not None
    sums = [None if grad is None else grad[:, None] for grad in grads]
    if sweep.chunks == 1 or not (second_pass or any(grad is not None for grad in grads)):
        sweep.sum_rows(flow, statistics, None, sums, TRAINING=training, ADD_SUMS=accumulate)
        return
    partials = list(sweep.partials(2, [sweep.matrix.M], sweep.chunks))
    sweep.sum_rows(flow._replace(dx=None) if second_pass else flow, statistics, None, partials, TRAINING=training)
    if second_pass:
        sweep.sum_rows(flow._replace(dresidual=None), statistics, pair(partials), sums, ADD_SUMS=accumulate)
    else:
        _add_chunks(partials, grads, None, accumulate, sweep.compute)


def down_columns(sweep: Sweep, flow: Flow, statistics: Tensor, grads: Tensors) -> None:
    """LayerNorm's and RMSNorm's backward. `grads` are dweight and dbias."""
    matrix, totals = sweep.matrix, None
    if matrix.steps > 1 and flow.dx is not None:
        sums = sweep.partials(2, [matrix.M], sweep.chunks)
        sweep.sum_rows(flow._replace(dx=None, dresidual=None), statistics, None, list(sums))
        totals = pair(sums[..., 0] if sweep.chunks == 1 else sweep.scratch((2, matrix.M)))
        if sweep.chunks > 1:
            _add_chunks(list(sums), [None, None], totals, False, sweep.compute)
    chunks = choose_chunks(matrix.steps, matrix.row_tiles, matrix.tile.warps, sweep.target)
    partials = [None if grad is None else sweep.partials(1, grad.shape, chunks)[0] for grad in grads]
    flat = pair([None if partial is None else partial.flatten(0, -2) for partial in partials])
    arguments = sweep.operands, flow, pair(statistics), totals, flat
    matrix.launch(column_gradients_kernel, *arguments, grid=(matrix.steps, chunks), **sweep.functions)
    if any(grad is not None for grad in grads):
        _add_chunks(partials, grads, None, flow.ACCUMULATE.value, sweep.compute)


def pair(tensors: Tensor | Tensors) -> Pair:
    return strided(tensors[0]), strided(tensors[1])


def packs_channels(mask: Tensor, x: Tensor) -> bool:
    """BatchNorm's mask is packed along memory: words [channels / 32, positions], or [channels, positions / 32]."""
    return mask.shape[0] != x.shape[1]


def _words(mask: Tensor) -> Strided:
    """The length of a channel's words follows the batch, and is not worth a kernel variant."""
    return Strided(mask, (opaque(mask.stride(0)), hinted(mask.stride(1))))


def positions(x: Tensor) -> int:
    return x.shape[0] * math.prod(x.shape[2:])


def unpack_mask(mask: Tensor, x: Tensor) -> Tensor:
    """BatchNorm's mask as booleans of x's shape."""
    if packs_channels(mask, x):
        flags = unpack_in_pytorch(mask.T, x.shape[1]).T
    else:
        flags = unpack_in_pytorch(mask, positions(x))
    return flags.unflatten(1, (x.shape[0], *x.shape[2:])).transpose(0, 1)


def _add_chunks(partials: Tensors, grads: Tensors, totals: Pair | None, accumulate: bool, compute: torch.dtype) -> None:
    """For `partials` [..., chunks], with a tile that holds all chunks."""
    shape = next(partial.shape for partial in partials if partial is not None)
    targets = [None if grad is None else grad[..., None].expand(shape) for grad in grads]
    block_n = power_of_two(shape[-1], 32)
    matrix = Matrix([*partials, *targets], range(len(shape) - 1), compute, tile=RowTile(4096 // block_n, block_n, 8, 1))
    products, sums, dweight, dbias = matrix.operands
    matrix.launch(add_chunks_kernel, (products, sums), (dweight, dbias), totals, ACCUMULATE=accumulate)
