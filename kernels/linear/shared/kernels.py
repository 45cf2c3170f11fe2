"""Copying several matrices in one launch."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewise.kernels.blocks.addressing import pointers, unhint
from tilewise.kernels.linear.pointer.kernels import Bounded


class Copy(NamedTuple):
    source: Bounded
    target: Bounded


@triton.jit
def copy_each_kernel(copies: tl.tuple, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> None:
    """All programs share the tiles of each copy in turn."""
    for i in tl.static_range(len(copies)):
        _copy(copies[i], BLOCK_M, BLOCK_N)


@triton.jit
def _copy(copy: Copy, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> None:
    M, N = unhint(copy.source.sizes[0]), unhint(copy.source.sizes[1])
    across = tl.cdiv(N, BLOCK_N)
    for tile in range(tl.program_id(0), tl.cdiv(M, BLOCK_M) * across, tl.num_programs(0)):
        rows = tl.cast(tile // across, tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
        cols = tile % across * BLOCK_N + tl.arange(0, BLOCK_N)
        coords, mask = (rows[:, None], cols[None, :]), (rows < M)[:, None] & (cols < N)[None, :]
        tl.store(pointers(copy.target, coords), tl.load(pointers(copy.source, coords), mask=mask), mask=mask)
