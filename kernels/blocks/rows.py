"""Any tensor as a matrix whose rows are reduced. Norms, softmax, cross-entropy and pooling all work on this view.

Some dimensions count as the rows and the others as the columns, whatever their strides. A row is a token
for LayerNorm and a channel for BatchNorm, so memory may run along the rows or across them.

In a kernel, `rows` is [BLOCK_M, 1] and `cols` is [1, BLOCK_N], so that every per-row value broadcasts.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewise.kernels.blocks.addressing import (
    Hinted,
    Place,
    Strided,
    batched,
    cdiv,
    collapse,
    even_chunks,
    hinted,
    index_type,
    opaque,
    plain,
    pointers,
    power_of_two,
    store_or_add,
    strided,
    unhint,
    unravel,
    widen,
)
from tilewise.kernels.runtime import Target, launch, pinnable, pins


class RowTile(NamedTuple):
    block_m: int
    block_n: int
    warps: int
    stages: int  # of the load pipeline, in kernels that loop


pinnable("rows", **RowTile.__annotations__)

_MOST_CHUNKS = 512  # one tile of a merging kernel holds them all


def choose_chunks(tiles: int, steps: int, warps: int, target: Target) -> int:
    """Into how many chunks to cut each of `tiles` walks of `steps` steps, for the card to be full.

    One chunk spares the launches that merge them, so it wins if the walks are short or already many.
    """
    wanted = target.sm_count * 16 // warps  # as many warps as have room for 128 registers a thread
    if steps <= 4 or tiles >= wanted * 3 // 4:
        return 1
    return even_chunks(steps, min(max(wanted // tiles, 2), _MOST_CHUNKS))


def choose_tile(
    M: int,
    N: int,
    across: bool,
    itemsizes: Sequence[int],
    longest: int = 8192,
    least: int = 1,
    per_thread: int = 16,
    alone: int = False,
    piece: int = 4096,
) -> RowTile:
    """Whole rows if up to `longest` elements hold them, since then they are read once; or else a `piece` of one.

    `across` says that memory runs across the rows. The side of the tile along memory is at least `least`.
    `itemsizes` are those of all the matrices that the kernel reads or writes.

    With `alone`, a row of a few hundred or thousand elements gets a program to itself, with 32 elements a thread.
    Each thread pays for a row's reductions as for many elements, and up to 1024 they then stay inside one warp.
    """
    itemsize = max(itemsizes)
    scale = 2 if itemsize == 8 else 1  # a float64 takes two registers, and its divisions and exponentials many
    least_m = max(least, power_of_two(M, most=32 // itemsize)) if across else 1  # a 32-byte sector
    block_n = power_of_two(N, 1 if across else least)
    if alone and not across and scale == 1 and 512 <= block_n <= 4096:
        return RowTile(1, block_n, max(block_n // 1024, 1), 1)
    if least_m * block_n <= longest // scale**2:
        block_m = max(least_m, min(2048 // scale // block_n, 256))
    else:
        block_m = max(least, power_of_two(M, most=128 // itemsize)) if across else 1  # a cache line
        block_n = (4096 if across else piece) // scale // block_m
    # Sixteen elements a thread leave registers for five tiles. Each stage after the first buffers a tile of
    # every matrix that is read, and 64 KB for those leave room on every card.
    warps = power_of_two(block_m * block_n * scale // (32 * per_thread), 4, 16)
    return RowTile(block_m, block_n, warps, min(3, 1 + 65536 // (block_m * block_n * sum(itemsizes))))


class View(NamedTuple):
    """The matrix as a kernel argument."""

    M: Hinted
    N: Hinted
    row_sizes: tuple[Hinted, ...]
    col_sizes: tuple[Hinted, ...]
    INDEX: tl.constexpr
    COMPUTE: tl.constexpr
    WHOLE: tl.constexpr  # a tile holds whole rows
    RAGGED: tl.constexpr  # see `piece`
    STAGES: tl.constexpr


class Matrix:
    """Tensors of one shape as matrices, and a tile for them. The first tensor's strides decide the tile.

    `options` go to `choose_tile`. `ragged` takes effect only for rows longer than a tile, and their kernel must then
    read them only through `piece`.
    With `as_wide_as`, narrower matrices get the tile of that many columns, and so share its kernels.
    """

    def __init__(
        self,
        tensors: Sequence[Tensor | None],
        row_dims: Sequence[int],
        compute: torch.dtype,
        *,
        ragged: bool = False,
        across: bool | None = None,
        tile: RowTile | None = None,
        as_wide_as: int = 0,
        **options: int,
    ) -> None:
        present = [tensor for tensor in tensors if tensor is not None]
        first = present[0]
        col_dims = [dim for dim in range(first.dim()) if dim not in row_dims]
        rows, cols = collapse(tensors, row_dims), collapse(tensors, col_dims)
        self.M, self.N = M, N = math.prod(rows.sizes), math.prod(cols.sizes)
        across = runs_across(first, row_dims) if across is None else across
        strides = [None if r is None or c is None else r + c for r, c in zip(rows.strides, cols.strides, strict=True)]
        ragged = ragged and N % 8 > 0 and all(s in (None, (N if M > 1 else 0, 1)) for s in strides)
        if ragged:  # a second read, from cache, costs less than narrow loads
            options["longest"] = 4096
        width = max(N, as_wide_as)
        if tile is None:
            itemsizes = [8 if compute == torch.float64 else tensor.element_size() for tensor in present]
            tile = choose_tile(M, width, across, itemsizes, **options)._replace(**pins("rows"))
        self.tile = tile
        self.row_tiles, self.steps = cdiv(M, tile.block_m), cdiv(N, tile.block_n)
        ragged = ragged and self.steps > 1 and tile.block_m == 1
        self.operands = list(map(strided, tensors, [(1,)] * len(tensors) if ragged else strides))
        self.view = View(
            hinted(M) if across and M else plain(M),
            _width(cols.sizes, across),
            rows.inner_sizes,
            cols.inner_sizes,
            tl.constexpr(index_type(M, N)),
            tl.constexpr(tl.float64 if compute == torch.float64 else tl.float32),
            tl.constexpr(0 < width <= tile.block_n),
            tl.constexpr(ragged),
            tl.constexpr(tile.stages),
        )

    def launch(self, kernel: triton.JITFunction, *args: object, grid: tuple[int, ...] = (), **named: object) -> None:
        """Run `kernel(*args, ..., view, BLOCK_M, BLOCK_N)`, by default with one program a tile of rows."""
        blocks = {"view": self.view, "BLOCK_M": self.tile.block_m, "BLOCK_N": self.tile.block_n}
        launch(kernel, grid or (self.row_tiles,), *args, num_warps=self.tile.warps, **blocks, **named)


def _width(sizes: Sequence[int], across: bool) -> Hinted:
    """Only a run of memory needs a hint. BatchNorm's rows are a batch of such runs, whose size should not matter."""
    N = math.prod(sizes)
    if across or not N:
        return opaque(N)
    return batched(N, sizes[-1]) if len(sizes) > 1 else hinted(N)


