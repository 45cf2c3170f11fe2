"""The product for any card, strides and alignment: one program a work item, loading through pointers."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewise.kernels.addressing import Hinted, pointers, unhint
from tilewise.kernels.epilogue import EpilogueArguments, finish
from tilewise.kernels.matmul.dot import accumulate, needs_exact, zeros_for
from tilewise.kernels.matmul.schedule import find_tile


class Matrix(NamedTuple):
    """A `Strided` that knows its sizes, and reads as zero beyond them."""

    ptr: Any
    strides: tuple[Hinted, ...]
    sizes: tuple[Hinted, ...]


@triton.jit(do_not_specialize=["M", "depth"])
def pointer_matmul_kernel(
    a: Matrix,
    b: Matrix,
    M: int,
    N: tl.tuple,
    depth: int,  # of one slice of the reduction
    epilogue: EpilogueArguments,
    FORWARD: tl.constexpr,
    DERIVATIVE: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    work = tl.program_id(0).to(INDEX)
    pid_m, pid_n, split = find_tile(work, tl.cdiv(M, BLOCK_M), tl.cdiv(unhint(N), BLOCK_N))
    offs_m = pid_m * BLOCK_M + tl.arange(0, BLOCK_M)
    offs_n = pid_n * BLOCK_N + tl.arange(0, BLOCK_N)
    acc = tile_product(a, b, offs_m, offs_n, split * depth, depth, PRECISION, BLOCK_K)
    # With several slices, the epilogue's rows are those of a stack of partial results.
    finish(acc, split * M + offs_m, offs_m < M, pid_n * BLOCK_N, unhint(N), epilogue, FORWARD, DERIVATIVE)


@triton.jit
def tile_product(
    a: Matrix,
    b: Matrix,
    offs_m: tl.tensor,
    offs_n: tl.tensor,
    first_k: tl.tensor,
    depth: tl.tensor,
    PRECISION: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """a[offs_m, ks] @ b[ks, offs_n] over `depth` values of k. `first_k` and `depth` are multiples of BLOCK_K."""
    acc = _sum_steps(a, b, offs_m, offs_n, first_k // BLOCK_K, depth // BLOCK_K, PRECISION, BLOCK_K)
    if PRECISION == "six":
        if needs_exact(acc):  # rare: inf, NaN, or the top of the exponent range
            acc = _sum_exactly(a, b, offs_m, offs_n, first_k, depth)
    return acc


@triton.jit
def _sum_steps(
    a: Matrix,
    b: Matrix,
    offs_m: tl.tensor,
    offs_n: tl.tensor,
    first_step: tl.tensor,
    steps: tl.tensor,
    PRECISION: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    offs_k = first_step * BLOCK_K + tl.arange(0, BLOCK_K)
    a_ptrs = pointers(a, (offs_m[:, None], offs_k[None, :]))
    b_ptrs = pointers(b, (offs_k[:, None], offs_n[None, :]))
    in_a = offs_m[:, None] < unhint(a.sizes[0])
    in_b = offs_n[None, :] < unhint(b.sizes[1])
    acc = zeros_for(a.ptr, offs_m.shape[0], offs_n.shape[0])
    # Without the maximum, Triton 3.6 allows for an empty loop in a way that makes ptxas serialise the products.
    for step in range(tl.maximum(steps, 1)):
        ks = offs_k + step * BLOCK_K
        a_tile = tl.load(a_ptrs, mask=in_a & (ks[None, :] < unhint(a.sizes[1])), other=0.0)
        b_tile = tl.load(b_ptrs, mask=in_b & (ks[:, None] < unhint(b.sizes[0])), other=0.0)
        acc = accumulate(acc, a_tile, b_tile, PRECISION)
        a_ptrs += tl.cast(unhint(a.strides[1]), tl.int64) * BLOCK_K
        b_ptrs += tl.cast(unhint(b.strides[0]), tl.int64) * BLOCK_K
    return acc


@triton.jit
def _sum_exactly(
    a: Matrix, b: Matrix, offs_m: tl.tensor, offs_n: tl.tensor, first_k: tl.tensor, depth: tl.tensor
) -> tl.tensor:
    """One outer product a step. It is slow, but takes no registers or shared memory from the usual path."""
    acc = zeros_for(a.ptr, offs_m.shape[0], offs_n.shape[0])
    end = tl.minimum(first_k + depth, tl.minimum(unhint(a.sizes[1]), unhint(b.sizes[0])))
    for k in range(first_k, end):
        column = tl.load(pointers(a, (offs_m, k)), mask=offs_m < unhint(a.sizes[0]), other=0.0)
        row = tl.load(pointers(b, (k, offs_n)), mask=offs_n < unhint(b.sizes[1]), other=0.0)
        acc += column[:, None] * row[None, :]
    return acc
