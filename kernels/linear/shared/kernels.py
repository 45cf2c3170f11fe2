"""Copying several matrices in one launch, with their column sums."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewise.kernels.blocks.addressing import Strided, pointers, unhint, widen
from tilewise.kernels.linear.pointer.kernels import Bounded


class Copy(NamedTuple):
    source: Bounded
    target: Strided | None
    sums: Strided | None  # [chunks, columns]
    chunks: tuple[int, ...]  # programs that share the rows


@triton.jit
def copy_each_kernel(copies: tl.tuple, COUNT: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> None:
    """The grid is (tiles of columns, chunks of rows, copies), and large enough for each copy."""
    for i in tl.static_range(COUNT):
        if tl.program_id(2) == i:
            _copy(copies[i], BLOCK_M, BLOCK_N)


@triton.jit
def _copy(copy: Copy, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> None:
    M, N, chunks = unhint(copy.source.sizes[0]), unhint(copy.source.sizes[1]), unhint(copy.chunks)
    first, chunk = tl.program_id(0).to(tl.int64) * BLOCK_N, tl.program_id(1).to(tl.int64)
    if (first < N) & (chunk < chunks):
        cols = first + tl.arange(0, BLOCK_N)
        sums = widen(tl.zeros((BLOCK_M, BLOCK_N), copy.source.ptr.dtype.element_ty))
        for start in range(chunk * BLOCK_M, M, chunks * BLOCK_M):
            rows = start + tl.arange(0, BLOCK_M)
            coords, mask = (rows[:, None], cols[None, :]), (rows < M)[:, None] & (cols < N)[None, :]
            tile = tl.load(pointers(copy.source, coords), mask=mask, other=0.0)
            if copy.target is not None:
                tl.store(pointers(copy.target, coords), tile, mask=mask)
            sums += widen(tile)
        if copy.sums is not None:
            tl.store(pointers(copy.sums, (chunk, cols)), tl.sum(sums, axis=0), mask=cols < N)
