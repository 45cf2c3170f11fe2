"""The linear layer's launchers: y = activation(x @ weight.T + bias + residual), and its gradients."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilewise.kernels import checks, reference
from tilewise.kernels.activation import Activation, ActivationLike, as_activation
from tilewise.kernels.blocks.addressing import collapse
from tilewise.kernels.blocks.epilogue import Epilogue, allocate_saved
from tilewise.kernels.blocks.gradient_pass import GradientPass, gradient_pass, padded_like, repack
from tilewise.kernels.linear.operands import is_aligned, is_transposed
from tilewise.kernels.linear.product import Product, multiply_all
from tilewise.kernels.linear.tiles import tf32_allowed
from tilewise.kernels.linear.zero_rows import launcher as zero_rows
from tilewise.kernels.runtime import Workspace, replayed, uses_kernels


class Gradients(NamedTuple):
    input: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: ActivationLike = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
    saved: Tensor | None = None,
    workspace: Workspace | None = None,
) -> Tensor:
    """activation(input @ weight.T + bias + residual), for input [..., in] and weight [out, in].

    `residual` may be `out`. `saved`, of the result's shape, receives what `linear_backward` needs of the
    activation: its input, or its output if it saves that.
    """
    activation = as_activation(activation)
    if not (isinstance(input, Tensor) and isinstance(weight, Tensor) and bias is residual is None):
        check_types(input, weight, bias, residual)
    writes = out is not None or saved is not None
    if writes:
        inputs = {"input": input, "weight": weight, "bias": bias, "residual": residual}
        checks.check_writable("linear", {"out": out, "saved": saved}, inputs, in_place=("residual",))
    if uses_kernels(input, weight, bias, residual, out, saved):
        y, _ = forward(workspace, input, weight, bias, residual, activation, tf32_allowed(), False, out, saved)
        if writes:
            checks.mark_written(out, saved)
        return y
    y, _ = forward_results(input, weight, bias, residual, activation, False, out, saved)
    with reference.as_launcher(input):
        z = linear_reference(input, weight, bias, residual, None)
        y.copy_(reference.finish(z, None, activation))
        if saved is not None:
            saved.copy_(y if activation is not None and activation.saves == "output" else z)
    return y


def linear_backward(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor,
    *,
    activation: ActivationLike = None,
    saved: Tensor | None = None,
    out: Sequence[Tensor | None] | None = None,
    accumulate: bool = False,
    workspace: Workspace | None = None,
) -> Gradients:
    """The gradients of `linear`. With an activation, pass the `saved` that the forward call filled.

    `out` is (input, weight, bias), with None for a gradient that is not wanted. With `accumulate`, the
    gradients are added to it.
    """
    op, activation = "linear_backward", as_activation(activation)
    inputs = {"grad_output": grad_output, "input": input, "weight": weight, "saved": saved}
    checks.check_tensors(op, ("saved",), **inputs)
    checks.check_accumulate(op, accumulate, out)
    given, wanted = checks.gradient_buffers(op, Gradients._fields, out)
    checks.check_writable(op, {f"out.{name}": x for name, x in zip(Gradients._fields, given, strict=True)}, inputs)
    checks.check_saved(op, activation, saved, grad_output)
    wanted = (*wanted, False)
    if uses_kernels(grad_output, input, weight, saved, *given):
        arguments = (grad_output, input, weight, saved, activation, input.dtype, input.shape[-1], wanted)
        dx, dw, db = given
        grads = backward(workspace, *arguments, tf32_allowed(), dx, dw, db, accumulate)
        checks.mark_written(*given)
        return Gradients(*grads[:3])
    buffers = backward_results(grad_output, input, weight, input.dtype, input.shape[-1], wanted, *given)
    with reference.as_launcher(input):
        dz = grad_output
        if activation is not None and saved is not None:
            dz = reference.activation_gradient(dz, saved, activation)
        operands = [input, weight, weight.new_zeros(weight.shape[0])]
        found = reference.vjp(torch.nn.functional.linear, operands, dz.to(input.dtype))
        return Gradients(*reference.deliver_all(found, buffers[:3], accumulate))


def linear_reference(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, activation: Activation | None
) -> Tensor:
    return reference.finish(torch.nn.functional.linear(x, weight, bias), residual, activation)


def check_types(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None) -> None:
    """The one check that must come before a replay, since it cannot assume tensors."""
    for name, value in (("input", x), ("weight", weight), ("bias", bias), ("residual", residual)):
        if not isinstance(value, Tensor) and (value is not None or name in ("input", "weight")):
            checks.check_tensors("linear", **{name: value})


def check_shapes(op: str, x: Tensor, weight: Tensor) -> tuple[int, ...]:
    """The result's shape."""
    if x.dim() < 1 or weight.dim() != 2:
        raise RuntimeError(
            f"{op}(): input must be [..., in] and weight [out, in], but their shapes are "
            f"{tuple(x.shape)} and {tuple(weight.shape)}"
        )
    if x.shape[-1] != weight.shape[1]:
        raise RuntimeError(
            f"{op}(): input and weight shapes cannot be multiplied: input {tuple(x.shape)} has "
            f"{x.shape[-1]} features, but weight {tuple(weight.shape)} expects {weight.shape[1]}"
        )
    return (*x.shape[:-1], weight.shape[0])


