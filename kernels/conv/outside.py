"""The three operations by PyTorch's convolution, or by a user's, with our epilogue as a pass of its own."""

import math

import torch
from torch import Tensor

from tilewise.kernels.blocks.epilogue import Epilogue
from tilewise.kernels.blocks.reduce import reduce_partials
from tilewise.kernels.conv import reference
from tilewise.kernels.conv.geometry import Geometry
from tilewise.kernels.conv.implicit import launcher as implicit
from tilewise.kernels.conv.operation import Operation
from tilewise.kernels.linear.operands import as_matrix
from tilewise.kernels.runtime import algorithms


class PyTorch:
    """`result` and `correlate` take tensors in PyTorch's order. If they give None, the implicit GEMM runs instead."""

    def convolve(self, operation: Operation, source: Tensor, weight: Tensor, epilogue: Epilogue) -> None:
        geometry = operation.geometry
        y = self.result(_channels_first(source, operation.depth * geometry.groups), weight.movedim(-1, 1), geometry)
        if y is None:
            implicit.convolve(operation, source, weight, epilogue)
        else:
            _finish(y, epilogue, operation)

    def weight_gradient(self, operation: Operation, x: Tensor, dy: Tensor, dw: Tensor, accumulate: bool) -> None:
        geometry = operation.geometry
        image, grad = _channels_first(x, operation.depth * geometry.groups), _channels_first(dy, len(dw))
        found = self.correlate(image, grad, dw.movedim(-1, 1), geometry)
        if found is None:
            implicit.weight_gradient(operation, x, dy, dw, accumulate)
        else:
            _finish(found, Epilogue.into(dw, accumulate), operation)

    def result(self, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor | None:
        return reference.convolve(x, weight, None, geometry)

    def correlate(self, x: Tensor, dy: Tensor, like: Tensor, geometry: Geometry) -> Tensor | None:
        """The weight gradient."""
        x, padding = _evenly_padded(x, geometry)
        window = geometry.stride, padding, geometry.dilation, False, [0] * geometry.rank, geometry.groups
        return torch.ops.aten.convolution_backward(dy, x, like, None, *window, [False, True, False])[1]


class Registered(PyTorch):
    """A user writes only the plain convolution, so the other two operations are put in its terms."""

    def __init__(self, name: str) -> None:
        self.name = name

    def result(self, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor | None:
        if geometry.transposed:
            x, weight, geometry = _as_plain(x, weight, geometry)
        x, padding = _evenly_padded(x, geometry)
        sizes = geometry._replace(before=padding, after=padding).result_sizes(x.shape[2:], weight.shape[2:])
        out = x.new_empty((len(x), len(weight), *sizes))
        window = geometry.stride, padding, geometry.dilation, geometry.groups
        arguments = x.contiguous(), weight.contiguous(), out, *window
        function = algorithms.ALGORITHMS["convolution"][self.name]
        return out if function is not None and algorithms.call(self.name, function, out, *arguments) else None

    def correlate(self, x: Tensor, dy: Tensor, like: Tensor, geometry: Geometry) -> Tensor | None:
        """With dy as the filter, the batch as the channels, and stride and dilation in each other's roles."""
        images = x.unflatten(1, (geometry.groups, -1)).transpose(0, 2).flatten(1, 2)
        swapped = geometry._replace(stride=geometry.dilation, dilation=geometry.stride)
        found = self.result(images, dy.transpose(0, 1), swapped)
        return None if found is None else found.transpose(0, 1)[tuple(map(slice, (None, None, *like.shape[2:])))]


def _as_plain(x: Tensor, weight: Tensor, geometry: Geometry) -> tuple[Tensor, Tensor, Geometry]:
    """A transposed convolution as a plain one: the source with zeros between its pixels, under the mirrored filter."""
    stride, rank = geometry.stride, geometry.rank
    if math.prod(stride) > 1:
        spread = x.new_zeros((*x.shape[:2], *((n - 1) * s + 1 for n, s in zip(x.shape[2:], stride, strict=True))))
        spread[tuple(slice(None, None, s) for s in (1, 1, *stride))] = x
        x = spread
    mirrored = weight.unflatten(0, (geometry.groups, -1)).transpose(1, 2).flatten(0, 1).flip(list(range(-rank, 0)))
    reach = [d * (k - 1) for d, k in zip(geometry.dilation, weight.shape[2:], strict=True)]
    before = tuple(r - n for r, n in zip(reach, geometry.before, strict=True))
    after = tuple(r - n for r, n in zip(reach, geometry.after, strict=True))
    return x, mirrored, Geometry((1,) * rank, before, after, geometry.dilation, geometry.groups)


def _evenly_padded(x: Tensor, geometry: Geometry) -> tuple[Tensor, tuple[int, ...]]:
    """x and a padding for both ends, which is all that PyTorch's signature takes."""
    if geometry.after == geometry.before and min(geometry.before) >= 0:
        return x, geometry.before
    ends = zip(reversed(geometry.before), reversed(geometry.after), strict=True)
    return torch.nn.functional.pad(x, [n for pair in ends for n in pair]), (0,) * geometry.rank


def _channels_first(x: Tensor, channels: int) -> Tensor:
    """Without any channels of padding."""
    return x[..., :channels].movedim(-1, 1)


def _finish(y: Tensor, epilogue: Epilogue, operation: Operation) -> None:
    if epilogue.bias is epilogue.residual is epilogue.activation is None:  # one pass, whatever the layouts
        epilogue.out.copy_(y.movedim(1, -1))
        return
    sums = as_matrix(y.movedim(1, -1), operation.workspace)[:, : y.shape[1]]
    reduce_partials(sums[None], epilogue)
