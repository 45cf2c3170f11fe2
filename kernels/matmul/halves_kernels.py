"""float32 accuracy from three float16 products, with a guard (after Ootomo and Yokota, arXiv 2203.03341).

Each operand is scaled by a power of two that brings its largest magnitude near 2^15, and split once into
two float16 planes: x = high + low / 2^11. That holds 22 bits of every value within 2^29 of the largest, and
any smaller value to within 2^-36. So over K terms, a sum is off by at most K 2^-20 for want of range.

The guard accepts a tile if each of its rows and columns has an entry of 16 K or more, so that this error
is below that entry's float32 rounding; typical entries are 2^26 sqrt(K). Rows and columns that are zero in
the operand need no test. Any other tile, and any with inf or NaN, is left to `repair_kernel`.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewise.kernels.addressing import pointers, unhint
from tilewise.kernels.epilogue import EpilogueArguments, finish
from tilewise.kernels.matmul.persistent_kernel import load_tile
from tilewise.kernels.matmul.pointer_kernel import Matrix, tile_product
from tilewise.kernels.matmul.schedule import find_tile


class Halves(NamedTuple):
    """One operand and the scratch that its split fills."""

    source: Any  # a Matrix
    high: Any  # Strided float16 planes, whose rows are padded to 16 elements
    low: Any
    maxima_ptr: Any  # for each program of `measure_kernel`, the bits of the largest magnitude that it saw
    exponent_ptr: Any  # the operand is its planes times 2^exponent
    live_rows_ptr: Any  # 1 where a row holds anything but zeros
    live_cols_ptr: Any


class Scale(NamedTuple):
    """What the product needs of a `Halves`: `live_ptr` runs along the result's rows for a, its columns for b."""

    exponent_ptr: Any
    live_ptr: Any


