"""Where a tensor lies in memory."""

import torch


def span(tensor: torch.Tensor) -> range:
    """The addresses from a tensor's first byte to its last."""
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return range(start, start + tensor.nbytes)
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(start, start + (last + 1) * tensor.element_size())
