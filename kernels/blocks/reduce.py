"""Adding up partial results in a fixed order, which is what makes split reductions repeatable."""

import math

import triton
import triton.language as tl
from torch import Tensor

from tilewise.kernels.blocks.addressing import Strided, cdiv, hinted, pointers, power_of_two, strided, unhint, widen
from tilewise.kernels.blocks.epilogue import Epilogue, EpilogueArguments, finish
from tilewise.kernels.runtime import launch


def add_up(partials: Tensor, out: Tensor, accumulate: bool) -> None:
    """Store the sum of `partials` [slices, *out.shape], or add it to `out`."""
    rows = partials.view(partials.shape[0], math.prod(out.shape[:-1]), out.shape[-1])
    reduce_partials(rows, Epilogue.into(out, accumulate))


def reduce_partials(partials: Tensor, epilogue: Epilogue, wanted_rows: Tensor | None = None) -> None:
    """Sum `partials` [slices, rows, columns] over its slices, and finish the result.

    With `wanted_rows`, a flag for each row, the others are neither read nor written.
    """
    slices, M, N = partials.shape
    if M == 1:  # many slices of one row, such as a bias gradient's
        block_s, block_m, block_n = 64, 1, 32
    elif slices >= 16:  # a small result with a deep reduction: spread the slices over the threads too
        block_s, block_m, block_n = 16, 4, 32
    else:
        block_n = power_of_two(N, 32, 128)
        block_s, block_m = 1, 512 // block_n
    grid = (cdiv(M, block_m) * cdiv(N, block_n),)
    blocks = {"BLOCK_S": block_s, "BLOCK_M": block_m, "BLOCK_N": block_n}
    source = strided(partials, partials.stride())
    launch(reduce_partials_kernel, grid, source, wanted_rows, slices, M, hinted(N), **epilogue.arguments(), **blocks)


@triton.jit(do_not_specialize=["slices", "M"])
def reduce_partials_kernel(
    partials: Strided,
    wanted_ptr: tl.tensor,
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
    offs_m = tl.program_id(0) // tiles_n * BLOCK_M + tl.arange(0, BLOCK_M)
    first_n = tl.program_id(0) % tiles_n * BLOCK_N
    offs_n = first_n + tl.arange(0, BLOCK_N)
    wanted = offs_m < M
    if wanted_ptr is not None:
        wanted = tl.load(wanted_ptr + offs_m, mask=wanted, other=0) != 0
    mask = wanted[None, :, None] & (offs_n < unhint(N))[None, None, :]
    acc = widen(tl.zeros((BLOCK_S, BLOCK_M, BLOCK_N), partials.ptr.dtype.element_ty))
    for first in tl.range(0, slices, BLOCK_S, loop_unroll_factor=4):
        offs_s = (first + tl.arange(0, BLOCK_S))[:, None, None]
        ptrs = pointers(partials, (offs_s, offs_m[None, :, None], offs_n[None, None, :]))
        acc += tl.load(ptrs, mask=mask & (offs_s < slices), other=0.0)
    finish(tl.sum(acc, axis=0), offs_m, wanted, first_n, unhint(N), epilogue, FORWARD, DERIVATIVE)
