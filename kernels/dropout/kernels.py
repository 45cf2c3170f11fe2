"""Dropout in both directions. Philox turns the seed and an element's index into its random number."""

import triton
import triton.language as tl

from tilewise.kernels.blocks.addressing import Strided, pointers, store_or_add, unscalar, widen
from tilewise.kernels.blocks.elementwise import block_coords, block_number

# Philox's authors found that seven rounds pass their statistical tests. The usual ten would take about as long
# as moving a 16-bit tensor through memory.
ROUNDS = tl.constexpr(7)


@triton.jit(do_not_specialize=["threshold", "scale"])
def dropout_kernel(
    x: Strided,
    y: Strided,
    walk: tl.tuple,
    seed_ptr: tl.tensor,
    threshold: int,  # p, in units of 2^-31
    scale: tl.tensor,
    ACCUMULATE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    coords, mask = block_coords(walk, BLOCK)
    value = widen(tl.load(pointers(x, coords), mask=mask))
    # One counter gives four numbers, for four neighbours.
    counters = block_number(walk) * (BLOCK // 4) + tl.arange(0, BLOCK // 4)
    a, b, c, d = tl.randint4x(tl.load(seed_ptr), counters, ROUNDS)
    random = tl.reshape(tl.join(tl.join(a, b), tl.join(c, d)), (BLOCK,))
    # A product, so that a dropped inf or NaN gives NaN, as in PyTorch.
    value *= tl.where((random >> 1).to(tl.int32) >= threshold, unscalar(scale, value.dtype), 0.0)
    store_or_add(y, coords, value, mask, ACCUMULATE)
