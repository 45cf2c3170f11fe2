"""Dropout's mask, for any kernel. Philox turns a seed and an element's index into its random number."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tilewise.kernels.blocks.addressing import scalar, unscalar

# Philox's authors found that seven rounds pass their statistical tests. The usual ten would take about as long
# as moving a 16-bit tensor through memory.
ROUNDS = tl.constexpr(7)


class Dropping(NamedTuple):
    """Dropout of a matrix whose width is a multiple of 4, with the mask that the operator gives a contiguous one."""

    seed: Tensor
    p: float

    def argument(self, like: Tensor) -> "DroppingArgument":
        return DroppingArgument(
            self.seed, threshold_of(self.p), scalar(scale_of(self.p), like.dtype), like.shape[-1] // 4
        )


class DroppingArgument(NamedTuple):
    seed_ptr: Tensor
    threshold: int
    scale: float
    counters: int  # in a row


def scale_of(p: float) -> float:
    return 0.0 if p == 1 else 1 / (1 - p)


def threshold_of(p: float) -> int:
    """p, in units of 2^-31."""
    return min(round(p * 2**31), 2**31 - 1)


@triton.jit
def drop(
    values: tl.tensor, counters: tl.tensor, seed_ptr: tl.tensor, threshold: tl.tensor, scale: tl.tensor
) -> tl.tensor:
    """One counter gives four numbers, for four neighbours along the last dimension."""
    a, b, c, d = tl.randint4x(tl.load(seed_ptr), counters, ROUNDS)
    random = tl.reshape(tl.join(tl.join(a, b), tl.join(c, d)), values.shape)
    # A product, so that a dropped inf or NaN gives NaN, as in PyTorch.
    return values * tl.where((random >> 1).to(tl.int32) >= threshold, unscalar(scale, values.dtype), 0.0)


@triton.jit
def drop_tile(tile: tl.tensor, rows: tl.tensor, first_col: tl.tensor, dropping: DroppingArgument) -> tl.tensor:
    in_row = first_col // 4 + tl.arange(0, tile.shape[1] // 4)
    counters = rows.to(tl.int64)[:, None] * dropping.counters + in_row[None, :]
    return drop(tile, counters, dropping.seed_ptr, dropping.threshold, dropping.scale)