def forward_results(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: Activation | None,
    save: bool,
    out: Tensor | None = None,
    saved: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Check the arguments, and give the tensors that `forward` writes."""
    op = "linear"
    checks.check_tensors(op, ("bias", "residual"), input=x, weight=weight, bias=bias, residual=residual)
    shape = check_shapes(op, x, weight)
    checks.check_dtype(op, x.dtype, weight=weight, bias=bias)
    checks.check_broadcasts(op, shape[-1:], bias=bias)
    checks.check_broadcasts(op, shape, residual=residual)
    y = checks.result(op, "out", out, shape, checks.sum_dtype(x.dtype, residual), x.device)
    if saved is not None:
        checks.check_saved(op, activation, saved, y)
        return y, saved
    return y, allocate_saved(y, activation) if save else None


@replayed
def forward(
    workspace: Workspace,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: Activation | None,
    tf32: bool,
    save: bool,
    out: Tensor | None,
    saved: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """y, and with `save` the least that the activation's backward needs beside y."""
    y, saved = forward_results(x, weight, bias, residual, activation, save, out, saved)
    epilogue = Epilogue(y, bias, residual, activation, saved)
    multiply_all([Product(as_matrix(x, workspace), weight.T, epilogue)], tf32, workspace)
    return y, saved


def backward_results(
    dy: Tensor,
    x: Tensor | None,
    weight: Tensor | None,
    dtype: torch.dtype,
    features: int,
    wanted: Sequence[bool],
    *given: Tensor | None,
) -> tuple[Tensor | None, ...]:
    """Check the arguments, and give the tensors that `backward` writes."""
    op = "linear_backward"
    if x is not None and weight is not None:
        checks.check_shape(op, check_shapes(op, x, weight), grad_output=dy)
        checks.check_dtype(op, dtype, weight=weight)
        checks.check_dtype(op, checks.sum_dtype(dtype, dy), grad_output=dy)
    shapes = ((*dy.shape[:-1], features), (dy.shape[-1], features), dy.shape[-1:])
    buffers = list(given or [None] * 3)
    if wanted[1] and buffers[1] is None and weight is not None and is_transposed(weight):
        buffers[1] = torch.empty_like(weight)  # in any other layout, autograd would copy it
    grads = [
        checks.result(op, f"out.{name}", buffer, shape, dtype, dy.device) if needed else None
        for name, buffer, shape, needed in zip(Gradients._fields, buffers, shapes, wanted, strict=False)
    ]
    return (*grads, dy.new_empty(dy.shape) if wanted[3] else None)


@replayed
def backward(
    workspace: Workspace,
    dy: Tensor,
    x: Tensor | None,
    weight: Tensor | None,
    saved: Tensor | None,
    activation: Activation | None,
    dtype: torch.dtype,
    features: int,
    wanted: tuple[bool, ...],
    tf32: bool,
    dx: Tensor | None,
    dw: Tensor | None,
    db: Tensor | None,
    accumulate: bool,
) -> tuple[Tensor | None, ...]:
    """The `wanted` ones of (dx, dw, db, dresidual). dx needs only `weight`, and dw only `x`."""
    dx, dw, db, dresidual = backward_results(dy, x, weight, dtype, features, wanted, dx, dw, db)
    to_dx = None if dx is None else Epilogue(dx, residual=dx if accumulate else None)
    gradients(workspace, dy, x, weight, dtype, tf32, to_dx, dw, db, activation, saved, dresidual, accumulate)
    return dx, dw, db, dresidual


def gradients(
    workspace: Workspace,
    dy: Tensor,
    x: Tensor | None,
    weight: Tensor | None,
    dtype: torch.dtype,
    tf32: bool,
    to_dx: Epilogue | None,
    dw: Tensor | None,
    db: Tensor | None,
    activation: Activation | None = None,
    saved: Tensor | None = None,
    dresidual: Tensor | None = None,
    accumulate: bool = False,
) -> None:
    """A linear layer's backward, for use inside a replayed launcher. Each destination may be None.

    `to_dx` finishes the input gradient, and may write `x` (as `recomputed`), which is read only afterwards.
    `accumulate` adds to `dw` and `db`.
    """
    dz = _view_as_matrix(dy) if activation is None and dy.dtype == dtype else None
    # The pass that sums the bias gradient can write aligned rows on its way.
    if dz is not None and db is not None and not is_aligned(dz):
        dz = None
    with workspace.frame():
        written = None
        if dz is None and (to_dx is not None or dw is not None):
            dz = None if dresidual is None or dresidual.dtype != dtype else _view_as_matrix(dresidual)
            if dz is None or not is_aligned(dz):
                written = padded_like(dy, dtype, workspace)
                dz = _view_as_matrix(written)
        job = GradientPass(dy, activation, saved, written, dresidual, db, accumulate)
        products = []
        if dz is not None and to_dx is not None and weight is not None:
            products.append(Product(dz, weight, to_dx))
        x = None if dw is None or x is None else as_matrix(x, workspace)
        if dz is not None and dw is not None and x is not None:
            products.append(Product(dz.T, x, Epilogue(dw, residual=dw if accumulate else None), along_k=True))

        if to_dx is not None and to_dx.recomputed is not None:  # x does not exist until dx is finished
            multiply_all(_prepare(job, dz, products[:1], tf32, workspace), tf32, workspace)
            rescan = GradientPass(dz, None, None, None, None, None, False)  # type: ignore[arg-type]
            multiply_all(_prepare(rescan, dz, products[1:], tf32, workspace), tf32, workspace)
        else:
            multiply_all(_prepare(job, dz, products, tf32, workspace), tf32, workspace)


def _prepare(
    job: GradientPass, dz: Tensor | None, products: list[Product], tf32: bool, workspace: Workspace
) -> list[Product]:
    """Run the gradient pass, and where it pays let the products of `dz` skip its zero rows."""
    x = next((product.b for product in products if product.along_k), None)
    weight = next((product.b for product in products if not product.along_k), None)
    if products and dz is not None and zero_rows.worth_scanning(dz, x, products[0].sizes[1]):
        copying = any(product.choose_tile(tf32).algorithm == "persistent" for product in products)
        kept = zero_rows.find(job, dz, x, weight, copying, workspace)
        return [product._replace(kept=kept) for product in products]
    if job.dz is not None or job.dresidual is not None or job.dbias is not None:
        gradient_pass(job.dy, workspace, *job[1:])
    return products


def as_matrix(x: Tensor, workspace: Workspace) -> Tensor:
    """x [*rows, columns] as a matrix: a view if its strides allow one, or else a copy padded with zeros."""
    view = _view_as_matrix(x)
    return repack(x, workspace).flatten(0, -2) if view is None else view


def _view_as_matrix(x: Tensor) -> Tensor | None:
    if x.numel() and len(collapse([x], range(x.dim() - 1)).sizes) > 1:
        return None
    return x.view(math.prod(x.shape[:-1]), x.shape[-1])
