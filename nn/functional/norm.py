"""The norms, with the signatures of `torch.nn.functional`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tilewise.autograd.ops import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from tilewise.kernels.activation import ActivationLike, apart, channels_apart
from tilewise.kernels.batch_norm.op import momentum_of
from tilewise.kernels.layer_norm.op import default_eps
from tilewise.kernels.norm.op import Norm
from tilewise.kernels.runtime import uses_kernels
from tilewise.kernels.runtime.deferred import constant_of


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
    num_batches_tracked: Tensor | None = None,
) -> Tensor:
    """activation(batch_norm(input) + residual), for input [batch, channels, ...].

    `momentum` may be a one-element tensor, which is read on the device. `num_batches_tracked` gains 1.
    """
    setting, parameters = channels_apart(activation, input)
    op = BatchNorm.parse(input, (running_mean, running_var), training, eps, setting, num_batches_tracked)
    rate, momentum = momentum_of(input, momentum)
    residual = residual if op.keeps_mask(residual) else _spared(op, residual)
    state = running_mean, running_var, rate, num_batches_tracked if op.counts else None
    results = op(input, weight, bias, residual, *state, *parameters, momentum=momentum)
    if num_batches_tracked is not None and not op.counts:
        num_batches_tracked.add_(1)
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
) -> Tensor:
    """activation(layer_norm(input) + residual), for input [..., *normalized_shape]."""
    setting, parameters = apart(activation, 0)
    op = LayerNorm.parse(input, normalized_shape, eps, setting)
    return op(input, weight, bias, _spared(op, residual), *parameters)


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    activation: ActivationLike = None,
    residual: Tensor | None = None,
) -> Tensor:
    """activation(rms_norm(input) + residual), for input [..., *normalized_shape]."""
    setting, parameters = apart(activation, 0)
    op = RMSNorm.parse(input, normalized_shape, default_eps(input, eps), setting)
    return op(input, weight, None, _spared(op, residual), *parameters)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: ActivationLike = None,
    residual: Tensor | None = None,
) -> Tensor:
    """activation(group_norm(input) + residual), for input [batch, channels, ...]."""
    setting, parameters = channels_apart(activation, input)
    op = GroupNorm.parse(num_groups, eps, setting)
    return op(input, weight, bias, _spared(op, residual), *parameters)


def _spared(op: Norm, residual: Tensor | None) -> Tensor | None:
    """Backward reads the residual, which the unfused sequence would leave the caller free to overwrite."""
    if residual is None or op.activation is None or not torch.is_grad_enabled() or constant_of(residual) is not None:
        return residual
    return residual.clone() if uses_kernels(residual) else residual
