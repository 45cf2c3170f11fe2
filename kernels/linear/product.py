"""Running products: choose tiles, prepare operands, launch."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilewise.kernels import algorithms
from tilewise.kernels.blocks.addressing import cdiv, compute_dtype, hinted, index_type
from tilewise.kernels.blocks.copy import repack
from tilewise.kernels.blocks.epilogue import Epilogue
from tilewise.kernels.blocks.reduce import reduce_partials
from tilewise.kernels.linear.halves import launcher as halves
from tilewise.kernels.linear.halves.kernels import halves_matmul_kernel, repair_kernel
from tilewise.kernels.linear.operands import as_stored, bounded, identity, is_aligned, is_transposed
from tilewise.kernels.linear.persistent.kernels import persistent_matmul_kernel
from tilewise.kernels.linear.pointer.kernels import pointer_matmul_kernel
from tilewise.kernels.linear.tiles import FAMILY, Problem, Tile, choose
from tilewise.kernels.linear.zero_rows.launcher import KeptRows, fill_dropped
from tilewise.kernels.runtime import Tiles, Workspace, launch, pins, target_of, tf32_allowed
from tilewise.kernels.runtime.tuning import PYTORCH, lookup, may_answer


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

    @property
    def outside_algorithm(self) -> str | None:
        """The user's or PyTorch's, if that is to run. Where Triton has no tensor cores, it spills a 16-bit tile."""
        is_slow = self.a.element_size() == 2 and not target_of(self.a).has_tensor_cores
        if not is_slow and self.kept is None and may_answer(self.a):  # PyTorch would read the rows that are skipped
            is_slow = lookup(FAMILY, self.problem(tf32_allowed("matmul")), self.a) == PYTORCH
        name = pins("matmul").get("algorithm", "pytorch" if is_slow else "")
        return name if algorithms.ALGORITHMS["matmul"].get(name) else None

    def problem(self, tf32: bool) -> Problem:
        out, residual, saved = self.epilogue.out, self.epilogue.residual, self.epilogue.saved
        return Problem(
            *self.sizes,
            self.a.dtype,
            tf32,
            aligned=is_aligned(self.a) and is_aligned(self.b),
            ragged=(residual is not None or saved is not None) and (out.shape[-1] % 4 != 0 or out.stride(-1) != 1),
            form=form_of(self.epilogue, "".join("t" if is_transposed(x) else "n" for x in (self.a, self.b))),
        )

    def choose_tile(self, tf32: bool) -> Tile:
        problem = self.problem(tf32)
        # The table is asked as if no rows were skipped. The algorithm decides whether kept rows are copied, so it
        # must be the same before they are found and after.
        sparse = self.kept is not None and not self.along_k
        winner = lookup(FAMILY, problem, self.a)
        if isinstance(winner, Tile):
            return winner
        return choose(problem._replace(sparse=sparse), target_of(self.a), pins("matmul"))


def form_of(epilogue: Epilogue | None, *words: str) -> str:
    """For a table of winners: `words`, and the parts of the epilogue that cost registers or traffic."""
    if epilogue is not None:
        parts = {"residual": epilogue.residual is not None, "saved": epilogue.saved is not None}
        words += (epilogue.activation.name,) if epilogue.activation else ()
        words += tuple(name for name, present in (parts | {"backward": epilogue.backward}).items() if present)
    return "+".join(words)


def multiply_all(products: Sequence[Product], tf32: bool, workspace: Workspace) -> None:
    """Compute the products in order. An operand that several use is repacked only once."""
    copies: dict[Hashable, Tensor] = {}

    def aligned(x: Tensor) -> Tensor:
        if is_aligned(x):
            return x
        if identity(x) not in copies:
            copies[identity(x)] = repack(as_stored(x), workspace)
        return copies[identity(x)].T if is_transposed(x) else copies[identity(x)]

    with workspace.frame():
        for product in products:
            if not product.epilogue.out.numel():
                continue
            if name := product.outside_algorithm:
                with workspace.frame():
                    _multiply_outside(product, name, workspace)
                continue
            tile = product.choose_tile(tf32)
            if tile.repack:
                product = product._replace(a=aligned(product.a), b=aligned(product.b))
            with workspace.frame():
                _multiply(product, tile, workspace)


def _multiply_outside(product: Product, name: str, workspace: Workspace) -> None:
    (M, N, K), epilogue, function = product.sizes, product.epilogue, algorithms.ALGORITHMS["matmul"][name]
    # cuBLAS adds a bias on its way, which spares our pass.
    adds_bias = name == "pytorch" and K > 0 and epilogue.bias is not None and epilogue.bias.dtype == product.a.dtype
    is_bare = (
        epilogue.bias is None or adds_bias
    ) and epilogue.residual is epilogue.activation is epilogue.dropping is None
    is_final = is_bare and epilogue.out.is_contiguous() and epilogue.out.dtype == product.a.dtype
    sums = epilogue.out.view(M, N) if is_final else workspace.take((M, N), product.a.dtype)
    if not K:
        sums.zero_()
    elif is_final and epilogue.bias is not None:
        torch.addmm(epilogue.bias, product.a[:M, :K], product.b[:K, :N], out=sums)
    elif function is None or not algorithms.call(name, function, sums, product.a[:M, :K], product.b[:K, :N], sums):
        raise TypeError(f"the algorithm {name!r} returned NotImplemented, but a product must take every call")
    if not is_final:
        reduce_partials(sums[None], epilogue)


def _multiply(product: Product, tile: Tile, workspace: Workspace) -> None:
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
        **epilogue.arguments(cdiv(M, tile.block_m)),
    }
    if tile.algorithm == "persistent":
        _launch_persistent(product, tile, work, shared)
    elif tile.algorithm == "halves":
        _launch_halves(product, tile, work, shared, workspace)
    else:
        index = index_type(M * tile.splits, N, K)
        options = {"PRECISION": tile.precision, "INDEX": index, "num_warps": tile.warps, "num_stages": tile.stages}
        launch(pointer_matmul_kernel, (work,), bounded(a), bounded(b), **shared, **options)

    dropping = None if along_k else kept
    if tile.splits > 1:
        reduce_partials(epilogue.out, product.epilogue, None if dropping is None else dropping.live)
    if dropping is not None and dropping.poisoned is not None:
        fill_dropped(dropping, product.epilogue)


def _launch_persistent(product: Product, tile: Tile, work: int, shared: Mapping[str, object]) -> None:
    a, b, kept = product.a, product.b, product.kept
    a_kept = b_kept = None
    if kept is not None:
        a_kept, b_kept = kept.dz, kept.x if product.along_k else None
    a_block, b_block = _blocks(tile, is_transposed(a), is_transposed(b))
    launch(
        persistent_matmul_kernel,
        (_resident_programs(product, tile, work),),
        a_desc=Tiles(as_stored(a), a_block),
        b_desc=Tiles(as_stored(b), b_block),
        a_kept_desc=None if a_kept is None else Tiles(a_kept, a_block),
        b_kept_desc=None if b_kept is None else Tiles(b_kept, b_block),
        A_TRANSPOSED=is_transposed(a),
        B_TRANSPOSED=is_transposed(b),
        PIECES=tile.pieces,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **shared,
    )


def _launch_halves(product: Product, tile: Tile, work: int, shared: Mapping[str, object], workspace: Workspace) -> None:
    kept = None if product.kept is None else product.kept.argument(product.along_k)
    a, b = halves.split(product.a, product.b, product.sizes, kept, tile, workspace)
    a_transposed, b_transposed = is_transposed(a.high.ptr), not is_transposed(b.high.ptr)
    a_block, b_block = _blocks(tile, a_transposed, b_transposed)
    programs = _resident_programs(product, tile, work)
    rejected = workspace.take((1 + cdiv(work, programs), programs), torch.int32)
    launch(
        halves_matmul_kernel,
        (programs,),
        a_high_desc=Tiles(as_stored(a.high.ptr), a_block),
        b_high_desc=Tiles(as_stored(b.high.ptr), b_block),
        a_low_desc=None if a.low is None else Tiles(as_stored(a.low.ptr), a_block),
        b_low_desc=None if b.low is None else Tiles(as_stored(b.low.ptr), b_block),
        a_facts_ptr=a.facts_ptr,
        b_facts_ptr=b.facts_ptr,
        rejected_ptr=rejected,
        A_TRANSPOSED=a_transposed,
        B_TRANSPOSED=b_transposed,
        PIECES=tile.pieces,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **shared,
    )
    part = min(tile.block_m, tile.block_n, 64)
    grid = (programs, tile.block_m // part, tile.block_n // part)
    launch(repair_kernel, grid, bounded(product.a), bounded(product.b), rejected, PART=part, num_stages=2, **shared)


def _resident_programs(product: Product, tile: Tile, work: int) -> int:
    return min(work, target_of(product.a).sm_count * tile.resident)


def _blocks(tile: Tile, a_transposed: bool, b_transposed: bool) -> tuple[tuple[int, int], tuple[int, int]]:
    """The shapes of a's and b's tiles as they are stored, which is how TMA reads them."""
    m, n, k = tile.block_m, tile.block_n, tile.block_k
    return (k, m) if a_transposed else (m, k), (n, k) if b_transposed else (k, n)
