"""Convolution layers. Each takes the arguments of its torch.nn namesake, and `activation=` and `algorithm=`."""

from collections.abc import Callable, Sequence
from typing import ClassVar, Literal

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from tilewise.autograd.arithmetic import add
from tilewise.kernels.activation import ActivationLike
from tilewise.kernels.conv.geometry import parse
from tilewise.nn import functional as F
from tilewise.nn.activated import PlainLayer
from tilewise.nn.module import Module

_CONVOLVE: dict[int, Callable[..., Tensor]] = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}
_TRANSPOSED: dict[int, Callable[..., Tensor]] = {1: F.conv_transpose1d, 2: F.conv_transpose2d, 3: F.conv_transpose3d}


class Convolution(PlainLayer):
    """What the convolution layers share: activation(convolution(input) + bias + residual)."""

    weight: Tensor
    bias: Tensor | None
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: str | tuple[int, ...]
    dilation: tuple[int, ...]
    output_padding: tuple[int, ...]
    groups: int
    transposed: bool
    padding_mode: Literal["zeros", "reflect", "replicate", "circular"]
    _reversed_padding_repeated_twice: list[int]
    algorithm: str | None = None
    _keywords: ClassVar[dict[str, object]] = {"activation": None, "algorithm": None}

    @property
    def channel_dim(self) -> int:
        return -1 - len(self.kernel_size)

    def result_shape(self, input: Tensor) -> Sequence[int]:
        first, second, *kernel = self.weight.shape
        window = self.stride, self.padding, self.dilation, self.groups, self.transposed, self.output_padding
        sizes = parse(len(kernel), tuple(kernel), *window).result_sizes(input.shape[-len(kernel) :], kernel)
        return (*input.shape[: -len(kernel) - 1], second * self.groups if self.transposed else first, *sizes)

    def extra_repr(self) -> str:
        return super().extra_repr() + ("" if self.algorithm is None else f", algorithm={self.algorithm!r}")


class PlainConvolution(Convolution):
    def fused(self, input: Tensor, activation: ActivationLike, residual: Tensor | None) -> Tensor:
        if not self._replaces_conv_forward():
            return self._convolve(input, self.weight, self.bias, activation, residual)
        output = self._conv_forward(input, self.weight, self.bias)
        return F.activate(output if residual is None else add(output, residual), activation, dim=self.channel_dim)

    def result_shape(self, input: Tensor) -> Sequence[int]:
        return () if self._replaces_conv_forward() else super().result_shape(input)  # () keeps a residual unfused

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The convolution alone. As in PyTorch, a subclass may call it with other weights, or replace it."""
        return self._convolve(input, weight, bias, None, None)

    def _replaces_conv_forward(self) -> bool:
        return type(self)._conv_forward is not PlainConvolution._conv_forward or "_conv_forward" in self.__dict__

    def _convolve(
        self, input: Tensor, weight: Tensor, bias: Tensor | None, activation: ActivationLike, residual: Tensor | None
    ) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            input = torch.nn.functional.pad(input, self._reversed_padding_repeated_twice, mode=self.padding_mode)
            padding = "valid"
        geometry = self.stride, padding, self.dilation, self.groups
        return _CONVOLVE[len(self.kernel_size)](
            input, weight, bias, *geometry, activation=activation, residual=residual, algorithm=self.algorithm
        )


class TransposedConvolution(Convolution):
    def forward(
        self, input: Tensor, output_size: Sequence[int] | None = None, *, residual: Tensor | None = None
    ) -> Tensor:
        """`output_size` chooses among the sizes that a stride leaves open, in the place of `output_padding`."""
        return self.fused(input, self.activation, residual, output_size)

    def fused(
        self,
        input: Tensor,
        activation: ActivationLike,
        residual: Tensor | None,
        output_size: Sequence[int] | None = None,
    ) -> Tensor:
        if self.padding_mode != "zeros":
            raise ValueError(f"{type(self).__name__} supports only padding_mode='zeros', not {self.padding_mode!r}")
        rank, extra = len(self.kernel_size), self.output_padding
        if output_size is not None:
            window = self.stride, self.padding, self.kernel_size, rank, self.dilation
            extra = self._output_padding(input, output_size, *window)  # type: ignore[operator]
        geometry = self.stride, self.padding, extra, self.groups, self.dilation
        return _TRANSPOSED[rank](
            input, self.weight, self.bias, *geometry, activation=activation, residual=residual, algorithm=self.algorithm
        )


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
    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, metadata: dict, *rest: object) -> None:
        super()._load_from_state_dict(state, prefix, metadata, *rest)
        if not is_lazy(self.weight):
            self.in_channels = self.weight.shape[0] if self.transposed else self.weight.shape[1] * self.groups


class LazyConv1d(LazyConvolution, Conv1d, torch.nn.LazyConv1d):  # type: ignore[misc]
    """A `Conv1d` that takes `in_channels` from its first input, or from a checkpoint."""

    cls_to_become = Conv1d


class LazyConv2d(LazyConvolution, Conv2d, torch.nn.LazyConv2d):  # type: ignore[misc]
    """A `Conv2d` that takes `in_channels` from its first input, or from a checkpoint."""

    cls_to_become = Conv2d


class LazyConv3d(LazyConvolution, Conv3d, torch.nn.LazyConv3d):  # type: ignore[misc]
    """A `Conv3d` that takes `in_channels` from its first input, or from a checkpoint."""

    cls_to_become = Conv3d


class LazyConvTranspose1d(LazyConvolution, ConvTranspose1d, torch.nn.LazyConvTranspose1d):  # type: ignore[misc]
    """A `ConvTranspose1d` that takes `in_channels` from its first input, or from a checkpoint."""

    cls_to_become = ConvTranspose1d


class LazyConvTranspose2d(LazyConvolution, ConvTranspose2d, torch.nn.LazyConvTranspose2d):  # type: ignore[misc]
    """A `ConvTranspose2d` that takes `in_channels` from its first input, or from a checkpoint."""

    cls_to_become = ConvTranspose2d


class LazyConvTranspose3d(LazyConvolution, ConvTranspose3d, torch.nn.LazyConvTranspose3d):  # type: ignore[misc]
    """A `ConvTranspose3d` that takes `in_channels` from its first input, or from a checkpoint."""

    cls_to_become = ConvTranspose3d


class Unfold(Module, torch.nn.Unfold):
    """im2col: [batch, channels, height, width] to [batch, channels * taps, windows]."""

    def forward(self, input: Tensor) -> Tensor:
        return F.unfold(input, self.kernel_size, self.dilation, self.padding, self.stride)


class Fold(Module, torch.nn.Fold):
    """col2im: [batch, channels * taps, windows] to [batch, channels, *output_size]."""

    def forward(self, input: Tensor) -> Tensor:
        return F.fold(input, self.output_size, self.kernel_size, self.dilation, self.padding, self.stride)
