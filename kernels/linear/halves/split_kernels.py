"""Splitting float32 operands into the float16 planes that `halves_kernels.py` multiplies."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewise.kernels.blocks.addressing import pointers, unhint
from tilewise.kernels.linear.schedule import Kept, locate


class Halves(NamedTuple):
    """One operand and the scratch that its split fills."""

    source: Any  # a Matrix
    kept: Kept | None  # the rows to take, if not all
    high: Any  # Strided float16 planes, whose rows are padded to 16 elements
    low: Any
    maxima_ptr: Any  # for each program of `measure_kernel`, the bits of the largest magnitude that it saw
    exponent_ptr: Any  # the operand is its planes times 2^exponent
    live_rows_ptr: Any  # 1 where a row holds anything but zeros
    live_cols_ptr: Any


@triton.jit
def measure_kernel(operands: tl.tuple, COUNT: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr) -> None:
    # Triton 3.6 cannot take the len() of a tuple that holds None.
    for i in tl.static_range(COUNT):
        _measure(operands[i], ROWS, COLS)


@triton.jit
def split_kernel(
    operands: tl.tuple, COUNT: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, PROGRAMS: tl.constexpr
) -> None:
    for i in tl.static_range(COUNT):
        _split(operands[i], ROWS, COLS, PROGRAMS)


@triton.jit
def _measure(x: Halves, ROWS: tl.constexpr, COLS: tl.constexpr) -> None:
    """Find the operand's largest magnitude, and clear its flags for `_split`."""
    height, width = _written_height(x), unhint(x.source.sizes[1])
    across = tl.cdiv(width, COLS)
    largest = tl.zeros((ROWS, COLS), tl.int32)
    for tile in range(tl.program_id(0), tl.cdiv(height, ROWS) * across, tl.num_programs(0)):
        rows, cols, values = _load(x, tile, ROWS, COLS)
        # As integers, magnitudes keep their order, and NaN is the largest.
        largest = tl.maximum(largest, values.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
        tl.store(x.live_rows_ptr + rows, 0, mask=(rows < height) & (tile % across == 0))
        tl.store(x.live_cols_ptr + cols, 0, mask=(cols < width) & (tile < across))
    tl.store(x.maxima_ptr + tl.program_id(0), tl.max(largest))


@triton.jit
def _split(x: Halves, ROWS: tl.constexpr, COLS: tl.constexpr, PROGRAMS: tl.constexpr) -> None:
    height, width = _written_height(x), unhint(x.source.sizes[1])
    programs = tl.arange(0, PROGRAMS)
    largest = tl.max(tl.load(x.maxima_ptr + programs, mask=programs < tl.num_programs(0), other=0))
    exponent = tl.maximum((largest >> 23) - 127 - 14, -112)
    tl.store(x.exponent_ptr, exponent, mask=tl.program_id(0) == 0)
    tiles = tl.cdiv(height, ROWS) * tl.cdiv(width, COLS)
    for visit in range(tl.program_id(0), tiles, tl.num_programs(0)):
        # Backwards, because what `_measure` read last is still in L2.
        rows, cols, values = _load(x, tiles - 1 - visit, ROWS, COLS)
        scaled = values * exp2(-exponent)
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


@triton.jit
def _written_height(x: Halves) -> tl.tensor:
    """The planes' rows that a product may read: all, or the kept ones and zeros to the end of their last tile."""
    height = unhint(x.source.sizes[0])
    if x.kept is not None:
        height = tl.minimum(height, (tl.load(x.kept.count_ptr) // 128 + 1) * 128)
    return height


@triton.jit
def _load(x: Halves, tile: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr) -> tl.tuple:
    height, width = unhint(x.source.sizes[0]), unhint(x.source.sizes[1])
    rows = tile // tl.cdiv(width, COLS) * ROWS + tl.arange(0, ROWS)
    cols = tile % tl.cdiv(width, COLS) * COLS + tl.arange(0, COLS)
    sources = rows
    if x.kept is not None:
        sources = locate(x.kept, rows, tl.load(x.kept.count_ptr), False)
    exists = (sources < height)[:, None] & (cols < width)[None, :]
    return rows, cols, tl.load(pointers(x.source, (sources[:, None], cols[None, :])), mask=exists, other=0.0)


@triton.jit
def exp2(exponent: tl.tensor) -> tl.tensor:
    """Exactly 2^exponent, for an integer from -126 to 127."""
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)
