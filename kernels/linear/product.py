"""Running products: choose tiles, prepare operands, launch."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from tilewise.kernels.blocks.addressing import cdiv, compute_dtype, hinted
from tilewise.kernels.blocks.epilogue import Epilogue
from tilewise.kernels.blocks.gradient_pass import repack
from tilewise.kernels.blocks.reduce import reduce_partials
from tilewise.kernels.linear import operands
from tilewise.kernels.linear.halves.kernels import Scale, halves_matmul_kernel, repair_kernel
from tilewise.kernels.linear.halves.split_kernels import Halves
from tilewise.kernels.linear.operands import as_stored, identity, is_aligned, is_transposed, matrix
from tilewise.kernels.linear.persistent.kernels import persistent_matmul_kernel
from tilewise.kernels.linear.pointer.kernels import pointer_matmul_kernel
from tilewise.kernels.linear.schedule import Kept
from tilewise.kernels.linear.tiles import FAMILY, Problem, Tile, choose
from tilewise.kernels.linear.zero_rows.launcher import KeptRows, fill_dropped
from tilewise.kernels.runtime import Tiles, Workspace, launch, pins, target_of
from tilewise.kernels.runtime.tuning import lookup


class Product(NamedTuple):
    """epilogue(a @ b), for matrices of one dtype and any strides.

    The epilogue's `out` gives M and N. An operand may be larger than they and K call for, if the rest is zeros.
    """

    a: Tensor
    b: Tensor
    epilogue: Epilogue
    # Skip zero rows: those of `a`, or with `along_k` those of `a.T` and the same rows of `b`.
    kept: KeptRows | None = None
    along_k: bool = False

    @property
    def sizes(self) -> tuple[int, int, int]:
        *rows, N = self.epilogue.out.shape
        return math.prod(rows), N, min(self.a.shape[1], self.b.shape[0])

    def choose_tile(self, tf32: bool) -> Tile:
        out, _, residual, _, saved = self.epilogue[:5]
        problem = Problem(
            *self.sizes,
            self.a.dtype,
            tf32,
            aligned=is_aligned(self.a) and is_aligned(self.b),
            ragged=(residual is not None or saved is not None) and (out.shape[-1] % 4 != 0 or out.stride(-1) != 1),
            form=form_of(self.epilogue, "".join("t" if is_transposed(x) else "n" for x in (self.a, self.b))),
        )
        # The table is asked as if no rows were skipped. The algorithm decides whether kept rows are copied, so it
        # must be the same before they are found and after.
        sparse = self.kept is not None and not self.along_k
        winner = lookup(FAMILY, problem, self.a)
        return winner or choose(problem._replace(sparse=sparse), target_of(self.a), pins("matmul"))

    def splittings(self) -> list[tuple[Any, tuple[Tensor, Kept | None]]]:
        """What to split for a and for b, under keys that are equal where the work is."""
        kept = None if self.kept is None else self.kept.argument()
        pairs = ((self.a, kept), (self.b, kept if self.along_k else None))
        return [((identity(x), rows is None), (as_stored(x), rows)) for x, rows in pairs]


def form_of(epilogue: Epilogue | None, *words: str) -> str:
    """For a table of winners: `words`, and the parts of the epilogue that cost registers or traffic."""
    if epilogue is not None:
        parts = {"residual": epilogue.residual is not None, "saved": epilogue.saved is not None}
        words += (epilogue.activation.name,) if epilogue.activation else ()
        words += tuple(name for name, present in (parts | {"backward": epilogue.backward}).items() if present)
    return "+".join(words)


def multiply_all(products: Sequence[Product], tf32: bool, workspace: Workspace) -> None:
    """Compute the products in order. An operand that several use is repacked or split only once."""
    plans = [(product, product.choose_tile(tf32)) for product in products if product.epilogue.out.numel()]
    to_split = dict(item for product, tile in plans if tile.algorithm == "halves" for item in product.splittings())
    copies: dict[Any, Tensor] = {}

    def aligned(x: Tensor) -> Tensor:
        if is_aligned(x):
            return x
        if identity(x) not in copies:
            copies[identity(x)] = repack(as_stored(x), workspace)
        return copies[identity(x)].T if is_transposed(x) else copies[identity(x)]

    with workspace.frame():
        split = operands.split_all(list(to_split.values()), not tf32, workspace) if to_split else []
        halves = dict(zip(to_split, split, strict=True))
        for product, tile in plans:
            if tile.repack:
                product = product._replace(a=aligned(product.a), b=aligned(product.b))
            with workspace.frame():
                _multiply(product, tile, halves, workspace)


def _multiply(product: Product, tile: Tile, halves: dict[Any, Halves], workspace: Workspace) -> None:
    a, b, epilogue, kept, along_k = product
    M, N, K = product.sizes
    if tile.splits > 1:
        epilogue = Epilogue(workspace.take((tile.splits, M, N), compute_dtype(a.dtype)))
    work = cdiv(M, tile.block_m) * cdiv(N, tile.block_n) * tile.splits
    shared = {
        "kept": None if kept is None else kept.argument(along_k),
        "M": M,
        "N": hinted(N),
        "K": K,
        "splits": tile.splits,
        "BLOCK_M": tile.block_m,
        "BLOCK_N": tile.block_n,
        "BLOCK_K": tile.block_k,
        **epilogue.arguments(),
    }
    if tile.algorithm == "persistent":
        copies = (None, None) if kept is None else (kept.dz, kept.x if along_k else None)
        _launch_resident(persistent_matmul_kernel, product, tile, work, [as_stored(a), as_stored(b), *copies], shared)
    elif tile.algorithm == "halves":
        x, y = (halves[key] for key, _ in product.splittings())
        _launch_halves(product, tile, work, x, y, shared, workspace)
    else:
        index = tl.int64 if max(M * tile.splits, N, K) >= 2**30 else tl.int32
        options = {"PRECISION": tile.precision, "INDEX": index, "num_warps": tile.warps, "num_stages": tile.stages}
        launch(pointer_matmul_kernel, (work,), matrix(a), matrix(b), **shared, **options)

    dropping = None if along_k else kept
    if tile.splits > 1:
        reduce_partials(epilogue.out, product.epilogue, None if dropping is None else dropping.live)
    if dropping is not None:
        fill_dropped(dropping, product.epilogue)


def _programs(product: Product, tile: Tile, work: int) -> int:
    return min(work, target_of(product.a).processors * tile.resident)


def _launch_resident(
    kernel: Any, product: Product, tile: Tile, work: int, stored: list[Tensor | None], named: dict[str, Any]
) -> None:
    """Launch a TMA kernel. Its descriptors are of the `stored` matrices, which stand for a and b in turn."""
    flipped = is_transposed(product.a), is_transposed(product.b)
    blocks = (tile.block_m, tile.block_k), (tile.block_k, tile.block_n)
    descriptors = [
        None if x is None else Tiles(x, blocks[i % 2][:: -1 if flipped[i % 2] else 1]) for i, x in enumerate(stored)
    ]
    options = {"PIECES": tile.pieces, "num_warps": tile.warps, "num_stages": tile.stages}
    grid = (_programs(product, tile, work),)
    launch(kernel, grid, *descriptors, A_TRANSPOSED=flipped[0], B_TRANSPOSED=flipped[1], **named, **options)


def _launch_halves(
    product: Product, tile: Tile, work: int, x: Halves, y: Halves, shared: dict[str, Any], workspace: Workspace
) -> None:
    programs = _programs(product, tile, work)
    rejected = workspace.take((1 + cdiv(work, programs), programs), torch.int32)
    planes = [None if plane is None else plane.ptr for plane in (x.high, y.high, x.low, y.low)]
    guard = {
        "a_scale": Scale(x.exponent_ptr, x.live_cols_ptr if is_transposed(product.a) else x.live_rows_ptr),
        "b_scale": Scale(y.exponent_ptr, y.live_rows_ptr if is_transposed(product.b) else y.live_cols_ptr),
        "rejected_ptr": rejected,
    }
    _launch_resident(halves_matmul_kernel, product, tile, work, planes, shared | guard)
    part = min(tile.block_m, tile.block_n, 64)
    grid = (programs, tile.block_m // part, tile.block_n // part)
    launch(repair_kernel, grid, matrix(product.a), matrix(product.b), rejected, PART=part, num_stages=2, **shared)
