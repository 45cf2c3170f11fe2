"""BatchNorm, GroupNorm, LayerNorm and RMSNorm, each with an optional fused residual and activation."""

import torch
from torch import Tensor

from tilewise.kernels.activation import ActivationLike
from tilewise.nn import functional as F
from tilewise.nn.activated import PlainLayer
from tilewise.nn.functional.norm import BatchNormState, normalize_batch


class BatchNorm(PlainLayer):
    """What the three ranks share."""

    channel_dim = 1

    def fused(self, input: Tensor, activation: ActivationLike, residual: Tensor | None) -> Tensor:
        if isinstance(input, Tensor):  # for anything else, batch_norm has the better message
            self._check_input_dim(input)  # type: ignore[operator]
        return normalize_batch(input, BatchNormState.of(self).for_input(input), activation, residual)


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
