"""Running a layer's real `forward`, with functions of ours in the place of some that it calls.

The code runs as a copy that looks up its globals through a filter, or some attributes under other names. So nothing
is restated, and nothing is patched.
"""

from collections.abc import Callable
from functools import lru_cache, update_wrapper
from types import CellType, FunctionType
from typing import Any

import torch

Replace = Callable[[object], object]
Renames = tuple[tuple[str, str], ...]


class Scope(dict[str, object]):
    """Another module's names as they are now, each passed through `replace`. It also stands in for that module."""

    def __init__(self, names: dict[str, object], replace: Replace) -> None:
        super().__init__(__name__=names["__name__"])
        self._names, self._replace = names, replace

    def __missing__(self, name: str) -> object:
        return self._replace(self._names[name])

    __getattr__ = __missing__


def redirected(function: Callable[..., Any], replace: Replace | None, renames: Renames = ()) -> Callable[..., Any]:
    """A copy of the function that gets `replace(value)` for each global that it reads, and has the new names.

    The compiler cannot follow such a copy, and gets the function itself.
    """
    if torch.compiler.is_compiling() or not isinstance(function, FunctionType) or not (replace or renames):
        return function
    return _copy(function, replace, renames)


@lru_cache(256)
def _copy(function: FunctionType, replace: Replace | None, renames: Renames) -> FunctionType:
    code, names, cells = function.__code__, function.__globals__, function.__closure__
    if (inner := getattr(function, "__wrapped__", None)) and cells:  # a decorator's wrapper: copy what it calls
        changed = CellType(redirected(inner, replace, renames))
        code, cells = code.replace(), tuple(changed if cell == CellType(inner) else cell for cell in cells)
    else:
        code = code.replace(co_names=tuple(dict(renames).get(name, name) for name in code.co_names))
        names = names if replace is None else Scope(names, replace)
    copy = FunctionType(code, names, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return update_wrapper(copy, function)  # type: ignore[return-value]
