"""What launchers know of tensors that get their memory on first use. `tilewise.autograd.lazy` makes them."""

import torch
from torch import Tensor


class Deferred(torch.Tensor):
    """A tensor whose elements start as one number. A kernel takes one of its two plain, differentiable views."""

    @property
    def constant(self) -> int | None:
        """The value of every element, or None once anything may have written to one."""
        raise NotImplementedError

    def for_reading(self, any_strides: bool = False) -> Tensor:
        """A view that nothing may write to. With `any_strides`, a constant is one element with strides of 0."""
        raise NotImplementedError

    def for_writing(self) -> Tensor:
        """A view of the tensor's memory. From now on the tensor is no constant."""
        raise NotImplementedError


def constant_of(value: object) -> int | None:
    """0 for a lazy Zero, 1 for a lazy One, and None for anything else."""
    return value.constant if isinstance(value, Deferred) else None
