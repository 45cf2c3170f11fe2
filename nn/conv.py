"""Convolution layers. Each takes the arguments of its torch.nn namesake, and `activation=` and `algorithm=`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewise.autograd.activation import activate
from tilewise.autograd.arithmetic import add
from tilewise.autograd.conv import convolve
from tilewise.autograd.conv_folding import fold, unfold
from tilewise.kernels.activation import ActivationLike
from tilewise.kernels.conv.algorithms import Algorithm
from tilewise.kernels.conv.geometry import Geometry, Sizes, parse, result_shape
from tilewise.kernels.conv.op import check_types
from tilewise.nn.linear import FusesActivation
from tilewise.nn.module import Module


class Convolution(FusesActivation, torch.nn.modules.conv._ConvNd):
    """What the convolution layers share: activation(convolution(input) + bias + residual)."""

    # A class-level default, for layers that were converted and never ran our __init__.
    algorithm: Algorithm | None = None

    def fused(
        self,
        input: Tensor,
        activation: ActivationLike,
        residual: Tensor | None,
        output_size: Sequence[int] | None = None,
    ) -> Tensor:
        if self._replaces_conv_forward():
            y = self._conv_forward(input, self.weight, self.bias)
            y = y if residual is None else add(y, residual)
            return y if activation is None else activate(y, activation)
        return self._convolve(input, self.weight, self.bias, activation, residual, output_size)

    def _replaces_conv_forward(self) -> bool:
        """PyTorch's transposed layers never call it."""
        return False

    def _convolve(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        activation: ActivationLike = None,
        residual: Tensor | None = None,
        output_size: Sequence[int] | None = None,
    ) -> Tensor:
        check_types(type(self).__name__, input, weight, bias, residual)
        if self.padding_mode == "zeros":
            geometry = self._geometry(input, weight, self.padding, output_size)
        else:
            input = torch.nn.functional.pad(input, self._reversed_padding_repeated_twice, mode=self.padding_mode)
            geometry = self._geometry(input, weight, 0, output_size)
        return convolve(input, weight, bias, geometry, self.algorithm, activation, residual)

    def result_shape(self, input: Tensor) -> Sequence[int]:
        if self._replaces_conv_forward():
            return ()  # unknown, so a container adds its residual apart
        weight = self.weight
        return result_shape(input.shape, weight.shape, self._geometry(input, weight, self.padding, None))

    def extra_repr(self) -> str:
        return super().extra_repr() + ("" if self.algorithm is None else f", algorithm={self.algorithm!r}")

    def _geometry(self, input: Tensor, weight: Tensor, padding: Any, output_size: Sequence[int] | None) -> Geometry:
        return parse(len(self.kernel_size), weight, self.stride, padding, self.dilation, self.groups)


