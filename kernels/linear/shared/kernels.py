"""Copying several matrices in one launch."""

import triton
import triton.language as tl

from tilewise.kernels.blocks.addressing import pointers, unhint
from tilewise.kernels.linear.operands import Bounded


@triton.jit
def copy_each_kernel(copies: tl.tuple, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> None:
    """`copies` are pairs of a source and a target. All programs share the tiles of each in turn."""
    for i in tl.static_range(len(copies)):
        _copy(copies[i][0], copies[i][1], BLOCK_M, BLOCK_N)


@triton.jit
def _copy(source: Bounded, target: Bounded, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> None:
    M, N = unhint(source.sizes[0]), unhint(source.sizes[1])
    across = tl.cdiv(N, BLOCK_N)
    for tile in range(tl.program_id(0), tl.cdiv(M, BLOCK_M) * across, tl.num_programs(0)):
        rows = tl.cast(tile // across, tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
        cols = tile % across * BLOCK_N + tl.arange(0, BLOCK_N)
        coords, mask = (rows[:, None], cols[None, :]), (rows < M)[:, None] & (cols < N)[None, :]
        tl.store(pointers(target, coords), tl.load(pointers(source, coords), mask=mask), mask=mask)
