"""Running products: prepare the operands, launch, and add up the slices."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from tilewise.kernels.blocks.addressing import cdiv, compute_dtype, hinted, index_type, strided
from tilewise.kernels.blocks.epilogue import Epilogue
from tilewise.kernels.blocks.reduce import reduce_partials
from tilewise.kernels.linear.halves import launcher as halves
from tilewise.kernels.linear.halves.kernels import halves_matmul_kernel
from tilewise.kernels.linear.operands import as_stored, bounded, is_aligned, is_same, is_transposed
from tilewise.kernels.linear.persistent.gather import gathered_tile
from tilewise.kernels.linear.persistent.kernels import persistent_matmul_kernel
from tilewise.kernels.linear.pointer.kernels import pointer_matmul_kernel
from tilewise.kernels.linear.product import Product, aligned_parts
from tilewise.kernels.linear.realign import realign
from tilewise.kernels.linear.slices import Slices, add_slices
from tilewise.kernels.linear.tiles import Tile, cuts_on_device, overlaps
from tilewise.kernels.linear.zero_rows.launcher import KeptRows
from tilewise.kernels.runtime import (
    INTERPRETING,
    Tiles,
    Workspace,
    algorithms,
    bf16_slices_allowed,
    fallbacks,
    launch,
    target_of,
)


def multiply_all(products: Sequence[Product], tf32: bool, workspace: Workspace) -> None:
    """Compute the products in order. An operand that several use is repacked only once."""
    # By whether they hold all rows: a gradient may be the weight too.
    copies: dict[bool, list[tuple[Tensor, Tensor]]] = {False: [], True: []}

    def aligned(x: Tensor, kept: KeptRows | None) -> Tensor:
        if is_aligned(x):
            return x
        rows = None if kept is None or kept.are_first else kept.argument()
        made = copies[rows is None]
        copy = next((copy for source, copy in made if is_same(source, x)), None)
        if copy is None:
            copy = realign(as_stored(x), rows, workspace)
            made.append((x, copy))
        return copy.T if is_transposed(x) else copy

    with workspace.frame():
        unfinished: list[Slices] = []
        for product in products:
            if not product.epilogue.out.numel():
                continue
            if name := product.outside_algorithm:
                if name == "pytorch":
                    fallbacks.note(fallbacks.PyTorchAlgorithm())
                with workspace.frame():
                    if _multiply_outside(product, name, workspace):
                        continue
            if parts := aligned_parts(product):
                for part in parts:
                    multiply_all([part], tf32, workspace)
                continue
            tile = product.choose_tile(tf32)
            if tile.repack:
                b_kept = product.kept if product.along_k else None
                product = product._replace(a=aligned(product.a, product.kept), b=aligned(product.b, b_kept))
            unfinished += _multiply(product, tile, workspace)
            if product.epilogue.recomputed is not None:  # the next product reads that
                add_slices(unfinished)
                unfinished.clear()
        add_slices(unfinished)


def _multiply_outside(product: Product, name: str, workspace: Workspace) -> bool:
    """Whether the algorithm has taken the product."""
    (M, N, K), epilogue, function = product.sizes, product.epilogue, algorithms.ALGORITHMS["matmul"][name]
    assert function is not None
    a, b = product.a[:M, :K], product.b[:K, :N]
    offered = {"role": product.role, "epilogue": epilogue, "workspace": workspace}
    if K and "epilogue" in algorithms.terms_of(name, function).keywords:
        return algorithms.call(name, function, epilogue.out, a, b, **offered)

    # cuBLAS adds a bias on its way, which spares our pass.
    adds_bias = name == "pytorch" and K > 0 and epilogue.bias is not None and epilogue.bias.dtype == a.dtype
    is_bare = (
        epilogue.bias is None or adds_bias
    ) and epilogue.residual is epilogue.activation is epilogue.dropping is None
    is_final = is_bare and epilogue.out.is_contiguous() and epilogue.out.dtype == a.dtype
    sums = epilogue.out.view(M, N) if is_final else workspace.take((M, N), a.dtype)
    if not K:
        sums.zero_()
    elif is_final and epilogue.bias is not None:
        torch.addmm(epilogue.bias, a, b, out=sums)
    elif not algorithms.call(name, function, sums, a, b, sums, **offered):
        return False
    if not is_final:
        reduce_partials(sums[None], epilogue)
    return True


def _multiply(product: Product, tile: Tile, workspace: Workspace) -> list[Slices]:
    """Returns what is left to add up, which lies in the caller's frame of the workspace."""
    M, N, K = product.sizes
    epilogue, sums_dtype, unfinished = product.epilogue, compute_dtype(product.a.dtype), []
    kept = None if product.kept is None else product.kept.argument(product.along_k)
    if tile.splits > 1:
        epilogue = Epilogue(workspace.take((tile.splits, M, N), _slice_dtype(product)))
        unfinished.append(Slices(epilogue.out, product.epilogue, None if product.along_k else kept))
    row_sums = None
    if product.row_sums is not None:
        row_sums = product.row_sums.out
        if tile.splits > 1 or product.row_sums.residual is not None or not row_sums.is_contiguous():
            row_sums = workspace.take((tile.splits, 1, M), sums_dtype)
            unfinished.append(Slices(row_sums, product.row_sums))

    work = cdiv(M, tile.block_m) * cdiv(N, tile.block_n) * tile.splits
    shared = {
        "kept": kept,
        "M": M,
        "N": hinted(N),
        "K": K,
        "splits": tile.splits,
        "BLOCK_M": tile.block_m,
        "BLOCK_N": tile.block_n,
        "BLOCK_K": tile.block_k,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
        **epilogue.arguments(cdiv(M, tile.block_m)),
    }
    if tile.algorithm == "persistent":
        unfinished += _launch_persistent(product, tile, work, shared | {"row_sums_ptr": row_sums}, workspace)
    elif tile.algorithm == "halves":
        with workspace.frame():
            _launch_halves(product, tile, work, shared, row_sums, workspace)
    else:
        assert row_sums is None
        options = {"PRECISION": tile.precision, "INDEX": index_type(M * tile.splits, N, K)}
        launch(pointer_matmul_kernel, (work,), bounded(product.a), bounded(product.b), **shared, **options)
    return unfinished


