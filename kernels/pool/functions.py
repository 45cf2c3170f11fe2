"""Pooling at level 1, for input [batch, channels, height, width] or [channels, height, width].

Backward takes the forward call's arguments again, and uses only the shape and layout of `input`. With
`accumulate`, it adds the gradient to `out`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from tilewise.kernels import checks
from tilewise.kernels.checks import Sizes
from tilewise.kernels.pool.op import AdaptiveAvgPool2d, AvgPool2d, MaxPool2d


def max_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    *,
    out: Tensor | None = None,
    saved: Tensor | None = None,
) -> Tensor:
    """The largest element of each window.

    `saved`, of the result's shape, receives where it was: PyTorch's indices if it is int64, or, for windows of
    up to 255 elements, the element's number in its window if it is uint8.
    """
    op = _max_pool(kernel_size, stride, padding, dilation, ceil_mode, saved)
    return op.run(input, out=(out, saved))[0] if op.return_indices else op.run(input, out=out, saved=saved)


def avg_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """The mean of each window."""
    op = AvgPool2d.parse(kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)
    return op.run(input, out=out)


def adaptive_avg_pool2d(input: Tensor, output_size: int | Sequence[int | None], *, out: Tensor | None = None) -> Tensor:
    """The means of windows that give `output_size`. None keeps the input's size."""
    return AdaptiveAvgPool2d.parse(input, output_size).run(input, out=out)


def max_pool2d_backward(
    grad_output: Tensor,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    *,
    saved: Tensor,
    out: Tensor | None = None,
    accumulate: bool = False,
) -> Tensor:
    """The gradient of `max_pool2d`'s input, from the `saved` that it filled."""
    checks.check_tensors("max_pool2d_backward", saved=saved)
    op = _max_pool(kernel_size, stride, padding, dilation, ceil_mode, saved)
    where = {"result": (None, saved)} if op.return_indices else {"saved": saved}
    return op.run_backward(grad_output, input, out=out, accumulate=accumulate, **where)


def avg_pool2d_backward(
    grad_output: Tensor,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    out: Tensor | None = None,
    accumulate: bool = False,
) -> Tensor:
    """The gradient of `avg_pool2d`'s input."""
    op = AvgPool2d.parse(kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)
    return op.run_backward(grad_output, input, out=out, accumulate=accumulate)


def adaptive_avg_pool2d_backward(
    grad_output: Tensor,
    input: Tensor,
    output_size: int | Sequence[int | None],
    *,
    out: Tensor | None = None,
    accumulate: bool = False,
) -> Tensor:
    """The gradient of `adaptive_avg_pool2d`'s input."""
    return AdaptiveAvgPool2d.parse(input, output_size).run_backward(grad_output, input, out=out, accumulate=accumulate)


def _max_pool(
    kernel_size: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes, ceil_mode: bool, saved: Tensor | None
) -> MaxPool2d:
    return MaxPool2d.parse(
        kernel_size, stride, padding, dilation, ceil_mode, getattr(saved, "dtype", None) == torch.int64
    )
