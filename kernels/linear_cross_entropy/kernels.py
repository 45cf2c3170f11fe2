"""Bringing the rows that count to the front, and their gradients back."""

import triton
import triton.language as tl

from tilewise.kernels.blocks.addressing import Strided, pointers, unhint


@triton.jit(do_not_specialize=["M"])
def order_rows_kernel(
    labels: Strided,
    ignore_index: tl.tensor,
    order_ptr: tl.tensor,  # [M]: the rows that count from the front, and the ignored ones from the back
    count_ptr: tl.tensor,  # see `Kept`
    index_ptr: tl.tensor,  # [M]: 0, 1, 2 and so on, which is where the products then find the rows
    M: int,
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
    tl.store(count_ptr, count)
    tl.store(count_ptr + 1, 0)
    for first in range(0, M, BLOCK):
        rows = first + tl.arange(0, BLOCK)
        tl.store(index_ptr + rows, rows, mask=rows < M)


@triton.jit(do_not_specialize=["M"])
def move_rows_kernel(
    source: Strided,
    out: Strided,
    order_ptr: tl.tensor,
    count_ptr: tl.tensor,
    M: int,
    N: tl.tuple,
    BACK: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """out = source[order], or with BACK out[order] = source. Ignored rows are not read, and become zeros."""
    positions = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    rows = tl.load(order_ptr + positions, mask=positions < M, other=0)
    counts = positions < tl.load(count_ptr)
    for first in range(tl.program_id(1) * BLOCK_N, unhint(N), tl.num_programs(1) * BLOCK_N):
        cols = (first + tl.arange(0, BLOCK_N))[None, :]
        mask = (positions < M) & (cols < unhint(N))
        values = tl.load(pointers(source, (positions if BACK else rows, cols)), mask=mask & counts, other=0.0)
        tl.store(pointers(out, (rows if BACK else positions, cols)), values, mask=mask)
