"""Running products. Usually that is: choose a tile, align the operands, launch, and add up the slices.

Two cases turn off before that: an algorithm from outside, and a very large result whose rows are not aligned.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from triton import JITFunction

from tilewise.kernels.blocks.addressing import cdiv, compute_dtype, hinted, index_type, strided
from tilewise.kernels.blocks.epilogue import Epilogue
from tilewise.kernels.blocks.reduce import reduce_partials
from tilewise.kernels.linear.halves.kernels import halves_matmul_kernel
from tilewise.kernels.linear.halves.launcher import split
from tilewise.kernels.linear.operands import bounded, is_transposed, tiles_of
from tilewise.kernels.linear.persistent.gather import gathered_tile
from tilewise.kernels.linear.persistent.kernels import persistent_matmul_kernel
from tilewise.kernels.linear.pointer.kernels import pointer_matmul_kernel
from tilewise.kernels.linear.product import Product, aligned_parts
from tilewise.kernels.linear.realign import AlignedCopies
from tilewise.kernels.linear.slices import Slices, add_slices
from tilewise.kernels.linear.tiles import Tile, cuts_on_device, overlaps
from tilewise.kernels.runtime import (
    INTERPRETING,
    Workspace,
    algorithms,
    bf16_slices_allowed,
    fallbacks,
    launch,
    target_of,
)


def multiply_all(products: Sequence[Product], tf32: bool, workspace: Workspace) -> None:
    """Compute the products in order. They share aligned copies of their operands, and the launch that adds slices."""
    with workspace.frame():
        copies = AlignedCopies(workspace)
        unfinished: list[Slices] = []
        for product in products:
            if not product.epilogue.out.numel():
                continue
            if name := product.outside_algorithm:
                with workspace.frame():
                    if _multiply_outside(product, name, workspace):
                        continue
            if parts := aligned_parts(product):
                for part in parts:
                    multiply_all([part], tf32, workspace)
                continue
            tile = product.choose_tile(tf32)
            if tile.repack:
                kept = product.kept if product.gathers else None
                a, b = copies.of(product.a, kept), copies.of(product.b, kept if product.along_k else None)
                product = product._replace(a=a, b=b)
            unfinished += _multiply(product, tile, workspace)
            if product.epilogue.recomputed is not None:  # the next product reads that
                add_slices(unfinished)
                unfinished.clear()
        add_slices(unfinished)


def _multiply(product: Product, tile: Tile, workspace: Workspace) -> list[Slices]:
    """Returns what is left to add up, which lies in the caller's frame of the workspace."""
    (M, N, K), epilogue, unfinished = product.sizes, product.epilogue, []
    if tile.splits > 1:  # the kernel only stores its slices, and the epilogue follows their sum
        epilogue = Epilogue(workspace.take((tile.splits, M, N), _slice_dtype(product)))
        unfinished.append(Slices(epilogue.out, product.epilogue, None if product.along_k else product.kept_argument))
    row_sums = None
    if product.row_sums is not None:
        row_sums = product.row_sums.out
        if tile.splits > 1 or product.row_sums.residual is not None or not row_sums.is_contiguous():
            row_sums = workspace.take((tile.splits, 1, M), compute_dtype(product.a.dtype))
            unfinished.append(Slices(row_sums, product.row_sums))

    if tile.algorithm == "persistent":
        unfinished += _launch_persistent(product, tile, epilogue, row_sums, workspace)
    elif tile.algorithm == "halves":
        with workspace.frame():
            _launch_halves(product, tile, epilogue, row_sums, workspace)
    else:  # "pointer" and "few_rows" differ only in their tiles
        assert row_sums is None
        own = {"a": bounded(product.a), "b": bounded(product.b), "INDEX": index_type(M * tile.splits, N, K)}
        _launch(pointer_matmul_kernel, tile.work_items(M, N), product, tile, epilogue, PRECISION=tile.precision, **own)
    return unfinished


def _slice_dtype(product: Product) -> torch.dtype:
    """A bfloat16 weight gradient's slices are rounded, where PyTorch's flag lets cuBLAS round its own.

    That halves their traffic, and costs at most one rounding unit of the sum of absolute terms.
    """
    is_bfloat16 = product.a.dtype == product.epilogue.out.dtype == torch.bfloat16
    may_round = product.along_k and is_bfloat16 and bf16_slices_allowed()
    return torch.bfloat16 if may_round else compute_dtype(product.a.dtype)


