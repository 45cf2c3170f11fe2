"""Bringing the rows that count to the front, and their gradients back."""

import triton
import triton.language as tl

from tilewise.kernels.blocks.addressing import Strided, pointers, unhint


@triton.jit(do_not_specialize=["M", "height"])
def order_rows_kernel(
    labels: Strided,
    ignore_index: tl.tensor,
    order_ptr: tl.tensor,  # [M]: the rows that count from the front, and the ignored ones from the back
    count_ptr: tl.tensor,  # see `Kept`: for all rows, and then 16 bytes apart for each `height` of them
    index_ptr: tl.tensor,  # [M]: 0, 1, 2 and so on, which is where the products then find the rows
    M: int,
    height: int,
    BLOCK: tl.constexpr,
) -> None:
    """One program walks the labels."""
    count = 0
    for first in range(0, M, BLOCK):
        rows = first + tl.arange(0, BLOCK)
        label = tl.load(pointers(labels, (rows,)), mask=rows < M, other=0).to(tl.int64)
        counts = ((rows < M) & (label != ignore_index)).to(tl.int32)
        before = count + tl.cumsum(counts) - counts
        tl.store(order_ptr + tl.where(counts != 0, before, M - 1 - (rows - before)), rows, mask=rows < M)
        count += tl.sum(counts)
    pair = tl.arange(0, 2)
    tl.store(count_ptr + pair, count * (1 - pair))
    for chunk in range(tl.cdiv(M, height)):
        its_count = tl.minimum(tl.maximum(count - chunk * height, 0), height)
        tl.store(count_ptr + 4 * (1 + chunk) + pair, its_count * (1 - pair))
    for first in range(0, M, BLOCK):
        rows = first + tl.arange(0, BLOCK)
        tl.store(index_ptr + rows, rows, mask=rows < M)


@triton.jit(do_not_specialize=["M"])
def move_rows_kernel(
    source: Strided,
    out: Strided,
    order_ptr: tl.tensor,
    count_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    divisor_ptr: tl.tensor,
    M: int,
    N: tl.tuple,
    BACK: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """out = source[order], or with BACK out[order] = source. Ignored rows are not read, and become zeros.

    Without `order_ptr` the rows stay in place. With dy they are multiplied by dy / divisor.
    """
    positions = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    rows, counts = positions, positions < M
    if order_ptr is not None:
        rows = tl.load(order_ptr + positions, mask=positions < M, other=0)
        counts = positions < tl.load(count_ptr)
    if dy_ptr is not None:
        factor = tl.load(dy_ptr).to(source.ptr.dtype.element_ty)
        if divisor_ptr is not None:
            factor /= tl.load(divisor_ptr)
        counts &= tl.load(count_ptr) > 0  # without rows the gradients are zero, even if the factor is not finite
    for first in range(tl.program_id(1) * BLOCK_N, unhint(N), tl.num_programs(1) * BLOCK_N):
        cols = (first + tl.arange(0, BLOCK_N))[None, :]
        mask = (positions < M) & (cols < unhint(N))
        values = tl.load(pointers(source, (positions if BACK else rows, cols)), mask=mask & counts, other=0.0)
        if dy_ptr is not None:
            values = tl.where(counts, values * factor, 0.0)
        tl.store(pointers(out, (rows if BACK else positions, cols)), values, mask=mask)
