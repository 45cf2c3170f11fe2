"""What launchers know of tensors that get their memory on first use. `tilewise.autograd.lazy` makes them."""

from typing import Any

import torch


class Deferred(torch.Tensor):
    """A tensor whose elements are all one number, and that has no memory until `instantiate` is called."""

    @property
    def constant(self) -> int | None:
        """The value of every element, or None once there is memory, which anything may have written to."""
        raise NotImplementedError

    def instantiate(self) -> None:
        """Allocate and fill the memory, if that is still to do. From then on a kernel can use the tensor."""
        raise NotImplementedError


def constant_of(value: Any) -> int | None:
    """0 for a lazy Zero, 1 for a lazy One, and None for anything else."""
    return value.constant if isinstance(value, Deferred) else None
