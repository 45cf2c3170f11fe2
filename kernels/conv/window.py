"""Which source pixel a tap reads, for a pixel of the target. Every convolution kernel shares this arithmetic.

forward      source = target * stride - padding + tap * dilation
transposed   source * stride = target + padding - tap * dilation

The transposed equation has whole solutions only for some taps. Those are evenly spaced, and depend only on
target % stride, the pixel's phase. Walking just them multiplies no inserted zeros.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tilewise.kernels.blocks.addressing import Hinted, Strided, cdiv, coords_of, index_type, plain, unhint, unravel
from tilewise.kernels.conv.geometry import Geometry
from tilewise.kernels.runtime.memory import extent


class ConvAxis(NamedTuple):
    """One spatial dimension, as a kernel sees it. A filter's constants are compiled in, and the sizes are not."""

    source: int  # its size
    target: int
    padding: int  # before the source
    KERNEL: tl.constexpr
    STRIDE: tl.constexpr
    DILATION: tl.constexpr
    STEP: tl.constexpr  # in the source, from one tap that reaches a pixel to the next. Transposed, it goes backwards
    PERIOD: tl.constexpr  # transposed: from one tap of a phase to the next
    INVERSE: tl.constexpr  # transposed: the dilation's inverse modulo PERIOD, which gives a phase's first tap
    CHECKED: tl.constexpr  # some tap falls outside the source


class Filter(NamedTuple):
    """A filter's compile-time sizes. Channels are those of one group."""

    GROUPS: tl.constexpr
    TAPS: tl.constexpr
    DEPTH: tl.constexpr  # channels of the source, with any padding
    WIDTH: tl.constexpr  # channels of the target
    PHASES: tl.constexpr  # that programs share out: 1, or in the transposed implicit GEMM the strides' product
    TRANSPOSED: tl.constexpr


def filter_of(groups: int, taps: int, depth: int, width: int, phases: int = 1, transposed: bool = False) -> Filter:
    return Filter(*map(tl.constexpr, (groups, taps, depth, width, phases, transposed)))


