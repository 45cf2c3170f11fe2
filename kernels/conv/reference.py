"""Convolution in PyTorch: the path for tensors that the kernels do not serve, the oracle, and the eager baseline."""

import torch
from torch import Tensor

from tilewise.kernels import reference
from tilewise.kernels.activation import Activation
from tilewise.kernels.conv.geometry import Geometry, dimension_order, result_is_channels_last


def conv_reference(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: Activation | None,
    geometry: Geometry,
) -> Tensor:
    stride, before, after, dilation, groups, transposed = geometry
    function = getattr(torch.nn.functional, geometry.name)
    channels_last = x.layout is torch.strided and weight.layout is torch.strided and result_is_channels_last(x, weight)
    # PyTorch pads both ends alike, so the difference is added to the input, or cut from the result.
    extra = [a - b for b, a in zip(before, after, strict=True)]
    if transposed:
        y = function(x, weight, bias, stride, before, [max(-n, 0) for n in extra], groups, dilation)
        y = _extended(y, [min(-n, 0) for n in extra])
    else:
        y = function(_extended(x, [max(n, 0) for n in extra]), weight, bias, stride, before, dilation, groups)
        if min(extra) < 0:
            sizes = geometry.result_sizes(x.shape[-geometry.rank :], weight.shape[2:])
            y = _extended(y, [n - m for n, m in zip(sizes, y.shape[-geometry.rank :], strict=True)])
    y = reference.finish(y, residual, activation)
    return _in_format(y, geometry.rank, channels_last) if y.layout is torch.strided else y


def _extended(x: Tensor, extra: list[int]) -> Tensor:
    return torch.nn.functional.pad(x, [n for end in reversed(extra) for n in (0, end)]) if any(extra) else x


def _in_format(y: Tensor, rank: int, channels_last: bool) -> Tensor:
    """PyTorch's own choice of format varies with the backend, and with a residual's."""
    if not channels_last:
        return y.contiguous()
    order = dimension_order(y.dim(), rank, True)
    if y.permute(order).is_contiguous():
        return y
    return y.permute(order).contiguous().permute([order.index(dim) for dim in range(y.dim())]).clone()
