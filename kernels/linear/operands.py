"""A product's operands: how they lie in memory, and how they reach a kernel, as pointers or as descriptors for TMA."""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tilewise.kernels.blocks.addressing import Hinted, collapse, hinted, opaque, pointers, unhint
from tilewise.kernels.blocks.copy import repack
from tilewise.kernels.runtime import Tiles, Workspace


def is_transposed(x: Tensor) -> bool:
    """Whether the columns, and not the rows, are contiguous."""
    return x.stride(0) == 1 and x.stride(1) != 1


def as_stored(x: Tensor) -> Tensor:
    return x.T if is_transposed(x) else x


def is_aligned(x: Tensor) -> bool:
    """Whether every stored row starts on a 16-byte boundary, as TMA and 16-byte loads need."""
    x = as_stored(x)
    pitch = x.stride(0) * x.element_size()
    return x.stride(1) == 1 and x.stride(0) >= x.shape[1] and pitch % 16 == 0 and x.data_ptr() % 16 == 0


def as_matrix(x: Tensor, workspace: Workspace) -> Tensor:
    """x [*rows, columns] as a matrix: a view if its strides allow one, or else a copy padded with zeros."""
    view = view_as_matrix(x)
    return repack(x, workspace).flatten(0, -2) if view is None else view


def view_as_matrix(x: Tensor) -> Tensor | None:
    if x.numel() and len(collapse([x], range(x.dim() - 1)).sizes) > 1:
        return None
    return x.view(math.prod(x.shape[:-1]), x.shape[-1])


class Bounded(NamedTuple):
    """A matrix as a kernel argument: a `Strided` that knows its sizes, and reads as zero beyond them."""

    ptr: tl.tensor
    strides: tuple[Hinted, ...]
    sizes: tuple[Hinted, ...]


def bounded(x: Tensor) -> Bounded:
    """Only a contiguous dimension's size is worth a kernel variant."""
    pairs = zip(x.shape, x.stride(), strict=True)
    sizes = tuple(hinted(size) if stride == 1 and size else opaque(size) for size, stride in pairs)
    return Bounded(x, tuple(map(hinted, x.stride())), sizes)


@triton.jit
def load_at(x: Bounded, rows: tl.tensor, cols: tl.tensor) -> tl.tensor:
    """x[rows, cols], for any indices that are not negative."""
    mask = (rows < unhint(x.sizes[0]))[:, None] & (cols < unhint(x.sizes[1]))[None, :]
    return tl.load(pointers(x, (rows[:, None], cols[None, :])), mask=mask, other=0.0)


def tiles_of(x: Tensor, rows: int, cols: int) -> Tiles:
    """A descriptor for `load_tile`. TMA reads a matrix as it is stored."""
    return Tiles(x.T, (cols, rows)) if is_transposed(x) else Tiles(x, (rows, cols))


@triton.jit
def load_tile(desc: tl.tensor_descriptor, row: tl.tensor, col: tl.tensor, TRANSPOSED: tl.constexpr) -> tl.tensor:
    """TMA fills what lies outside the matrix with zeros, and tensor cores read 16-bit tiles either way round."""
    if TRANSPOSED:
        return desc.load([col, row]).T
    else:
        return desc.load([row, col])
