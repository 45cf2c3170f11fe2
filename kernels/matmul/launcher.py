"""Running products: choose tiles, prepare operands, launch."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from tilewise.kernels.addressing import cdiv, compute_dtype, hinted
from tilewise.kernels.epilogue import Epilogue
from tilewise.kernels.gradient_pass import repack
from tilewise.kernels.matmul import operands
from tilewise.kernels.matmul.halves_kernels import Halves, Scale, halves_matmul_kernel, repair_kernel
from tilewise.kernels.matmul.operands import as_stored, identity, is_aligned, is_transposed, matrix
from tilewise.kernels.matmul.persistent_kernel import persistent_matmul_kernel
from tilewise.kernels.matmul.pointer_kernel import pointer_matmul_kernel
from tilewise.kernels.matmul.tiles import Problem, Tile, choose
from tilewise.kernels.reduce import reduce_partials
from tilewise.kernels.runtime import Workspace, launch, pins, target_of


class Product(NamedTuple):
    """epilogue(a @ b), for matrices of one dtype and any strides.

    The epilogue's `out` gives M and N. An operand may be larger than they and K call for, if the rest is zeros.
    """

    a: Tensor
    b: Tensor
    epilogue: Epilogue

    @property
    def sizes(self) -> tuple[int, int, int]:
        *rows, N = self.epilogue.out.shape
        return math.prod(rows), N, min(self.a.shape[1], self.b.shape[0])

    def choose_tile(self, tf32: bool) -> Tile:
        problem = Problem(*self.sizes, self.a.dtype, tf32, is_aligned(self.a) and is_aligned(self.b))
        return choose(problem, target_of(self.a), pins("matmul"))


def multiply_all(products: Sequence[Product], tf32: bool, workspace: Workspace) -> None:
    """Compute the products in order. An operand that several use is repacked or split only once."""
    plans = [(product, product.choose_tile(tf32)) for product in products if product.epilogue.out.numel()]
    to_split = {identity(x): as_stored(x) for (*ab, _), tile in plans if tile.algorithm == "halves" for x in ab}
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
    a, b, epilogue = product
    M, N, K = product.sizes
    if tile.splits > 1:
        epilogue = Epilogue(workspace.take((tile.splits, M, N), compute_dtype(a.dtype)))
    steps = cdiv(cdiv(K, tile.block_k), tile.splits)
    work = cdiv(M, tile.block_m) * cdiv(N, tile.block_n) * tile.splits
    shared = {
        "M": M,
        "N": hinted(N),
        "BLOCK_M": tile.block_m,
        "BLOCK_N": tile.block_n,
        **epilogue.arguments(),
    }
    main = {**shared, "BLOCK_K": tile.block_k, "num_warps": tile.warps, "num_stages": tile.stages}
    depth = steps * tile.block_k

    if tile.algorithm in ("pointer", "few_rows"):
        index = tl.int64 if max(M * tile.splits, N, K) >= 2**30 else tl.int32
        launch(
            pointer_matmul_kernel,
            (work,),
            matrix(a),
            matrix(b),
            depth=depth,
            PRECISION=tile.precision,
            INDEX=index,
            **main,
        )
    else:
        programs = min(work, target_of(a).processors * tile.resident)
        a_transposed, b_transposed = is_transposed(a), is_transposed(b)
        main |= {"steps": steps, "splits": tile.splits, "PIECES": tile.pieces}
        main |= {"A_TRANSPOSED": a_transposed, "B_TRANSPOSED": b_transposed}
        a_tile, b_tile = (
            (a_transposed, tile.block_m, tile.block_k),
            (b_transposed, tile.block_k, tile.block_n),
        )
        if tile.algorithm == "persistent":
            descriptors = operands.tiles(as_stored(a), *a_tile), operands.tiles(as_stored(b), *b_tile)
            launch(persistent_matmul_kernel, (programs,), *descriptors, **main)
        else:
            x, y = halves[identity(a)], halves[identity(b)]
            planes = [
                None if plane is None else operands.tiles(plane.ptr, *shape)
                for plane, shape in ((x.high, a_tile), (x.low, a_tile), (y.high, b_tile), (y.low, b_tile))
            ]
            a_scale = Scale(x.exponent_ptr, x.live_cols_ptr if a_transposed else x.live_rows_ptr)
            b_scale = Scale(y.exponent_ptr, y.live_rows_ptr if b_transposed else y.live_cols_ptr)
            rejected = workspace.take((1 + cdiv(work, programs), programs), torch.int32)
            launch(halves_matmul_kernel, (programs,), *planes, a_scale, b_scale, rejected, **main)
            part = min(tile.block_m, tile.block_n, 64)
            grid = (programs, tile.block_m // part, tile.block_n // part)
            launch(
                repair_kernel,
                grid,
                matrix(a),
                matrix(b),
                rejected,
                depth=depth,
                PART=part,
                num_stages=2,
                **shared,
            )

    if tile.splits > 1:
        reduce_partials(epilogue.out, product.epilogue)
