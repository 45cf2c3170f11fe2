"""Where a tensor lies in memory."""

from torch import Tensor

from tilewise.kernels.runtime.general.sizes import choice


def extent(tensor: Tensor) -> int:
    """The bytes from a tensor's first to its last."""
    if tensor.is_contiguous():
        return tensor.numel() * tensor.element_size()
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def span(tensor: Tensor) -> range:
    """The addresses of those bytes."""
    start = tensor.data_ptr()
    return range(start, start + extent(tensor))


def are_apart(a: Tensor, b: Tensor) -> bool:
    """Whether their spans do not meet."""
    return _are_apart(b.data_ptr() - a.data_ptr(), extent(a), extent(b))


@choice
def _are_apart(distance: int, first: int, second: int) -> bool:
    return not -second < distance < first
