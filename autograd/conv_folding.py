"""Differentiable `unfold` and `fold`. Each is the other's gradient, so they have derivatives of every order."""

from typing import Any

import torch
from torch import Tensor

from tilewise.autograd import support
from tilewise.autograd.lazy.function import Function
from tilewise.autograd.library import opaque
from tilewise.kernels.conv.geometry import Sizes
from tilewise.kernels.fold import op as folding
from tilewise.kernels.runtime import uses_kernels


def unfold(input: Tensor, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1) -> Tensor:
    """Every window of input [batch, channels, height, width] as a column: [batch, channels * taps, windows]."""
    window = folding.parse("unfold", input, kernel_size=kernel_size, dilation=dilation, padding=padding, stride=stride)
    if not uses_kernels(input):
        return torch.nn.functional.unfold(input, *window)
    return Unfold.apply(input, window) if support.needs_graph(input) else _unfold(input, *window)[0]


def fold(
    input: Tensor, output_size: Sizes, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
) -> Tensor:
    """The sum of the windows in input [batch, channels * taps, windows], as images of `output_size`."""
    named = {"kernel_size": kernel_size, "dilation": dilation, "padding": padding, "stride": stride}
    window = folding.parse("fold", input, output_size=output_size, **named)
    if not uses_kernels(input):
        return torch.nn.functional.fold(input, *window)
    return Fold.apply(input, window) if support.needs_graph(input) else _fold(input, *window)[0]


@opaque("unfold", lambda *arguments: (folding.unfold_result(*arguments),))
def _unfold(x: Tensor, kernel: list[int], dilation: list[int], padding: list[int], stride: list[int]) -> tuple[Tensor]:
    return (folding.run_unfold(None, x, tuple(kernel), tuple(dilation), tuple(padding), tuple(stride), None),)


@opaque("fold", lambda *arguments: (folding.fold_result(*arguments),))
def _fold(
    x: Tensor, sizes: list[int], kernel: list[int], dilation: list[int], padding: list[int], stride: list[int]
) -> tuple[Tensor]:
    window = tuple(kernel), tuple(dilation), tuple(padding), tuple(stride)
    return (folding.run_fold(None, x, tuple(sizes), *window, None, False),)


class Unfold(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, window: tuple[Any, ...]) -> Any:
        ctx.window = (tuple(x.shape[-2:]), *window)
        return _unfold(x, *window)[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return fold(dy, *ctx.window), None


class Fold(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, window: tuple[Any, ...]) -> Any:
        ctx.window = window[1:]
        return _fold(x, *window)[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return unfold(dy, *ctx.window), None
