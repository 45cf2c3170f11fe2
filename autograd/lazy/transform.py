"""`lazy_init`: the zeros and ones that a function makes, found in its graph and never stored."""

from collections.abc import Callable
from functools import wraps
from typing import TypeVar

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tilewise.autograd.lazy.tensor import LazyTensor, materialize

F = TypeVar("F", bound=Callable[..., object])


def lazy_init(function: F) -> F:
    """`function`, or a module, with the same signature and, for finite values, the same results.

    Inside it and in its backward pass, `torch.zeros`, `ones`, `zeros_like` and `ones_like` take no memory until
    an operation needs their values. Adding a zero or multiplying by a one costs no kernel and no copy, and a
    product with a zero is zero, even with inf or NaN. A result that would then be an input, or another result, is
    copied.

    The first call with each kind of input traces the function with `torch.compile`, and it must be one graph: a
    graph break, the recompile limit and `create_graph=True` raise `RuntimeError`.

    For a module the result is a second module over the same state, so training either trains both.
    """
    if isinstance(function, torch.nn.Module):
        return _module(function)  # type: ignore[return-value]
    if not callable(function):
        raise TypeError(f"lazy_init(): expected a function or a module, but got {type(function).__name__}")
    if _is_transformed(function):
        return function
    from tilewise.autograd.lazy.backend import capture  # slow, so not before it is needed

    captured = capture(function, getattr(function, "__qualname__", type(function).__name__))

    @wraps(function)
    def transformed(*args: object, **kwargs: object) -> object:
        if torch.compiler.is_compiling():  # part of a larger graph, which has its own pass or compiler
            return function(*args, **kwargs)
        if any(type(x) is LazyTensor for x in tree_leaves((args, kwargs))):
            args, kwargs = tree_map_only(LazyTensor, materialize, (args, kwargs))
        return captured(*args, **kwargs)

    return transformed  # type: ignore[return-value]


def _is_transformed(function: object) -> bool:
    """Whether it is a result of `lazy_init`, or one bound as a method. `wraps` would copy a mark to other wrappers."""
    return getattr(function, "__globals__", None) is globals()


def _module(module: torch.nn.Module) -> torch.nn.Module:
    if _is_transformed(module.forward):
        return module
    if "forward" in vars(module):
        raise TypeError("lazy_init(): this module's forward was replaced on the instance; pass module.forward instead")
    twin = _blank(type(module))
    twin.__dict__ = module.__dict__  # parameters, hooks and the training flag are shared, and the names stay
    return twin


def _blank(base: type[torch.nn.Module]) -> torch.nn.Module:
    """An instance, without state, of a new subclass whose forward is transformed."""
    members = {
        "forward": lazy_init(base.forward),
        "__module__": base.__module__,
        "__reduce_ex__": lambda self, protocol: (_blank, (base,), self.__getstate__()),
    }
    return object.__new__(type(base.__name__, (base,), members))
