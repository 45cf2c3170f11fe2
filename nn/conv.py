"""Convolution layers. Each takes the arguments of its torch.nn namesake, and `activation=` and `algorithm=`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewise.autograd.conv import convolve
from tilewise.autograd.conv_folding import fold, unfold
from tilewise.kernels.activation import ActivationLike
from tilewise.kernels.convolution import algorithms
from tilewise.kernels.convolution.geometry import Geometry, parse, result_shape
from tilewise.kernels.convolution.launchers import check_types
from tilewise.nn.linear import FusesActivation
from tilewise.nn.module import Module


class Convolution(FusesActivation, torch.nn.modules.conv._ConvNd):
    """What the convolution layers share: activation(convolution(input) + bias + residual)."""

    # A class-level default, for layers that were converted and never ran our __init__.
    algorithm: algorithms.Algorithm | None = None

    def __init__(
        self,
        *args: Any,
        activation: ActivationLike = None,
        algorithm: algorithms.Algorithm | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._set_activation(activation)
        self.algorithm = algorithm

    def fused(
        self,
        input: Tensor,
        activation: ActivationLike,
        residual: Tensor | None,
        output_size: Sequence[int] | None = None,
    ) -> Tensor:
        weight, bias = self.weight, self.bias
        check_types(type(self).__name__, input, weight, bias, residual)
        if self.padding_mode == "zeros":
            geometry = self._geometry(input, weight, self.padding, output_size)
        else:
            input = torch.nn.functional.pad(input, self._reversed_padding_repeated_twice, mode=self.padding_mode)
            geometry = self._geometry(input, weight, 0, output_size)
        return convolve(input, weight, bias, geometry, self.algorithm, activation, residual)

    def result_shape(self, input: Tensor) -> Sequence[int]:
        weight = self.weight
        return result_shape(input.shape, weight.shape, self._geometry(input, weight, self.padding, None))

    def extra_repr(self) -> str:
        return super().extra_repr() + ("" if self.algorithm is None else f", algorithm={self.algorithm!r}")

    def _geometry(self, input: Tensor, weight: Tensor, padding: Any, output_size: Sequence[int] | None) -> Geometry:
        return parse(len(self.kernel_size), weight, self.stride, padding, self.dilation, self.groups)


class TransposedConvolution(Convolution):
    def forward(  # type: ignore[override]
        self, input: Tensor, output_size: Sequence[int] | None = None, *, residual: Tensor | None = None
    ) -> Tensor:
        """`output_size` chooses among the sizes that a stride leaves open, in the place of `output_padding`."""
        return self.fused(input, self.activation, residual, output_size)

    def _geometry(self, input: Tensor, weight: Tensor, padding: Any, output_size: Sequence[int] | None) -> Geometry:
        if self.padding_mode != "zeros":
            raise ValueError(f"{type(self).__name__} supports only padding_mode='zeros', not {self.padding_mode!r}")
        rank, stride, dilation = len(self.kernel_size), self.stride, self.dilation
        extra = self._output_padding(input, output_size, stride, padding, self.kernel_size, rank, dilation)  # type: ignore[operator]
        return parse(rank, weight, stride, padding, dilation, self.groups, True, extra)


class Conv1d(Convolution, torch.nn.Conv1d):
    """`torch.nn.Conv1d`, for input [batch, in_channels, length]."""


class Conv2d(Convolution, torch.nn.Conv2d):
    """`torch.nn.Conv2d`, for input [batch, in_channels, height, width]."""


class Conv3d(Convolution, torch.nn.Conv3d):
    """`torch.nn.Conv3d`, for input [batch, in_channels, depth, height, width]."""


class ConvTranspose1d(TransposedConvolution, torch.nn.ConvTranspose1d):  # type: ignore[misc]
    """`torch.nn.ConvTranspose1d`, for input [batch, in_channels, length]."""


class ConvTranspose2d(TransposedConvolution, torch.nn.ConvTranspose2d):  # type: ignore[misc]
    """`torch.nn.ConvTranspose2d`, for input [batch, in_channels, height, width]."""


class ConvTranspose3d(TransposedConvolution, torch.nn.ConvTranspose3d):  # type: ignore[misc]
    """`torch.nn.ConvTranspose3d`, for input [batch, in_channels, depth, height, width]."""


class LazyConv1d(Conv1d, torch.nn.LazyConv1d):
    """A `Conv1d` that takes `in_channels` from its first input, or from a checkpoint."""

    cls_to_become = Conv1d


class LazyConv2d(Conv2d, torch.nn.LazyConv2d):
    """A `Conv2d` that takes `in_channels` from its first input, or from a checkpoint."""

    cls_to_become = Conv2d


class LazyConv3d(Conv3d, torch.nn.LazyConv3d):
    """A `Conv3d` that takes `in_channels` from its first input, or from a checkpoint."""

    cls_to_become = Conv3d


class LazyConvTranspose1d(ConvTranspose1d, torch.nn.LazyConvTranspose1d):  # type: ignore[misc]
    """A `ConvTranspose1d` that takes `in_channels` from its first input, or from a checkpoint."""

    cls_to_become = ConvTranspose1d


class LazyConvTranspose2d(ConvTranspose2d, torch.nn.LazyConvTranspose2d):  # type: ignore[misc]
    """A `ConvTranspose2d` that takes `in_channels` from its first input, or from a checkpoint."""

    cls_to_become = ConvTranspose2d


class LazyConvTranspose3d(ConvTranspose3d, torch.nn.LazyConvTranspose3d):  # type: ignore[misc]
    """A `ConvTranspose3d` that takes `in_channels` from its first input, or from a checkpoint."""

    cls_to_become = ConvTranspose3d


class Unfold(Module, torch.nn.Unfold):
    """im2col: [batch, channels, height, width] to [batch, channels * taps, windows]."""

    def forward(self, input: Tensor) -> Tensor:
        return unfold(input, self.kernel_size, self.dilation, self.padding, self.stride)


class Fold(Module, torch.nn.Fold):
    """col2im: [batch, channels * taps, windows] to [batch, channels, *output_size]."""

    def forward(self, input: Tensor) -> Tensor:
        return fold(input, self.output_size, self.kernel_size, self.dilation, self.padding, self.stride)
