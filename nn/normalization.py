"""BatchNorm, LayerNorm and RMSNorm, each with an optional fused residual and activation."""

import sys
from typing import Any

import torch
from torch import Tensor

from tilewise.autograd.normalization import batch_norm, layer_norm, rms_norm
from tilewise.kernels.activation import ActivationLike
from tilewise.kernels.blocks.addressing import compute_dtype
from tilewise.nn.linear import FusesActivation


class _Norm(FusesActivation):
    def __init__(self, *args: Any, activation: ActivationLike = None, **kwargs: Any) -> None:
        """Takes the arguments of the torch.nn namesake, which differ between PyTorch's versions."""
        super().__init__(*args, **kwargs)
        self.activation = activation


class _BatchNorm(_Norm, torch.nn.modules.batchnorm._BatchNorm):
    @property
    def qconfig(self) -> Any:
        """PyTorch's quantisation settings, if any.

        `SyncBatchNorm.convert_sync_batchnorm` has no hook, but asks this of each norm before it replaces it.
        """
        if self.activation is not None and sys._getframe(1).f_code.co_name == "convert_sync_batchnorm":
            raise RuntimeError(
                f"convert_sync_batchnorm() would drop the activation of {self}. Make the activation a layer of its "
                "own after the norm: tilewise.nn.Sequential fuses the two wherever it can"
            )
        if "qconfig" not in vars(self):
            raise AttributeError("qconfig")
        return vars(self)["qconfig"]

    @qconfig.setter
    def qconfig(self, value: Any) -> None:
        vars(self)["qconfig"] = value

    @qconfig.deleter
    def qconfig(self) -> None:
        del vars(self)["qconfig"]

    def fused(self, input: Tensor, activation: ActivationLike, residual: Tensor | None) -> Tensor:
        self._check_input_dim(input)
        tracks = self.track_running_stats or not self.training
        mean, variance = (self.running_mean, self.running_var) if tracks else (None, None)
        count = self.num_batches_tracked if self.training and self.track_running_stats else None
        momentum: Tensor | float = 0.0 if self.momentum is None else self.momentum
        if self.momentum is None and count is not None:  # the plain average of all batches so far
            momentum = 1 / (count + 1).to(compute_dtype(input.dtype))
        training = self.training or (mean is None and variance is None)
        extras: dict[str, Any] = {"activation": activation, "residual": residual}
        output = batch_norm(input, mean, variance, self.weight, self.bias, training, momentum, self.eps, **extras)
        if count is not None:
            count.add_(1)
        return output


class BatchNorm1d(_BatchNorm, torch.nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d` with `activation=`, for [batch, channels] or [batch, channels, length]."""


class BatchNorm2d(_BatchNorm, torch.nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d` with `activation=`, for [batch, channels, height, width] in either layout."""


class BatchNorm3d(_BatchNorm, torch.nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d` with `activation=`, for [batch, channels, depth, height, width] in either layout."""


class LayerNorm(_Norm, torch.nn.LayerNorm):
    """`torch.nn.LayerNorm` with `activation=`, for [..., *normalized_shape]."""

    def fused(self, input: Tensor, activation: ActivationLike, residual: Tensor | None) -> Tensor:
        shape = self.normalized_shape
        return layer_norm(input, shape, self.weight, self.bias, self.eps, activation=activation, residual=residual)


class RMSNorm(_Norm, torch.nn.RMSNorm):
    """`torch.nn.RMSNorm` with `activation=`, for [..., *normalized_shape]."""

    def forward(self, x: Tensor, *, residual: Tensor | None = None) -> Tensor:  # PyTorch calls this one's input x
        return self.fused(x, self.activation, residual)

    def fused(self, input: Tensor, activation: ActivationLike, residual: Tensor | None) -> Tensor:
        return rms_norm(input, self.normalized_shape, self.weight, self.eps, activation=activation, residual=residual)
