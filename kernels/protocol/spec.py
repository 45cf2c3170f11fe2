"""Describing a tensor that is still to be allocated, and PyTorch's rules for its memory format."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilewise.kernels.blocks.broadcast import result_order, unpermuted


class Spec(NamedTuple):
    """A tensor's shape and dtype, and its dimensions from the outermost in memory to the innermost.

    Without an order it is contiguous. Under `torch.compile` the sizes may be symbolic.
    """

    shape: Sequence[int]
    dtype: torch.dtype
    order: Sequence[int] | None = None

    @staticmethod
    def like(x: Tensor, dtype: torch.dtype | None = None) -> "Spec":
        """Laid out as PyTorch lays out an elementwise function of x."""
        return Spec(x.shape, dtype or x.dtype, tuple(result_order(x.shape, [x])))

    @staticmethod
    def image(shape: Sequence[int], dtype: torch.dtype, channels_last: bool, channel_dim: int = 1) -> "Spec":
        """[*batch, channels, *spatial], contiguous or with the channels innermost."""
        if not channels_last:
            return Spec(shape, dtype)
        channel = channel_dim % len(shape)
        return Spec(shape, dtype, (*range(channel), *range(channel + 1, len(shape)), channel))

    def lay_out(self, x: Tensor) -> Tensor:
        """x, or a differentiable copy of it, in this order."""
        if self.order is None:
            return x.contiguous()
        order = list(self.order)
        if x.permute(order).is_contiguous():
            return x
        return unpermuted(x.permute(order).contiguous(), order).clone()

    def empty(self, device: torch.device | str) -> Tensor:
        if self.order is None:
            return torch.empty(self.shape, dtype=self.dtype, device=device)
        return torch.empty_permuted(self.shape, tuple(self.order), dtype=self.dtype, device=device)


Specs = Sequence[Spec | None]


def is_channels_last(x: Tensor, ranks: Sequence[int] = (4, 5)) -> bool:
    """Whether the strides of x [n, channels, *spatial] suggest that format. Ties are settled as PyTorch does."""
    shape, strides = x.shape, x.stride()
    if len(shape) not in ranks or strides[1] == 0 or strides[1] > strides[-1]:
        return False
    least = strides[1]
    for dim in (1, *range(len(shape) - 1, 1, -1), 0):
        if shape[dim] == 0 or strides[dim] < least or (dim == 0 and least == strides[1]):
            return False
        least = strides[dim] * shape[dim]
    return True
