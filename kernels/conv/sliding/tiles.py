"""The sliding kernel's tile, and the pattern of registers that follows from it: pure functions of the filter.

A thread has 255 registers, and needs about (weights or sums + rows in the window * strip width) for each channel.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl

from tilewise.kernels.blocks.addressing import cdiv, power_of_two, round_up
from tilewise.kernels.blocks.bits import MASK_BITS
from tilewise.kernels.conv.geometry import Geometry
from tilewise.kernels.conv.sliding.strips import Pattern
from tilewise.kernels.runtime import Target, pinnable
from tilewise.kernels.runtime.general.sizes import choice
from tilewise.kernels.runtime.tuning import Family

# These, like the tiles in `choose`, come from reading machine code. None has been measured.
THREADS = 128  # a program
_SMALL_TAPS = 9  # up to so many weights fit in registers beside their gradients
_MOST_REACH = {(1, 1): 32, (1, 2): 16, (2, 1): 6, (2, 2): 4}  # in pixels, by (rank, depth). Halved for float64
_FEW_STRIPS = 16  # of one channel, in all images
_FILL_STEPS = 2  # that filling the load pipeline costs each chunk
_LEAST_CHUNK_STEPS, _MOST_CHUNKS = 4, 64


class FilterAxis(NamedTuple):
    """The filter in one direction, down or across."""

    kernel: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    @property
    def reach(self) -> int:
        """From its first tap to its last, in pixels."""
        return (self.kernel - 1) * self.dilation


class Problem(NamedTuple):
    shape: tuple[int, ...]  # the target's, with its channels last
    is_small: bool  # the filter, by `is_small`
    planes: bool
    jobs: int  # 2 where one pass gives dx and dw
    dtype: torch.dtype
    form: str = ""  # from `Operation.form`, for tuning tables only


class Tile(NamedTuple):
    width: int  # target columns of a strip
    block_s: int  # strips
    block_c: int  # channels
    stages: int
    resident: int  # programs that an SM has the registers for

    @property
    def registers(self) -> int | None:
        """A thread's allowance. Three programs just fit if ptxas economises; elsewhere that only makes it spill."""
        return None if self.resident == 3 else 255


def down_and_across(kernel: Sequence[int], geometry: Geometry) -> tuple[FilterAxis, FilterAxis]:
    """A 1d convolution slides over its batch, as the rows of one image."""
    *_, down, across = FilterAxis(), *map(FilterAxis, kernel, geometry.stride, geometry.before, geometry.dilation)
    return down, across


def fits(kernel: Sequence[int], depth: int, geometry: Geometry, dtype: torch.dtype) -> bool:
    """Whether the window and the weights fit in registers, for the convolution and for its gradients."""
    if geometry.rank > 2:
        return False
    most = _MOST_REACH[geometry.rank, depth] // (2 if dtype == torch.float64 else 1)
    ends = zip(down_and_across(kernel, geometry), (0, *geometry.after)[-2:], strict=True)
    return all(axis.stride <= 2 and max(axis.padding, after) <= axis.reach <= most for axis, after in ends)


def is_small(kernel: Sequence[int], geometry: Geometry) -> bool:
    """Whether one pass can give both dx and dw. Larger filters are limited by arithmetic anyway."""
    return math.prod(axis.reach + 1 for axis in down_and_across(kernel, geometry)) <= _SMALL_TAPS


