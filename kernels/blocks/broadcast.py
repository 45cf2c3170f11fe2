"""The shape and memory layout that PyTorch gives an elementwise result. Sizes may be symbolic."""

from collections.abc import Sequence

from torch import Tensor


def broadcast_shape(op: str, tensors: Sequence[Tensor]) -> tuple[int, ...]:
    shape = [1] * max(tensor.dim() for tensor in tensors)
    for tensor in tensors:
        for dim, size in enumerate(tensor.shape, len(shape) - tensor.dim()):
            if shape[dim] == 1:
                shape[dim] = size
            elif size != 1 and size != shape[dim]:
                shapes = " and ".join(str(tuple(x.shape)) for x in tensors)
                raise RuntimeError(
                    f"{op}(): shapes {shapes} do not broadcast. The size of tensor a ({shape[dim]}) must match "
                    f"the size of tensor b ({size}) at non-singleton dimension {dim}"
                )
    return tuple(shape)


def expanded(x: Tensor | None, shape: Sequence[int]) -> Tensor | None:
    """x itself if it has the shape: a replay could not tell which of two interleaved arguments a view came from."""
    return x if x is None or x.shape == tuple(shape) else x.expand(shape)


def unpermuted(x: Tensor, order: Sequence[int]) -> Tensor:
    """The view whose `permute(order)` is x."""
    return x.permute([order.index(dim) for dim in range(x.dim())])


def result_order(shape: Sequence[int], tensors: Sequence[Tensor]) -> list[int]:
    """The result's dimensions, outermost first.

    Of two dimensions, the first operand that steps through both decides which lies outside. That is only a
    partial order, so the sort is PyTorch's own: by insertion, from the innermost dimension.
    """
    order = list(range(len(shape)))
    if all(x.shape == tuple(shape) and x.is_contiguous() for x in tensors):
        return order
    steps = [_steps(x, shape) for x in tensors]
    for start in reversed(order[:-1]):
        moving = start
        for place in range(start + 1, len(shape)):
            outer, inner = order[moving], order[place]
            misplaced = _lies_inside(outer, inner, shape, steps)
            if misplaced:
                order[moving], order[place], moving = inner, outer, place
            elif misplaced is not None:
                break
    return order


def _steps(x: Tensor, shape: Sequence[int]) -> list[int]:
    """x's strides, with 0 where it broadcasts to `shape`."""
    missing = len(shape) - x.dim()
    return [0] * missing + [x.stride(d) if x.shape[d] == shape[missing + d] else 0 for d in range(x.dim())]


def _lies_inside(dim: int, other: int, shape: Sequence[int], steps: list[list[int]]) -> bool | None:
    for row in steps:
        if row[dim] != 0 and row[other] != 0:
            if row[dim] != row[other]:
                return bool(row[dim] < row[other])
            if shape[dim] < shape[other]:
                return True
    return None
