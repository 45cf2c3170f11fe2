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
    """A launch takes three, of which only the first may have an activation or kept rows."""
    batches: list[list[Slices]] = []
    for job in jobs:
        if batches and len(batches[-1]) < 3 and job.kept is job.epilogue.activation is None:
            batches[-1].append(job)
        else:
            batches.append([job])
    for batch in batches:
        if len(batch) == 1 and batch[0].kept is None:
            reduce_partials(batch[0].partials, batch[0].epilogue)
        else:
            _launch(batch)


def _launch(jobs: Sequence[Slices]) -> None:
    stacks, tiles = [], []
    for job in jobs:
        slices, M, N = job.partials.shape
        _, block_m, block_n = blocks = choose_blocks(slices, M, N)
        stacks.append(Stack(job.partials, opaque(slices), opaque(M), hinted(N), *map(tl.constexpr, blocks)))
        tiles.append(cdiv(M, block_m) * cdiv(N, block_n))
    first, absent = jobs[0], [None] * (3 - len(jobs))
    epilogues = [job.epilogue.arguments()["epilogue"] for job in jobs[1:]]
    grid = (min(max(tiles), 8 * target_of(first.partials).sm_count), len(jobs))
    arguments = (*stacks, *absent, first.kept, first.count_on_device, *epilogues, *absent)
    launch(add_slices_kernel, grid, *arguments, **first.epilogue.arguments())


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
