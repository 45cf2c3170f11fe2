"""Running a layer's real `forward`, with a function of ours in the place of one that it calls.

The code runs as a copy that looks up its globals through a filter. So nothing is restated, and nothing is patched.
"""

from collections.abc import Callable
from functools import lru_cache, update_wrapper
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as torch_functional

from tilewise.kernels.runtime import uses_kernels
from tilewise.nn import functional as F
from tilewise.nn.module import Module

Replace = Callable[[object], object]


class _Scope(dict[str, object]):
    """Another module's names as they are now, each passed through `replace`. It also stands in for that module."""

    def __init__(self, names: dict[str, object], replace: Replace) -> None:
        super().__init__(__name__=names["__name__"])
        self._names, self._replace = names, replace

    def __missing__(self, name: str) -> object:
        return self._replace(self._names[name])

    __getattr__ = __missing__


def redirected(function: Callable[..., Any], replace: Replace) -> Callable[..., Any]:
    """A copy of the function that gets `replace(value)` for each global that it reads.

    The compiler cannot follow such a copy, and gets the function itself.
    """
    if torch.compiler.is_compiling() or not isinstance(function, FunctionType):
        return function
    return _copy(function, replace)


@lru_cache(256)
def _copy(function: FunctionType, replace: Replace) -> FunctionType:
    names, cells = function.__globals__, function.__closure__
    if (inner := getattr(function, "__wrapped__", None)) and cells:  # a decorator's wrapper: copy what it calls
        cells = tuple(CellType(redirected(inner, replace)) if cell == CellType(inner) else cell for cell in cells)
    else:
        names = _Scope(names, replace)
    copy = FunctionType(function.__code__.replace(), names, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return update_wrapper(copy, function)  # type: ignore[return-value]


def _with_our_linear(value: object) -> object:
    if value is torch_functional.linear:
        return F.linear
    if value is torch_functional:
        return _Scope(vars(value), _with_our_linear)
    if isinstance(value, FunctionType) and "linear" in value.__code__.co_names:
        return redirected(value, _with_our_linear)
    return value


class MultiheadAttention(Module, torch.nn.MultiheadAttention):
    """Its projections run on our kernels."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        forward: Any = torch.nn.MultiheadAttention.forward
        # A tensor subclass may look for the original's very functions.
        if uses_kernels(query, key, value, self.out_proj.weight):
            forward = redirected(forward, _with_our_linear)
        return forward(self, query, key, value, *args, **kwargs)
