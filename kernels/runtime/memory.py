"""Where a tensor lies in memory."""

import torch
from torch import Tensor

from tilewise.kernels.runtime.general.sizes import choice


def extent(tensor: Tensor) -> int:
    """The number of bytes from a tensor's first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.numel() * tensor.element_size()
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def span(tensor: Tensor) -> range:
    """The addresses from a tensor's first element to the end of its last."""
    start = tensor.data_ptr()
    return range(start, start + extent(tensor))


def are_apart(a: Tensor, b: Tensor) -> bool:
    """Whether the tensors' spans have no address in common."""
    return _are_apart(b.data_ptr() - a.data_ptr(), extent(a), extent(b))


@choice
def _are_apart(distance: int, first: int, second: int) -> bool:
    return not -second < distance < first


def as_recorded(x: Tensor, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """A PyTorch operator's result, or a differentiable copy, laid out as the launches after it were recorded for.

    Its layout follows the backend that PyTorch picks, and so flags such as `cudnn.enabled`.
    """
    if x.shape != shape:
        raise RuntimeError(f"a recorded PyTorch call gave the shape {shape}, and now {tuple(x.shape)} for such inputs")
    if x.stride() == strides and x.dtype is dtype and not x.data_ptr() & 15:
        return x
    return torch.empty_strided(shape, strides, dtype=dtype, device=x.device).copy_(x)
