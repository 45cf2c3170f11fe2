"""Launchers for activations, alone and gated."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewise.kernels import checks, reference
from tilewise.kernels.activation import Activation, ActivationLike, as_activation
from tilewise.kernels.activation.device import MASK_BITS, bind
from tilewise.kernels.activation.kernels import activate_backward_kernel, activate_kernel, gated_backward_kernel
from tilewise.kernels.blocks.addressing import cdiv, memory_order
from tilewise.kernels.blocks.elementwise import launch_elementwise
from tilewise.kernels.runtime import Workspace, replayed, uses_kernels


class GatedGradients(NamedTuple):
    gate: Tensor | None
    up: Tensor | None


def activate(x: Tensor, activation: Activation | str, *, out: Tensor | None = None) -> Tensor:
    """activation(x). With `out=x` it works in place."""
    return _apply("activate", x, None, required(activation), out)


def gated(gate: Tensor, up: Tensor, activation: Activation | str = "silu", *, out: Tensor | None = None) -> Tensor:
    """activation(gate) * up, in one pass. The two broadcast against each other, and either may be `out`."""
    checks.check_tensors("gated", gate=gate, up=up)
    return _apply("gated", gate, up, required(activation), out)


def activate_backward(
    grad_output: Tensor,
    saved: Tensor,
    activation: Activation | str,
    *,
    out: Tensor | None = None,
    accumulate: bool = False,
) -> Tensor:
    """The gradient of `activate`'s input.

    `saved` is that input, or the output where `activation.saves` is "output" (sigmoid and tanh). `out` may be
    `grad_output`. With `accumulate`, the gradient is added to `out`.
    """
    op, activation = "activate_backward", required(activation)
    checks.check_tensors(op, grad_output=grad_output, saved=saved)
    checks.check_accumulate(op, accumulate, out)
    inputs: dict[str, Any] = {"grad_output": grad_output, "saved": saved}
    checks.check_writable(op, {"out": out}, inputs, in_place=inputs)
    if uses_kernels(grad_output, saved, out):
        dx = backward(None, grad_output, saved, None, activation, out, accumulate)
        checks.mark_written(out)
        return dx
    dx = backward_result(grad_output, saved, None, out)
    with torch.no_grad():
        return reference.deliver(reference.activation_gradient(grad_output, saved, activation), dx, accumulate)


def gated_backward(
    grad_output: Tensor,
    gate: Tensor,
    up: Tensor,
    activation: Activation | str = "silu",
    *,
    out: Sequence[Tensor | None] | None = None,
    accumulate: bool = False,
) -> GatedGradients:
    """The gradients of `gated`, for `gate` and `up` of the result's shape.

    `out` is (gate, up), with None for a gradient that is not wanted. With `accumulate`, they are added to it.
    """
    op, activation = "gated_backward", required(activation)
    checks.check_tensors(op, grad_output=grad_output, gate=gate, up=up)
    checks.check_accumulate(op, accumulate, out)
    given, wanted = checks.gradient_buffers(op, GatedGradients._fields, out)
    inputs: dict[str, Any] = {"grad_output": grad_output, "gate": gate, "up": up}
    checks.check_writable(op, {"out.gate": given[0], "out.up": given[1]}, inputs, in_place=inputs)
    if uses_kernels(grad_output, gate, up, *given):
        grads = gated_gradients(None, grad_output, gate, up, activation, wanted, given[0], given[1], accumulate)
        checks.mark_written(*given)
        return GatedGradients(*grads)
    buffers = gated_results(grad_output, gate, up, wanted, *given)
    with torch.no_grad():
        found = reference.gated_gradients(grad_output, gate, up, activation)
        return GatedGradients(*reference.deliver_all(found, buffers, accumulate))


def required(activation: ActivationLike) -> Activation:
    found = as_activation(activation)
    if found is None:
        raise TypeError("activation must be a name such as 'relu' or a tilewise.Activation, but got None")
    return found


def _apply(op: str, x: Tensor, up: Tensor | None, activation: Activation, out: Tensor | None) -> Tensor:
    if not isinstance(x, Tensor):
        checks.check_tensors(op, input=x)
    if out is not None:
        checks.check_writable(op, {"out": out}, {"input": x, "up": up}, in_place=("input", "up"))
    if uses_kernels(x, up, out):
        y, _ = forward(None, x, up, activation, out, False)
        if out is not None:
            checks.mark_written(out)
        return y
    with torch.no_grad():
        y = activation.reference(x) if up is None else activation.reference(x) * up
        return y if out is None else checks.result(op, "out", out, y.shape, y.dtype, y.device).copy_(y)


def gated_dtype(gate: Tensor, up: Tensor) -> torch.dtype:
    """torch.result_type for two floating-point tensors, in a form that torch.compile traces."""
    if gate.dim() == up.dim():
        return torch.promote_types(gate.dtype, up.dtype)
    return checks.sum_dtype(gate.dtype, up) if gate.dim() else up.dtype


def forward_results(
    x: Tensor, up: Tensor | None, activation: Activation, out: Tensor | None, with_mask: bool
) -> tuple[Tensor, Tensor | None]:
    """Where `forward` writes: y, laid out as PyTorch would, and the mask."""
    op, like, dtype = "activate", x, x.dtype
    if up is not None:
        wide_gate, wide_up = torch.broadcast_tensors(x, up)
        op, like, dtype = "gated", wide_gate if x.numel() >= up.numel() else wide_up, gated_dtype(x, up)
    y = checks.result_like(op, "out", out, like, dtype)
    return y, x.new_empty(cdiv(y.numel(), MASK_BITS), dtype=torch.int32) if with_mask else None


@replayed
def forward(
    _: Workspace, x: Tensor, up: Tensor | None, activation: Activation, out: Tensor | None, with_mask: bool
) -> tuple[Tensor, Tensor | None]:
    """y, and if asked the mask, whose bits follow the order of y's memory."""
    y, mask = forward_results(x, up, activation, out, with_mask)
    operands = [t if t is None or t.shape == y.shape else t.expand(y.shape) for t in (x, up, y)]
    launch_elementwise(activate_kernel, operands, memory_order(y.stride()), mask_ptr=mask, **bind(activation, x.dtype))
    return y, mask


