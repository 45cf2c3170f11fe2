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

    def functions(self) -> dict[str, Any]:
        """The kernel arguments `act`, `dropping`, `FORWARD` and `DERIVATIVE`."""
        return {**bind(self.activation, self.dy.dtype), "dropping": self.dropping and self.dropping.argument(self.dy)}

    @property
    def writes(self) -> bool:
        """Whether it has a matrix to write."""
        return self.dz is not None or self.dresidual is not None

    def run(self, workspace: Workspace) -> None:
        dy, dz, dbias = self.dy, self.dz, self.dbias
        if not self.writes and dbias is None:
            return
        M, N = math.prod(dy.shape[:-1]), dy.shape[-1]
        width = N if dz is None else dz.shape[-1]
        along_rows = any(x is not None and x.stride(-1) > 1 for x in (dy, dz))
        block_m, block_n, chunks = choose_tile(M, width, along_rows, target_of(dy))
        row_sizes, operands = as_rows([dy, self.saved, dz, self.dresidual])
        with workspace.frame():
            sums = dbias
            if dbias is not None and (chunks > 1 or self.accumulate or not dbias.is_contiguous()):
                sums = workspace.take((chunks, N), compute_dtype(dy.dtype))
            rows = opaque(M)
            if along_rows and M:
                rows = batched(M, math.prod(dy.shape[1:-1])) if row_sizes else hinted(M)
            sizes = row_sizes, rows, hinted(N), hinted(width)
            tile = {"BLOCK_M": block_m, "BLOCK_N": block_n, "INDEX": index_type(M, width), "num_warps": 8}
            grid = (cdiv(width, block_n), chunks)
            launch(copy_kernel, grid, *operands, sums, *sizes, **self.functions(), **tile)
            if sums is not None and dbias is not None and sums is not dbias and N:
                add_up(sums, dbias[None], self.accumulate)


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
    """(block_m, block_n, chunks of rows): 4096 elements a step, and about four programs an SM."""
    block_n = power_of_two(N, 16, 64 if along_rows else 128)
    block_m = 4096 // block_n
    steps = cdiv(M, block_m)
    if steps <= 4:  # a second launch, to add the chunks' sums, would cost more than it gains
        return block_m, block_n, 1
    chunks = cdiv(4 * target.sm_count, max(cdiv(N, block_n), 1))
    return block_m, block_n, even_chunks(steps, chunks)


@triton.jit
def copy_kernel(
    dy: Strided,
    saved: Strided,
    dz: Strided,
    dresidual: Strided,
    sums_ptr: tl.tensor,  # [chunks, N]
    row_sizes: tl.tuple,
    M: tl.tuple,
    N: tl.tuple,
    width: tl.tuple,  # of dz
    act: Act,
    dropping: DroppingArgument,
    FORWARD: tl.constexpr,
    DERIVATIVE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    first = tl.program_id(0).to(INDEX) * BLOCK_N
    cols = first + tl.arange(0, BLOCK_N)
    chunk = tl.program_id(1).to(INDEX)
    sums = widen(tl.zeros((BLOCK_M, BLOCK_N), dy.ptr.dtype.element_ty))
    for step in range(chunk, tl.cdiv(tl.cast(unhint(M), INDEX), BLOCK_M), tl.num_programs(1)):
        rows = step * BLOCK_M + tl.arange(0, BLOCK_M)
        sums += copy_tile(
            dy, saved, dz, dresidual, rows, cols, row_sizes, M, N, width, act, DERIVATIVE, dropping, first
        )
    if sums_ptr is not None:
        tl.store(sums_ptr + chunk * unhint(N) + cols, tl.sum(sums, axis=0), mask=cols < unhint(N))


@triton.jit
def copy_tile(
    dy: Strided,
    saved: Strided,
    dz: Strided,
    dresidual: Strided,
    rows: tl.tensor,
    cols: tl.tensor,
    row_sizes: tl.tuple,
    M: tl.tuple,
    N: tl.tuple,
    width: tl.tuple,
    act: Act,
    DERIVATIVE: tl.constexpr,
    dropping: DroppingArgument,
    first_col: tl.tensor,
) -> tl.tensor:
    """Store and return one tile of the gradient before the activation. It is zero outside the matrix."""
    row_coords = unravel(rows[:, None], row_sizes)
    coords = row_coords + (cols[None, :],)
    in_rows = (rows < unhint(M))[:, None]
    mask = in_rows & (cols < unhint(N))[None, :]
    grad = widen(tl.load(pointers(dy, coords), mask=mask, other=0.0))
    if act is not None:
        grad = backpropagate(grad, load_saved(saved, row_coords, cols, mask), act, DERIVATIVE)
        grad = tl.where(mask, grad, 0.0)
    if dresidual is not None:
        tl.store(pointers(dresidual, coords), grad, mask=mask)
    if dropping is not None:
        grad = drop_tile(grad, rows, first_col, dropping)
    if dz is not None:
        tl.store(pointers(dz, coords), grad, mask=in_rows & (cols < unhint(width))[None, :])
    return grad
