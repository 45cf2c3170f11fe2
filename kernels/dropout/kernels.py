"""Dropout in both directions."""

import triton
import triton.language as tl

from tilewise.kernels.blocks.addressing import Strided, pointers, store_or_add, widen
from tilewise.kernels.blocks.dropping import drop
from tilewise.kernels.blocks.elementwise import block_coords, block_number


@triton.jit(do_not_specialize=["threshold", "scale"])
def dropout_kernel(
    x: Strided,
    y: Strided,
    walk: tl.tuple,
    seed_ptr: tl.tensor,
    threshold: int,
    scale: tl.tensor,
    ACCUMULATE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    coords, mask = block_coords(walk, BLOCK)
    value = widen(tl.load(pointers(x, coords), mask=mask))
    counters = block_number(walk) * (BLOCK // 4) + tl.arange(0, BLOCK // 4)
    store_or_add(y, coords, drop(value, counters, seed_ptr, threshold, scale), mask, ACCUMULATE)
