"""The sum of x * factor over any set of dimensions.

The dimensions are sorted into two groups, summed and kept, and each group is walked as one flat index. So
leading, trailing, middle and scattered dimensions are all the same two-dimensional problem.
"""

import triton
import triton.language as tl

from tilewise.kernels.arithmetic.kernels import decode
from tilewise.kernels.blocks.addressing import Strided, pointers, store_or_add, unhint, unravel, widen


@triton.jit(do_not_specialize=["scale"])
def sum_to_kernel(
    x: Strided,  # this and the next two are indexed [*summed, *kept]
    factor: Strided,
    side: Strided,  # receives x * side_factor, unsummed, while x is at hand
    side_factor: Strided,  # [*kept]
    out: Strided,  # [chunks, *kept]
    summed: tl.tuple,  # (count, inner sizes)
    kept: tl.tuple,
    scale: tl.int64,
    SCALED: tl.constexpr,
    ADD_TO_OUT: tl.constexpr,
    ADD_TO_SIDE: tl.constexpr,
    AXIS: tl.constexpr,  # of the tile, that is summed; Triton lays threads along the last unless it knows better
    BLOCK_S: tl.constexpr,
    BLOCK_K: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    offs_k = tl.expand_dims(tl.program_id(0).to(INDEX) * BLOCK_K + tl.arange(0, BLOCK_K), AXIS)
    kept_coords = unravel(offs_k, kept[1])
    is_kept = offs_k < unhint(kept[0])
    chunk = tl.program_id(1).to(INDEX)
    dtype: tl.constexpr = x.ptr.dtype.element_ty
    acc = widen(tl.zeros((BLOCK_K if AXIS else BLOCK_S, BLOCK_S if AXIS else BLOCK_K), dtype))
    if side is not None:
        multiplier = _load(side_factor, kept_coords, is_kept, dtype)
    for step in range(chunk, tl.cdiv(tl.cast(unhint(summed[0]), INDEX), BLOCK_S), tl.num_programs(1)):
        offs_s = tl.expand_dims(step * BLOCK_S + tl.arange(0, BLOCK_S), 1 - AXIS)
        coords = unravel(offs_s, summed[1]) + kept_coords
        mask = is_kept & (offs_s < unhint(summed[0]))
        value = _load(x, coords, mask, dtype)
        term = value
        if factor is not None:
            term *= _load(factor, coords, mask, dtype)
        acc += term
        if side is not None:
            store_or_add(side, coords, value * multiplier, mask, ADD_TO_SIDE)
    total = tl.sum(acc, axis=AXIS, keep_dims=True)
    if SCALED:
        total *= decode(scale, total.dtype)
    store_or_add(out, (chunk,) + kept_coords, total, is_kept, ADD_TO_OUT)


@triton.jit
def _load(tensor: Strided, coords: tl.tuple, mask: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return widen(tl.load(pointers(tensor, coords), mask=mask, other=0).to(dtype))
