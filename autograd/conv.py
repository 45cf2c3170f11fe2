"""The differentiable convolution. Each of its derivatives is one of the same three operations."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewise.autograd import support
from tilewise.autograd.activation import activate
from tilewise.autograd.arithmetic import sum_to
from tilewise.autograd.lazy.function import Function, readable
from tilewise.autograd.library import opaque
from tilewise.autograd.linear import linear
from tilewise.kernels import checks, reference
from tilewise.kernels.activation import Activation, ActivationLike, as_activation
from tilewise.kernels.conv import op as launchers
from tilewise.kernels.conv.geometry import Geometry, is_channels_last, result_is_channels_last
from tilewise.kernels.conv.implicit.tiles import tf32_allowed
from tilewise.kernels.conv.op import Operands
from tilewise.kernels.conv.reference import conv_reference
from tilewise.kernels.runtime import uses_kernels


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    algorithm: str | None = None,
    activation: ActivationLike = None,
    residual: Tensor | None = None,
) -> Tensor:
    """activation(convolution(x, weight) + bias + residual)."""
    activation, residual = as_activation(activation), readable(residual)
    if not uses_kernels(x, weight, bias, residual):
        # PyTorch takes a meta weight for a CPU input, and returns uninitialised memory.
        checks.check_tensors(geometry.name, ("bias",), input=x, weight=weight, bias=bias)
        launchers.check_shapes(x, weight, bias, residual, geometry, algorithm)
        return conv_reference(x, weight, bias, residual, activation, geometry)
    if (dtype := support.autocast_dtype(x)) is not None:
        x, weight, bias = support.lowered(dtype, x, weight, bias)
        summed = checks.sum_dtype(x.dtype, residual)
        if activation is not None and support.autocast_result(activation, summed, x) != summed:
            return activate(convolve(x, weight, bias, geometry, algorithm, None, residual), activation)
    if not support.needs_graph(x, weight, bias, residual):
        return _forward(x, weight, bias, residual, activation, _flat(geometry), algorithm, False)[0]
    return Convolution.apply(*support.distinct(x, weight, bias, residual), activation, geometry, algorithm)[0]


def _flat(geometry: Geometry) -> list[int]:
    """A custom operator takes lists of integers, but no tuples of them."""
    return [
        *geometry.stride,
        *geometry.before,
        *geometry.after,
        *geometry.dilation,
        geometry.groups,
        +geometry.transposed,
    ]


def _geometry(flat: Sequence[int]) -> Geometry:
    n, values = len(flat) // 4, tuple(flat)
    return Geometry(values[:n], values[n : 2 * n], values[2 * n : 3 * n], values[3 * n : -2], flat[-2], bool(flat[-1]))


def _fake_forward(*arguments: Any) -> tuple[Tensor | None, ...]:
    x, weight, bias, residual, activation, geometry, algorithm, save = arguments
    return launchers.forward_results(x, weight, bias, residual, activation, _geometry(geometry), algorithm, save)


@opaque("conv", _fake_forward)
def _forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: Activation | None,
    geometry: list[int],
    algorithm: str | None,
    save: bool,
) -> tuple[Any, ...]:
    arguments = (x, weight, bias, residual, activation, _geometry(geometry), algorithm)
    return launchers.forward(None, *arguments, tf32_allowed(), save, None, None)


def _fake_backward(dy: Tensor, *arguments: Any) -> tuple[Tensor | None, ...]:
    *operands, geometry, algorithm, wanted = arguments[4:]
    return launchers.backward_results(dy, Operands(*operands), _geometry(geometry), algorithm, wanted)


@opaque("conv_backward", _fake_backward)
def _backward(
    dy: Tensor,
    x: Tensor | None,
    weight: Tensor | None,
    saved: Tensor | None,
    activation: Activation | None,
    input_shape: list[int],
    weight_shape: list[int],
    dtype: torch.dtype,
    channels_last: bool,
    weight_channels_last: bool,
    geometry: list[int],
    algorithm: str | None,
    wanted: list[bool],
) -> tuple[Tensor | None, ...]:
    operands = Operands(tuple(input_shape), tuple(weight_shape), dtype, channels_last, weight_channels_last)
    arguments = (dy, x, weight, saved, activation, operands, _geometry(geometry), algorithm, tuple(wanted))
    return launchers.backward(None, *arguments, tf32_allowed(), None, None, None, False)


class Convolution(Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        activation: Activation | None,
        geometry: Geometry,
        algorithm: str | None,
    ) -> tuple[Any, Any]:
        ctx.geometry, ctx.algorithm = _flat(geometry), algorithm
        y, saved = _forward(x, weight, bias, residual, activation, ctx.geometry, algorithm, True)
        assert y is not None
        saved, hidden = support.fused_outputs(ctx, y, saved, activation)
        needs = ctx.needs_input_grad
        support.save(ctx, x if needs[1] else None, weight if needs[0] else None, saved)
        formats = result_is_channels_last(x, weight), is_channels_last(weight)
        ctx.operands = (list(x.shape), list(weight.shape), x.dtype, *formats)
        ctx.residual_shape = None if residual is None else residual.shape
        return y, hidden

    @staticmethod
    def backward(ctx: Any, dy: Any, dz: Tensor | None) -> tuple[Tensor | None, ...]:
        x, weight, saved = ctx.saved_tensors
        needs, activation, algorithm = ctx.needs_input_grad, ctx.activation, ctx.algorithm
        if dz is None and support.is_plain_backward(dy):
            wanted = [needs[0], needs[1], needs[2], needs[3] and activation is not None]
            description: list[Any] = [*ctx.operands, ctx.geometry, algorithm, wanted]
            dx, dw, db, dresidual = _backward(dy, x, weight, saved, activation, *description)
            dz = dy if activation is None else dresidual
        else:
            geometry, operands = _geometry(ctx.geometry), Operands(*ctx.operands)
            dim = geometry.channel_dim
            dy, dz, saved = (launchers.channels_last_view(t, geometry) for t in (dy, dz, saved))
            dz = support.preactivation_gradient(dy, dz, saved, activation).movedim(-1, dim)
            grad = dz.to(operands.dtype)
            with torch._C._DisableAutocast():  # as in PyTorch, the forward call has settled the precision
                dx = _input_gradient(grad, weight, operands, geometry, algorithm) if needs[0] else None
                dw = _weight_gradient(grad, x, operands, geometry, algorithm) if needs[1] else None
                db = _bias_gradient(grad, dim, operands) if needs[2] else None
        return dx, dw, db, sum_to(dz, ctx.residual_shape) if dz is not None and needs[3] else None, None, None, None


def _input_gradient(
    dy: Tensor, weight: Tensor, operands: Operands, geometry: Geometry, algorithm: str | None
) -> Tensor:
    if not all(operands.input_shape):
        return dy.new_zeros(operands.input_shape)
    adjoint = geometry.adjoint(operands.input_shape[-geometry.rank :], weight.shape[2:])
    return convolve(dy, weight, None, adjoint, algorithm)


def _weight_gradient(dy: Tensor, x: Tensor, operands: Operands, geometry: Geometry, algorithm: str | None) -> Tensor:
    if uses_kernels(dy, x):
        return WeightGradient.apply(*support.distinct(dy, x), operands, geometry, algorithm)
    weight = x.new_zeros(operands.weight_shape)  # the gradient does not depend on it
    return reference.vjp(lambda w: conv_reference(x, w, None, None, None, geometry), [weight], dy)[0]


def _bias_gradient(dy: Tensor, dim: int, operands: Operands) -> Tensor:
    if not dy.shape[dim]:
        return dy.new_zeros(operands.weight_shape[0])
    rows = dy.movedim(dim, 0)
    pixels = math.prod(rows.shape[1:])
    return linear(rows.reshape(len(rows), pixels), dy.new_ones(pixels))


class WeightGradient(Function):
    """Bilinear in dy and x, so its own gradients are the other two operations."""

    @staticmethod
    def forward(ctx: Any, dy: Tensor, x: Tensor, operands: Operands, geometry: Geometry, algorithm: str | None) -> Any:
        needs = ctx.needs_input_grad
        support.save(ctx, dy if needs[1] else None, x if needs[0] else None)
        ctx.description = operands, geometry, algorithm
        description: list[Any] = [*operands, _flat(geometry), algorithm, [False, True, False, False]]
        return _backward(dy, x, None, None, None, *description)[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (dy, x), needs = ctx.saved_tensors, ctx.needs_input_grad
        _, geometry, algorithm = ctx.description
        ddy = convolve(x, grad, None, geometry, algorithm) if needs[0] else None
        dx = _input_gradient(dy, grad, *ctx.description) if needs[1] else None
        return ddy, dx, None, None, None
