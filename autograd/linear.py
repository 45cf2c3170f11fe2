"""The differentiable linear layer."""

import math
from typing import Any

import torch
from torch import Tensor

from tilewise.autograd import support
from tilewise.autograd.activation import activate
from tilewise.autograd.arithmetic import add, sum_to
from tilewise.autograd.lazy.function import Function, readable
from tilewise.autograd.library import opaque
from tilewise.kernels import checks
from tilewise.kernels.activation import Activation, ActivationLike, as_activation
from tilewise.kernels.linear import op as launchers
from tilewise.kernels.linear.tiles import tf32_allowed
from tilewise.kernels.runtime import uses_kernels


def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: ActivationLike = None,
    residual: Tensor | None = None,
) -> Tensor:
    """activation(input @ weight.T + bias + residual), for input [..., in] and weight [out, in].

    `residual` broadcasts to the result [..., out].
    """
    activation, residual = as_activation(activation), readable(residual)
    launchers.check_types(input, weight, bias, residual)
    if not uses_kernels(input, weight, bias, residual):
        if weight.dim() == 2 and not input.is_nested:
            checks.check_broadcasts("linear", launchers.check_shapes("linear", input, weight), residual=residual)
        return launchers.linear_reference(input, weight, bias, residual, activation)
    if (dtype := support.autocast_dtype(input)) is not None:
        input, weight, bias = support.lowered(dtype, input, weight, bias)
        summed = checks.sum_dtype(input.dtype, residual)
        if activation is not None and support.autocast_result(activation, summed, input) != summed:
            return activate(linear(input, weight, bias, residual=residual), activation)
    if weight.dim() != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        return _unusual(input, weight, bias, activation, residual)
    if not support.needs_graph(input, weight, bias, residual):
        return _forward(input, weight, bias, residual, activation, False)[0]  # type: ignore[return-value]
    return Linear.apply(*support.distinct(input, weight, bias, residual), activation)[0]


def _unusual(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation | None, residual: Tensor | None
) -> Tensor:
    """PyTorch also takes a weight [in], and any bias that broadcasts to the result."""
    if weight.dim() == 1:
        extras = [None if extra is None else extra[..., None] for extra in (bias, residual)]
        return linear(x, weight[None], extras[0], activation=activation, residual=extras[1])[..., 0].clone()
    checks.check_broadcasts("linear", launchers.check_shapes("linear", x, weight), bias=bias)
    checks.check_dtype("linear", x.dtype, bias=bias)
    assert bias is not None
    return linear(x, weight, activation=activation, residual=bias if residual is None else add(bias, residual))


@opaque("linear", launchers.forward_results)
def _forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: Activation | None,
    save: bool,
) -> tuple[Tensor | None, ...]:
    return launchers.forward(None, x, weight, bias, residual, activation, tf32_allowed(), save, None, None)


@opaque("linear_backward", lambda dy, x, weight, _, __, *rest: launchers.backward_results(dy, x, weight, *rest))
def _backward(
    dy: Tensor,
    x: Tensor | None,
    weight: Tensor | None,
    saved: Tensor | None,
    activation: Activation | None,
    dtype: torch.dtype,
    features: int,
    wanted: list[bool],
) -> tuple[Tensor | None, ...]:
    arguments = (dy, x, weight, saved, activation, dtype, features, tuple(wanted))
    return launchers.backward(None, *arguments, tf32_allowed(), None, None, None, False)


class Linear(Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        activation: Activation | None,
    ) -> tuple[Any, Any]:
        y, saved = _forward(x, weight, bias, residual, activation, True)
        assert y is not None
        saved, hidden = support.fused_outputs(ctx, y, saved, activation)
        needs = ctx.needs_input_grad
        support.save(ctx, x if needs[1] else None, weight if needs[0] else None, saved)
        ctx.dtype, ctx.features = x.dtype, x.shape[-1]
        ctx.residual_shape = None if residual is None else residual.shape
        return y, hidden

    @staticmethod
    def backward(ctx: Any, dy: Any, dz: Tensor | None) -> tuple[Tensor | None, ...]:
        x, weight, saved = ctx.saved_tensors
        needs, activation = ctx.needs_input_grad, ctx.activation
        if dz is None and support.is_plain_backward(dy):
            wanted = [needs[0], needs[1], needs[2], needs[3] and activation is not None]
            dx, dw, db, dresidual = _backward(dy, x, weight, saved, activation, ctx.dtype, ctx.features, wanted)
            dz = dy if activation is None else dresidual
        else:
            # Each gradient is a linear layer again, so derivatives of any order run on the same kernels.
            dz = support.preactivation_gradient(dy, dz, saved, activation)
            grad, rows = dz.to(ctx.dtype), math.prod(dz.shape[:-1])
            columns = grad.reshape(rows, dz.shape[-1]).T
            dx = linear(grad, weight.T) if needs[0] else None
            dw = linear(columns, x.reshape(rows, ctx.features).T) if needs[1] else None
            db = linear(columns, grad.new_ones(rows)) if needs[2] else None
        return dx, dw, db, sum_to(dz, ctx.residual_shape) if dz is not None and needs[3] else None, None
