"""Copies of a tensor in awkward layouts, and guard bytes round new tensors, which show a stray access on a GPU too."""

from typing import Any

import torch
from torch import Tensor

from tilewise.kernels.runtime import internals
from tilewise.kernels.runtime.introspection import OperatorCall, OperatorMode
from tilewise.kernels.runtime.memory import extent

_FENCE = 2**16  # bytes on each side: more than a tile without a mask overshoots by
_POISON = 0xFF  # NaN in every floating-point dtype


class Fences(OperatorMode):
    """In its block, uninitialised memory is NaN, and so is the memory on both sides of it."""

    def __init__(self) -> None:
        super().__init__()
        self.arenas: list[Tensor] = []

    def handle(self, call: OperatorCall) -> object:
        result: Any = call.run()
        if "empty" not in call.name or result.is_meta or not result.numel():
            return result
        with internals.unwatched():
            arena = torch.full((extent(result) + 2 * _FENCE,), _POISON, dtype=torch.uint8, device=result.device)
            self.arenas.append(arena)
            return result.set_(arena.untyped_storage(), _FENCE // result.element_size(), result.shape, result.stride())

    def assert_intact(self) -> None:
        for arena in self.arenas:
            if not (arena[:_FENCE] == _POISON).all() or not (arena[-_FENCE:] == _POISON).all():
                raise AssertionError("a kernel stores outside its tensors. Does every store have a mask?")


def copied(x: Tensor) -> Tensor:
    """With the same strides, if it is dense."""
    return torch.empty_like(x).copy_(x)


def misaligned(x: Tensor) -> Tensor:
    """One element off a 16-byte boundary."""
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


def sliced(x: Tensor) -> Tensor:
    """With gaps in every dimension."""
    return x.new_empty([2 * size + 1 for size in x.shape])[(slice(1, None, 2),) * x.dim()].copy_(x)


def transposed(x: Tensor) -> Tensor:
    """With the first dimension innermost."""
    return torch.empty_permuted(x.shape, tuple(reversed(range(x.dim()))), dtype=x.dtype, device=x.device).copy_(x)