def _slice_dtype(product: Product) -> torch.dtype:
    """A bfloat16 weight gradient's slices are rounded, where PyTorch's flag lets cuBLAS round its own.

    That halves their traffic, and costs at most one rounding unit of the sum of absolute terms.
    """
    is_bfloat16 = product.a.dtype == product.epilogue.out.dtype == torch.bfloat16
    may_round = product.along_k and is_bfloat16 and bf16_slices_allowed()
    return torch.bfloat16 if may_round else compute_dtype(product.a.dtype)


def _launch_persistent(
    product: Product, tile: Tile, work: int, shared: Mapping[str, object], workspace: Workspace
) -> list[Slices]:
    a, b, kept, (M, N, K) = product.a, product.b, product.kept, product.sizes
    gathers = kept is not None and not kept.are_first
    programs, spare, slices, unfinished = _resident_programs(product, tile, work), None, None, []
    if kept is not None and gathers and not product.along_k and cuts_on_device(tile, work, K, target_of(a)):
        programs = target_of(a).sm_count * tile.resident
        block_m, block_n = gathered_tile(tile.block_m, tile.block_n)
        spare = workspace.take((1, programs // cdiv(N, block_n) * block_m, N), torch.float32)
        slices = workspace.take((1,), torch.int32)
        unfinished.append(Slices(spare, product.epilogue, kept.argument(), slices))
    is_overlapped, bias = product.has_long_epilogue and overlaps(tile, K), None
    if product.epilogue.bias is not None and tile.splits == 1 and not gathers:
        bias = strided(product.epilogue.bias.expand(N))
        shared = {**shared, **product.epilogue._replace(bias=None).arguments(cdiv(M, tile.block_m))}
    a_block, b_block = _blocks(tile, tile.block_n - tile.rest_n, is_transposed(a), is_transposed(b))
    _, rest_block = _blocks(tile, tile.rest_n, is_transposed(a), is_transposed(b))
    launch(
        persistent_matmul_kernel,
        (programs,),
        a_desc=Tiles(as_stored(a), a_block),
        b_desc=Tiles(as_stored(b), b_block),
        b_rest_desc=Tiles(as_stored(b), rest_block) if tile.rest_n else None,
        a=bounded(a) if gathers else None,
        b=bounded(b) if gathers else None,
        spare_ptr=spare,
        slices_ptr=slices,
        bias=bias,
        A_TRANSPOSED=is_transposed(a),
        B_TRANSPOSED=is_transposed(b),
        PIECES=tile.pieces,
        OVERLAP=is_overlapped,
        DEPENDENT=tile.dependent and not INTERPRETING,
        launch_pdl=tile.dependent,
        **shared,
    )
    return unfinished


def _launch_halves(
    product: Product, tile: Tile, work: int, shared: Mapping[str, object], row_sums: Tensor | None, workspace: Workspace
) -> None:
    kept = None if product.kept is None else product.kept.argument(product.along_k)
    a, b = halves.split(product.a, product.b, product.sizes, kept, tile, row_sums, workspace)
    a_transposed, b_transposed = is_transposed(a.high.ptr), not is_transposed(b.high.ptr)
    a_block, b_block = _blocks(tile, tile.block_n, a_transposed, b_transposed)
    programs = _resident_programs(product, tile, work)
    launch(
        halves_matmul_kernel,
        (programs,),
        a_high_desc=Tiles(as_stored(a.high.ptr), a_block),
        b_high_desc=Tiles(as_stored(b.high.ptr), b_block),
        a_low_desc=None if a.low is None else Tiles(as_stored(a.low.ptr), a_block),
        b_low_desc=None if b.low is None else Tiles(as_stored(b.low.ptr), b_block),
        a_facts_ptr=a.facts_ptr,
        b_facts_ptr=b.facts_ptr,
        a=bounded(product.a),
        b=bounded(product.b),
        rejected_ptr=workspace.take((1 + cdiv(work, programs), programs), torch.int32),
        A_TRANSPOSED=a_transposed,
        B_TRANSPOSED=b_transposed,
        PIECES=tile.pieces,
        **shared,
    )


def _resident_programs(product: Product, tile: Tile, work: int) -> int:
    return min(work, target_of(product.a).sm_count * tile.resident)


def _blocks(tile: Tile, n: int, a_transposed: bool, b_transposed: bool) -> tuple[tuple[int, int], tuple[int, int]]:
    """The shapes of a's tile and of `n` columns of b's as they are stored, which is how TMA reads them."""
    m, k = tile.block_m, tile.block_k
    return (k, m) if a_transposed else (m, k), (n, k) if b_transposed else (k, n)
