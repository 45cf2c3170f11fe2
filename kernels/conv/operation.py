"""What every algorithm is asked to do."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilewise.kernels.blocks.addressing import collapse
from tilewise.kernels.blocks.epilogue import Epilogue
from tilewise.kernels.conv.geometry import Geometry
from tilewise.kernels.linear.product import form_of
from tilewise.kernels.runtime import Workspace


class Operation(NamedTuple):
    """One of the three operations. Each algorithm has two functions that take it.

    `convolve(operation, source, weight, epilogue)` is the forward operation, or the input gradient if
    `geometry.transposed`. `weight_gradient(operation, x, dy, dw, accumulate)` is the third. Without groups, a
    source or dy may have more channels than the weight calls for, if the rest is zeros.
    """

    geometry: Geometry
    weight_shape: tuple[int, ...]  # [out, *kernel, in / groups] of the forward operation
    tf32: bool  # the operands are float32, and may be rounded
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

    def form(self, epilogue: Epilogue | None, *tensors: Tensor) -> str:
        """What a tuning table's key holds besides sizes and dtype. Without an epilogue, it is a weight gradient."""
        geometry = self.geometry
        role = "dw" if epilogue is None else "transposed" if geometry.transposed else "forward"
        sizes = zip("kspd", (self.kernel, geometry.stride, geometry.before, geometry.dilation), strict=True)
        layouts = ("planar" if is_planar(x) else "last" for x in tensors)
        return form_of(epilogue, role, *(name + "x".join(map(str, values)) for name, values in sizes), *layouts)


def is_planar(x: Tensor) -> bool:
    """Whether x lies in planes, one a channel, as in NCHW. Threads then run along its rows, not its channels."""
    return x.stride(-1) != 1 or x.shape[-1] == 1


def loads_widely(x: Tensor, dim: int = -1, count: int = 0) -> bool:
    """Whether `x` can be read along `dim` in aligned runs of `count` elements, by default 16 bytes."""
    count = count or 16 // x.element_size()
    others = [x.stride(d) for d in range(x.dim()) if d != dim % x.dim() and x.shape[d] > 1]
    return x.stride(dim) == 1 and x.data_ptr() % 16 == 0 and all(n % count == 0 for n in (x.shape[dim], *others))


def merged(x: Tensor, first: int, end: int) -> Tensor | None:
    """`x` with its dimensions from `first` up to `end` as one, if its strides allow that view."""
    return None if len(collapse([x], range(first, end)).sizes) > 1 else x.view(*x.shape[:first], -1, *x.shape[end:])
