"""A linear layer's backward pass: at most one pass over the gradient, and two products that may skip its zero rows."""

from functools import partial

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


def gradients(
    job: EpilogueBackward,
    x: Tensor | None,
    weight: Tensor | None,
    to_dx: Epilogue | None,
    dw: Tensor | None,
    workspace: Workspace,
    above: Flags | None = None,
) -> Flags | None:
    """Run `job`, and fill whichever of dx and dw is given. dx needs only `weight`, and dw only `x`.

    `to_dx` finishes the input gradient, and may write `x` (as `recomputed`), which is read only afterwards.
    If it leads to a layer below, the result may spare that layer a scan: pass it on as `above`.
    """
    if to_dx is None and dw is None:
        job.run(workspace)
        return None
    tf32 = tf32_allowed("matmul")
    with workspace.frame():
        weight = None if to_dx is None else weight
        x = None if x is None or dw is None else as_matrix(x, workspace)

        def products_of(dz: Tensor) -> list[Product]:
            products = [] if weight is None or to_dx is None else [Product(dz, weight, to_dx, role="input gradient")]
            if x is not None and dw is not None:
                to_dw = Epilogue.into(dw, job.accumulate)
                products.append(Product(dz.T, x, to_dw, along_k=True, role="weight gradient"))
            return products

        def can_sum_bias(dz: Tensor) -> bool:
            return x is not None and products_of(dz)[-1].can_sum_rows(tf32)

        dtype = next(operand.dtype for operand in (weight, x) if operand is not None)
        dz = view_as_matrix(job.dy) if not job.changes_dy and job.dy.dtype == dtype else None
        # A pass that sums the bias gradient can write aligned rows on its way.
        if dz is None or (job.dbias is not None and not is_aligned(dz) and not can_sum_bias(dz)):
            job, dz = _with_room_for_dz(job, dtype, workspace)

        products = products_of(dz)
        is_ours = all(product.outside_algorithm is None for product in products)
        scans = is_ours and zero_rows.worth_scanning(dz, x, products[0].sizes[1])
        if job.dbias is not None and (scans or not job.writes) and can_sum_bias(dz):
            products[-1] = products[-1]._replace(row_sums=Epilogue.into(job.dbias[None], job.accumulate))
            job = job._replace(dbias=None)
        if not scans:
            job.run(workspace)
            multiply_all(products, tf32, workspace)
            return None

        passes_on = to_dx is not None and to_dx.backward
        if above is None:
            flags = Flags.empty(dz, partial(torch.empty, device=dz.device) if passes_on else workspace.take)
            zero_rows.scan(job, dz, flags, workspace)
        else:
            flags = above
            job.run(workspace)
        leaves_tma = any(product.choose_tile(tf32).algorithm == "persistent" for product in products)
        most = zero_rows.most_rows(dz.shape[0], leaves_tma)
        kept = zero_rows.compact(flags, most, x, weight, to_dx, workspace, None if above is None else dz)
        multiply_all([product._replace(kept=kept) for product in products], tf32, workspace)
        return flags if passes_on else None


def _with_room_for_dz(
    job: EpilogueBackward, dtype: torch.dtype, workspace: Workspace
) -> tuple[EpilogueBackward, Tensor]:
    """A job that writes the gradient as an aligned matrix, and that matrix. The residual's gradient may serve."""
    if job.dresidual is not None and job.dresidual.dtype == dtype and job.dropping is None:
        dz = view_as_matrix(job.dresidual)
        if dz is not None and is_aligned(dz):
            return job, dz
    written = padded_like(job.dy, dtype, workspace)
    return job._replace(dz=written), as_matrix(written, workspace)