class PlainConvolution(Convolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        activation: ActivationLike = None,
        algorithm: Algorithm | None = None,
    ) -> None:
        rest: list[Any] = [kernel_size, stride, padding, dilation, groups, bias, padding_mode, device, dtype]
        super().__init__(in_channels, out_channels, *rest)
        self.activation = activation
        self.algorithm = algorithm

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The convolution alone. As in PyTorch, a subclass may call it with other weights, or replace it."""
        return self._convolve(input, weight, bias)

    def _replaces_conv_forward(self) -> bool:
        return type(self)._conv_forward is not PlainConvolution._conv_forward or "_conv_forward" in self.__dict__


class TransposedConvolution(Convolution, torch.nn.modules.conv._ConvTransposeNd):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        activation: ActivationLike = None,
        algorithm: Algorithm | None = None,
    ) -> None:
        rest: list[Any] = [
            kernel_size,
            stride,
            padding,
            output_padding,
            groups,
            bias,
            dilation,
            padding_mode,
            device,
            dtype,
        ]
        super().__init__(in_channels, out_channels, *rest)
        self.activation = activation
        self.algorithm = algorithm

    def forward(
        self, input: Tensor, output_size: Sequence[int] | None = None, *, residual: Tensor | None = None
    ) -> Tensor:
        """`output_size` chooses among the sizes that a stride leaves open, in the place of `output_padding`."""
        return self.fused(input, self.activation, residual, output_size)

    def _geometry(self, input: Tensor, weight: Tensor, padding: Any, output_size: Sequence[int] | None) -> Geometry:
        if self.padding_mode != "zeros":
            raise ValueError(f"{type(self).__name__} supports only padding_mode='zeros', not {self.padding_mode!r}")
        rank = len(self.kernel_size)
        sizes: list[Any] = [output_size, self.stride, padding, self.kernel_size, rank, self.dilation]
        extra = self._output_padding(input, *sizes)
        return parse(rank, weight, self.stride, padding, self.dilation, self.groups, True, extra)


class Conv1d(PlainConvolution, torch.nn.Conv1d):
    """`torch.nn.Conv1d`, for input [batch, in_channels, length]."""


class Conv2d(PlainConvolution, torch.nn.Conv2d):
    """`torch.nn.Conv2d`, for input [batch, in_channels, height, width]."""


class Conv3d(PlainConvolution, torch.nn.Conv3d):
    """`torch.nn.Conv3d`, for input [batch, in_channels, depth, height, width]."""


class ConvTranspose1d(TransposedConvolution, torch.nn.ConvTranspose1d):
    """`torch.nn.ConvTranspose1d`, for input [batch, in_channels, length]."""


class ConvTranspose2d(TransposedConvolution, torch.nn.ConvTranspose2d):
    """`torch.nn.ConvTranspose2d`, for input [batch, in_channels, height, width]."""


class ConvTranspose3d(TransposedConvolution, torch.nn.ConvTranspose3d):
    """`torch.nn.ConvTranspose3d`, for input [batch, in_channels, depth, height, width]."""


class LazyConvolution(Convolution):
    def __init__(
        self,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        activation: ActivationLike = None,
        algorithm: Algorithm | None = None,
    ) -> None:
        rest: list[Any] = [kernel_size, stride, padding, dilation, groups, bias, padding_mode, device, dtype]
        super().__init__(out_channels, *rest)
        self.activation = activation
        self.algorithm = algorithm


class LazyTransposedConvolution(Convolution):
    def __init__(
        self,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        activation: ActivationLike = None,
        algorithm: Algorithm | None = None,
    ) -> None:
        rest: list[Any] = [
            kernel_size,
            stride,
            padding,
            output_padding,
            groups,
            bias,
            dilation,
            padding_mode,
            device,
            dtype,
        ]
        super().__init__(out_channels, *rest)
        self.activation = activation
        self.algorithm = algorithm


class LazyConv1d(LazyConvolution, torch.nn.LazyConv1d, Conv1d):  # type: ignore[misc]
    """A `Conv1d` that takes `in_channels` from its first input, or from a checkpoint."""

    cls_to_become = Conv1d


class LazyConv2d(LazyConvolution, torch.nn.LazyConv2d, Conv2d):  # type: ignore[misc]
    """A `Conv2d` that takes `in_channels` from its first input, or from a checkpoint."""

    cls_to_become = Conv2d


class LazyConv3d(LazyConvolution, torch.nn.LazyConv3d, Conv3d):  # type: ignore[misc]
    """A `Conv3d` that takes `in_channels` from its first input, or from a checkpoint."""

    cls_to_become = Conv3d


class LazyConvTranspose1d(LazyTransposedConvolution, torch.nn.LazyConvTranspose1d, ConvTranspose1d):  # type: ignore[misc]
    """A `ConvTranspose1d` that takes `in_channels` from its first input, or from a checkpoint."""

    cls_to_become = ConvTranspose1d


class LazyConvTranspose2d(LazyTransposedConvolution, torch.nn.LazyConvTranspose2d, ConvTranspose2d):  # type: ignore[misc]
    """A `ConvTranspose2d` that takes `in_channels` from its first input, or from a checkpoint."""

    cls_to_become = ConvTranspose2d


class LazyConvTranspose3d(LazyTransposedConvolution, torch.nn.LazyConvTranspose3d, ConvTranspose3d):  # type: ignore[misc]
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
