"""a + alpha * b and a * b, for floats, integers and bool; and x * factor + residual, for floats.

An operand that is None stands for `number`. A broadcast one has stride 0, so the cache serves its repeats. RESULT is
the dtype that PyTorch's type promotion gives, and COMPUTE the one of 32 or 64 bits in which the arithmetic is done.
"""

import torch
import triton
import triton.language as tl

from tilewise.kernels.blocks.addressing import Place, Strided, pointers, scalar, unscalar
from tilewise.kernels.blocks.elementwise import block_coords
from tilewise.kernels.runtime import Number


@triton.jit(do_not_specialize=["number", "alpha"])
def add_kernel(
    a: Strided,
    b: Strided,
    out: Strided,
    walk: tl.tuple,
    number: tl.int64,
    alpha: tl.int64,
    SCALED: tl.constexpr,
    RESULT: tl.constexpr,
    COMPUTE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    coords, mask = block_coords(walk, BLOCK)
    x = _operand(a, number, Place(coords, mask), RESULT, COMPUTE)
    y = _operand(b, number, Place(coords, mask), RESULT, COMPUTE)
    if SCALED:
        y *= decode(alpha, COMPUTE)
    tl.store(pointers(out, coords), (x + y).to(RESULT), mask=mask)


@triton.jit(do_not_specialize=["number"])
def multiply_kernel(
    a: Strided,
    b: Strided,
    out: Strided,
    walk: tl.tuple,
    number: tl.int64,
    RESULT: tl.constexpr,
    COMPUTE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    coords, mask = block_coords(walk, BLOCK)
    x = _operand(a, number, Place(coords, mask), RESULT, COMPUTE)
    y = _operand(b, number, Place(coords, mask), RESULT, COMPUTE)
    tl.store(pointers(out, coords), (x * y).to(RESULT), mask=mask)


@triton.jit
def add_product_kernel(
    x: Strided,
    factor: Strided,
    residual: Strided,
    out: Strided,
    walk: tl.tuple,
    COMPUTE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    coords, mask = block_coords(walk, BLOCK)
    value = tl.load(pointers(x, coords), mask=mask).to(COMPUTE)
    value *= tl.load(pointers(factor, coords), mask=mask).to(COMPUTE)
    value += tl.load(pointers(residual, coords), mask=mask).to(COMPUTE)
    tl.store(pointers(out, coords), value, mask=mask)


@triton.jit
def _operand(x: Strided, number: tl.tensor, at: Place, RESULT: tl.constexpr, COMPUTE: tl.constexpr) -> tl.tensor:
    """As in PyTorch, a tensor is first promoted to the result's dtype, and a number is not."""
    if x is None:
        return decode(number, COMPUTE)
    else:
        return tl.load(pointers(x, at.coords), mask=at.mask).to(RESULT).to(COMPUTE)


def encode(number: Number, dtype: torch.dtype) -> int:
    """A number for `decode`, in a computation whose result is `dtype`."""
    if dtype.is_floating_point:
        return int(scalar(number, torch.float64))
    return int(bool(number)) if dtype == torch.bool else (int(number) + 2**63) % 2**64 - 2**63


@triton.jit
def decode(number: tl.tensor, COMPUTE: tl.constexpr) -> tl.tensor:
    """Every number arrives in 64 bits, so that one compiled kernel serves all values."""
    if COMPUTE.is_floating():
        return unscalar(number, tl.float64).to(COMPUTE)
    else:
        return tl.cast(number, COMPUTE)