@triton.jit
def measure_kernel(operands: tl.tuple, ROWS: tl.constexpr, COLS: tl.constexpr) -> None:
    """Find each operand's largest magnitude, and clear its flags for `split_kernel`."""
    for i in tl.static_range(len(operands)):
        x = operands[i]
        height, width = unhint(x.source.sizes[0]), unhint(x.source.sizes[1])
        largest = tl.zeros((ROWS, COLS), tl.int32)
        for tile in range(tl.program_id(0), tl.cdiv(height, ROWS) * tl.cdiv(width, COLS), tl.num_programs(0)):
            rows, cols, values = _load(x.source, tile, ROWS, COLS)
            # As integers, magnitudes keep their order, and NaN is the largest.
            largest = tl.maximum(largest, values.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
            tl.store(x.live_rows_ptr + rows, 0, mask=(rows < height) & (tile % tl.cdiv(width, COLS) == 0))
            tl.store(x.live_cols_ptr + cols, 0, mask=(cols < width) & (tile < tl.cdiv(width, COLS)))
        tl.store(x.maxima_ptr + tl.program_id(0), tl.max(largest))


@triton.jit
def split_kernel(operands: tl.tuple, ROWS: tl.constexpr, COLS: tl.constexpr, PROGRAMS: tl.constexpr) -> None:
    for i in tl.static_range(len(operands)):
        x = operands[i]
        height, width = unhint(x.source.sizes[0]), unhint(x.source.sizes[1])
        programs = tl.arange(0, PROGRAMS)
        largest = tl.max(tl.load(x.maxima_ptr + programs, mask=programs < tl.num_programs(0), other=0))
        exponent = tl.maximum((largest >> 23) - 127 - 14, -126)
        tl.store(x.exponent_ptr, exponent, mask=tl.program_id(0) == 0)
        tiles = tl.cdiv(height, ROWS) * tl.cdiv(width, COLS)
        for visit in range(tl.program_id(0), tiles, tl.num_programs(0)):
            # Backwards, because what `measure_kernel` read last is still in L2.
            rows, cols, values = _load(x.source, tiles - 1 - visit, ROWS, COLS)
            scaled = values * _power_of_two(-exponent)
            high = scaled.to(tl.float16)
            coords = (rows[:, None], cols[None, :])
            padded = (rows < height)[:, None] & (cols < tl.cdiv(width, 16) * 16)[None, :]
            tl.store(pointers(x.high, coords), high, mask=padded)
            if x.low is not None:
                tl.store(pointers(x.low, coords), (scaled - high.to(tl.float32)) * 2048, mask=padded)
            # Programs race here, but all write the same value.
            live = (values != 0).to(tl.int32)
            tl.store(x.live_rows_ptr + rows, 1, mask=tl.max(live, axis=1) != 0)
            tl.store(x.live_cols_ptr + cols, 1, mask=tl.max(live, axis=0) != 0)


@triton.jit(do_not_specialize=["M", "steps", "splits"])
def halves_matmul_kernel(
    a_high_desc: tl.tensor_descriptor,
    a_low_desc: tl.tensor_descriptor,  # None for TF32, whose 11 bits the high plane holds alone
    b_high_desc: tl.tensor_descriptor,
    b_low_desc: tl.tensor_descriptor,
    a_scale: Scale,
    b_scale: Scale,
    rejected_ptr: tl.tensor,  # [1 + work items a program, programs]: a count, then the work items left to repair
    M: int,
    N: tl.tuple,
    steps: int,
    splits: int,
    epilogue: EpilogueArguments,
    FORWARD: tl.constexpr,
    DERIVATIVE: tl.constexpr,
    A_TRANSPOSED: tl.constexpr,
    B_TRANSPOSED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PIECES: tl.constexpr,
) -> None:
    pid, programs = tl.program_id(0), tl.num_programs(0)
    tiles_m, tiles_n = tl.cdiv(M, BLOCK_M), tl.cdiv(unhint(N), BLOCK_N)
    exponent = tl.load(a_scale.exponent_ptr) + tl.load(b_scale.exponent_ptr)
    rejected = 0
    for work in tl.range(pid, tiles_m * tiles_n * splits, programs, flatten=True):
        pid_m, pid_n, split = find_tile(work, tiles_m, tiles_n)
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(tl.maximum(steps, 1)):
            k = (split * steps + step) * BLOCK_K
            a_high = load_tile(a_high_desc, pid_m * BLOCK_M, k, A_TRANSPOSED)
            b_high = load_tile(b_high_desc, k, pid_n * BLOCK_N, B_TRANSPOSED)
            if a_low_desc is None:
                acc = tl.dot(a_high, b_high, acc)
            else:
                a_low = load_tile(a_low_desc, pid_m * BLOCK_M, k, A_TRANSPOSED)
                b_low = load_tile(b_low_desc, k, pid_n * BLOCK_N, B_TRANSPOSED)
                small = tl.dot(a_high, b_low, tl.dot(a_low, b_high))
                # Tensor cores truncate their accumulator, so the long sum is kept outside them.
                acc += tl.dot(a_high, b_high, small * (1 / 2048))

        offs_m = pid_m * BLOCK_M + tl.arange(0, BLOCK_M)
        offs_n = pid_n * BLOCK_N + tl.arange(0, BLOCK_N)
        live_m = tl.load(a_scale.live_ptr + offs_m, mask=offs_m < M, other=0) != 0
        live_n = tl.load(b_scale.live_ptr + offs_n, mask=offs_n < unhint(N), other=0) != 0
        # From an exponent of 80 on, sums may overflow, and only the plain order gives PyTorch's inf and NaN.
        accepted = _is_accurate(acc, live_m, live_n, 16.0 * BLOCK_K * steps) & (exponent < 80)
        rejected += (~accepted).to(tl.int32)
        tl.store(rejected_ptr + rejected * programs + pid, work, mask=~accepted)

        acc = acc * _power_of_two(exponent >> 1) * _power_of_two(exponent - (exponent >> 1))
        stored = (offs_m < M) & accepted
        finish(acc, split * M + offs_m, stored, pid_n * BLOCK_N, unhint(N), epilogue, FORWARD, DERIVATIVE, PIECES)
    tl.store(rejected_ptr + pid, rejected)


@triton.jit(do_not_specialize=["M", "depth"])
def repair_kernel(
    a: Matrix,
    b: Matrix,
    rejected_ptr: tl.tensor,
    M: int,
    N: tl.tuple,
    depth: int,
    epilogue: EpilogueArguments,
    FORWARD: tl.constexpr,
    DERIVATIVE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PART: tl.constexpr,
) -> None:
    """Compute the rejected tiles from the float32 operands, a PART x PART piece to a program. Usually idle."""
    pid, programs = tl.program_id(0), tl.num_programs(0)
    for i in range(tl.load(rejected_ptr + pid)):
        work = tl.load(rejected_ptr + (i + 1) * programs + pid)
        pid_m, pid_n, split = find_tile(work, tl.cdiv(M, BLOCK_M), tl.cdiv(unhint(N), BLOCK_N))
        offs_m = pid_m * BLOCK_M + tl.program_id(1) * PART + tl.arange(0, PART)
        first_n = pid_n * BLOCK_N + tl.program_id(2) * PART
        acc = tile_product(a, b, offs_m, first_n + tl.arange(0, PART), split * depth, depth, "six", 32)
        finish(acc, split * M + offs_m, offs_m < M, first_n, unhint(N), epilogue, FORWARD, DERIVATIVE)


@triton.jit
def _is_accurate(acc: tl.tensor, live_m: tl.tensor, live_n: tl.tensor, least: tl.tensor) -> tl.tensor:
    size = acc.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    by_row, by_col = tl.max(size, axis=1), tl.max(size, axis=0)
    floor = least.to(tl.int32, bitcast=True)
    # The worst line: 0 is all zeros, 2 large enough, 3 too small, and 4 holds inf or NaN.
    rows = tl.max(tl.where(by_row >= 0x7F800000, 4, tl.where(live_m, 2 + (by_row < floor).to(tl.int32), 0)))
    cols = tl.max(tl.where(live_n, 2 + (by_col < floor).to(tl.int32), 0))
    return (rows < 4) & ((rows == 0) | (cols == 0) | ((rows == 2) & (cols == 2)))


@triton.jit
def _load(x: Matrix, tile: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr) -> tl.tuple:
    height, width = unhint(x.sizes[0]), unhint(x.sizes[1])
    rows = tile // tl.cdiv(width, COLS) * ROWS + tl.arange(0, ROWS)
    cols = tile % tl.cdiv(width, COLS) * COLS + tl.arange(0, COLS)
    exists = (rows < height)[:, None] & (cols < width)[None, :]
    return rows, cols, tl.load(pointers(x, (rows[:, None], cols[None, :])), mask=exists, other=0.0)


@triton.jit
def _power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)
