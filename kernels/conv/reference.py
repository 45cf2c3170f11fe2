"""Convolution in PyTorch: the path for tensors that the kernels do not serve, the oracle, and the eager baseline."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tilewise.kernels.conv.geometry import Geometry
from tilewise.kernels.protocol.reference import vjp


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    stride, before, after, dilation, groups, transposed = geometry
    function = getattr(torch.nn.functional, geometry.name)
    # PyTorch pads both ends alike, so the difference is added to the input, or cut from the result.
    extra = [end - start for start, end in zip(before, after, strict=True)]
    if transposed:
        y = function(x, weight, bias, stride, before, [max(-n, 0) for n in extra], groups, dilation)
        return _extended(y, [min(-n, 0) for n in extra])
    y = function(_extended(x, [max(n, 0) for n in extra]), weight, bias, stride, before, dilation, groups)
    if min(extra) >= 0:
        return y
    sizes = geometry.result_sizes(x.shape[-geometry.rank :], weight.shape[2:])
    return _extended(y, [n - m for n, m in zip(sizes, y.shape[-geometry.rank :], strict=True)])


def weight_gradient(dy: Tensor, x: Tensor, shape: Sequence[int], geometry: Geometry) -> Tensor:
    """It does not depend on the weight's values, so zeros stand in for them."""
    return vjp(lambda weight: convolve(x, weight, None, geometry), [x.new_zeros(shape)], dy)[0]


def _extended(x: Tensor, extra: list[int]) -> Tensor:
    """With so many zeros after each spatial dimension. A negative count cuts it."""
    return torch.nn.functional.pad(x, [n for end in reversed(extra) for n in (0, end)]) if any(extra) else x
