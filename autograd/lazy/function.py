"""The base class of our Functions, which spares each `backward` the gradients that are Zero, One or absent."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from tilewise.autograd.lazy.gradients import zero_gradients
from tilewise.kernels.runtime.deferred import Deferred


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
        return zero_gradients(ctx, grads) or backward(ctx, *map(readable, grads))

    return call


def readable(x: Any) -> Any:
    """An argument that will only be read, with an ordinary tensor in the place of a lazy one."""
    return x.for_reading(any_strides=True) if isinstance(x, Deferred) else x
