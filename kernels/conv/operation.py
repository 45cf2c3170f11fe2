"""What every algorithm is asked to do."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from tilewise.kernels.conv.geometry import Geometry
from tilewise.kernels.runtime import Workspace


class Operation(NamedTuple):
    """One of the three operations. Each algorithm has two functions that take it.

    `convolve(operation, source, weight, epilogue)` is the forward operation, or the input gradient if
    `geometry.transposed`. `weight_gradient(operation, x, dy, dw, accumulate)` is the third. Without groups, a
    source or dy may have more channels than the weight calls for, if the rest is zeros.
    """

    geometry: Geometry
    weight_shape: tuple[int, ...]  # [out, *kernel, in / groups] of the forward operation
    tf32: bool
    workspace: Workspace

    @property
    def kernel(self) -> tuple[int, ...]:
        return self.weight_shape[1:-1]

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def depth(self) -> int:
        """The source's channels in one group."""
        return self.weight_shape[0] // self.geometry.groups if self.geometry.transposed else self.weight_shape[-1]

    @property
    def width(self) -> int:
        """The target's channels in one group."""
        return self.weight_shape[-1] if self.geometry.transposed else self.weight_shape[0] // self.geometry.groups

    @property
    def is_pointwise(self) -> bool:
        """Whether each target pixel reads the source pixel in the same place, and no other."""
        geometry = self.geometry
        return self.taps == math.prod(geometry.stride) == 1 and not any(geometry.before + geometry.after)

    def filters(self, weight: Tensor) -> Tensor:
        """The weight as [groups, width, *kernel, depth]."""
        grouped = weight.unflatten(0, (self.geometry.groups, -1))
        return grouped.transpose(1, -1) if self.geometry.transposed else grouped

    def scratch(self, shape: Sequence[int], dtype: torch.dtype, planar: bool) -> Tensor:
        """For an activation [batch, *spatial, channels] that lies in planes, or with its channels last."""
        if planar:
            return self.workspace.take((shape[0], shape[-1], *shape[1:-1]), dtype).movedim(1, -1)
        return self.workspace.take(shape, dtype)


def is_planar(x: Tensor) -> bool:
    """Whether threads should run along the rows of x, and not along its channels."""
    return x.stride(-1) != 1 or x.shape[-1] == 1


def loads_widely(x: Tensor, dim: int = -1, count: int = 0) -> bool:
    """Whether `x` can be read along `dim` in aligned runs of `count` elements, by default 16 bytes."""
    count = count or 16 // x.element_size()
    others = [x.stride(d) for d in range(x.dim()) if d != dim % x.dim() and x.shape[d] > 1]
    return x.stride(dim) == 1 and x.data_ptr() % 16 == 0 and all(n % count == 0 for n in (x.shape[dim], *others))


def merged(x: Tensor, first: int, end: int) -> Tensor | None:
    """`x` with its dimensions from `first` up to `end` as one, if its strides allow that view."""
    sizes = [(x.shape[dim], x.stride(dim)) for dim in range(first, end) if x.shape[dim] > 1]
    if any(outer != size * stride for (_, outer), (size, stride) in pairwise(sizes)):
        return None
    return x.view(*x.shape[:first], -1, *x.shape[end:])
