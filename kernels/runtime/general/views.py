"""Where a tensor's elements lie, in `Size`s, and how PyTorch's views change that."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

Sizes = tuple[int, ...]


class Layout(NamedTuple):
    shape: Sizes
    strides: Sizes
    offset: int = 0  # in elements, from the start of the argument or allocation that it lies in

    @staticmethod
    def dense(shape: Sequence[int], order: Sequence[int] | None = None) -> "Layout":
        strides, step = [0] * len(shape), 1
        for dim in reversed(range(len(shape)) if order is None else order):
            strides[dim] = step
            step = step * max(shape[dim], 1)
        return Layout(tuple(shape), tuple(strides))

    def size(self, dim: int | None = None) -> Sizes | int:
        return torch.Size(self.shape) if dim is None else self.shape[dim]

    def stride(self, dim: int | None = None) -> Sizes | int:
        return self.strides if dim is None else self.strides[dim]

    def is_contiguous(self) -> bool:
        rows = zip(self.shape, self.strides, Layout.dense(self.shape).strides, strict=True)
        return 0 in self.shape or all(size == 1 or stride == dense for size, stride, dense in rows)

    def permute(self, *dims: Any) -> "Layout":
        dims = listed(dims)
        return Layout(tuple(self.shape[d] for d in dims), tuple(self.strides[d] for d in dims), self.offset)

    def T(self) -> "Layout":
        return self.permute(*reversed(range(len(self.shape))))

    def transpose(self, first: int, second: int) -> "Layout":
        dims = list(range(len(self.shape)))
        dims[first], dims[second] = dims[second], dims[first]
        return self.permute(dims)

    def movedim(self, source: int, destination: int) -> "Layout":
        dims = list(range(len(self.shape)))
        dims.insert(destination % len(dims), dims.pop(source))
        return self.permute(dims)

    def expand(self, *shape: Any) -> "Layout":
        shape = listed(shape)
        ours = self.subscript((None,) * (len(shape) - len(self.shape)))
        shape = tuple(old if new == -1 else new for new, old in zip(shape, ours.shape, strict=True))
        rows = zip(shape, ours.shape, ours.strides, strict=True)
        return Layout(shape, tuple(stride if new == old else 0 for new, old, stride in rows), self.offset)

    def flatten(self, first: int = 0, last: int = -1) -> "Layout":
        shape, end = self.shape, last % len(self.shape) + 1
        return self.view(*shape[:first], math.prod(shape[first:end]), *shape[end:])

    def unflatten(self, dim: int, sizes: Sequence[int]) -> "Layout":
        dim %= len(self.shape)
        return self.view(*self.shape[:dim], *sizes, *self.shape[dim + 1 :])

    def view(self, *shape: Any) -> "Layout":
        """Each run of dimensions that is dense in memory is cut into new ones."""
        shape, count = listed(shape), math.prod(self.shape)
        shape = tuple(count // -math.prod(shape) if size == -1 else size for size in shape)
        if math.prod(shape) != count or count == 0:
            raise NotImplementedError
        old = [(size, stride) for size, stride in zip(self.shape, self.strides, strict=True) if size != 1]
        strides, left, step = [], 1, 1
        for size in reversed(shape):
            if left == 1 and size != 1:
                left, step = old.pop()
                while old and old[-1][1] == left * step:
                    left = left * old.pop()[0]
            if left % size != 0:
                raise NotImplementedError  # a copy
            strides.append(step)
            left, step = left // size, step * size
        return Layout(shape, tuple(reversed(strides)), self.offset)

    def subdivided(self, parts: int) -> "Layout":
        """Seen as a narrower dtype, of which so many make one element."""
        strides = (*(stride * parts for stride in self.strides[:-1]), 1)
        return Layout((*self.shape[:-1], self.shape[-1] * parts), strides, self.offset * parts)

    def subscript(self, index: Any) -> "Layout":
        items = list(index) if type(index) is tuple else [index]
        dots = next((i for i, item in enumerate(items) if item is ...), len(items))
        taken = sum(item is not None and item is not ... for item in items)
        items[dots : dots + 1] = [slice(None)] * (len(self.shape) - taken)
        dims, offset, kept = zip(self.shape, self.strides, strict=True), self.offset, []
        for item in items:
            size, stride = (1, 0) if item is None else next(dims)
            if item is None:
                kept.append((size, stride))
            elif type(item) is slice:
                start, stop, step = _bound(item.start, 0, size), _bound(item.stop, size, size), item.step or 1
                kept.append(((max(stop - start, 0) + step - 1) // step, stride * step))
                offset = offset + start * stride
            elif isinstance(item, int) and -size <= item < size:
                offset = offset + item % size * stride
            else:
                raise NotImplementedError
        return Layout(tuple(size for size, _ in kept), tuple(stride for _, stride in kept), offset)


def listed(args: Sequence[Any]) -> tuple[Any, ...]:
    """PyTorch takes sizes one by one or in a sequence."""
    return tuple(args[0] if len(args) == 1 and isinstance(args[0], tuple | list) else args)


def _bound(index: int | None, default: int, size: int) -> int:
    return default if index is None else max(index + size, 0) if index < 0 else min(index, size)


VIEWS: dict[str, Callable[..., Layout]] = {
    **{name: getattr(Layout, name) for name in ("permute", "T", "transpose", "movedim", "expand")},
    **{name: getattr(Layout, name) for name in ("flatten", "unflatten", "view")},
    "mT": lambda layout: layout.transpose(-2, -1),
    "unsqueeze": lambda layout, dim: layout.subscript(None).movedim(0, dim),
    "reshape": Layout.view,
    "broadcast_to": Layout.expand,
    "__getitem__": Layout.subscript,
}
