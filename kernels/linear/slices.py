"""Adding up the slices of split products, in a fixed order. One launch serves all three gradients of a layer."""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tilewise.kernels.blocks.addressing import Hinted, cdiv, hinted, opaque, unhint
from tilewise.kernels.blocks.epilogue import Epilogue, EpilogueArguments, finish
from tilewise.kernels.blocks.reduce import choose_blocks, reduce_partials, sum_slices
from tilewise.kernels.linear.schedule import Kept, kept_count, kept_index
from tilewise.kernels.runtime import launch, target_of


class Slices(NamedTuple):
    """What a product has left to add up. With `kept`, a slice holds only those rows, and the next follows at once."""

    partials: Tensor  # [slices, rows, columns]
    epilogue: Epilogue
    kept: Kept | None = None
    count_on_device: Tensor | None = None  # if the product chooses how many. With one, it has finished by itself


class Stack(NamedTuple):
    """Contiguous slices as a kernel argument."""

    ptr: tl.tensor
    slices: Hinted
    M: Hinted
    N: Hinted
    BLOCK_S: tl.constexpr
    BLOCK_M: tl.constexpr
    BLOCK_N: tl.constexpr


def add_slices(jobs: Sequence[Slices]) -> None:
    """Up to three. Only the first may have an activation or kept rows."""
    if not jobs:
        return
    first, *others = jobs
    if not others and first.kept is None:
        reduce_partials(first.partials, first.epilogue)
        return
    assert len(others) <= 2 and all(job.kept is job.epilogue.activation is None for job in others)
    stacks: list[Stack | None] = [None] * 3
    epilogues: list[EpilogueArguments | None] = [None] * 2
    tiles = 0
    for i, job in enumerate(jobs):
        slices, M, N = job.partials.shape
        block_s, block_m, block_n = choose_blocks(slices, M, N)
        stacks[i] = Stack(
            job.partials, opaque(slices), opaque(M), hinted(N), *map(tl.constexpr, (block_s, block_m, block_n))
        )
        tiles = max(tiles, cdiv(M, block_m) * cdiv(N, block_n))
    for i, job in enumerate(others):
        epilogues[i] = job.epilogue.arguments()["epilogue"]
    grid = (min(tiles, 8 * target_of(first.partials).sm_count), len(jobs))
    launch(
        add_slices_kernel, grid, *stacks, first.kept, first.count_on_device, *epilogues, **first.epilogue.arguments()
    )


@triton.jit
def add_slices_kernel(
    first: Stack,
    second: Stack,
    third: Stack,
    kept: Kept,
    slices_ptr: tl.tensor,
    second_epilogue: EpilogueArguments,
    third_epilogue: EpilogueArguments,
    epilogue: EpilogueArguments,
    FORWARD: tl.constexpr,
    DERIVATIVE: tl.constexpr,
) -> None:
    """Axis 1 of the grid picks the stack."""
    if tl.program_id(1) == 0:
        _add(first, kept, slices_ptr, epilogue, FORWARD, DERIVATIVE)
    if second is not None:
        if tl.program_id(1) == 1:
            _add(second, None, None, second_epilogue, None, None)
    if third is not None:
        if tl.program_id(1) == 2:
            _add(third, None, None, third_epilogue, None, None)


@triton.jit
def _add(
    stack: Stack,
    kept: Kept,
    slices_ptr: tl.tensor,
    epilogue: EpilogueArguments,
    FORWARD: tl.constexpr,
    DERIVATIVE: tl.constexpr,
) -> None:
    slices, width = unhint(stack.slices), unhint(stack.N)
    height = unhint(stack.M) if kept is None else kept_count(kept)
    if slices_ptr is not None:
        slices = tl.load(slices_ptr, mask=height < unhint(kept.size), other=1)
        height = tl.where(slices > 1, height, 0)
    across = tl.cdiv(width, stack.BLOCK_N)
    for tile in range(tl.program_id(0), tl.cdiv(height, stack.BLOCK_M) * across, tl.num_programs(0)):
        offs_m = tile // across * stack.BLOCK_M + tl.arange(0, stack.BLOCK_M)
        first_n = tile % across * stack.BLOCK_N
        offs_n = first_n + tl.arange(0, stack.BLOCK_N)
        ptrs = stack.ptr + offs_m.to(tl.int64)[:, None] * width + offs_n[None, :]
        mask = (offs_m < height)[:, None] & (offs_n < width)[None, :]
        sums = sum_slices(ptrs, mask, slices, height.to(tl.int64) * width, stack.BLOCK_S)
        rows = kept_index(kept, offs_m, height, False)
        finish(sums, rows, offs_m < height, first_n, width, epilogue, FORWARD, DERIVATIVE)
