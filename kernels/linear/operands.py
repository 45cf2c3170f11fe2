"""Bringing operands into the form that a kernel reads fastest."""

import math

import triton
import triton.language as tl
from torch import Tensor

from tilewise.kernels.blocks.addressing import collapse, hinted, opaque, strided
from tilewise.kernels.blocks.copy import repack
from tilewise.kernels.linear.pointer.kernels import Bounded
from tilewise.kernels.runtime import Workspace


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


def is_same(a: Tensor, b: Tensor) -> bool:
    """Whether they are one matrix in memory, or a matrix and its transpose. Meta tensors differ only in storage."""
    a, b = as_stored(a), as_stored(b)
    if a.untyped_storage() is not b.untyped_storage():
        return False
    return (a.data_ptr(), a.shape, a.stride()) == (b.data_ptr(), b.shape, b.stride())


def bounded(x: Tensor) -> Bounded:
    """`x` for the pointer kernels. Only a contiguous dimension's size is worth a kernel variant."""
    operand = strided(x, x.stride())
    assert operand is not None
    pairs = zip(x.shape, x.stride(), strict=True)
    sizes = tuple(hinted(size) if stride == 1 and size else opaque(size) for size, stride in pairs)
    return Bounded(*operand, sizes)


def as_matrix(x: Tensor, workspace: Workspace) -> Tensor:
    """x [*rows, columns] as a matrix: a view if its strides allow one, or else a copy padded with zeros."""
    view = view_as_matrix(x)
    return repack(x, workspace).flatten(0, -2) if view is None else view


def view_as_matrix(x: Tensor) -> Tensor | None:
    if x.numel() and len(collapse([x], range(x.dim() - 1)).sizes) > 1:
        return None
    return x.view(math.prod(x.shape[:-1]), x.shape[-1])


@triton.jit
def load_tile(desc: tl.tensor_descriptor, row: tl.tensor, col: tl.tensor, TRANSPOSED: tl.constexpr) -> tl.tensor:
    """TMA fills what lies outside the matrix with zeros, and tensor cores read 16-bit tiles either way round."""
    if TRANSPOSED:
        return desc.load([col, row]).T
    else:
        return desc.load([row, col])
