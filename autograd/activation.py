"""Differentiable activations: alone, in place and gated."""

from typing import Any

import torch
from torch import Tensor

from tilewise.autograd import support
from tilewise.autograd.arithmetic import sum_to
from tilewise.autograd.lazy.function import Function
from tilewise.autograd.library import opaque
from tilewise.kernels import checks, reference
from tilewise.kernels.activation import Activation, ActivationLike, as_activation
from tilewise.kernels.activation import op as launchers
from tilewise.kernels.blocks.addressing import memory_order
from tilewise.kernels.runtime import uses_kernels


def activate(input: Tensor, activation: ActivationLike, inplace: bool = False) -> Tensor:
    """activation(input), by name or as an `Activation`. None returns `input` itself."""
    activation = as_activation(activation)
    if activation is None:
        return input
    if not isinstance(input, Tensor):
        checks.check_tensors(activation.name, input=input)
    served = uses_kernels(input)
    if inplace:
        if served and not torch.compiler.is_compiling():
            return _activate_in_place(input, activation)
        # Whatever the reference saves must survive the write.
        result = activate(input.clone() if support.needs_graph(input) else input, activation)
        if result.is_floating_point() and not input.is_floating_point():
            raise RuntimeError(f"{activation.name}(): result type {result.dtype} can't be cast to {input.dtype}")
        return input.copy_(result)
    if not served:
        return activation.reference(input)
    if support.autocast_dtype(input) is not None:
        input = input.to(support.autocast_result(activation, input.dtype, input))
    if not support.needs_graph(input):
        return _forward(input, None, activation, False)[0]  # type: ignore[return-value]
    return Activate.apply(input, activation, False, None)


Activation.differentiable = activate


def gated(gate: Tensor, up: Tensor, activation: Activation | str = "silu") -> Tensor:
    """activation(gate) * up, in one pass each way. Only the two inputs are saved."""
    activation = launchers.required(activation)
    checks.check_tensors("gated", gate=gate, up=up)
    if not uses_kernels(gate, up):
        return activation.reference(gate) * up
    if support.autocast_dtype(gate) is not None:
        gate = gate.to(support.autocast_result(activation, gate.dtype, gate))
    if gate.dtype != up.dtype and torch.float64 in (gate.dtype, up.dtype):
        dtype = launchers.gated_dtype(gate, up)
        gate, up = gate.to(dtype), up.to(dtype)
    if not support.needs_graph(gate, up):
        return _forward(gate, up, activation, False)[0]  # type: ignore[return-value]
    return Gated.apply(*support.distinct(gate, up), activation)


def glu(input: Tensor, dim: int = -1, *, activation: Activation | str = "sigmoid") -> Tensor:
    """The first half of `dim` times the activation of the second half."""
    activation = launchers.required(activation)
    checks.check_tensors("glu", input=input)
    if input.dim() == 0:
        raise RuntimeError("glu does not support scalars because halving size must be even")
    if input.size(dim) % 2:
        raise RuntimeError(
            f"Halving dimension must be even, but dimension {dim % input.dim()} is size {input.size(dim)}"
        )
    if not uses_kernels(input) or not support.needs_graph(input):
        return gated(*launchers.halves(input, dim), activation)
    if support.autocast_dtype(input) is not None:
        input = input.to(support.autocast_result(activation, input.dtype, input))
    return Glu.apply(input, dim, activation)


def _activate_in_place(x: Tensor, activation: Activation) -> Tensor:
    support.check_in_place(activation.name, x)
    checks.check_writable(activation.name, {"input": x}, {})
    if support.needs_graph(x):
        return Activate.apply(x, activation, True, x.clone() if activation.saves == "input" else None)
    return launchers.activate(x, activation, out=x)


@opaque("activate", lambda x, up, activation, mask: launchers.forward_results(x, up, activation, None, mask))
def _forward(x: Tensor, up: Tensor | None, activation: Activation, with_mask: bool) -> tuple[Tensor | None, ...]:
    return launchers.forward(None, x, up, activation, None, with_mask)


@opaque("activate_backward", lambda dy, saved, strides, _: (launchers.backward_result(dy, saved, strides, None),))
def _backward(
    dy: Tensor, saved: Tensor, mask_strides: list[int] | None, activation: Activation
) -> tuple[Tensor | None, ...]:
    strides = None if mask_strides is None else tuple(mask_strides)
    return (launchers.backward(None, dy, saved, strides, activation, None, False),)


@opaque(
    "gated_backward",
    lambda dy, gate, up, _, wanted: launchers.gated_results(dy, gate, up, wanted, None, None),
)
def _gated_backward(
    dy: Tensor, gate: Tensor, up: Tensor | None, activation: Activation, wanted: list[bool]
) -> tuple[Tensor | None, ...]:
    return launchers.gated_gradients(None, dy, gate, up, activation, tuple(wanted), None, None, False)


@opaque("glu_backward", lambda dy, x, *_: (torch.empty_like(x),))
def _glu_backward(dy: Tensor, x: Tensor, dim: int, activation: Activation) -> tuple[Tensor | None, ...]:
    return (launchers.glu_gradient(None, dy, x, dim, activation),)


class Activate(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, activation: Activation, inplace: bool, copy: Tensor | None) -> Any:
        """In place, an activation that saves its input needs a `copy` of it."""
        with_mask = activation.saves == "mask"
        y: Any
        if inplace:
            y, mask = launchers.forward(None, x, None, activation, x, with_mask)
            ctx.mark_dirty(x)
        else:
            y, mask = _forward(x, None, activation, with_mask)
        ctx.activation, ctx.mask_strides = activation, list(y.stride()) if with_mask else None
        support.save(ctx, mask if with_mask else y if activation.saves == "output" else copy if inplace else x)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (saved,) = ctx.saved_tensors
        if support.is_plain_backward(dy):
            return _backward(dy, saved, ctx.mask_strides, ctx.activation)[0], None, None, None
        if ctx.mask_strides is not None:
            order = memory_order(ctx.mask_strides)
            flags = reference.unpack_mask(saved, dy.numel()).view([dy.shape[dim] for dim in order])
            saved = flags.permute([order.index(dim) for dim in range(dy.dim())])
        return reference.activation_gradient(dy, saved, ctx.activation), None, None, None


class Gated(Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: Activation) -> Any:
        ctx.activation, ctx.shapes = activation, (gate.shape, up.shape)
        support.save(ctx, gate, up if ctx.needs_input_grad[0] else None)
        return _forward(gate, up, activation, False)[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = (x if x is None or x.shape == dy.shape else x.expand(dy.shape) for x in ctx.saved_tensors)
        wanted = [ctx.needs_input_grad[0], ctx.needs_input_grad[1]]
        if support.is_plain_backward(dy):
            grads = _gated_backward(dy, gate, up, ctx.activation, wanted)
        else:
            grads = reference.gated_gradients(dy, gate, torch.ones_like(dy) if up is None else up, ctx.activation)
        dgate, dup = (sum_to(grads[i], ctx.shapes[i]) if wanted[i] else None for i in range(2))  # type: ignore[arg-type]
        return dgate, dup, None


class Glu(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, activation: Activation) -> Any:
        ctx.dim, ctx.activation = dim, activation
        support.save(ctx, x)
        return _forward(*launchers.halves(x, dim), activation, False)[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        if support.is_plain_backward(dy):
            return _glu_backward(dy, x, ctx.dim, ctx.activation)[0], None, None
        dgate, dup = reference.gated_gradients(dy, *launchers.halves(x, ctx.dim), ctx.activation)
        return torch.cat([dup, dgate], ctx.dim), None, None
