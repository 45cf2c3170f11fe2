"""The norms at level 1: y = activation(norm(input) + residual), and its gradients.

`saved` is [2, groups] in float32 (float64 for a float64 result). Forward writes each group's mean and variance
to it, and backward reads them. A group is a channel for BatchNorm, and otherwise a row.

Backward takes the forward call's arguments again. Its `out` is (input, weight, bias, residual), with None for
a gradient that is not wanted; with `accumulate`, the gradients are added to it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from tilewise.kernels import checks, reference
from tilewise.kernels.activation import ActivationLike, as_activation
from tilewise.kernels.norm import launcher
from tilewise.kernels.norm import op as definition
from tilewise.kernels.norm.op import Norm, NormGradients, over_features
from tilewise.kernels.runtime import Workspace, uses_kernels


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: Tensor | float = 0.1,
    eps: float = 1e-5,
    *,
    activation: ActivationLike = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
    saved: Tensor | None = None,
    workspace: Workspace | None = None,
) -> Tensor:
    """Normalise each channel of input [batch, channels, ...]. Training updates the running statistics in place."""
    norm = Norm("batch_norm", (), float(eps), bool(training))
    running = (running_mean, running_var, momentum)
    return _forward(norm, input, weight, bias, residual, activation, out, saved, workspace, *running)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: ActivationLike = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
    saved: Tensor | None = None,
    workspace: Workspace | None = None,
) -> Tensor:
    """Normalise each row of input [..., *normalized_shape]."""
    norm = over_features("layer_norm", input, normalized_shape, eps)
    return _forward(norm, input, weight, bias, residual, activation, out, saved, workspace)


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    activation: ActivationLike = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
    saved: Tensor | None = None,
    workspace: Workspace | None = None,
) -> Tensor:
    """Divide each row of input [..., *normalized_shape] by its root mean square."""
    definition.check_types("rms_norm", input)
    norm = over_features("rms_norm", input, normalized_shape, eps)
    return _forward(norm, input, weight, None, residual, activation, out, saved, workspace)


def batch_norm_backward(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    eps: float = 1e-5,
    *,
    saved: Tensor,
    activation: ActivationLike = None,
    residual: Tensor | None = None,
    out: Sequence[Tensor | None] | None = None,
    accumulate: bool = False,
    workspace: Workspace | None = None,
) -> NormGradients:
    """The gradients of `batch_norm`. `out` is (input, weight, bias, residual), with None for those not wanted."""
    norm = Norm("batch_norm", (), float(eps), bool(training))
    return _backward(norm, grad_output, input, weight, bias, residual, activation, saved, out, accumulate, workspace)


def layer_norm_backward(
    grad_output: Tensor,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    saved: Tensor,
    activation: ActivationLike = None,
    residual: Tensor | None = None,
    out: Sequence[Tensor | None] | None = None,
    accumulate: bool = False,
    workspace: Workspace | None = None,
) -> NormGradients:
    """The gradients of `layer_norm`. `out` is (input, weight, bias, residual), with None for those not wanted."""
    norm = over_features("layer_norm", input, normalized_shape, eps)
    return _backward(norm, grad_output, input, weight, bias, residual, activation, saved, out, accumulate, workspace)


def rms_norm_backward(
    grad_output: Tensor,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    saved: Tensor,
    activation: ActivationLike = None,
    residual: Tensor | None = None,
    out: Sequence[Tensor | None] | None = None,
    accumulate: bool = False,
    workspace: Workspace | None = None,
) -> NormGradients:
    """The gradients of `rms_norm`. `out` is (input, weight, None, residual), with None for those not wanted."""
    definition.check_types("rms_norm_backward", input)
    norm = over_features("rms_norm", input, normalized_shape, eps)
    return _backward(norm, grad_output, input, weight, None, residual, activation, saved, out, accumulate, workspace)


def momentum_for(x: Tensor, momentum: Tensor | float) -> Tensor | float:
    """A momentum on x's device stays there, so that the host need not wait for it."""
    stays = isinstance(momentum, Tensor) and momentum.device == x.device and momentum.numel() == 1
    return momentum if stays else float(momentum)


def _forward(
    norm: Norm,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: ActivationLike,
    out: Tensor | None,
    saved: Tensor | None,
    workspace: Workspace | None,
    mean: Tensor | None = None,
    variance: Tensor | None = None,
    momentum: Tensor | float = 0.0,
) -> Tensor:
    activation = as_activation(activation)
    inputs = {"weight": weight, "bias": bias, "residual": residual}
    running = {"running_mean": mean, "running_var": variance}
    definition.check_types(norm.op, x, **inputs, **running)
    written = {"out": out, "saved": saved} | (running if norm.training else {})
    read = {"input": x} | inputs | ({} if norm.training else running)
    checks.check_writable(norm.op, written, read, in_place=("residual",))
    arguments = (norm, x, weight, bias, residual, activation, mean, variance, None, False)
    if uses_kernels(*read.values(), *written.values()):
        new = (mean, variance) if norm.training else (None, None)
        y, _, _ = launcher.forward(workspace, *arguments, momentum_for(x, momentum), *new, out, saved)
        checks.mark_written(*written.values())
        return y
    y, _, _ = definition.forward_results(*arguments, out, saved)
    with reference.as_launcher(x):
        if saved is not None and x.numel():
            saved.copy_(torch.stack(_statistics(norm, x.to(saved.dtype), mean, variance)))
        z = norm.reference(x, weight, bias, mean, variance, float(momentum))
        return y.copy_(reference.finish(z, residual, activation))


def _statistics(norm: Norm, x: Tensor, mean: Tensor | None, variance: Tensor | None) -> tuple[Tensor, Tensor]:
    if not norm.training and mean is not None and variance is not None:
        return mean, variance
    rows = (x.transpose(0, 1) if norm.per_channel else x).reshape(norm.rows(x), -1)
    if norm.op == "rms_norm":
        return rows.new_zeros(len(rows)), rows.square().mean(1)
    return rows.mean(1), rows.var(1, correction=0)


def _backward(
    norm: Norm,
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: ActivationLike,
    saved: Tensor,
    out: Sequence[Tensor | None] | None,
    accumulate: bool,
    workspace: Workspace | None,
) -> NormGradients:
    op, activation = f"{norm.op}_backward", as_activation(activation)
    inputs = {"grad_output": dy, "input": x, "weight": weight, "bias": bias, "residual": residual, "saved": saved}
    checks.check_tensors(op, ("weight", "bias", "residual"), **inputs)
    checks.check_accumulate(op, accumulate, out)
    given, wanted = checks.gradient_buffers(op, NormGradients._fields, out)
    if out is None:
        wanted = tuple(operand is not None for operand in (x, weight, bias, residual))
    checks.check_writable(op, {f"out.{name}": t for name, t in zip(NormGradients._fields, given, strict=True)}, inputs)
    operands = (norm, dy, x, weight, bias, residual)
    if uses_kernels(*inputs.values(), *given):
        grads = launcher.backward(workspace, *operands, activation, saved, None, wanted, accumulate, *given)
        checks.mark_written(*given)
        return NormGradients(*grads)
    buffers = definition.backward_results(*operands, saved, wanted, *given)
    with reference.as_launcher(dy):
        found = definition.reference_gradients(*operands, activation, saved)
        return NormGradients(*reference.deliver_all(found, buffers, accumulate))
