"""The 16-bit product for Hopper and later: programs stay resident, and TMA feeds them tile after tile."""

import triton
import triton.language as tl

from tilewise.kernels.blocks.addressing import unhint
from tilewise.kernels.blocks.epilogue import EpilogueArguments, finish
from tilewise.kernels.linear.schedule import Kept, extents, find_tile, first_term, kept_index


@triton.jit(do_not_specialize=["M", "K", "splits"])
def persistent_matmul_kernel(
    a_desc: tl.tensor_descriptor,
    b_desc: tl.tensor_descriptor,
    a_kept_desc: tl.tensor_descriptor,  # TMA cannot gather, so kept rows come as a copy, if any were dropped
    b_kept_desc: tl.tensor_descriptor,
    kept: Kept,
    M: int,
    N: tl.tuple,
    K: int,
    splits: int,
    epilogue: EpilogueArguments,
    FORWARD: tl.constexpr,
    DERIVATIVE: tl.constexpr,
    A_TRANSPOSED: tl.constexpr,
    B_TRANSPOSED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PIECES: tl.constexpr,
) -> None:
    height, terms, steps = extents(kept, M, K, splits, BLOCK_K)
    if kept is not None:
        if (height < M) | (terms < K):
            a_desc = a_kept_desc
            if kept.ALONG_K:
                b_desc = b_kept_desc
    tiles_m, tiles_n = tl.cdiv(height, BLOCK_M), tl.cdiv(unhint(N), BLOCK_N)
    # Flattening makes the two loops one pipeline, so the next tile's loads run during this tile's epilogue.
    for work in tl.range(tl.program_id(0), tiles_m * tiles_n * splits, tl.num_programs(0), flatten=True):
        pid_m, pid_n, split = find_tile(work, tiles_m, tiles_n)
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(steps):
            k = first_term(split, step, steps, terms, BLOCK_K)
            a = load_tile(a_desc, pid_m * BLOCK_M, k, A_TRANSPOSED)
            b = load_tile(b_desc, k, pid_n * BLOCK_N, B_TRANSPOSED)
            acc = tl.dot(a, b, acc)
        offs_m = pid_m * BLOCK_M + tl.arange(0, BLOCK_M)
        rows = split * M + kept_index(kept, offs_m, height, False)
        finish(acc, rows, offs_m < height, pid_n * BLOCK_N, unhint(N), epilogue, FORWARD, DERIVATIVE, PIECES, pid_m)


@triton.jit
def load_tile(desc: tl.tensor_descriptor, row: tl.tensor, col: tl.tensor, TRANSPOSED: tl.constexpr) -> tl.tensor:
    """TMA fills what lies outside the matrix with zeros, and tensor cores read 16-bit tiles either way round."""
    if TRANSPOSED:
        return desc.load([col, row]).T
    else:
        return desc.load([row, col])