def _launch(
    kernel: JITFunction, programs: int, product: Product, tile: Tile, epilogue: Epilogue, /, **own: object
) -> None:
    """Add the arguments that all three kernels take to the kernel's `own`."""
    M, N, K = product.sizes
    sizes = {"kept": product.kept_argument, "M": M, "N": hinted(N), "K": K, "splits": tile.splits}
    blocks = {"BLOCK_M": tile.block_m, "BLOCK_N": tile.block_n, "BLOCK_K": tile.block_k}
    finishing = epilogue.arguments(cdiv(M, tile.block_m))
    launch(kernel, (programs,), **own, **sizes, **blocks, **finishing, num_warps=tile.warps, num_stages=tile.stages)


def _launch_persistent(
    product: Product, tile: Tile, epilogue: Epilogue, row_sums: Tensor | None, workspace: Workspace
) -> list[Slices]:
    a, b, (M, N, K), target = product.a, product.b, product.sizes, target_of(product.a)
    work, slots = tile.work_items(M, N), target.sm_count * tile.resident
    programs, cut_sums, slices, unfinished = min(work, slots), None, None, []
    if product.gathers and not product.along_k and cuts_on_device(tile, work, K, target):
        programs, (block_m, block_n) = slots, gathered_tile(tile.block_m, tile.block_n)
        cut_sums = workspace.take((1, programs // cdiv(N, block_n) * block_m, N), torch.float32)
        slices = workspace.take((1,), torch.int32)
        unfinished.append(Slices(cut_sums, epilogue, product.kept_argument, slices))
    bias = None
    if epilogue.bias is not None and not product.gathers:
        bias, epilogue = strided(epilogue.bias.expand(N)), epilogue._replace(bias=None)
    own = {
        "a_desc": tiles_of(a, tile.block_m, tile.block_k),
        "b_desc": tiles_of(b, tile.block_k, tile.block_n - tile.rest_n),
        "b_rest_desc": tiles_of(b, tile.block_k, tile.rest_n) if tile.rest_n else None,
        "a": bounded(a) if product.gathers else None,
        "b": bounded(b) if product.gathers else None,
        "row_sums_ptr": row_sums,
        "cut_sums_ptr": cut_sums,
        "slices_ptr": slices,
        "bias": bias,
        "A_TRANSPOSED": is_transposed(a),
        "B_TRANSPOSED": is_transposed(b),
        "PIECES": tile.pieces,
        "OVERLAP": product.has_long_epilogue and overlaps(tile, K),
        "DEPENDENT": tile.dependent and not INTERPRETING,
    }
    _launch(persistent_matmul_kernel, programs, product, tile, epilogue, **own, launch_pdl=tile.dependent)
    return unfinished


def _launch_halves(
    product: Product, tile: Tile, epilogue: Epilogue, row_sums: Tensor | None, workspace: Workspace
) -> None:
    a, b = split(product, tile, row_sums, workspace)  # b's planes are [N, K]
    work = tile.work_items(*product.sizes[:2])
    programs = min(work, target_of(product.a).sm_count * tile.resident)
    own = {
        "a_high_desc": tiles_of(a.high.ptr, tile.block_m, tile.block_k),
        "b_high_desc": tiles_of(b.high.ptr, tile.block_n, tile.block_k),
        "a_low_desc": None if a.low is None else tiles_of(a.low.ptr, tile.block_m, tile.block_k),
        "b_low_desc": None if b.low is None else tiles_of(b.low.ptr, tile.block_n, tile.block_k),
        "a_stats_ptr": a.stats_ptr,
        "b_stats_ptr": b.stats_ptr,
        "a": bounded(product.a),
        "b": bounded(product.b),
        "rejected_ptr": workspace.take((1 + cdiv(work, programs), programs), torch.int32),
        "A_TRANSPOSED": is_transposed(a.high.ptr),
        "B_TRANSPOSED": not is_transposed(b.high.ptr),
    }
    _launch(halves_matmul_kernel, programs, product, tile, epilogue, **own, PIECES=tile.pieces)


def _multiply_outside(product: Product, name: str, workspace: Workspace) -> bool:
    """Offer the product to PyTorch or to a user's function. Returns whether that has taken it."""
    (M, N, K), epilogue, function = product.sizes, product.epilogue, algorithms.ALGORITHMS["matmul"][name]
    assert function is not None
    if name == "pytorch":
        fallbacks.note(fallbacks.PyTorchAlgorithm())
    a, b = product.a[:M, :K], product.b[:K, :N]
    offered = {"role": product.role, "epilogue": epilogue, "workspace": workspace}
    if K and "epilogue" in algorithms.terms_of(name, function).keywords:
        return algorithms.call(name, function, epilogue.out, a, b, **offered)

    # The function only multiplies, so a pass of ours applies the epilogue. cuBLAS can add a lone bias itself.
    adds_bias = name == "pytorch" and K > 0 and epilogue.bias is not None and epilogue.bias.dtype == a.dtype
    is_final = (epilogue.bias is None or adds_bias) and product.stores_plainly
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
