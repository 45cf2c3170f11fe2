"""The norms, with the signatures of `torch.nn.functional`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewise.autograd.ops import BatchNorm, ConvBatchNorm, GroupNorm, LayerNorm, RMSNorm
from tilewise.autograd.products import Conv
from tilewise.kernels.activation import ActivationLike, split_activation
from tilewise.kernels.batch_norm.op import momentum_of
from tilewise.kernels.layer_norm.op import default_eps
from tilewise.kernels.norm.op import Norm
from tilewise.kernels.runtime import uses_kernels
from tilewise.kernels.runtime.deferred import constant_of


class BatchNormState(NamedTuple):
    """`batch_norm`'s arguments that a layer holds."""

    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    training: bool
    momentum: Any
    eps: float
    batches: Tensor | None

    @staticmethod
    def of(layer: Any) -> "BatchNormState":
        """From the attributes of PyTorch's layer."""
        tracks = layer.track_running_stats
        mean, var = (layer.running_mean, layer.running_var) if tracks or not layer.training else (None, None)
        count = layer.num_batches_tracked if tracks and layer.training else None
        return BatchNormState(mean, var, layer.weight, layer.bias, layer.training, layer.momentum, layer.eps, count)

    def for_input(self, x: Tensor) -> "BatchNormState":
        """A layer without running statistics uses the batch's, and one without a momentum averages all batches."""
        if self.momentum is None and self.batches is not None:
            return self._replace(momentum=1 / (self.batches + 1).to(torch.promote_types(x.dtype, torch.float32)))
        if self.momentum is None or (self.running_mean is None and self.running_var is None):
            return self._replace(training=self.training or self.running_mean is None, momentum=0.0)
        return self


class Convolution(NamedTuple):
    op: Conv
    weight: Tensor
    bias: Tensor | None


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
    state = BatchNormState(running_mean, running_var, weight, bias, training, momentum, eps, num_batches_tracked)
    return normalize_batch(input, state, activation, residual)


def normalize_batch(
    input: Tensor,
    state: BatchNormState,
    activation: ActivationLike,
    residual: Tensor | None,
    conv: Convolution | None = None,
) -> Tensor:
    """`batch_norm` of the input, or of `conv` applied to it. The convolution's kernel can then find the moments."""
    setting, parameters = split_activation(activation, dim=1, x=input)
    if conv is not None and (parameters or not _can_share_an_op(input, conv)):
        input, conv = conv.op(input, conv.weight, conv.bias, None), None
    running = state.running_mean, state.running_var
    op = BatchNorm.parse(input, running, state.training, state.eps, setting, state.batches)
    rate, momentum = momentum_of(input, state.momentum)
    residual = residual if op.keeps_mask(residual) else _safe_to_save(op, residual)
    inputs = input, state.weight, state.bias, residual, *running, rate, state.batches if op.counts else None
    if conv is None:
        results = op(*inputs, *parameters, momentum=momentum)
    else:
        settings = op.training, op.updates, *conv.op.geometry, conv.op.algorithm
        both = ConvBatchNorm.of(*settings, counts=op.counts, eps=op.eps, activation=setting)
        results = both(*inputs, conv.weight, conv.bias, momentum=momentum)
    if state.batches is not None and not op.counts:
        state.batches.add_(1)
    return results[0] if op.updates else results


def _can_share_an_op(input: Tensor, conv: Convolution) -> bool:
    """Whether `ConvBatchNorm` serves. It saves the input, which a frozen convolution need not, and needs a batch."""
    trains = conv.weight.requires_grad or not torch.is_grad_enabled()
    return trains and input.dim() == conv.weight.dim() and input.numel() > 0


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
    setting, parameters = split_activation(activation, dim=-1)
    op = LayerNorm.parse(input, normalized_shape, eps, setting)
    return op(input, weight, bias, _safe_to_save(op, residual), *parameters)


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
    setting, parameters = split_activation(activation, dim=-1)
    op = RMSNorm.parse(input, normalized_shape, default_eps(input, eps), setting)
    return op(input, weight, None, _safe_to_save(op, residual), *parameters)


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
    setting, parameters = split_activation(activation, dim=1, x=input)
    op = GroupNorm.parse(num_groups, eps, setting)
    return op(input, weight, bias, _safe_to_save(op, residual), *parameters)


def _safe_to_save(op: Norm, residual: Tensor | None) -> Tensor | None:
    """A copy of the residual if backward reads it. Unfused layers would leave the caller free to overwrite it."""
    if residual is None or op.activation is None or not torch.is_grad_enabled() or constant_of(residual) is not None:
        return residual
    return residual.clone() if uses_kernels(residual) else residual
