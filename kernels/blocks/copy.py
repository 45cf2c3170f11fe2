"""Copying a matrix between layouts. With an activation's derivative and column sums, that is the epilogue's backward.

So one pass over the incoming gradient gives the bias gradient, and leaves aligned rows for the products to read.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewise.kernels.activation import Activation
from tilewise.kernels.activation.device import Act, backpropagate, bind
from tilewise.kernels.blocks.addressing import (
    Hinted,
    Strided,
    batched,
    cdiv,
    compute_dtype,
    even_chunks,
    hinted,
    index_type,
    opaque,
    pointers,
    power_of_two,
    round_up,
    unhint,
    unravel,
    widen,
)
from tilewise.kernels.blocks.dropping import Dropping, DroppingArgument, drop_tile
from tilewise.kernels.blocks.epilogue import as_rows, load_saved
from tilewise.kernels.blocks.reduce import add_up
from tilewise.kernels.runtime import Target, Workspace, launch, target_of


class EpilogueBackward(NamedTuple):
    """Write dy * activation'(saved) to `dz` and `dresidual`, and its column sums to `dbias`; each is optional.

    Tensors are [*rows, columns] with any strides. `dz` may have more columns than `dy`, which get zeros.
    """

    dy: Tensor
    activation: Activation | None = None
    saved: Tensor | None = None
    dz: Tensor | None = None
    dresidual: Tensor | None = None
    dbias: Tensor | None = None
    accumulate: bool = False  # add to `dbias`
    dropping: Dropping | None = None  # the forward epilogue's, which comes after `dresidual`

    @property
    def changes_dy(self) -> bool:
        return self.activation is not None or self.dropping is not None

    @property
    def writes(self) -> bool:
        """Whether it has a matrix to write."""
        return self.dz is not None or self.dresidual is not None

    def arguments(self, along_rows: bool = False) -> dict[str, Any]:
        """The kernel arguments `epilogue`, `FORWARD` and `DERIVATIVE`. `along_rows` is as for `choose_tile`."""
        dy, dz = self.dy, self.dz
        M, N = math.prod(dy.shape[:-1]), dy.shape[-1]
        row_sizes, operands = as_rows([dy, self.saved, dz, self.dresidual])
        rows = opaque(M)
        if along_rows and M:  # wide loads then need a hint about their number
            rows = batched(M, math.prod(dy.shape[1:-1])) if row_sizes else hinted(M)
        sizes = row_sizes, rows, hinted(N), hinted(N if dz is None else dz.shape[-1])
        bound, dropping = bind(self.activation, dy.dtype), self.dropping and self.dropping.argument(dy)
        return {"epilogue": CopyArguments._make([*operands, *sizes, bound.pop("act"), dropping]), **bound}

    def run(self, workspace: Workspace) -> None:
        dy, dz, dbias = self.dy, self.dz, self.dbias
        if not self.writes and dbias is None:
            return
        M, N, width = math.prod(dy.shape[:-1]), dy.shape[-1], (dy if dz is None else dz).shape[-1]
        along_rows = any(x is not None and x.stride(-1) > 1 for x in (dy, dz))
        block_m, block_n, chunks = choose_tile(M, width, along_rows, target_of(dy))
        with workspace.frame():
            sums = dbias
            if dbias is not None and (chunks > 1 or self.accumulate or not dbias.is_contiguous()):
                sums = workspace.take((chunks, N), compute_dtype(dy.dtype))
            tile = {"BLOCK_M": block_m, "BLOCK_N": block_n, "INDEX": index_type(M, width), "num_warps": 8}
            launch(copy_kernel, (cdiv(width, block_n), chunks), **self.arguments(along_rows), sums_ptr=sums, **tile)
            if sums is not None and dbias is not None and sums is not dbias and N:
                add_up(sums, dbias[None], self.accumulate)


class CopyArguments(NamedTuple):
    dy: Strided
    saved: Strided | None
    dz: Strided | None
    dresidual: Strided | None
    row_sizes: tuple[Hinted, ...]
    M: Hinted
    N: Hinted
    width: Hinted  # of dz
    act: Act
    dropping: DroppingArgument | None


def copy_into(out: Tensor, x: Tensor) -> None:
    """Both are [*rows, columns] with any strides. `out` may have more columns, which get zeros."""
    EpilogueBackward(x, dz=out).run(Workspace())


def padded_like(x: Tensor, dtype: torch.dtype, workspace: Workspace) -> Tensor:
    """Scratch for x [*rows, columns], with the columns rounded up to whole 16 bytes."""
    return workspace.take((*x.shape[:-1], round_up(x.shape[-1], 16 // dtype.itemsize)), dtype)


def repack(x: Tensor, workspace: Workspace) -> Tensor:
    """A contiguous copy of x [*rows, columns] in scratch, padded with zeros as `padded_like` says."""
    copy = padded_like(x, x.dtype, workspace)
    copy_into(copy, x)
    return copy


def choose_tile(M: int, N: int, along_rows: bool, target: Target) -> tuple[int, int, int]:
    """(block_m, block_n, chunks of rows): 4096 elements a step, and about four programs an SM.

    With `along_rows`, the next element in memory belongs to the next row.
    """
    block_n = power_of_two(N, 16, 64 if along_rows else 128)
    block_m = 4096 // block_n
    steps = cdiv(M, block_m)
    if steps <= 4:  # a second launch, to add the chunks' sums, would cost more than it gains
        return block_m, block_n, 1
    chunks = cdiv(4 * target.sm_count, max(cdiv(N, block_n), 1))
    return block_m, block_n, even_chunks(steps, chunks)


@triton.jit
def copy_kernel(
    epilogue: CopyArguments,
    sums_ptr: tl.tensor,  # [chunks, N]
    FORWARD: tl.constexpr,
    DERIVATIVE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    first = tl.program_id(0).to(INDEX) * BLOCK_N
    cols = first + tl.arange(0, BLOCK_N)
    chunk = tl.program_id(1).to(INDEX)
    sums = widen(tl.zeros((BLOCK_M, BLOCK_N), epilogue.dy.ptr.dtype.element_ty))
    for step in range(chunk, tl.cdiv(tl.cast(unhint(epilogue.M), INDEX), BLOCK_M), tl.num_programs(1)):
        sums += copy_tile(epilogue, step * BLOCK_M + tl.arange(0, BLOCK_M), first, cols, DERIVATIVE)
    if sums_ptr is not None:
        tl.store(sums_ptr + chunk * unhint(epilogue.N) + cols, tl.sum(sums, axis=0), mask=cols < unhint(epilogue.N))


@triton.jit
def copy_tile(
    job: CopyArguments, rows: tl.tensor, first_col: tl.tensor, cols: tl.tensor, DERIVATIVE: tl.constexpr
) -> tl.tensor:
    """Store and return one tile of the gradient before the activation. It is zero outside the matrix."""
    row_coords = unravel(rows[:, None], job.row_sizes)
    coords = row_coords + (cols[None, :],)
    in_rows = (rows < unhint(job.M))[:, None]
    mask = in_rows & (cols < unhint(job.N))[None, :]
    grad = widen(tl.load(pointers(job.dy, coords), mask=mask, other=0.0))
    if job.act is not None:
        grad = backpropagate(grad, load_saved(job.saved, row_coords, cols, mask), job.act, DERIVATIVE)
        grad = tl.where(mask, grad, 0.0)
    if job.dresidual is not None:
        tl.store(pointers(job.dresidual, coords), grad, mask=mask)
    if job.dropping is not None:
        grad = drop_tile(grad, rows, first_col, job.dropping)
    if job.dz is not None:
        tl.store(pointers(job.dz, coords), grad, mask=in_rows & (cols < unhint(job.width))[None, :])
    return grad
