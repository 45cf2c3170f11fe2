"""The base class of our Functions, which spares each `backward` the gradients that are Zero, One or absent."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from tilewise.autograd.lazy.tensor import LazyTensor, make, materialize, stand_in
from tilewise.kernels.runtime.deferred import constant_of


class Function(torch.autograd.Function):
    """A `torch.autograd.Function` whose `backward` gets only ordinary tensors, and runs only if it has work.

    - If every incoming gradient is absent, so are the results, as for PyTorch's own operators.
    - If every one is Zero or absent, the results are Zero. A leaf makes its own dense.
    - Otherwise a lazy constant arrives as one element with strides of 0. A Function with several outputs gets
      None for an absent gradient.
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name, wrap in (("forward", _keeping_gradients_absent), ("backward", _taking_lazy_gradients)):
            if name in vars(cls):
                setattr(cls, name, staticmethod(wrap(getattr(cls, name))))


def _keeping_gradients_absent(forward: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(forward)
    def call(ctx: Any, *args: Any) -> Any:
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        return forward(ctx, *args)

    return call


def _taking_lazy_gradients(backward: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(backward)
    def call(ctx: Any, *grads: Any) -> Any:
        if torch.compiler.is_compiling() or (len(grads) == 1 and type(grads[0]) is Tensor):
            return backward(ctx, *grads)
        present = [grad for grad in grads if grad is not None]
        if not present:
            return (None,) * len(ctx.needs_input_grad)
        # Under create_graph the results are functions of the gradient, and must stay connected to it.
        if not torch.is_grad_enabled() and all(constant_of(grad) == 0 for grad in present):
            return _zero_gradients(ctx, present[0].device)
        return backward(ctx, *map(readable, grads))

    return call


def readable(x: Any) -> Any:
    """An argument that will only be read, with an ordinary tensor in the place of a lazy one.

    A constant stays without memory, unless autograd must follow it.
    """
    if type(x) is not LazyTensor:
        return x
    differentiated = x.requires_grad and torch.is_grad_enabled()
    return materialize(x) if differentiated or x.constant is None else stand_in(x)


def _zero_gradients(ctx: Any, device: torch.device) -> tuple[Tensor | None, ...]:
    """A Zero for each input that wants a gradient. The next node knows the shape and dtype that it expects."""
    expected = (node._input_metadata[index] for node, index in ctx.next_functions if node is not None)
    zeros = (make(0, torch.empty(x.shape, dtype=x.dtype, device="meta"), device) for x in expected)
    return tuple(next(zeros) if needed else None for needed in ctx.needs_input_grad)
