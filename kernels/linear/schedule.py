"""What a work item stands for: one tile of the result, and one slice of the reduction.

A product may use only some rows of a gradient (see `zero_rows/`). They are then the result's rows or the
reduction's terms, and their number is known only on the device.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tilewise.kernels.blocks.addressing import Hinted, opaque, unhint


class KeptRows(NamedTuple):
    """Which rows of a gradient its products must use. For the tensors, see `Kept`."""

    total: Tensor
    indices: Tensor
    are_first: bool = False  # they lie at the front of the operands, which are zero from there on

    def argument(self, along_k: bool = False) -> "Kept":
        return Kept(self.total, self.indices, opaque(self.indices.shape[0]), tl.constexpr(along_k))


class Kept(NamedTuple):
    count_ptr: tl.tensor  # [2]: how many rows are listed; and 0, or `size` if all must be kept after all
    index_ptr: tl.tensor  # the kept rows, in order. It is not read if all are kept
    size: Hinted  # of the gradient, in rows
    ALONG_K: tl.constexpr  # they are terms of the reduction, and not rows of the result


@triton.jit
def find_tile(work: tl.tensor, tiles_m: tl.tensor, tiles_n: tl.tensor) -> tl.tuple:
    """(pid_m, pid_n, split). Neighbours run down a band of 8 tile rows, and so share operands in L2."""
    split = work // (tiles_m * tiles_n)
    tile = work % (tiles_m * tiles_n)
    first_m = tile // (8 * tiles_n) * 8
    height = tl.minimum(tiles_m - first_m, 8)
    in_band = tile % (8 * tiles_n)
    return first_m + in_band % height, in_band // height, split


@triton.jit
def kept_count(kept: Kept) -> tl.tensor:
    return tl.maximum(tl.load(kept.count_ptr), tl.load(kept.count_ptr + 1))


@triton.jit
def extents(kept: Kept, M: tl.tensor, K: tl.tensor) -> tl.tuple:
    """(rows of the result, terms of the reduction) that are left to compute."""
    if kept is not None:
        if kept.ALONG_K:
            K = kept_count(kept)
        else:
            M = kept_count(kept)
    return M, K


@triton.jit
def steps_of(terms: tl.tensor, splits: tl.tensor, BLOCK_K: tl.constexpr) -> tl.tensor:
    """In each slice of the reduction."""
    # Without the maximum, Triton 3.6 allows for an empty loop in a way that makes ptxas serialise the products.
    return tl.maximum(tl.cdiv(tl.cdiv(terms, BLOCK_K), splits), 1)


@triton.jit
def kept_index(kept: Kept, positions: tl.tensor, count: tl.tensor, ALONG_K: tl.constexpr) -> tl.tensor:
    """Where the rows, or with ALONG_K the terms, at `positions` lie in the whole matrix. Past `count`: outside it."""
    if kept is not None:
        if kept.ALONG_K == ALONG_K:
            is_listed = (positions < count) & (count < unhint(kept.size))
            unlisted = tl.where(positions < count, positions, 2**30)
            positions = tl.where(is_listed, tl.load(kept.index_ptr + positions, mask=is_listed, other=0), unlisted)
    return positions


@triton.jit
def result_rows(kept: Kept, positions: tl.tensor, height: tl.tensor, split: tl.tensor, splits: tl.tensor) -> tl.tensor:
    """Where a tile's rows go: to their places in the result, or to a stack of slices of `height` rows each."""
    rows = split * height + positions
    if kept is not None:
        rows = tl.where(splits > 1, rows, kept_index(kept, positions, height, False))
    return rows


@triton.jit
def first_term(split: tl.tensor, step: tl.tensor, steps: tl.tensor, K: tl.tensor, BLOCK_K: tl.constexpr) -> tl.tensor:
    """Where a step starts, for TMA. Past the last term it points outside the matrix, which reads as zeros."""
    k = (split * steps + step) * BLOCK_K
    return tl.where(k < K, k, 2**30)
