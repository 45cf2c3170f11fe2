"""Tiles whose pixels are a box of the images, such as 2 images x 8 x 8, and not a run of them.

What one tap reads for a box is a box too. TMA copies that with one instruction, and reads zeros beyond the edges, so
the padding costs nothing. Without TMA, the pixels still keep their offsets from the box's corner.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from tilewise.kernels.blocks.addressing import Hinted, cdiv, coords_of, round_up
from tilewise.kernels.conv.geometry import Geometry
from tilewise.kernels.conv.window import Divisors, unravel_quickly

Box = tuple[int, ...]  # (images, *sides), all powers of two

# Neither limit has been measured.
_MOST_IMAGES = 4  # in a box
_MOST_ROUNDING_PERCENT = 25  # that rounding the batch up to whole boxes may add to the work


class Pixels(NamedTuple):
    """A kernel argument: the pixels that are cut into tiles, either as runs or as boxes."""

    total: Hinted | None  # for runs: the pixels of all images
    images: Hinted | None  # for boxes: the batch size
    sizes: Divisors  # an image's sides, in pixels for runs and in boxes for boxes


def box_of(batch: int, sizes: Sequence[int], pixels: int) -> Box | None:
    """A compact box of so many pixels that cuts the images evenly, if the batch nearly fills such boxes."""
    sides = [1] * len(sizes)
    for _ in range(pixels.bit_length()):
        for dim in reversed(range(len(sizes))):
            if math.prod(sides) < pixels and sizes[dim] % (2 * sides[dim]) == 0:
                sides[dim] *= 2
    images = pixels // math.prod(sides)
    fills = images <= _MOST_IMAGES and 100 * round_up(batch, images) <= (100 + _MOST_ROUNDING_PERCENT) * batch
    return (images, *sides) if fills else None


def boxes_along(sizes: Sequence[int], box: Box) -> list[int]:
    """How many boxes lie along each side of an image."""
    return [size // side for size, side in zip(sizes, box[1:], strict=True)]


def box_count(batch: int, sizes: Sequence[int], box: Box) -> int:
    return cdiv(batch, box[0]) * math.prod(boxes_along(sizes, box))


def spans_of(box: Box, kernel: Sequence[int], geometry: Geometry) -> tuple[int, ...]:
    """The sizes of what all taps read for a box."""
    axes = zip(box[1:], kernel, geometry.stride, geometry.dilation, strict=True)
    return box[0], *((side - 1) * stride + (taps - 1) * dilation + 1 for side, taps, stride, dilation in axes)


@triton.jit
def first_pixel(index: tl.tensor, pixels: Pixels, BOX: tl.constexpr) -> tl.tuple:
    """Of the box with that index: (image, *position)."""
    place = unravel_quickly(index, pixels.sizes)
    pixel: tl.tuple = ()
    for dim in tl.static_range(len(place)):
        pixel = pixel + (place[dim] * BOX[dim],)
    return pixel


@triton.jit
def within(offs: tl.tensor, BOX: tl.constexpr) -> tl.tuple:
    """How far a box's pixels `offs` lie from its first."""
    sides: tl.tuple = ()
    for dim in tl.static_range(1, len(BOX)):
        sides = sides + (BOX[dim],)
    return coords_of(offs, sides)
