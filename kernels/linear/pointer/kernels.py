"""The product for any card, strides and alignment: one program a work item, loading through pointers."""

import triton
import triton.language as tl

from tilewise.kernels.blocks.addressing import pointers, unhint
from tilewise.kernels.blocks.dot import accumulate, is_finite, zeros_for
from tilewise.kernels.blocks.epilogue import EpilogueArguments, finish
from tilewise.kernels.linear.operands import Bounded
from tilewise.kernels.linear.schedule import Kept, extents, find_tile, kept_index, result_rows, steps_of


@triton.jit(do_not_specialize=["M", "K", "splits"])
def pointer_matmul_kernel(
    a: Bounded,
    b: Bounded,
    kept: Kept,
    M: tl.tensor,
    N: tl.tuple,
    K: tl.tensor,
    splits: int,
    epilogue: EpilogueArguments,
    FORWARD: tl.constexpr,
    DERIVATIVE: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    work, M, K, width = tl.program_id(0).to(INDEX), M.to(INDEX), K.to(INDEX), tl.cast(unhint(N), INDEX)
    height, terms = extents(kept, M, K)
    steps = steps_of(terms, splits, BLOCK_K)
    pid_m, pid_n, split = find_tile(work, tl.cdiv(M, BLOCK_M), tl.cdiv(width, BLOCK_N))
    if pid_m * BLOCK_M < height:
        offs_m = pid_m * BLOCK_M + tl.arange(0, BLOCK_M)
        offs_n = pid_n * BLOCK_N + tl.arange(0, BLOCK_N)
        rows = kept_index(kept, offs_m, height, False)
        acc = tile_product(a, b, kept, rows, offs_n, split * steps, steps, terms, PRECISION, BLOCK_K)
        rows = result_rows(kept, offs_m, height, split, splits)
        finish(acc, rows, offs_m < height, pid_n * BLOCK_N, width, epilogue, FORWARD, DERIVATIVE, 1, pid_m)


@triton.jit
def tile_product(
    a: Bounded,
    b: Bounded,
    kept: Kept,
    rows: tl.tensor,
    cols: tl.tensor,
    first_step: tl.tensor,
    steps: tl.tensor,
    terms: tl.tensor,
    PRECISION: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """a[rows, ks] @ b[ks, cols], where ks covers `steps` steps of the reduction."""
    a_ptrs, in_a = pointers(a, (rows,)), rows < unhint(a.sizes[0])
    b_ptrs, in_b = pointers(b, (0, cols)), cols < unhint(b.sizes[1])
    acc = zeros_for(a.ptr, rows.shape[0], cols.shape[0])
    ks = kept_index(kept, first_step * BLOCK_K + tl.arange(0, BLOCK_K), terms, True)
    for step in range(steps):
        a_tile = _load_terms(a_ptrs[:, None], in_a[:, None], ks[None, :], a.strides[1], a.sizes[1])
        b_tile = _load_terms(b_ptrs[None, :], in_b[None, :], ks[:, None], b.strides[0], b.sizes[0])
        acc = accumulate(acc, a_tile, b_tile, PRECISION)
        # Found a step ahead: a load that depends on another in the same step halves the pipeline's depth.
        ks = kept_index(kept, (first_step + step + 1) * BLOCK_K + tl.arange(0, BLOCK_K), terms, True)

    if PRECISION == "bf16x6":
        if not is_finite(acc):
            # Rare: inf, NaN, or the top of the exponent range. One outer product a step is slow, but takes no
            # registers or shared memory from the usual path.
            acc = tl.zeros_like(acc)
            for position in range(first_step * BLOCK_K, tl.minimum((first_step + steps) * BLOCK_K, terms)):
                k = kept_index(kept, position, terms, True)
                column = _load_terms(a_ptrs, in_a, k, a.strides[1], a.sizes[1])
                row = _load_terms(b_ptrs, in_b, k, b.strides[0], b.sizes[0])
                acc += column[:, None] * row[None, :]
    return acc


@triton.jit
def _load_terms(ptrs: tl.tensor, mask: tl.tensor, ks: tl.tensor, stride: tl.tuple, size: tl.tuple) -> tl.tensor:
    return tl.load(ptrs + tl.cast(ks, tl.int64) * unhint(stride), mask=mask & (ks < unhint(size)), other=0.0)
