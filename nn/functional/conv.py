"""Convolutions, with the signatures of `torch.nn.functional`.

Each computes activation(convolution + bias + residual), where `residual` broadcasts to the result. The batch
dimension is optional. `algorithm` is "implicit", "matrix", "direct" or "im2col"; by default the shapes decide.
"""

from torch import Tensor

from tilewise.autograd.conv import convolve
from tilewise.kernels.activation import ActivationLike
from tilewise.kernels.conv.algorithms import Algorithm
from tilewise.kernels.conv.geometry import Sizes, parse
from tilewise.kernels.conv.op import check_types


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
    algorithm: Algorithm | None = None,
) -> Tensor:
    """For input [batch, in, length] and weight [out, in / groups, *kernel]."""
    check_types("conv1d", input, weight, bias, residual)
    geometry = parse(1, weight, stride, padding, dilation, groups)
    return convolve(input, weight, bias, geometry, algorithm, activation, residual)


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
    algorithm: Algorithm | None = None,
) -> Tensor:
    """For input [batch, in, height, width] and weight [out, in / groups, *kernel]."""
    check_types("conv2d", input, weight, bias, residual)
    geometry = parse(2, weight, stride, padding, dilation, groups)
    return convolve(input, weight, bias, geometry, algorithm, activation, residual)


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
    algorithm: Algorithm | None = None,
) -> Tensor:
    """For input [batch, in, depth, height, width] and weight [out, in / groups, *kernel]."""
    check_types("conv3d", input, weight, bias, residual)
    geometry = parse(3, weight, stride, padding, dilation, groups)
    return convolve(input, weight, bias, geometry, algorithm, activation, residual)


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
    algorithm: Algorithm | None = None,
) -> Tensor:
    """For input [batch, in, length] and weight [in, out / groups, *kernel]."""
    check_types("conv_transpose1d", input, weight, bias, residual)
    geometry = parse(1, weight, stride, padding, dilation, groups, True, output_padding)
    return convolve(input, weight, bias, geometry, algorithm, activation, residual)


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
    algorithm: Algorithm | None = None,
) -> Tensor:
    """For input [batch, in, height, width] and weight [in, out / groups, *kernel]."""
    check_types("conv_transpose2d", input, weight, bias, residual)
    geometry = parse(2, weight, stride, padding, dilation, groups, True, output_padding)
    return convolve(input, weight, bias, geometry, algorithm, activation, residual)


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
    algorithm: Algorithm | None = None,
) -> Tensor:
    """For input [batch, in, depth, height, width] and weight [in, out / groups, *kernel]."""
    check_types("conv_transpose3d", input, weight, bias, residual)
    geometry = parse(3, weight, stride, padding, dilation, groups, True, output_padding)
    return convolve(input, weight, bias, geometry, algorithm, activation, residual)
