"""The 16-bit product for Hopper and later: programs stay resident, and TMA feeds them tile after tile."""

import triton
import triton.language as tl

from tilewise.kernels.addressing import unhint
from tilewise.kernels.epilogue import EpilogueArguments, finish
from tilewise.kernels.matmul.schedule import find_tile


@triton.jit(do_not_specialize=["M", "steps", "splits"])
def persistent_matmul_kernel(
    a_desc: tl.tensor_descriptor,
    b_desc: tl.tensor_descriptor,
    M: int,
    N: tl.tuple,
    steps: int,  # in one slice of the reduction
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
    tiles_m, tiles_n = tl.cdiv(M, BLOCK_M), tl.cdiv(unhint(N), BLOCK_N)
    # Flattening makes the two loops one pipeline, so the next tile's loads run during this tile's epilogue.
    for work in tl.range(tl.program_id(0), tiles_m * tiles_n * splits, tl.num_programs(0), flatten=True):
        pid_m, pid_n, split = find_tile(work, tiles_m, tiles_n)
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(tl.maximum(steps, 1)):
            k = (split * steps + step) * BLOCK_K
            a = load_tile(a_desc, pid_m * BLOCK_M, k, A_TRANSPOSED)
            b = load_tile(b_desc, k, pid_n * BLOCK_N, B_TRANSPOSED)
            acc = tl.dot(a, b, acc)
        offs_m = pid_m * BLOCK_M + tl.arange(0, BLOCK_M)
        finish(
            acc,
            split * M + offs_m,
            offs_m < M,
            pid_n * BLOCK_N,
            unhint(N),
            epilogue,
            FORWARD,
            DERIVATIVE,
            PIECES,
        )


@triton.jit
def load_tile(desc: tl.tensor_descriptor, row: tl.tensor, col: tl.tensor, TRANSPOSED: tl.constexpr) -> tl.tensor:
    """TMA fills what lies outside the matrix with zeros, and tensor cores read 16-bit tiles either way round."""
    if TRANSPOSED:
        return desc.load([col, row]).T
    else:
        return desc.load([row, col])