def axes_of(
    source: Sequence[int], target: Sequence[int], kernel: Sequence[int], geometry: Geometry
) -> tuple[ConvAxis, ...]:
    axes = []
    rows = zip(source, target, kernel, geometry.stride, geometry.before, geometry.dilation, strict=True)
    for n, m, k, stride, padding, dilation in rows:
        common = math.gcd(stride, dilation)
        period = stride // common
        if geometry.transposed:
            checked = (k, stride, padding, n) != (1, 1, 0, m)
        else:
            checked = padding > 0 or (m - 1) * stride - padding + (k - 1) * dilation >= n
        step = dilation // common if geometry.transposed else dilation
        constants = (k, stride, dilation, step, period, pow(dilation // common, -1, period), checked)
        axes.append(ConvAxis(n, m, padding, *map(tl.constexpr, constants)))
    return tuple(axes)


def offset_type(*tensors: Tensor | None) -> tl.dtype:
    """For `offset`, which must reach every element of `tensors`."""
    return index_type(*(max(extent(x) // x.element_size(), x.numel()) for x in tensors if x is not None))


@triton.jit
def offset(tensor: Strided, coords: tl.tuple, FIRST: tl.constexpr) -> tl.tensor:
    """The offset of `coords`, which belong to the dimensions from FIRST on, in their own integer type."""
    total = coords[0] * unhint(tensor.strides[FIRST])
    for dim in tl.static_range(1, len(coords)):
        total += coords[dim] * unhint(tensor.strides[FIRST + dim])
    return total


@triton.jit
def taps_of(tap: tl.tensor, axes: tl.tuple) -> tl.tuple:
    """A flat index into the filter, as one index a dimension."""
    sizes: tl.tuple = ()
    for dim in tl.static_range(1, len(axes)):
        sizes = sizes + (axes[dim].KERNEL,)
    return coords_of(tap, sizes)


@triton.jit
def corner_of(pixel: tl.tuple, axes: tl.tuple) -> tl.tuple:
    """Forward: where the first tap reads for the target `pixel`, which is (image, *position)."""
    corner: tl.tuple = (pixel[0],)
    for dim in tl.static_range(len(axes)):
        corner = corner + (pixel[dim + 1] * axes[dim].STRIDE - axes[dim].padding,)
    return corner


@triton.jit
def phase_of(position: tl.tensor, axis: ConvAxis) -> tl.tuple:
    """Transposed: (first tap, number of taps, where the first reads) for a target position."""
    COMMON: tl.constexpr = axis.STRIDE // axis.PERIOD
    shifted = position + axis.padding
    first = shifted % axis.STRIDE // COMMON * axis.INVERSE % axis.PERIOD
    count = tl.where(shifted % COMMON == 0, (axis.KERNEL - first + axis.PERIOD - 1) // axis.PERIOD, 0)
    return first, count, (shifted - first * axis.DILATION) // axis.STRIDE


@triton.jit
def gather(
    source: Strided,
    corner: tl.tuple,
    steps: tl.tuple,
    channel: tl.tensor,
    mask: tl.tensor,
    axes: tl.tuple,
    TRANSPOSED: tl.constexpr,
    CHECKS: tl.constexpr = True,
) -> tl.tuple:
    """Load from source [batch, *spatial, channels] for the tap that is `steps` after the first: (values, mask).

    In the padding, the values are 0 and the mask is false. Without CHECKS, the given mask already says so.

    Pixels (`corner`) and taps (`steps`, `channel`) broadcast against each other. Their offsets are summed apart,
    so that whichever does not change is computed outside the caller's loop.
    """
    reach = channel * unhint(source.strides[len(axes) + 1])
    for dim in tl.static_range(len(axes)):
        position = corner[dim + 1]
        if axes[dim].KERNEL > 1:
            shift = steps[dim] * (-axes[dim].STEP if TRANSPOSED else axes[dim].STEP)
            reach += shift * unhint(source.strides[dim + 1])
            position += shift
        if CHECKS and axes[dim].CHECKED:
            mask &= (position >= 0) & (position < axes[dim].source)
    return tl.load(source.ptr + (offset(source, corner, 0) + reach), mask=mask, other=0.0), mask


class Reciprocal(NamedTuple):
    """For an index below 2^30, index // size is index * multiplier >> shift."""

    size: int
    multiplier: int
    shift: int


class Divisors(NamedTuple):
    """The sizes that `unravel_quickly` divides by, from `by_multiplying` or `by_dividing`."""

    sizes: tl.tuple  # each a `Reciprocal`, or else each a hinted size
    ARE_RECIPROCALS: tl.constexpr


def by_multiplying(sizes: Sequence[int], index: tl.dtype) -> Divisors:
    """The usual way, since a GPU has no integer divider. It cannot serve 64-bit indices, which divide after all."""
    if index == tl.int64:
        return by_dividing([plain(size) for size in sizes])
    shifts = [30 + (size - 1).bit_length() for size in sizes]
    reciprocals = [Reciprocal(size, cdiv(1 << shift, size), shift) for size, shift in zip(sizes, shifts, strict=True)]
    return Divisors(tuple(reciprocals), tl.constexpr(True))


def by_dividing(sizes: Sequence[Hinted]) -> Divisors:
    """Slower, but the compiler still sees which of the coordinates are consecutive."""
    return Divisors(tuple(sizes), tl.constexpr(False))


@triton.jit
def unravel_quickly(index: tl.tensor, inner: Divisors) -> tl.tuple:
    """`unravel` for inner loops. `inner` has the sizes of all dimensions but the first."""
    if inner.ARE_RECIPROCALS:
        coords: tl.tuple = ()
        for dim in tl.static_range(len(inner.sizes) - 1, -1, -1):
            wide = index.to(tl.uint32).to(tl.uint64) * tl.cast(inner.sizes[dim].multiplier, tl.uint32).to(tl.uint64)
            quotient = (wide >> tl.cast(inner.sizes[dim].shift, tl.uint64)).to(tl.int32)
            coords = (index - quotient * inner.sizes[dim].size,) + coords
            index = quotient
        return (index,) + coords
    else:
        return unravel(index, inner.sizes)
