"""How tensors, sizes and scalars cross from a launcher to a kernel. Each host function has its device twin."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewise.kernels.runtime.memo import memoised

_ZERO, _ONE = tl.constexpr(0), tl.constexpr(1)


def cdiv(n: int, divisor: int) -> int:
    """Division, rounding up. On the host this is 30 times as fast as `triton.cdiv`."""
    return -(-n // divisor)


def round_up(n: int, multiple: int) -> int:
    return cdiv(n, multiple) * multiple


def power_of_two(n: int, least: int = 1, most: int = 2**62) -> int:
    """The smallest power of two that reaches `n`, kept between `least` and `most`."""
    return max(least, min(most, 1 << max(n - 1, 0).bit_length()))


def even_chunks(steps: int, wanted: int) -> int:
    """Into how many chunks of equal length to cut `steps`: at most `wanted`, at least one, and none of them empty."""
    return cdiv(steps, cdiv(steps, max(wanted, 1)))


def index_type(*sizes: int, overhang: int = 2**30) -> tl.dtype:
    """For indices below `sizes`, which the last tile may pass by `overhang`. 32 bits halve a loop's integer work."""
    return tl.int64 if max(sizes) + overhang >= 2**31 else tl.int32


class Hinted(NamedTuple):
    """A size or stride as a kernel argument, which `unhint` reads as (value >> shift) * factor.

    Triton compiles a kernel anew by whether an integer is 1 or a multiple of 16, and learns nothing else about it. A
    constant `factor` tells it more, and a `shift` less.
    """

    value: Any
    factor: Any = _ONE
    shift: Any = _ZERO


@memoised
def hinted(n: int) -> Hinted:
    """The usual form. Without its factor, a width of 24 or 1000 would load one element at a time."""
    if n == 0:
        return constant(0)
    if n >= 2**31:  # the product of two 32-bit factors would wrap
        return plain(n)
    factor = 8 if n % 16 == 8 else 4 if n % 8 == 4 else 1
    return Hinted(n // factor, tl.constexpr(factor))


def plain(n: int) -> Hinted:
    """Without a hint, where one would only add kernel variants."""
    return Hinted(n)


def constant(n: int) -> Hinted:
    """Compiled into the kernel."""
    return Hinted(tl.constexpr(n))


def opaque(n: int) -> Hinted:
    """Always an odd value, which tells Triton nothing, so that all batch sizes share a kernel."""
    return Hinted(2 * n + 1, shift=_ONE) if n < 2**30 else hinted(n)


def batched(n: int, each: int) -> Hinted:
    """A count of whole images of `each` pixels, with only the hint that holds for every batch size."""
    factor = next(factor for factor in (8, 4, 2, 1) if each % factor == 0)
    return opaque(n // factor)._replace(factor=tl.constexpr(factor)) if n < 2**30 else hinted(n)


@triton.jit
def unhint(n: Hinted) -> tl.tensor:
    return (n[0] >> n[2]) * n[1]  # Triton 3.6 loses the names of a nested tuple's fields


class Strided(NamedTuple):
    """A tensor as a kernel argument, addressed by `pointers`."""

    ptr: Any
    strides: tuple[Hinted, ...]


def strided(tensor: torch.Tensor | None, strides: Sequence[int] | None = None) -> Strided | None:
    """`tensor` with its own strides or the given ones. None stays None, which a kernel can test for."""
    if tensor is None:
        return None
    if strides is None:
        strides = [stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return Strided(tensor, tuple(map(hinted, strides)))


@triton.jit
def pointers(tensor: Strided, coords: tl.tuple) -> tl.tensor:
    """The addresses at `coords`: one index tile a dimension, which broadcast against each other."""
    ptrs = tensor.ptr
    for dim in tl.static_range(len(coords)):
        ptrs += tl.cast(coords[dim], tl.int64) * unhint(tensor.strides[dim])
    return ptrs


class Place(NamedTuple):
    """In a kernel: some elements of a tensor."""

    coords: tl.tuple  # for `pointers`
    mask: tl.tensor


@triton.jit
def coords_of(index: tl.tensor, inner_sizes: tl.tuple) -> tl.tuple:
    """The coordinates of a flat index. `inner_sizes` are the sizes of all dimensions but the first."""
    coords: tl.tuple = ()
    for dim in tl.static_range(len(inner_sizes) - 1, -1, -1):
        coords = (index % inner_sizes[dim],) + coords
        index = index // inner_sizes[dim]
    return (index,) + coords


@triton.jit
def unravel(index: tl.tensor, inner_sizes: tl.tuple) -> tl.tuple:
    """`coords_of`, for `Hinted` sizes."""
    return coords_of(index, [unhint(size) for size in inner_sizes])


class Layout(NamedTuple):
    """Tensors of one shape, seen through as few dimensions as their strides allow."""

    sizes: tuple[int, ...]
    strides: tuple[tuple[int, ...] | None, ...]  # for each tensor

    @property
    def inner_sizes(self) -> tuple[Hinted, ...]:
        return tuple(map(hinted, self.sizes[1:]))


def collapse(tensors: Sequence[torch.Tensor | None], dims: Sequence[int]) -> Layout:
    """Walk `dims`, outermost first, and merge each into the one before where every tensor allows it."""
    present = [tensor for tensor in tensors if tensor is not None]
    sizes: list[int] = []
    columns: list[list[int]] = []
    for dim in dims:
        size, column = present[0].shape[dim], [tensor.stride(dim) for tensor in present]
        if size == 1:
            continue
        if columns and columns[-1] == [stride * size for stride in column]:
            sizes[-1] *= size
            columns[-1] = column
        else:
            sizes.append(size)
            columns.append(column)
    rows = iter(zip(*(columns or [[0] * len(present)]), strict=True))
    return Layout(tuple(sizes or [1]), tuple(None if tensor is None else next(rows) for tensor in tensors))


def memory_order(strides: Sequence[int]) -> list[int]:
    """Dimensions from the largest stride to the smallest."""
    return sorted(range(len(strides)), key=lambda dim: -strides[dim])


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """Arithmetic is float32, or float64 for float64 tensors."""
    return torch.float64 if dtype == torch.float64 else torch.float32


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """`x` in its compute dtype."""
    if x.dtype == tl.float64:
        return x
    elif x.dtype == tl.bfloat16:  # the cast takes two instructions for the upper half of a register, and this one
        return (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        return x.to(tl.float32)


@triton.jit
def store_or_add(tensor: Strided, coords: tl.tuple, value: tl.tensor, mask: tl.tensor, ADD: tl.constexpr) -> None:
    ptrs = pointers(tensor, coords)
    if ADD:
        value += tl.load(ptrs, mask=mask, other=0).to(value.dtype)
    tl.store(ptrs, value, mask=mask)


def scalar(value: float, dtype: torch.dtype) -> float | int:
    """A number for `unscalar`. Triton passes floats as float32, so a float64 travels as its bits."""
    return struct.unpack("q", struct.pack("d", value))[0] if dtype == torch.float64 else float(value)


@triton.jit
def unscalar(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A number from `scalar`, in the compute dtype `dtype`."""
    if dtype == tl.float64:
        return tl.cast(value, tl.int64).to(tl.float64, bitcast=True)
    else:
        return tl.full((), value, tl.float32)
