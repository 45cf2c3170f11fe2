"""BatchNorm, GroupNorm, LayerNorm and RMSNorm, each with an optional fused residual and activation."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilewise.kernels.activation import ActivationLike
from tilewise.nn import functional as F
from tilewise.nn.activated import PlainLayer
from tilewise.nn.conv import PlainConvolution
from tilewise.nn.functional.conv import conv_op
from tilewise.nn.functional.norm import BatchNormState, Convolution, normalize_batch


class BatchNorm(PlainLayer):
    """What the three ranks share. The attributes are their namesakes'."""

    eps: float
    momentum: float | None
    track_running_stats: bool
    weight: torch.nn.Parameter
    bias: torch.nn.Parameter
    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None
    channel_dim = 1

    def fused(self, input: Tensor, activation: ActivationLike, residual: Tensor | None) -> Tensor:
        return normalize_batch(input, _state_of(self, input), activation, residual)

    def after(self, layer: object) -> "NormAfterConv | None":
        return after_conv(layer, self) if type(self).fused is BatchNorm.fused else None


def _state_of(layer: BatchNorm, input: Tensor) -> BatchNormState:
    if isinstance(input, Tensor):  # for anything else, batch_norm has the better message
        layer._check_input_dim(input)  # type: ignore[operator]
    tracks = layer.track_running_stats or not layer.training
    mean, variance = (layer.running_mean, layer.running_var) if tracks else (None, None)
    count = layer.num_batches_tracked if layer.training and layer.track_running_stats else None
    momentum: Tensor | float = 0.0 if layer.momentum is None else layer.momentum
    if layer.momentum is None and count is not None:  # the plain average of all batches so far
        momentum = 1 / (count + 1).to(torch.promote_types(input.dtype, torch.float32))
    training = layer.training or (mean is None and variance is None)
    return BatchNormState(mean, variance, layer.weight, layer.bias, training, momentum, layer.eps, count)


class NormAfterConv(NamedTuple):
    """Two layers that fuse as one `FusesActivation` does."""

    conv: PlainConvolution
    norm: BatchNorm
    channel_dim: int = 1

    def fused(self, input: Tensor, activation: ActivationLike, residual: Tensor | None) -> Tensor:
        conv = self.conv
        if not isinstance(input, Tensor):  # the convolution has the message for that
            return conv.fused(input, None, None)
        window = conv.stride, conv.padding, conv.dilation, conv.groups
        op = conv_op(len(conv.kernel_size), conv.weight.shape[2:], None, conv.algorithm, *window)
        call = Convolution(op, conv.weight, conv.bias)
        return normalize_batch(input, _state_of(self.norm, input), activation, residual, call)

    def result_shape(self, input: Tensor) -> Sequence[int]:
        return self.conv.result_shape(input)


def after_conv(layer: object, norm: BatchNorm) -> NormAfterConv | None:
    """Only training takes the moments of its input."""
    fuses = norm.training and isinstance(layer, PlainConvolution) and layer._is_one_op()
    return NormAfterConv(layer, norm) if fuses else None  # type: ignore[arg-type]


class BatchNorm1d(BatchNorm, torch.nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d` with `activation=`, for [batch, channels] or [batch, channels, length]."""


class BatchNorm2d(BatchNorm, torch.nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d` with `activation=`, for [batch, channels, height, width] in either layout."""


class BatchNorm3d(BatchNorm, torch.nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d` with `activation=`, for [batch, channels, depth, height, width] in either layout."""


class GroupNorm(PlainLayer, torch.nn.GroupNorm):
    """`torch.nn.GroupNorm` with `activation=`, for [batch, channels, ...] in either layout."""

    channel_dim = 1

    def fused(self, input: Tensor, activation: ActivationLike, residual: Tensor | None) -> Tensor:
        groups = self.num_groups
        return F.group_norm(input, groups, self.weight, self.bias, self.eps, activation=activation, residual=residual)


class LayerNorm(PlainLayer, torch.nn.LayerNorm):
    """`torch.nn.LayerNorm` with `activation=`, for [..., *normalized_shape]."""

    def fused(self, input: Tensor, activation: ActivationLike, residual: Tensor | None) -> Tensor:
        shape = self.normalized_shape
        return F.layer_norm(input, shape, self.weight, self.bias, self.eps, activation=activation, residual=residual)


class RMSNorm(PlainLayer, torch.nn.RMSNorm):
    """`torch.nn.RMSNorm` with `activation=`, for [..., *normalized_shape]."""

    def forward(self, x: Tensor, *, residual: Tensor | None = None) -> Tensor:  # PyTorch calls this one's input x
        return self.fused(x, self.activation, residual)

    def fused(self, input: Tensor, activation: ActivationLike, residual: Tensor | None) -> Tensor:
        return F.rms_norm(input, self.normalized_shape, self.weight, self.eps, activation=activation, residual=residual)
