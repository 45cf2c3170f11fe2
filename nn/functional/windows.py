"""Pooling, `unfold` and `fold`, with the signatures of `torch.nn.functional`."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tilewise.autograd.ops import AdaptiveAvgPool2d, AvgPool2d, Fold, MaxPool2d, Unfold
from tilewise.kernels.fold.op import parse
from tilewise.kernels.protocol.checks import Sizes


def max_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The largest element of each window of input [batch, channels, height, width], and if asked its index."""
    return MaxPool2d.parse(kernel_size, stride, padding, dilation, ceil_mode, return_indices).apply(input)


def avg_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window of input [batch, channels, height, width]."""
    return AvgPool2d.parse(kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override).apply(input)


def adaptive_avg_pool2d(input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
    """The means of windows that give [batch, channels, *output_size]. None keeps the input's size."""
    op = AdaptiveAvgPool2d.parse(input, output_size)
    if op.size == (1, 1) and (input.dim() == 2 or input.dim() > 4):  # PyTorch's global mean takes any rank
        planes = input.reshape(math.prod(input.shape[:-2]), *input.shape[-2:])
        return op(planes).view(*input.shape[:-2], 1, 1).clone()
    return op(input)


def unfold(input: Tensor, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1) -> Tensor:
    """Every window of input [batch, channels, height, width] as a column: [batch, channels * taps, windows]."""
    return Unfold.of(*parse("unfold", kernel_size, dilation, padding, stride))(input)


def fold(
    input: Tensor, output_size: Sizes, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
) -> Tensor:
    """The sum of the windows in input [batch, channels * taps, windows], as images of `output_size`."""
    return Fold.of(*parse("fold", kernel_size, dilation, padding, stride, output_size))(input, None)