def runs_across(x: Tensor, row_dims: Sequence[int]) -> bool:
    """Whether the next element in memory belongs to the next row."""
    last = [dim for dim in row_dims if x.shape[dim] > 1][-1:]
    return bool(last and x.stride(last[0]) == 1)


@triton.jit
def tile_count(size: tl.tuple, BLOCK: tl.constexpr) -> tl.tensor:
    """How many tiles cover a hinted size of 1 or more. `tl.cdiv` adds first, which wraps just below 2^31."""
    return (unhint(size) - 1) // BLOCK + 1


@triton.jit
def tile_rows(tile: tl.tensor, view: View, BLOCK_M: tl.constexpr) -> tl.tensor:
    return (tl.cast(tile, view.INDEX) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]


@triton.jit
def tile_cols(tile: tl.tensor, view: View, BLOCK_N: tl.constexpr) -> tl.tensor:
    return (tl.cast(tile, view.INDEX) * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]


@triton.jit
def locate(view: View, rows: tl.tensor, cols: tl.tensor) -> Place:
    """A tile's place, for `load` and `store`."""
    if view.RAGGED:
        coords = (rows.to(tl.int64) * unhint(view.N) + cols,)
    else:
        coords = unravel(rows, view.row_sizes) + unravel(cols, view.col_sizes)
    return Place(coords, (rows < unhint(view.M)) & (cols < unhint(view.N)))


@triton.jit
def load(tensor: Strided, at: Place, view: View, other: tl.constexpr = 0.0) -> tl.tensor:
    coords, mask = at
    return widen(tl.load(pointers(tensor, coords), mask=mask, other=other)).to(view.COMPUTE)


@triton.jit
def store(tensor: Strided, at: Place, value: tl.tensor, ACCUMULATE: tl.constexpr = False) -> None:
    """Write `value`, or add it. A tensor that is None is not wanted."""
    if tensor is not None:
        coords, mask = at
        store_or_add(tensor, coords, value, mask, ACCUMULATE)


@triton.jit
def per_row(view: View, rows: tl.tensor) -> Place:
    """The place of `rows` in a vector [M]."""
    return Place((rows,), rows < unhint(view.M))


@triton.jit
def per_chunk(view: View, rows: tl.tensor) -> Place:
    """The place of this program's partial sums in a matrix [M, chunks]. Grid axis 1 numbers the chunks."""
    return Place((rows, tl.program_id(1)), rows < unhint(view.M))


@triton.jit
def row_sum(x: tl.tensor) -> tl.tensor:
    return tl.sum(x, axis=1, keep_dims=True)


@triton.jit
def piece_count(view: View, EDGES: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tensor:
    if EDGES or view.WHOLE:
        return 1
    else:
        return tile_count(view.N, BLOCK_N)


@triton.jit
def piece(view: View, rows: tl.tensor, step: tl.tensor, EDGES: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tuple:
    """(place, columns) of one piece of the rows. These two loops visit each element once:

        for edges in tl.static_range(1 + view.RAGGED):
            for step in range(piece_count(view, edges, BLOCK_N)):

    Rows of a width such as 50257 start at any alignment, which would mean 2-byte loads throughout. A RAGGED
    view addresses the tensor as flat: the pieces cover the row's aligned middle, and a last one its two edges.
    """
    cols = tile_cols(step, view, BLOCK_N)
    if view.RAGGED:
        start = tl.program_id(0).to(tl.int64) * unhint(view.N)
        stop = start + unhint(view.N)
        middle_start, middle_stop = (start + 7) // 8 * 8, stop // 8 * 8
        if EDGES:
            lane = tl.arange(0, 16)[None, :]
            flat = tl.where(lane < 8, start + lane, middle_stop + lane - 8)
            mask = flat < tl.where(lane < 8, middle_start, stop)
        else:
            flat = middle_start + cols
            mask = flat < middle_stop
        return Place((flat,), mask), (flat - start).to(view.INDEX)
    else:
        return locate(view, rows, cols), cols
