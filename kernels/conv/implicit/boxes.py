"""Tiles whose pixels are a box of the images, such as 2 images x 8 x 8, and not a run of them.

What one tap reads for a box is a box too. TMA copies that with one instruction, and reads zeros beyond the edges, so
the padding costs nothing. Without TMA, the pixels still keep their offsets from the box's corner.
"""

import math
from collections.abc import Sequence

import triton
import triton.language as tl

from tilewise.kernels.blocks.addressing import cdiv, round_up, unravel
from tilewise.kernels.conv.geometry import Geometry
from tilewise.kernels.conv.window import unravel_quickly

Box = tuple[int, ...]  # (images, *sides), all powers of two


def box_of(batch: int, sizes: Sequence[int], pixels: int) -> Box | None:
    """A compact box of so many pixels that cuts the images evenly, if the batch nearly fills such boxes."""
    sides = [1] * len(sizes)
    for _ in range(pixels.bit_length()):
        for dim in reversed(range(len(sizes))):
            if math.prod(sides) < pixels and sizes[dim] % (2 * sides[dim]) == 0:
                sides[dim] *= 2
    images = pixels // math.prod(sides)
    return (images, *sides) if images <= 4 and 4 * round_up(batch, images) <= 5 * batch else None


def counts_of(sizes: Sequence[int], box: Box | None) -> list[int]:
    """How many boxes lie along each side of an image. Without a box, how many pixels."""
    return list(sizes) if box is None else [size // side for size, side in zip(sizes, box[1:], strict=True)]


def box_count(batch: int, sizes: Sequence[int], box: Box) -> int:
    return cdiv(batch, box[0]) * math.prod(counts_of(sizes, box))


def spans_of(box: Box, kernel: Sequence[int], geometry: Geometry) -> tuple[int, ...]:
    """The sizes of what all taps read for a box."""
    axes = zip(box[1:], kernel, geometry.stride, geometry.dilation, strict=True)
    return box[0], *((side - 1) * stride + (taps - 1) * dilation + 1 for side, taps, stride, dilation in axes)


@triton.jit
def first_pixel(index: tl.tensor, counts: tl.tuple, BOX: tl.constexpr) -> tl.tuple:
    """Of the box with that index: (image, *position)."""
    place = unravel_quickly(index, counts)
    pixel: tl.tuple = ()
    for dim in tl.static_range(len(place)):
        pixel = pixel + (place[dim] * BOX[dim],)
    return pixel


@triton.jit
def within(offs: tl.tensor, BOX: tl.constexpr) -> tl.tuple:
    """How far a box's pixels `offs` lie from its first."""
    sides: tl.tuple = ()
    for dim in tl.static_range(1, len(BOX)):
        sides = sides + ((BOX[dim], 1),)
    return unravel(offs, sides)
