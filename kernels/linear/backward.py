"""A linear layer's backward pass. With dz as the gradient before the epilogue:

    dz = dy * activation'(saved)     one elementwise pass, the `job`. Without an activation or dropout, dz is dy
    dx = dz @ weight
    dw = dz.T @ x
    db = the sums of dz's columns    from the product for dw where that is cheaper, and otherwise from the job

`gradients` decides where dz lies and what sums db. It then takes one of two paths:

    all rows       the usual one: the job, and then the products
    nonzero rows   for a large layer: the job and a scan of dz, and then the products without its zero rows
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tilewise.kernels.blocks.copy import EpilogueBackward, padded_like
from tilewise.kernels.blocks.epilogue import Epilogue
from tilewise.kernels.linear.launcher import multiply_all
from tilewise.kernels.linear.operands import as_matrix, is_aligned, view_as_matrix
from tilewise.kernels.linear.product import Product
from tilewise.kernels.linear.zero_rows import launcher as zero_rows
from tilewise.kernels.linear.zero_rows.launcher import Flags
from tilewise.kernels.runtime import Workspace, tf32_allowed


class _Layer(NamedTuple):
    """What the two products need beside dz."""

    weight: Tensor | None  # this and the next are None unless dx is wanted
    to_dx: Epilogue | None
    x: Tensor | None  # this and the next are None unless dw is wanted
    to_dw: Epilogue | None
    tf32: bool

    def products(self, dz: Tensor) -> list[Product]:
        """That for dx comes first, since its epilogue may write x."""
        products = []
        if self.weight is not None and self.to_dx is not None:
            products.append(Product(dz, self.weight, self.to_dx, role="input gradient"))
        if self.x is not None and self.to_dw is not None:
            products.append(Product(dz.T, self.x, self.to_dw, role="weight gradient"))
        return products

    def can_sum_bias(self, dz: Tensor) -> bool:
        return self.x is not None and self.products(dz)[-1].can_sum_rows(self.tf32)


def gradients(
    job: EpilogueBackward,
    x: Tensor | None,
    weight: Tensor | None,
    to_dx: Epilogue | None,
    dw: Tensor | None,
    workspace: Workspace,
    above: Flags | None = None,
) -> Flags | None:
    """Run `job`, and fill whichever of dx and dw is wanted. dx needs only `weight`, and dw only `x`.

    `to_dx` is the epilogue that stores dx. In an MLP it also applies the derivative of the activation below, whose
    layer then has the same zero rows. The result says which, if there was a scan: pass it to that layer as `above`.
    """
    if to_dx is None and dw is None:
        job.run(workspace)
        return None
    with workspace.frame():
        x = None if x is None or dw is None else as_matrix(x, workspace)
        to_dw = None if dw is None else Epilogue.into(dw, job.accumulate)
        layer = _Layer(None if to_dx is None else weight, to_dx, x, to_dw, tf32_allowed("matmul"))
        job, dz = _place_dz(job, layer, workspace)

        products = layer.products(dz)
        are_ours = all(product.outside_algorithm is None for product in products)
        scans = are_ours and zero_rows.worth_scanning(dz, x, products[0].sizes[1])
        # A job that writes dz sums db at no cost, unless it is to scan dz on its way.
        if job.dbias is not None and (scans or not job.writes) and layer.can_sum_bias(dz):
            products[-1] = products[-1]._replace(row_sums=Epilogue.into(job.dbias[None], job.accumulate))
            job = job._replace(dbias=None)

        if not scans:
            job.run(workspace)
            multiply_all(products, layer.tf32, workspace)
            return None
        return _over_nonzero_rows(job, dz, layer, products, above, workspace)


def _place_dz(job: EpilogueBackward, layer: _Layer, workspace: Workspace) -> tuple[EpilogueBackward, Tensor]:
    """The matrix that holds dz once the returned job has run: dy itself, the residual's gradient, or scratch."""
    dtype = next(operand.dtype for operand in (layer.weight, layer.x) if operand is not None)
    dy = view_as_matrix(job.dy) if not job.changes_dy and job.dy.dtype == dtype else None
    # If the job must read an unaligned dy to sum db, it may as well leave aligned rows for the products.
    if dy is not None and (job.dbias is None or is_aligned(dy) or layer.can_sum_bias(dy)):
        return job, dy
    if job.dresidual is not None and job.dresidual.dtype == dtype and job.dropping is None:
        dresidual = view_as_matrix(job.dresidual)
        if dresidual is not None and is_aligned(dresidual):
            return job, dresidual
    scratch = padded_like(job.dy, dtype, workspace)
    return job._replace(dz=scratch), as_matrix(scratch, workspace)


def _over_nonzero_rows(
    job: EpilogueBackward, dz: Tensor, layer: _Layer, products: list[Product], above: Flags | None, workspace: Workspace
) -> Flags | None:
    """Flag dz's rows that are not zero, unless the layer `above` has. List them, and multiply only those."""
    # In an MLP, dx's epilogue applies the derivative of the activation below, and that layer can reuse the flags.
    has_layer_below = layer.to_dx is not None and layer.to_dx.backward
    if above is None:  # flags for the layer below must outlive this frame of the workspace
        flags = Flags.empty(dz, partial(torch.empty, device=dz.device) if has_layer_below else workspace.take)
        zero_rows.scan(job, dz, flags, workspace)
    else:
        flags = above
        job.run(workspace)
    # The persistent kernel must gather without TMA, so dropping rows pays there only if there are many.
    uses_tma = any(product.choose_tile(layer.tf32).algorithm == "persistent" for product in products)
    unscanned = None if above is None else dz
    kept = zero_rows.compact(flags, unscanned, layer.x, layer.weight, layer.to_dx, uses_tma, workspace)
    multiply_all([product._replace(kept=kept) for product in products], layer.tf32, workspace)
    return flags if has_layer_below else None
