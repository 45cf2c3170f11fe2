"""Linear layers with activations between them, as one Function that keeps one tensor for each hidden layer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewise.autograd import linear as single
from tilewise.autograd import support
from tilewise.autograd.arithmetic import sum_to
from tilewise.autograd.lazy.function import Function, readable
from tilewise.autograd.library import opaque
from tilewise.kernels import reference
from tilewise.kernels.activation import Activation, ActivationLike, as_activation
from tilewise.kernels.linear import mlp as launchers
from tilewise.kernels.linear.op import check_types
from tilewise.kernels.linear.tiles import tf32_allowed
from tilewise.kernels.runtime import uses_kernels

Activations = Sequence[Activation | None]


def mlp(
    input: Tensor, layers: Sequence[tuple[Tensor, Tensor | None, ActivationLike]], *, residual: Tensor | None = None
) -> Tensor:
    """`linear` for each (weight, bias, activation) in turn. The last one adds `residual` before its activation.

    With GELU, separate layers keep each hidden tensor twice, before the activation and after it. This keeps
    the first, and recomputes the second inside a product of the backward pass.
    """
    if not layers or any(not isinstance(layer, tuple | list) or len(layer) != 3 for layer in layers):
        raise TypeError("mlp(): layers must be a non-empty sequence of (weight, bias, activation)")
    activations, parameters, residual = [], [], readable(residual)
    for weight, bias, activation in layers:
        check_types(input, weight, bias, residual)
        activations.append(as_activation(activation))
        parameters += [weight, bias]
    if not _runs_as_one(input, residual, activations, parameters):
        return _one_by_one(input, residual, activations, parameters)
    if (dtype := support.autocast_dtype(input)) is not None:
        input, *parameters = support.lowered(dtype, input, *parameters)
        if any(f is not None and support.autocast_result(f, input.dtype, input) != input.dtype for f in activations):
            return _one_by_one(input, residual, activations, parameters)
    input, residual, *parameters = support.distinct(input, residual, *parameters)
    return Mlp.apply(input, residual, tuple(activations), *parameters)


def _runs_as_one(x: Tensor, residual: Tensor | None, activations: Activations, parameters: Sequence[Any]) -> bool:
    """Without a weight gradient to compute, separate layers already keep only what the activation needs."""
    if len(activations) < 2 or not torch.is_grad_enabled():
        return False
    for weight, bias in zip(parameters[::2], parameters[1::2], strict=True):
        if not weight.requires_grad or weight.dim() != 2 or (bias is not None and bias.shape != weight.shape[:1]):
            return False
    if residual is not None and residual.dtype == torch.float64 != x.dtype:
        return False
    return all(inner is not None for inner in activations[:-1]) and uses_kernels(x, residual, *parameters)


def _one_by_one(x: Tensor, residual: Tensor | None, activations: Activations, parameters: Sequence[Any]) -> Tensor:
    for i, activation in enumerate(activations):
        added = residual if i == len(activations) - 1 else None
        x = single.linear(x, parameters[2 * i], parameters[2 * i + 1], activation=activation, residual=added)
    return x


@opaque("mlp_backward", lambda dy, hidden, _, __, w, *rest: launchers.backward_results(dy, hidden, w, rest[-1]))
def _backward(
    dy: Tensor,
    hidden: Tensor,
    mask: Tensor | None,
    inner: Activation,
    weight: Tensor,
    saved: Tensor | None,
    outer: Activation | None,
    wanted: list[bool],
) -> tuple[Tensor | None, ...]:
    return launchers.backward(None, dy, hidden, mask, inner, weight, saved, outer, tuple(wanted), tf32_allowed())


class Mlp(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor | None, activations: Any, *parameters: Any) -> Tensor:
        """`parameters` are each layer's weight and bias."""
        kept: list[Any] = []  # for each hidden layer, its one tensor and its mask
        y: Any = x
        for i, inner in enumerate(activations[:-1]):
            y, saved = single._forward(y, parameters[2 * i], parameters[2 * i + 1], None, inner, True)
            kept += [saved, None] if inner.saves == "input" else [y, saved]
        outer = activations[-1]
        y, saved = single._forward(y, parameters[-2], parameters[-1], residual, outer, True)
        if outer is not None and outer.saves == "output":
            saved = y
        ctx.activations, ctx.residual_shape = activations, None if residual is None else residual.shape
        support.save(ctx, x, None if outer is None else residual, saved, *parameters, *kept)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        activations, needs = ctx.activations, ctx.needs_input_grad
        x, residual, saved, *rest = ctx.saved_tensors
        parameters, kept = rest[: 2 * len(activations)], rest[2 * len(activations) :]
        needs_bias, outer = needs[4::2], activations[-1]
        dresidual = sum_to(dy, ctx.residual_shape) if needs[1] and outer is None else None
        if not support.is_plain_backward(dy):
            dx, dsum, *grads = _differentiable_gradients(dy, x, residual, activations, parameters)
            return dx, dresidual if dsum is None else dsum, None, *grads

        dz: Any = dy
        grads = []
        for i in range(len(activations) - 1, 0, -1):
            wanted = [True, True, needs_bias[i], needs[1] and outer is not None]
            hidden, mask = kept[2 * i - 2], kept[2 * i - 1]
            dz, dw, db, dsum = _backward(dz, hidden, mask, activations[i - 1], parameters[2 * i], saved, outer, wanted)
            grads = [dw, db, *grads]
            dresidual = dresidual if dsum is None else sum_to(dsum, ctx.residual_shape)
            saved = outer = None  # from here on, the derivative is already in dz
        wanted = [needs[0], True, needs_bias[0], False]
        dx, dw, db, _ = single._backward(dz, x, parameters[0], None, None, x.dtype, x.shape[-1], wanted)
        return dx, dresidual, None, dw, db, *grads


def _differentiable_gradients(
    dy: Tensor, x: Tensor, residual: Tensor | None, activations: Activations, parameters: Sequence[Any]
) -> list[Tensor | None]:
    """The gradients of x, residual and parameters. The hidden tensors are in no graph, so they are made again."""
    inputs = [x, residual, *parameters]

    def in_place_of_inputs(tensors: Sequence[Tensor]) -> list[Any]:
        rest = iter(tensors)
        return [None if tensor is None else next(rest) for tensor in inputs]

    def function(*tensors: Tensor) -> Tensor:
        x, residual, *parameters = in_place_of_inputs(tensors)
        return _one_by_one(x, residual, activations, parameters)

    return in_place_of_inputs(reference.vjp(function, [tensor for tensor in inputs if tensor is not None], dy))