def choose(problem: Problem, pins: Mapping[str, Any] = {}) -> Tile:
    """For planes, `spread_over_planes` then divides the threads between strips and channels."""
    small, jobs = problem.is_small, problem.jobs
    words = 2 if problem.dtype == torch.float64 else 1  # registers an element
    if problem.planes:
        tile = Tile(width=8 // words, block_s=THREADS, block_c=1, stages=3, resident=4 if small else 2)
    else:
        # Loads of 8 bytes pass through L1, which then serves the halo. Those of 16 bytes would go to L2 for it.
        channels_a_thread = (4 if small else 2) // words
        block_c = power_of_two(problem.shape[-1], 4, MASK_BITS)
        block_s = THREADS * channels_a_thread // block_c
        tile = Tile(4 // jobs, block_s, block_c, stages=4, resident=3 if small and jobs == 1 else 2)
    return tile._replace(**{name: value for name, value in pins.items() if name in Tile._fields})


def alternatives(problem: Problem, target: Target) -> list[Tile]:
    """What the tuner tries: the rules' tile with one thing changed. A strip stays whole strides wide."""
    usual = choose(problem)
    widths = [usual._replace(width=width) for width in (2 * usual.width, usual.width // 2) if width >= 2]
    depths = [usual._replace(stages=usual.stages + step) for step in (-1, 1)]
    return [*widths, *depths, *(usual._replace(resident=count) for count in (usual.resident - 1, 2 * usual.resident))]


FAMILY = Family("sliding", alternatives, lambda problem: "shape")
pinnable("sliding", **Tile.__annotations__, chunk_steps=int)


def spread_over_planes(tile: Tile, strips: int) -> Tile:
    """A warp takes 32 strips of one plane. Where a channel has only a few, it takes 8 from each of four."""
    block_s = 32 if strips > _FEW_STRIPS else 8
    return tile._replace(block_s=block_s, block_c=tile.block_s * tile.block_c // block_s)


def fit_stages(tile: Tile, pattern: Pattern, source_bytes: int, x_bytes: int, target: Target) -> Tile:
    """With no more stages than leave room for two programs. The bytes are those of one element of each stream."""
    source = pattern.ROWS_IN.value * sum(pattern.RUN_LENGTHS.value) * source_bytes
    stage = tile.block_s * tile.block_c * (source + pattern.ROWS_OUT.value * tile.width * x_bytes)
    epilogue = tile.block_s * tile.block_c * tile.width * 8
    return tile._replace(stages=max(min(tile.stages, (target.shared_memory // 2 - epilogue) // stage), 1))


def share_out(steps: int, warm_up: int, blocks_s: int, blocks_c: int, persistent: bool, slots: int) -> tuple[int, int]:
    """(steps in a chunk of rows, programs for each block of channels), on a card that runs `slots` programs.

    Cutting strips into chunks evens out the waves, but each chunk fills the pipeline and warms up anew. A `persistent`
    program takes several chunks, since adding up across the lanes, or loading a large filter, costs several rows.
    """

    def plan(chunks: int) -> tuple[int, int, int]:
        """The busiest slot's steps, and then the result."""
        chunk_steps = cdiv(steps, chunks)
        items = blocks_s * cdiv(steps, chunk_steps)
        turns = cdiv(items, max(slots // blocks_c, 1)) if persistent else 1
        slices = cdiv(items, turns)
        return cdiv(slices * blocks_c, slots) * turns * (chunk_steps + warm_up + _FILL_STEPS), chunk_steps, slices

    _, chunk_steps, slices = min(map(plan, range(1, min(cdiv(steps, _LEAST_CHUNK_STEPS), _MOST_CHUNKS) + 1)))
    return chunk_steps, slices


def pattern_of(
    down: FilterAxis, across: FilterAxis, pairs: bool, transposed: bool, planes: bool, width: int, source_size: int
) -> Pattern:
    """For strips of `width` target columns, from a source that has `source_size` columns."""

    def source_column(x: int, tap: int) -> int | None:
        if not transposed:
            return x * across.stride - across.padding + tap * across.dilation
        column, rest = divmod(x + across.padding - tap * across.dilation, across.stride)
        return None if rest else column

    source_width = width // across.stride if transposed else width * across.stride
    columns = [[source_column(x, tap) for tap in range(across.kernel)] for x in range(width)]
    used = [0, source_width - 1, *(column for row in columns for column in row if column is not None)]
    first, end = min(used), max(used) + 1
    runs = _runs(first, end, source_width) if planes else [(x, 1) for x in range(first, end)]
    starts, lengths = zip(*runs, strict=True)
    origins = [starts[0], starts[0] - sum(lengths)] if pairs else [starts[0]]  # of the row, and of its partner
    terms = [[-1 if x is None else x - origin for origin in origins for x in row] for row in columns]

    def filter_row(source_row: int, slot: int) -> int:
        distance = slot if transposed else down.reach - slot * down.stride + source_row - (down.stride - 1)
        return distance // down.dilation if 0 <= distance <= down.reach and distance % down.dilation == 0 else -1

    warm_up = down.reach // down.stride
    rows_in, rows_out = (1, down.stride) if transposed else (down.stride, 1)
    window = max(down.reach + 1, down.stride) if transposed else warm_up + 1
    fields = {
        "PLANES": planes,
        "TRANSPOSED": transposed,
        "KERNEL_ROWS": down.kernel,
        "KERNEL_COLUMNS": across.kernel,
        "PAIRS": pairs,
        "TERMS": len(terms[0]),
        "STRIDE": (down.stride, across.stride),
        "PADDING": (down.padding, across.padding),
        "DILATION": (down.dilation, across.dilation),
        "WIDTH": width,
        "SOURCE_WIDTH": source_width,
        "GRAIN": choice(math.gcd)(source_width, source_size),
        "RUN_COUNT": len(runs),
        "RUN_STARTS": starts,
        "RUN_LENGTHS": lengths,
        "COLUMN": tuple(map(tuple, terms)),
        "WINDOW": window,
        "ROWS_IN": rows_in,
        "ROWS_OUT": rows_out,
        "TAP": tuple(tuple(filter_row(row, slot) for slot in range(window)) for row in range(rows_in)),
        "WARM_UP": warm_up,
        "SKIPS": down.stride == 1 and down.kernel > 3,
        "SOURCE_SHIFT": 0 if transposed else down.reach - down.padding - (down.stride - 1),
        "TARGET_SHIFT": -down.padding if transposed else 0,
    }
    return Pattern(**{name: tl.constexpr(value) for name, value in fields.items()})


def _runs(first: int, end: int, own: int) -> list[tuple[int, int]]:
    """Aligned loads that cover the columns from `first` to `end`. An asynchronous copy takes 4 bytes or more."""
    body = min(own, 8)
    left, right = (power_of_two(halo, min(4, body), body) for halo in (-first, end - own))
    runs = [(x, left) for x in range(-round_up(-first, left), 0, left)] + [(x, body) for x in range(0, own, body)]
    return runs + [(x, right) for x in range(own, end, right)]
