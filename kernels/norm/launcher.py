"""The norms' tiles and grids, and the launches that several of them share. Every threshold here is unmeasured."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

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
from tilewise.kernels.norm import forward_kernels
from tilewise.kernels.norm.backward_kernels import Grads, add_chunks_kernel, row_gradients_kernel
from tilewise.kernels.norm.device import Operands
from tilewise.kernels.protocol.op import Tensors
from tilewise.kernels.runtime import Workspace, target_of

Pair = tuple[Strided | None, ...]

_USUAL_BATCH = 32  # images. BatchNorm gives smaller batches this one's tile, so a short last batch compiles nothing
_MANY_CHANNELS = 64  # with fewer channels, or with one image, BatchNorm keeps the tile that suits its own size
_LONG_ROW = 1024  # elements, from which a loop over a row's tiles is as fast as one tile that holds it
_LOOP_TILE = 4096  # elements in a tile, at most, of a kernel that loops along the rows in any case
_MOST_PARTS = 256  # partial moments of a row that every program merges itself. A launch for that costs about as much


class Terms(NamedTuple):
    """The terms of activation((x - mean) / sqrt(variance + eps) * weight + bias + residual), on the host."""

    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    residual: Tensor | None
    parameters: Sequence[Tensor]  # the activation's
    mask: Tensor | None  # the activation's
    activation: Activation | None
    eps: float
    row_dims: Sequence[int]  # the dimensions of x that number the matrix's rows
    per_row: bool  # weight and bias have one element a row. Otherwise they have one a column
    centers: bool  # the mean is subtracted


class Job:
    """`terms`, and `others` of x's shape, as kernel arguments. Each row is cut into enough chunks to fill the card."""

    def __init__(
        self, terms: Terms, others: Tensors, compute: torch.dtype, workspace: Workspace, loops: bool, **options: Any
    ) -> None:
        """`loops` says that a tile which holds a whole row would save no pass over it. `options` go to `Matrix`."""
        x, mask = terms.x, terms.mask
        self.shape, self.compute, self.workspace, self.target = x.shape, compute, workspace, target_of(x)
        broadcast = [terms.residual, *([None, None] if terms.per_row else [terms.weight, terms.bias])]
        tensors = [x, *(expanded(tensor, x.shape) for tensor in (*broadcast, *terms.parameters)), *others]
        packs_rows = mask is not None and _packs_channels(mask, x)
        if mask is not None:  # a tile must hold whole words of it
            options |= {"across": packs_rows, "least": MASK_BITS}
        if terms.per_row and list(terms.row_dims) == [1]:
            options |= _shared_by_batch_sizes(x, loops)
        self.matrix = matrix = Matrix(tensors, terms.row_dims, compute, **options)
        self.chunks = choose_chunks(matrix.row_tiles, matrix.steps, matrix.tile.warps, self.target)
        self.steps = cdiv(matrix.steps, self.chunks)  # tiles in a chunk

        source, residual, weight, bias, *rest = matrix.operands
        parameters, self.others = rest[: len(terms.parameters)], rest[len(terms.parameters) :]
        self.functions = bind(terms.activation, next(t.dtype for t in others if t is not None), parameters)
        self.operands = Operands(
            x=source,
            weight=strided(terms.weight) if terms.per_row else weight,
            bias=strided(terms.bias) if terms.per_row else bias,
            residual=residual,
            mask=strided(mask) if mask is None or packs_rows else _for_any_batch(mask),
            eps=scalar(terms.eps, compute),
            act=self.functions.pop("act"),
            CENTER=tl.constexpr(terms.centers),
            PER_ROW=tl.constexpr(terms.per_row),
            PACK_ROWS=tl.constexpr(packs_rows),
        )

    def launch(self, kernel: triton.JITFunction, *arguments: object, **named: object) -> None:
        """Run `kernel(operands, *arguments, steps, ...)`, with a program for each tile of rows and each chunk."""
        grid = (self.matrix.row_tiles, self.chunks)
        self.matrix.launch(kernel, self.operands, *arguments, self.steps, grid=grid, **named)

    def scratch(self, shape: Sequence[int]) -> Tensor:
        return self.workspace.take(shape, self.compute)

    def partials(self, count: int, shape: Sequence[int], chunks: int) -> Tensor:
        """Scratch [count, *shape, chunks], in which each chunk's sums lie together."""
        return self.scratch((count, chunks, *shape)).movedim(1, -1)

    def moments(self, pivots: Tensor | None = None) -> Parts:
        """Each chunk's moments about its row's first element. `pivots`, [rows, chunks], receives those elements."""
        parts = Parts.empty(self.matrix.M, self.chunks, self.scratch, pivoted=True)
        self.launch(forward_kernels.moments_kernel, parts, strided(pivots))
        return parts

    def merged(self, parts: Parts) -> Parts:
        """The same moments in a quarter of `_MOST_PARTS` parts, or fewer."""
        tiles = cdiv(len(parts.counts_ptr), self.matrix.tile.block_n)
        steps = cdiv(tiles, _MOST_PARTS // 4)
        merged = Parts.empty(self.matrix.M, cdiv(tiles, steps), self.scratch)
        grid = (self.matrix.row_tiles, cdiv(tiles, steps))
        self.matrix.launch(forward_kernels.merge_parts_kernel, parts, merged, steps, grid=grid)
        return merged

    def row_gradients(
        self, grads: Grads, statistics: Tensor, sums: Tensors, given: Pair | None = None, **flags: bool
    ) -> None:
        flags = {"TRAINING": True, "ADD_SUMS": False} | flags
        self.launch(row_gradients_kernel, grads, pair(statistics), given, pair(sums), **flags, **self.functions)

    def add_chunks(self, partials: Tensors, outs: Tensors, accumulate: bool, totals: Pair | None = None) -> None:
        """Sum a pair of `partials` [..., chunks] into `outs`, with a tile that holds all the chunks."""
        shape = next(partial.shape for partial in partials if partial is not None)
        targets = [None if out is None else out[..., None].expand(shape) for out in outs]
        block_n = power_of_two(shape[-1], 32)
        tile = RowTile(_LOOP_TILE // block_n, block_n, warps=8, stages=1)
        matrix = Matrix([*partials, *targets], range(len(shape) - 1), self.compute, tile=tile)
        products, sums, dweight, dbias = matrix.operands
        matrix.launch(add_chunks_kernel, (products, sums), (dweight, dbias), totals, ACCUMULATE=accumulate)


def normalize(
    terms: Terms,
    y: Tensor,
    workspace: Workspace,
    *,
    given: Tensors | None = None,
    parts: Parts | None = None,
    saved: Tensor | None = None,
    running: forward_kernels.Running | None = None,
    batches: tuple[Tensor, Tensor] | None = None,
) -> None:
    """Fill y, with the (mean, variance) that are `given`, or else with x's own, whose `parts` may be known.

    `saved` receives the two. `batches` are BatchNorm's old count of batches and its new one.
    """
    job = Job(terms, [y], compute_dtype(y.dtype), workspace, loops=parts is not None, alone=not terms.per_row)
    records = None if saved is None else pair(saved), running, batches
    if job.matrix.view.WHOLE and given is None and parts is None:
        job.matrix.launch(forward_kernels.normalize_kernel, job.operands, *job.others, *records, **job.functions)
        return
    if parts is not None and len(parts.counts_ptr) > _MOST_PARTS:
        parts = job.merged(parts)
    elif parts is None and given is None and job.chunks > 1:
        parts = job.moments()
    known = None if given is None else pair(given)
    job.launch(forward_kernels.normalize_chunks_kernel, *job.others, known, parts, *records, **job.functions)


def backward_job(terms: Terms, grads: Tensors, compute: torch.dtype, workspace: Workspace) -> Job:
    """For the `grads` dy, dx, dresidual and skip."""
    if terms.per_row:  # the rows are read twice even if a tile holds them, so a smaller tile serves
        return Job(terms, grads, compute, workspace, loops=True, longest=_LOOP_TILE)
    # A thread holds the weight and both its sums. With an activation too, 16 elements would pass 128 registers.
    return Job(terms, grads, compute, workspace, loops=False, per_thread=16 if terms.activation is None else 8)


def _shared_by_batch_sizes(x: Tensor, loops: bool) -> dict[str, int]:
    """Options that give BatchNorm one tile, and so one compiled kernel, for many batch sizes."""
    if x.shape[0] <= 1 or x.shape[1] < _MANY_CHANNELS:
        return {}
    usual = _USUAL_BATCH * math.prod(x.shape[2:])
    if loops and usual >= _LONG_ROW:  # then larger batches share the tile too
        return {"as_wide_as": 2**30, "piece": power_of_two(usual, most=_LOOP_TILE)}
    return {"as_wide_as": usual}


def pair(tensors: Tensor | Tensors) -> Pair:
    return strided(tensors[0]), strided(tensors[1])


def positions(x: Tensor) -> int:
    """How many elements a channel of x [batch, channels, ...] has."""
    return x.shape[0] * math.prod(x.shape[2:])


def unpack_mask(mask: Tensor, x: Tensor) -> Tensor:
    """BatchNorm's mask as booleans of x's shape."""
    if _packs_channels(mask, x):
        flags = unpack_in_pytorch(mask.T, x.shape[1]).T
    else:
        flags = unpack_in_pytorch(mask, positions(x))
    return flags.unflatten(1, (x.shape[0], *x.shape[2:])).transpose(0, 1)


def _packs_channels(mask: Tensor, x: Tensor) -> bool:
    """BatchNorm's mask is packed along memory: words [channels / 32, positions], or [channels, positions / 32]."""
    return mask.shape[0] != x.shape[1]


def _for_any_batch(mask: Tensor) -> Strided:
    """How many words a channel has depends on the batch size, which is not worth a kernel variant."""
    return Strided(mask, (opaque(mask.stride(0)), hinted(mask.stride(1))))
