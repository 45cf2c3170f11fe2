"""Splitting the operands of a float32 product: the scratch, the tiles and the two launches."""

import torch
import triton.language as tl
from torch import Tensor

from tilewise.kernels.blocks.addressing import cdiv, hinted, opaque, power_of_two, round_up
from tilewise.kernels.linear.halves.split_kernels import STATS, Halves, Measures, measure_kernel, split_kernel
from tilewise.kernels.linear.operands import bounded, is_transposed
from tilewise.kernels.linear.product import Product
from tilewise.kernels.linear.schedule import Kept
from tilewise.kernels.linear.tiles import Tile
from tilewise.kernels.runtime import Workspace, launch, target_of

_ELEMENTS = 2048  # of a tile: 16 a thread


def split(product: Product, tile: Tile, row_sums: Tensor | None, workspace: Workspace) -> tuple[Halves, Halves]:
    """The planes of a and of b.T. Each lies in memory as its operand does.

    `row_sums` [splits, M] receives the sums of a's rows, which are measured anyway.
    """
    (M, N, K), kept = product.sizes, product.kept_argument
    x, x_programs = _prepare(product.a, M, K, kept, tile, workspace)
    x = x._replace(sums_ptr=row_sums)
    y, y_programs = _prepare(product.b.T, N, K, kept if product.along_k else None, tile, workspace)
    x_measuring = 0 if x.partials_ptr is None else x_programs
    y_measuring = 0 if y.partials_ptr is None else y_programs
    launch(measure_kernel, (x_measuring + y_measuring,), x, y, x_measuring, K, tile.splits, tile.block_k)
    launch(split_kernel, (x_programs + y_programs,), x, y, x_programs, K, tile.splits, tile.block_k)
    return x, y


def _prepare(x: Tensor, lines: int, K: int, kept: Kept | None, tile: Tile, workspace: Workspace) -> tuple[Halves, int]:
    """x [lines, K] with its scratch, and the number of programs that split it."""
    depth = cdiv(K, tile.splits)
    across_lines = is_transposed(x)
    # A few steps to a line: one would not repay a program's reductions, and many would leave few programs.
    terms = 32 if across_lines else power_of_two(depth // 4, 128, 1024)
    height = round_up(lines, 16) if across_lines else lines
    programs = cdiv(height, _ELEMENTS // terms) * tile.splits
    parts, partials = 1, None
    if across_lines:  # four programs an SM, as long as their partial measures fit one tile
        parts = min(cdiv(4 * target_of(x).sm_count, programs), cdiv(depth, terms), terms)
        partials = workspace.take((tile.splits, len(Measures._fields), parts, lines), torch.float32)

    def plane() -> Tensor:
        if across_lines:
            return workspace.take((K, height), torch.float16).T
        return workspace.take((height, round_up(K, 16)), torch.float16)

    halves = Halves(
        source=bounded(x),
        kept=kept,
        high=bounded(plane()),
        low=None if tile.precision == "tf32" else bounded(plane()),
        stats_ptr=workspace.take((tile.splits, STATS.value, lines), torch.float32),
        partials_ptr=partials,
        sums_ptr=None,
        lines=hinted(lines) if across_lines else opaque(lines),
        parts=opaque(parts),
        LINES=tl.constexpr(_ELEMENTS // terms),
        TERMS=tl.constexpr(terms),
    )
    return halves, programs * parts
