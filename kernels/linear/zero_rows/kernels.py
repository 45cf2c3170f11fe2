"""Finding the zero rows of a gradient, listing the others, and giving the zero rows their result."""

import triton
import triton.language as tl

from tilewise.kernels.blocks.addressing import pointers, unhint, widen
from tilewise.kernels.blocks.copy import CopyArguments, copy_tile
from tilewise.kernels.blocks.dot import zeros_for
from tilewise.kernels.blocks.epilogue import EpilogueArguments, finish
from tilewise.kernels.linear.operands import Bounded, load_at

FIRST_LOOK = tl.constexpr(64)  # columns


@triton.jit
def scan_kernel(
    dz: Bounded,  # with contiguous rows
    live_ptr: tl.tensor,  # [M]: whether a row holds anything but zeros
    counts_ptr: tl.tensor,  # [programs]: how many of a program's rows do
    count_ptr: tl.tensor,  # see `Kept`
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """The first few columns settle most rows that are not zero, so a dense gradient is hardly read."""
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    mask, width = rows < unhint(dz.sizes[0]), unhint(dz.sizes[1])
    live = _any_in_row(load_at(dz, rows, tl.arange(0, FIRST_LOOK)) != 0)
    if _any(mask & ~live):
        # Whatever its pitch, a row is read in whole 16 bytes, from the first such boundary on. Its end comes last.
        VECTOR: tl.constexpr = 128 // dz.ptr.dtype.element_ty.primitive_bitwidth
        starts = pointers(dz, (rows,))
        starts = tl.multiple_of(starts + (-starts.to(tl.int64) & 15) * VECTOR // 16, 16)
        whole = tl.maximum(width // VECTOR - 1, 0) * VECTOR
        seen = tl.zeros((BLOCK_M, BLOCK_N), tl.int1)
        for first in tl.range(0, whole, BLOCK_N, num_stages=3):
            cols = first + tl.arange(0, BLOCK_N)
            wanted = (mask & ~live)[:, None] & (cols < whole)[None, :]
            seen |= tl.load(starts[:, None] + cols[None, :], mask=wanted, other=0.0) != 0
        live |= _any_in_row(seen) | _any_in_row(load_at(dz, rows, whole + tl.arange(0, 2 * VECTOR)) != 0)
    _store_flags(live, rows, mask, live_ptr, counts_ptr, count_ptr)


@triton.jit
def copy_and_scan_kernel(
    epilogue: CopyArguments,
    live_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    count_ptr: tl.tensor,
    FORWARD: tl.constexpr,
    DERIVATIVE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """The epilogue's backward, arranged so that each program sees whole rows."""
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    seen = tl.zeros((BLOCK_M, BLOCK_N), tl.int1)
    for first in tl.range(0, unhint(epilogue.width), BLOCK_N, num_stages=3):
        seen |= copy_tile(epilogue, rows, first, first + tl.arange(0, BLOCK_N), DERIVATIVE) != 0
    _store_flags(_any_in_row(seen), rows, rows < unhint(epilogue.M), live_ptr, counts_ptr, count_ptr)


@triton.jit(do_not_specialize=["M", "most"])
def compact_kernel(
    live_ptr: tl.tensor,
    counts_ptr: tl.tensor,  # for each BLOCK_M rows
    count_ptr: tl.tensor,
    index_ptr: tl.tensor,
    unscanned: Bounded,  # the gradient, if the flags are another one's: its dropped rows must be zero too
    x: Bounded,
    weight: Bounded,
    M: int,
    most: int,  # with more live rows than this, dropping the others does not pay, and all are kept
    features: tl.tuple,
    epilogue: EpilogueArguments,  # of dx, which is wanted if there is a `weight`
    FORWARD: tl.constexpr,
    DERIVATIVE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """List the live rows, and finish the others' rows of dx.

    0 * inf is NaN, so if the weight or a dropped row of x is not finite, all rows are kept after all.
    Programs along axis 0 take runs of blocks. Those along axis 1 share the columns.
    """
    pid, part, blocks = tl.program_id(0), tl.program_id(1), tl.cdiv(M, BLOCK_M)
    first_block = pid * tl.cdiv(blocks, tl.num_programs(0))
    end_block = tl.minimum(first_block + tl.cdiv(blocks, tl.num_programs(0)), blocks)
    total, before = 0, 0
    for first in range(0, blocks, 1024):
        ids = first + tl.arange(0, 1024)
        counts = tl.load(counts_ptr + ids, mask=ids < blocks, other=0)
        total += tl.sum(counts)
        before += tl.sum(tl.where(ids < first_block, counts, 0))
    tl.store(count_ptr, tl.where(total <= most, total, M), mask=(pid == 0) & (part == 0))

    if total <= most:
        must_keep = tl.zeros((BLOCK_M, BLOCK_N), tl.int1)
        first_col, stride = part * BLOCK_N, tl.num_programs(1) * BLOCK_N
        for block in range(first_block, end_block):
            rows = block * BLOCK_M + tl.arange(0, BLOCK_M)
            live = tl.load(live_ptr + rows, mask=rows < M, other=0).to(tl.int32)
            tl.store(index_ptr + before + tl.cumsum(live) - 1, rows, mask=(live != 0) & (part == 0))
            before += tl.sum(live)

            dropped = tl.where(live == 0, rows, M)
            for first in range(first_col, unhint(features), stride):
                if weight is not None:
                    zeros = zeros_for(epilogue.out.ptr, BLOCK_M, BLOCK_N)
                    finish(zeros, rows, dropped < M, first, unhint(features), epilogue, FORWARD, DERIVATIVE)
                    tl.debug_barrier()  # that may have written x
                if x is not None:
                    must_keep |= _is_inf_or_nan(load_at(x, dropped, first + tl.arange(0, BLOCK_N)))
            if unscanned is not None:
                for first in range(first_col, unhint(unscanned.sizes[1]), stride):
                    must_keep |= load_at(unscanned, dropped, first + tl.arange(0, BLOCK_N)) != 0

        if weight is not None:
            for first_row in range(pid * BLOCK_M, unhint(weight.sizes[0]), tl.num_programs(0) * BLOCK_M):
                for first in range(first_col, unhint(features), stride):
                    tile = load_at(weight, first_row + tl.arange(0, BLOCK_M), first + tl.arange(0, BLOCK_N))
                    must_keep |= _is_inf_or_nan(tile)
        tl.store(count_ptr + 1, M, mask=_any(must_keep))


@triton.jit
def _store_flags(
    live: tl.tensor, rows: tl.tensor, mask: tl.tensor, live_ptr: tl.tensor, counts_ptr: tl.tensor, count_ptr: tl.tensor
) -> None:
    tl.store(live_ptr + rows, live.to(tl.int8), mask=mask)
    tl.store(counts_ptr + tl.program_id(0), tl.sum(live.to(tl.int32)))
    tl.store(count_ptr + 1, 0, mask=tl.program_id(0) == 0)


@triton.jit
def _any(flags: tl.tensor) -> tl.tensor:
    return tl.max(flags.to(tl.int32)) != 0


@triton.jit
def _any_in_row(flags: tl.tensor) -> tl.tensor:
    return tl.max(flags.to(tl.int32), axis=1) != 0


@triton.jit
def _is_inf_or_nan(x: tl.tensor) -> tl.tensor:
    return ~(tl.abs(widen(x)) < float("inf"))
