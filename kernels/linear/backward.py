"""A linear layer's backward pass: one pass over the gradient, and then two products that may skip its zero rows."""

from torch import Tensor

from tilewise.kernels.blocks.copy import EpilogueBackward, padded_like
from tilewise.kernels.blocks.epilogue import Epilogue
from tilewise.kernels.linear.operands import as_matrix, is_aligned, view_as_matrix
from tilewise.kernels.linear.product import Product, multiply_all
from tilewise.kernels.linear.zero_rows import launcher as zero_rows
from tilewise.kernels.runtime import Workspace, tf32_allowed


def gradients(
    job: EpilogueBackward,
    x: Tensor | None,
    weight: Tensor | None,
    to_dx: Epilogue | None,
    dw: Tensor | None,
    workspace: Workspace,
) -> None:
    """Run `job`, and fill whichever of dx and dw is given. dx needs only `weight`, and dw only `x`.

    `to_dx` finishes the input gradient, and may write `x` (as `recomputed`), which is read only afterwards.
    """
    dy, dresidual = job.dy, job.dresidual
    dtype = next((operand.dtype for operand in (weight, x) if operand is not None), dy.dtype)
    dz = view_as_matrix(dy) if not job.changes_dy and dy.dtype == dtype else None
    # The pass that sums the bias gradient can write aligned rows on its way.
    if dz is not None and job.dbias is not None and not is_aligned(dz):
        dz = None
    with workspace.frame():
        if dz is None and (to_dx is not None or dw is not None):
            dz = None if dresidual is None or dresidual.dtype != dtype or job.dropping else view_as_matrix(dresidual)
            if dz is None or not is_aligned(dz):
                written = padded_like(dy, dtype, workspace)
                job, dz = job._replace(dz=written), view_as_matrix(written)
        products = []
        if dz is not None and to_dx is not None and weight is not None:
            products.append(Product(dz, weight, to_dx))
        if dz is not None and dw is not None and x is not None:
            products.append(Product(dz.T, as_matrix(x, workspace), Epilogue.into(dw, job.accumulate), along_k=True))

        if dz is not None and to_dx is not None and to_dx.recomputed is not None:  # x exists once dx is finished
            _multiply(job, dz, products[:1], workspace)
            _multiply(EpilogueBackward(dz), dz, products[1:], workspace)
        else:
            _multiply(job, dz, products, workspace)


def _multiply(job: EpilogueBackward, dz: Tensor | None, products: list[Product], workspace: Workspace) -> None:
    """Run `job` and the products of `dz`, which skip its zero rows where that pays."""
    tf32 = tf32_allowed("matmul")
    x = next((product.b for product in products if product.along_k), None)
    weight = next((product.b for product in products if not product.along_k), None)
    is_ours = bool(products) and all(product.outside_algorithm is None for product in products)
    if is_ours and dz is not None and zero_rows.worth_scanning(dz, x, products[0].sizes[1]):
        copying = any(product.choose_tile(tf32).algorithm == "persistent" for product in products)
        kept = zero_rows.find(job, dz, x, weight, copying, workspace)
        products = [product._replace(kept=kept) for product in products]
    else:
        job.run(workspace)
    multiply_all(products, tf32, workspace)
