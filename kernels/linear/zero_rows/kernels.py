"""Finding the zero rows of a gradient, listing the others, and giving the zero rows their result."""

import triton
import triton.language as tl

from tilewise.kernels.activation.device import Act
from tilewise.kernels.blocks.addressing import Strided, pointers, unhint, unravel, widen
from tilewise.kernels.blocks.copy import copy_tile
from tilewise.kernels.blocks.dot import zeros_for
from tilewise.kernels.blocks.dropping import DroppingArgument
from tilewise.kernels.blocks.epilogue import EpilogueArguments, finish
from tilewise.kernels.linear.pointer.kernels import Bounded


@triton.jit
def scan_kernel(
    dy: Strided,
    saved: Strided,
    dz: Strided,
    dresidual: Strided,
    sums_ptr: tl.tensor,  # [programs, N], for the bias gradient
    x: Bounded,
    live_ptr: tl.tensor,  # [M]: whether a row must be kept
    counts_ptr: tl.tensor,  # [programs]: how many of a program's rows
    poisoned_ptr: tl.tensor,  # cleared here for `compact_kernel`
    features: int,
    row_sizes: tl.tuple,
    M: tl.tuple,
    N: tl.tuple,
    width: tl.tuple,
    act: Act,
    dropping: DroppingArgument,
    FORWARD: tl.constexpr,
    DERIVATIVE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """The epilogue's backward, arranged so that each program sees whole rows."""
    pid = tl.program_id(0)
    rows = pid * BLOCK_M + tl.arange(0, BLOCK_M)
    mask = rows < unhint(M)
    if (dz is None and dresidual is None) and sums_ptr is None:
        # There is nothing to compute, so leave each row at its first nonzero. Mostly the first look settles it.
        live = _nonzero(dy, rows, mask, tl.arange(0, 32), row_sizes, N)
        first = 32
        while (first < unhint(N)) & _any(mask & ~live):
            live |= _nonzero(dy, rows, mask & ~live, first + tl.arange(0, 2 * BLOCK_N), row_sizes, N)
            first += 2 * BLOCK_N
    else:
        seen = tl.zeros((BLOCK_M, BLOCK_N), tl.int1)
        for first in tl.range(0, unhint(width), BLOCK_N, num_stages=3):
            cols = first + tl.arange(0, BLOCK_N)
            grad = copy_tile(
                dy, saved, dz, dresidual, rows, cols, row_sizes, M, N, width, act, DERIVATIVE, dropping, first
            )
            seen |= grad != 0
            if sums_ptr is not None:
                tl.store(sums_ptr + pid.to(tl.int64) * unhint(N) + cols, tl.sum(grad, axis=0), mask=cols < unhint(N))
        live = tl.max(seen.to(tl.int32), axis=1) != 0

    # 0 * inf is NaN, so a zero row stays if its input is not finite.
    if x is not None:
        if _any(mask & ~live):
            live |= _not_finite(x, rows, mask & ~live, BLOCK_N)
    tl.store(live_ptr + rows, live.to(tl.int8), mask=mask)
    tl.store(counts_ptr + pid, tl.sum(live.to(tl.int32)))
    if poisoned_ptr is not None:
        for start in range(pid * BLOCK_N, features, tl.num_programs(0) * BLOCK_N):
            ks = start + tl.arange(0, BLOCK_N)
            tl.store(poisoned_ptr + ks, 0, mask=ks < features)


@triton.jit(do_not_specialize=["M", "blocks", "most"])
def compact_kernel(
    live_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    count_ptr: tl.tensor,
    index_ptr: tl.tensor,
    copies: tl.tuple,  # pairs of a Bounded and the Strided that receives its kept rows
    weight: Bounded,
    poisoned_ptr: tl.tensor,  # [features]: the weight's columns that hold inf or NaN
    M: int,
    blocks: int,  # of BLOCK_M rows, as `scan_kernel` counted them
    most: int,  # with more live rows than this, dropping the others does not pay, and all are kept
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Programs along axis 0 take runs of blocks. Those along axis 1 share the columns of the copies."""
    pid, part, parts = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    first_block = pid * tl.cdiv(blocks, tl.num_programs(0))
    end_block = tl.minimum(first_block + tl.cdiv(blocks, tl.num_programs(0)), blocks)
    total, before = 0, 0
    for first in range(0, blocks, 1024):
        ids = first + tl.arange(0, 1024)
        counts = tl.load(counts_ptr + ids, mask=ids < blocks, other=0)
        total += tl.sum(counts)
        before += tl.sum(tl.where(ids < first_block, counts, 0))
    dropping = total <= most
    tl.store(count_ptr, tl.where(dropping, total, M), mask=(pid == 0) & (part == 0))

    for block in range(first_block, end_block):
        rows = block * BLOCK_M + tl.arange(0, BLOCK_M)
        if dropping:
            live = tl.load(live_ptr + rows, mask=rows < M, other=0).to(tl.int32)
            positions = before + tl.cumsum(live) - 1
            before += tl.sum(live)
            tl.store(index_ptr + positions, rows, mask=(live != 0) & (part == 0))
            for i in tl.static_range(len(copies)):
                _copy_rows(copies[i][0], copies[i][1], rows, positions, live != 0, BLOCK_N)
        else:
            tl.store(index_ptr + rows, rows, mask=(rows < M) & (part == 0))
            tl.store(live_ptr + rows, 1, mask=(rows < M) & (part == 0))

    if dropping:
        # The last tile of a copy is read whole, so its tail must be zeros: copy rows that do not exist.
        for start in range(total + pid * BLOCK_M, tl.cdiv(total, 128) * 128, tl.num_programs(0) * BLOCK_M):
            tail = start + tl.arange(0, BLOCK_M)
            for i in tl.static_range(len(copies)):
                _copy_rows(copies[i][0], copies[i][1], tail * 0 + M, tail, tail < tl.cdiv(total, 128) * 128, BLOCK_N)
        if weight is not None:
            _find_poisoned(weight, poisoned_ptr, pid * parts + part, tl.num_programs(0) * parts, BLOCK_M, BLOCK_N)


@triton.jit(do_not_specialize=["M"])
def fill_kernel(
    count_ptr: tl.tensor,
    live_ptr: tl.tensor,
    poisoned_ptr: tl.tensor,
    M: int,
    N: tl.tuple,
    epilogue: EpilogueArguments,
    FORWARD: tl.constexpr,
    DERIVATIVE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Finish the dropped rows of an input gradient. Their sums are 0, or NaN where a weight is not finite."""
    if tl.load(count_ptr) < M:
        across = tl.cdiv(unhint(N), BLOCK_N)
        for tile in range(tl.program_id(0), tl.cdiv(M, BLOCK_M) * across, tl.num_programs(0)):
            rows = tile // across * BLOCK_M + tl.arange(0, BLOCK_M)
            first = tile % across * BLOCK_N
            cols = first + tl.arange(0, BLOCK_N)
            dropped = tl.load(live_ptr + rows, mask=rows < M, other=1) == 0
            poisoned = tl.load(poisoned_ptr + cols, mask=cols < unhint(N), other=0) != 0
            acc = tl.where(poisoned[None, :], float("nan"), zeros_for(epilogue.out.ptr, BLOCK_M, BLOCK_N))
            finish(acc, rows, dropped, first, unhint(N), epilogue, FORWARD, DERIVATIVE)


@triton.jit
def _any(flags: tl.tensor) -> tl.tensor:
    return tl.max(flags.to(tl.int32)) != 0


@triton.jit
def _nonzero(
    dy: Strided, rows: tl.tensor, wanted: tl.tensor, cols: tl.tensor, row_sizes: tl.tuple, N: tl.tuple
) -> tl.tensor:
    ptrs = pointers(dy, unravel(rows[:, None], row_sizes) + (cols[None, :],))
    values = tl.load(ptrs, mask=wanted[:, None] & (cols < unhint(N))[None, :], other=0.0)
    return tl.max((values != 0).to(tl.int32), axis=1) != 0


@triton.jit
def _not_finite(x: Bounded, rows: tl.tensor, wanted: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tensor:
    found = tl.zeros((rows.shape[0], BLOCK_N), tl.int1)
    for first in tl.range(0, unhint(x.sizes[1]), BLOCK_N, num_stages=3):
        found |= _is_special(_load(x, rows, first + tl.arange(0, BLOCK_N), wanted))
    return tl.max(found.to(tl.int32), axis=1) != 0


@triton.jit
def _find_poisoned(
    weight: Bounded,
    poisoned_ptr: tl.tensor,
    program: tl.tensor,
    programs: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    across = tl.cdiv(unhint(weight.sizes[1]), BLOCK_N)
    for tile in range(program, tl.cdiv(unhint(weight.sizes[0]), BLOCK_M) * across, programs):
        rows = tile // across * BLOCK_M + tl.arange(0, BLOCK_M)
        cols = tile % across * BLOCK_N + tl.arange(0, BLOCK_N)
        special = _is_special(_load(weight, rows, cols, rows >= 0))
        tl.store(poisoned_ptr + cols, 1, mask=tl.max(special.to(tl.int32), axis=0) != 0)


@triton.jit
def _copy_rows(
    source: Bounded, to: Strided, rows: tl.tensor, positions: tl.tensor, wanted: tl.tensor, BLOCK_N: tl.constexpr
) -> None:
    width = unhint(source.sizes[1])
    for first in range(tl.program_id(1) * BLOCK_N, width, tl.num_programs(1) * BLOCK_N):
        cols = first + tl.arange(0, BLOCK_N)
        ptrs = pointers(to, (positions[:, None], cols[None, :]))
        tl.store(ptrs, _load(source, rows, cols, wanted), mask=wanted[:, None] & (cols < width)[None, :])


@triton.jit
def _load(x: Bounded, rows: tl.tensor, cols: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    mask = (wanted & (rows < unhint(x.sizes[0])))[:, None] & (cols < unhint(x.sizes[1]))[None, :]
    return tl.load(pointers(x, (rows[:, None], cols[None, :])), mask=mask, other=0.0)


@triton.jit
def _is_special(x: tl.tensor) -> tl.tensor:
    return ~(tl.abs(widen(x)) < float("inf"))
