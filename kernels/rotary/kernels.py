"""Rotary embedding in both directions. Each element of a head's first half is paired with one of its second."""

import triton
import triton.language as tl

from tilewise.kernels.blocks.addressing import Strided, pointers, widen
from tilewise.kernels.blocks.elementwise import block_coords


@triton.jit
def rotary_kernel(
    x1: Strided,
    x2: Strided,
    cos1: Strided,
    cos2: Strided,
    sin1: Strided,
    sin2: Strided,
    y1: Strided,
    y2: Strided,
    walk: tl.tuple,
    TRANSPOSED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Multiply each pair by the matrix [[cos1, -sin1], [sin2, cos2]], or for the gradient by its transpose."""
    coords, mask = block_coords(walk, BLOCK)
    a, b = _load(x1, coords, mask), _load(x2, coords, mask)
    upper, lower = -_load(sin1, coords, mask), _load(sin2, coords, mask)
    if TRANSPOSED:
        upper, lower = lower, upper
    tl.store(pointers(y1, coords), a * _load(cos1, coords, mask) + b * upper, mask=mask)
    tl.store(pointers(y2, coords), b * _load(cos2, coords, mask) + a * lower, mask=mask)


@triton.jit
def _load(tensor: Strided, coords: tl.tuple, mask: tl.tensor) -> tl.tensor:
    return widen(tl.load(pointers(tensor, coords), mask=mask))
