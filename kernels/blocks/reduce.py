"""Adding up partial results in a fixed order, which is what makes split reductions repeatable."""

import math

import triton
import triton.language as tl
from torch import Tensor

from tilewise.kernels.blocks.addressing import Strided, batched, cdiv, hinted, pointers, power_of_two, unhint, widen
from tilewise.kernels.blocks.epilogue import Epilogue, EpilogueArguments, finish
from tilewise.kernels.runtime import launch


def add_up(partials: Tensor, out: Tensor, accumulate: bool) -> None:
    """Store the sum of `partials` [slices, *out.shape], or add it to `out`."""
    rows = partials.view(partials.shape[0], math.prod(out.shape[:-1]), out.shape[-1])
    reduce_partials(rows, Epilogue.into(out, accumulate))


def choose_blocks(slices: int, M: int, N: int) -> tuple[int, int, int]:
    """How many slices, rows and columns a program adds at a time."""
    if M == 1:  # many slices of one row, such as a bias gradient's
        return 64, 1, 32
    if slices >= 16:  # a small result with a deep reduction: spread the slices over the threads too
        return 16, 4, 32
    block_n = power_of_two(N, 32, 128)
    return 1, 512 // block_n, block_n


def reduce_partials(partials: Tensor, epilogue: Epilogue) -> None:
    """Sum `partials` [slices, rows, columns] over its slices, and finish the result."""
    slices, M, N = partials.shape
    # Each tile of rows leaves its moments, so taller tiles leave fewer to merge.
    block_s, block_m, block_n = choose_blocks(slices, M, N) if epilogue.moments is None else (1, 32, 32)
    grid = (cdiv(M, block_m) * cdiv(N, block_n),)
    blocks = {"BLOCK_S": block_s, "BLOCK_M": block_m, "BLOCK_N": block_n}
    step = batched(M * N, N) if partials.is_contiguous() else hinted(partials.stride(0))
    source = Strided(partials, (step, hinted(partials.stride(1)), hinted(partials.stride(2))))
    finishing = epilogue.arguments(cdiv(M, block_m))
    launch(reduce_partials_kernel, grid, source, slices, M, hinted(N), **finishing, **blocks)


@triton.jit(do_not_specialize=["slices", "M"])
def reduce_partials_kernel(
    partials: Strided,
    slices: int,
    M: int,
    N: tl.tuple,
    epilogue: EpilogueArguments,
    FORWARD: tl.constexpr,
    DERIVATIVE: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    tiles_n = tl.cdiv(unhint(N), BLOCK_N)
    pid_m = tl.program_id(0) // tiles_n
    offs_m = pid_m * BLOCK_M + tl.arange(0, BLOCK_M)
    first_n = tl.program_id(0) % tiles_n * BLOCK_N
    offs_n = first_n + tl.arange(0, BLOCK_N)
    ptrs = pointers(partials, (0, offs_m[:, None], offs_n[None, :]))
    mask = (offs_m < M)[:, None] & (offs_n < unhint(N))[None, :]
    sums = sum_slices(ptrs, mask, slices, unhint(partials.strides[0]), BLOCK_S)
    finish(sums, offs_m, offs_m < M, first_n, unhint(N), epilogue, FORWARD, DERIVATIVE, 1, pid_m)


@triton.jit
def sum_slices(
    ptrs: tl.tensor, mask: tl.tensor, slices: tl.tensor, stride: tl.tensor, BLOCK_S: tl.constexpr
) -> tl.tensor:
    """The sum of the tile at `ptrs` and those that follow it, `stride` elements apart."""
    acc = widen(tl.zeros((BLOCK_S, ptrs.shape[0], ptrs.shape[1]), ptrs.dtype.element_ty))
    for first in tl.range(0, slices, BLOCK_S, loop_unroll_factor=4):
        offs_s = (first + tl.arange(0, BLOCK_S))[:, None, None]
        wanted = mask[None, :, :] & (offs_s < slices)
        acc += tl.load(ptrs[None, :, :] + offs_s.to(tl.int64) * stride, mask=wanted, other=0.0)
    return tl.sum(acc, axis=0)