def backward_result(dy: Tensor, saved: Tensor, mask_strides: Sequence[int] | None, out: Tensor | None) -> Tensor:
    if mask_strides is not None:
        order = memory_order(mask_strides)
        return torch.empty_permuted(dy.shape, order, dtype=dy.dtype, device=dy.device)
    checks.check_shape("activate_backward", dy.shape, saved=saved)
    checks.check_dtype("activate_backward", dy.dtype, saved=saved)
    return checks.result_like("activate_backward", "out", out, saved, dy.dtype)


@replayed
def backward(
    _: Workspace,
    dy: Tensor,
    saved: Tensor,
    mask_strides: tuple[int, ...] | None,
    activation: Activation,
    out: Tensor | None,
    accumulate: bool,
) -> Tensor:
    """dx. If `saved` is a mask, `mask_strides` are the strides of the y that it was made with."""
    dx = backward_result(dy, saved, mask_strides, out)
    values, mask = (saved, None) if mask_strides is None else (None, saved)
    order = memory_order(dx.stride() if mask_strides is None else mask_strides)
    named = {"mask_ptr": mask, "ACCUMULATE": accumulate, **bind(activation, dy.dtype)}
    launch_elementwise(activate_backward_kernel, (dy, values, dx), order, **named)
    return dx


def gated_results(
    dy: Tensor,
    gate: Tensor,
    up: Tensor | None,
    wanted: Sequence[bool],
    dgate: Tensor | None,
    dup: Tensor | None,
) -> tuple[Tensor | None, Tensor | None]:
    op = "gated_backward"
    checks.check_shape(op, dy.shape, gate=gate, up=up)
    up_dtype = dy.dtype if up is None else up.dtype
    return (
        checks.result_like(op, "out.gate", dgate, gate, gate.dtype) if wanted[0] else None,
        checks.result_like(op, "out.up", dup, gate, up_dtype) if wanted[1] else None,
    )


@replayed
def gated_gradients(
    _: Workspace,
    dy: Tensor,
    gate: Tensor,
    up: Tensor | None,
    activation: Activation,
    wanted: tuple[bool, ...],
    dgate: Tensor | None,
    dup: Tensor | None,
    accumulate: bool,
) -> tuple[Tensor | None, Tensor | None]:
    """dgate and dup. Only dgate needs `up`."""
    grads = gated_results(dy, gate, up, wanted, dgate, dup)
    _launch_gated_backward(dy, gate, up, grads, activation, accumulate)
    return grads


def halves(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """GLU's operands: the gate is the second half of `dim`."""
    up, gate = x.split((x.shape[dim] // 2,) * 2, dim)
    return gate, up


@replayed
def glu_gradient(_: Workspace, dy: Tensor, x: Tensor, dim: int, activation: Activation) -> Tensor:
    """The gradient of gated(*halves(x, dim)), written straight into the halves of one tensor."""
    dx = torch.empty_like(x)
    _launch_gated_backward(dy, *halves(x, dim), halves(dx, dim), activation, False)
    return dx


def _launch_gated_backward(
    dy: Tensor,
    gate: Tensor,
    up: Tensor | None,
    grads: Sequence[Tensor | None],
    activation: Activation,
    accumulate: bool,
) -> None:
    written = [grad for grad in grads if grad is not None]
    if written:
        order = memory_order(written[0].stride())
        named = {"ACCUMULATE": accumulate, **bind(activation, gate.dtype)}
        launch_elementwise(gated_backward_kernel, (dy, gate, up, *grads), order, **named)
