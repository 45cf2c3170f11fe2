"""Convolutions, with the signatures of `torch.nn.functional`.

Each computes activation(convolution + bias + residual), where `residual` broadcasts to the result. The batch
dimension is optional. `algorithm` is "implicit", "matrix", "direct", "im2col", "pytorch" or one that you have
registered. By default the shapes decide.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tilewise.autograd.products import Conv
from tilewise.kernels.activation import Activation, ActivationLike, split_activation
from tilewise.kernels.conv.geometry import parse
from tilewise.kernels.protocol.checks import Sizes
from tilewise.kernels.runtime.memo import memoised


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    activation: ActivationLike = None,
    residual: Tensor | None = None,
    algorithm: str | None = None,
) -> Tensor:
    """For input [batch, in, length] and weight [out, in / groups, *kernel]."""
    window = stride, padding, dilation, groups
    return _convolve(1, (input, weight, bias, residual), window, activation, algorithm)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    activation: ActivationLike = None,
    residual: Tensor | None = None,
    algorithm: str | None = None,
) -> Tensor:
    """For input [batch, in, height, width] and weight [out, in / groups, *kernel]."""
    window = stride, padding, dilation, groups
    return _convolve(2, (input, weight, bias, residual), window, activation, algorithm)


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    activation: ActivationLike = None,
    residual: Tensor | None = None,
    algorithm: str | None = None,
) -> Tensor:
    """For input [batch, in, depth, height, width] and weight [out, in / groups, *kernel]."""
    window = stride, padding, dilation, groups
    return _convolve(3, (input, weight, bias, residual), window, activation, algorithm)


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    *,
    activation: ActivationLike = None,
    residual: Tensor | None = None,
    algorithm: str | None = None,
) -> Tensor:
    """For input [batch, in, length] and weight [in, out / groups, *kernel]."""
    window = stride, padding, dilation, groups, True, output_padding
    return _convolve(1, (input, weight, bias, residual), window, activation, algorithm)


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    *,
    activation: ActivationLike = None,
    residual: Tensor | None = None,
    algorithm: str | None = None,
) -> Tensor:
    """For input [batch, in, height, width] and weight [in, out / groups, *kernel]."""
    window = stride, padding, dilation, groups, True, output_padding
    return _convolve(2, (input, weight, bias, residual), window, activation, algorithm)


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    *,
    activation: ActivationLike = None,
    residual: Tensor | None = None,
    algorithm: str | None = None,
) -> Tensor:
    """For input [batch, in, depth, height, width] and weight [in, out / groups, *kernel]."""
    window = stride, padding, dilation, groups, True, output_padding
    return _convolve(3, (input, weight, bias, residual), window, activation, algorithm)


def _convolve(
    rank: int, inputs: tuple[Any, ...], window: tuple[Any, ...], activation: ActivationLike, algorithm: str | None
) -> Tensor:
    """`window` is PyTorch's stride, padding, dilation and groups, and for a transposed convolution the rest."""
    setting, parameters = split_activation(activation, dim=-1 - rank)
    kernel = getattr(inputs[1], "shape", ())[2:] if isinstance(window[1], str) else ()
    return conv_op(rank, kernel, setting, algorithm, *window)(*inputs, *parameters)


@memoised
def conv_op(
    rank: int, kernel: Sequence[int], activation: Activation | None, algorithm: str | None, *window: Any
) -> Conv:
    return Conv(*parse(rank, kernel, *window), algorithm, activation=activation)
