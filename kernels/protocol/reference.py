"""Working with an operator's PyTorch reference, and with tensors that a kernel cannot use as they are."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from tilewise.kernels.protocol.attributes import in_place_of
from tilewise.kernels.runtime import internals

Tensors = Sequence[Tensor | None]


@contextmanager
def as_launcher() -> Iterator[None]:
    """Level 1 knows neither autograd nor autocast, also where its reference runs."""
    with torch.no_grad(), internals.without_autocast():
        yield


def as_tuple(value: object) -> tuple[Any, ...]:
    return () if value is None else tuple(value) if isinstance(value, tuple | list) else (value,)


def vjp(
    function: Callable[..., Tensor | Tensors], inputs: Tensors, douts: Tensor | Tensors, wanted: Sequence[bool] = ()
) -> list[Any]:
    """The `wanted` gradients of `function(*inputs)`, by default all.

    If gradients are enabled, these can be differentiated in turn.
    """
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():
            return vjp(function, copied(torch.clone, inputs), copied(torch.clone, as_tuple(douts)), wanted)
    create_graph, leaves = torch.is_grad_enabled(), {}
    with torch.enable_grad():
        for i, x in enumerate(inputs):
            if x is not None and (not wanted or wanted[i]):
                # An alias for each, so that a tensor passed twice gets each gradient apart.
                alias = x.view_as(x) if create_graph and x.requires_grad else x.detach().requires_grad_()
                leaves[i] = in_place_of(x, alias)
        results = as_tuple(function(*(leaves.get(i, x) for i, x in enumerate(inputs))))
    pairs = [(y, dy) for y, dy in zip(results, as_tuple(douts), strict=True) if y.requires_grad]
    if not pairs or not leaves:
        return [torch.zeros_like(leaves[i]) if i in leaves else None for i in range(len(inputs))]
    ys, dys = zip(*pairs, strict=True)
    grads = iter(torch.autograd.grad(ys, list(leaves.values()), dys, create_graph=create_graph, materialize_grads=True))
    return [next(grads) if i in leaves else None for i in range(len(inputs))]


def aliases(result: Tensor | None, inputs: Tensors) -> bool:
    """Whether a reference has returned one of its inputs, or a view."""
    return result is not None and (internals.base_of(result) is not None or any(result is x for x in inputs))


def deliver(values: Tensors, outs: Tensors, accumulate: bool = False) -> None:
    for value, out in zip(values, outs, strict=True):
        if value is not None and out is not None and value is not out:
            value = value.real if value.is_complex() and not out.is_complex() else value
            _ = out.add_(value) if accumulate else out.copy_(value)


def copied(copy: Callable[[Tensor], Tensor], tensors: Tensors) -> Tensors:
    """A copy of each, with its Python attributes."""
    return [None if x is None else in_place_of(x, copy(x)) for x in tensors]


def contiguous(tensors: Tensors) -> Tensors:
    return copied(lambda x: x.contiguous(), tensors)


@contextmanager
def staged(outs: Tensors, strided: bool, accumulate: bool = False, adds_later: bool = False) -> Iterator[Tensors]:
    """What a kernel writes in the place of `outs`: themselves, or tensors that are then copied or added to them."""
    if adds_later:
        targets = [None if out is None else out.new_empty(out.shape) for out in outs]
    elif accumulate and not strided:
        targets = list(contiguous(outs))
    else:
        targets = [out if strided or out is None or out.is_contiguous() else out.new_empty(out.shape) for out in outs]
    yield targets
    deliver(targets, outs, adds_later)
