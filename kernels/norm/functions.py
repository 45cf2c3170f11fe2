"""The norms at level 1: y = activation(norm(input) + residual), and its gradients.

`saved` is [2, groups] in float32 (float64 for a float64 result). Forward writes each group's mean and variance
to it, and backward reads them. A group is a channel for BatchNorm, and otherwise a row.

Backward takes the forward call's arguments again. Its `out` is (input, weight, bias, residual), with None for
a gradient that is not wanted; with `accumulate`, the gradients are added to it.
"""

from collections.abc import Sequence

from torch import Tensor

from tilewise.kernels import checks
from tilewise.kernels.activation import ActivationLike, apart, channels_apart
from tilewise.kernels.norm.op import BatchNorm, LayerNorm, Norm, NormGradients, RMSNorm, default_eps, momentum_of
from tilewise.kernels.op import Tensors
from tilewise.kernels.runtime import Workspace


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
    setting, parameters = channels_apart(activation, input)
    op, (rate, momentum) = (
        BatchNorm.parse(input, (running_mean, running_var), training, eps, setting),
        momentum_of(input, momentum),
    )
    inputs = input, weight, bias, residual, running_mean, running_var, rate, *parameters
    results = op.run(*inputs, momentum=momentum, out=out, saved=saved, workspace=workspace)
    return results[0] if op.updates else results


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
    setting, parameters = apart(activation, 0)
    op = LayerNorm.parse(input, normalized_shape, eps, setting)
    return op.run(input, weight, bias, residual, *parameters, out=out, saved=saved, workspace=workspace)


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
    setting, parameters = apart(activation, 0)
    op = RMSNorm.parse(input, normalized_shape, default_eps(input, eps), setting)
    return op.run(input, weight, None, residual, *parameters, out=out, saved=saved, workspace=workspace)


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
    out: Tensors | None = None,
    accumulate: bool = False,
    workspace: Workspace | None = None,
) -> NormGradients:
    """The gradients of `batch_norm`. `out` is (input, weight, bias, residual), with None for those not wanted."""
    setting, parameters = channels_apart(activation, input)
    op = BatchNorm.of(bool(training), False, eps=float(eps), activation=setting)
    residual = whole(op, input, residual, saved)
    checks.check_shape("batch_norm_backward", (2, *input.shape[1:2]), saved=saved)
    running = (None, None) if training else saved.unbind()
    inputs = input, weight, bias, residual, *running, None, *parameters
    return op.run_backward(grad_output, *inputs, saved=saved, out=out, accumulate=accumulate, workspace=workspace)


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
    out: Tensors | None = None,
    accumulate: bool = False,
    workspace: Workspace | None = None,
) -> NormGradients:
    """The gradients of `layer_norm`. `out` is (input, weight, bias, residual), with None for those not wanted."""
    setting, parameters = apart(activation, 0)
    op = LayerNorm.parse(input, normalized_shape, eps, setting)
    inputs = input, weight, bias, whole(op, input, residual, saved), *parameters
    return op.run_backward(grad_output, *inputs, saved=saved, out=out, accumulate=accumulate, workspace=workspace)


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
    out: Tensors | None = None,
    accumulate: bool = False,
    workspace: Workspace | None = None,
) -> NormGradients:
    """The gradients of `rms_norm`. `out` is (input, weight, None, residual), with None for those not wanted."""
    setting, parameters = apart(activation, 0)
    op = RMSNorm.parse(input, normalized_shape, default_eps(input, eps), setting)
    inputs = input, weight, None, whole(op, input, residual, saved), *parameters
    return op.run_backward(grad_output, *inputs, saved=saved, out=out, accumulate=accumulate, workspace=workspace)


def whole(op: Norm, input: Tensor, residual: Tensor | None, saved: Tensor) -> Tensor | None:
    """For backward: the residual with the result's shape, which its gradient then has."""
    checks.check_tensors(f"{op.name}_backward", ("residual",), input=input, residual=residual, saved=saved)
    checks.check_broadcasts(f"{op.name}_backward", input.shape, residual=residual)
    return residual if residual is None or residual.shape == input.shape else residual.expand(input.shape)
