"""Choosing the implicit GEMM's tile: a pure function of the product's sizes and the target.

The rules come from the H100's data sheet and from reading machine code, not from timings.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from tilewise.kernels.addressing import cdiv
from tilewise.kernels.runtime import Target


class Problem(NamedTuple):
    """Products [M, K] @ [K, N]: one for each group and phase."""

    M: int
    N: int
    K: int
    products: int
    dtype: torch.dtype
    tf32: bool


class Tile(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    precision: str  # see matmul/dot.py
    splits: int = 1  # slices of the reduction
    registers: int = 255  # a thread

    @property
    def arguments(self) -> dict[str, Any]:
        blocks = {"BLOCK_M": self.block_m, "BLOCK_N": self.block_n, "BLOCK_K": self.block_k}
        options = {"num_warps": self.warps, "num_stages": self.stages, "registers": self.registers}
        return {**blocks, "PRECISION": self.precision, **options}


def tf32_allowed() -> bool:
    """PyTorch's flag for convolutions, however it was set."""
    return torch._C._get_fp32_precision_getter("cuda", "conv") == "tf32"


def choose(problem: Problem, target: Target, pins: Mapping[str, Any] = {}) -> Tile:
    """`pins` overrides any field."""
    M, N, K, products, dtype, _ = problem
    precision = pins.get("precision") or _precision(problem, target)
    on_tensor_cores = dtype.itemsize == 2 or precision == "tf32"
    # "six" holds three parts of each operand, and FMA tiles hold whole rows of them.
    widest = 128 if on_tensor_cores else 64
    # 32 columns are one word of a packed mask. A tile's time grows with its columns plus its rows of loads.
    widths = [n for n in (128, 64, 32) if n <= widest]
    block_n = 16 if N <= 16 else min(widths, key=lambda n: cdiv(N, n) * (n + 64))
    block_k = 16 if precision == "native" and dtype.itemsize > 2 else 128 // dtype.itemsize
    block_m = 128 if on_tensor_cores and M > 64 else 64
    # Two programs share a processor, so that one's epilogue overlaps the other's products.
    warps = 8 if block_m * block_n > (8192 if dtype.itemsize == 2 else 4096 if on_tensor_cores else 2048) else 4
    tile = Tile(block_m, block_n, block_k, warps, 3, precision)._replace(**pins)
    if on_tensor_cores and tile.warps == 8 and tile.block_m * tile.block_n <= 128 * 128 and target.capability == 90:
        tile = tile._replace(registers=pins.get("registers", 128))
    while tile.stages > 1 and shared_memory(tile, dtype) > target.shared_memory:
        tile = tile._replace(stages=tile.stages - 1)

    steps = cdiv(K, tile.block_k)
    tiles = cdiv(M, tile.block_m) * cdiv(N, tile.block_n) * products
    # A slice costs a trip to memory for its partial sums, which takes about as long as eight steps.
    splits = pins.get("splits") or (min(2 * target.processors // tiles, steps // 8) if steps >= 32 else 1)
    return tile._replace(splits=cdiv(steps, cdiv(steps, max(splits, 1))))


def _precision(problem: Problem, target: Target) -> str:
    M, N, K, products, dtype, tf32 = problem
    if dtype != torch.float32:
        return "native"
    if tf32 and target.capability >= 80:
        return "tf32"
    return "six" if target.has_fast_tensor_cores and M * N * K * products >= 2**21 else "native"


def shared_memory(tile: Tile, dtype: torch.dtype) -> int:
    """An upper estimate: the pipeline's buffers, and the operands once more where they are converted."""
    converted = {"six": 6, "tf32": 4}.get(tile.precision, 0)
    return (tile.block_m + tile.block_n) * tile.block_k * (dtype.itemsize * tile.stages + converted) + 1024
