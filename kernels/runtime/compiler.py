"""A repair to Triton 3.6's compiler, for kernel arguments that are nested tuples."""

from typing import Any

import triton
import triton.language as tl
from triton.compiler.code_generator import ASTFunction


def repair() -> None:
    """3.6 fills a function's tuples leaf by leaf, and can leave an outer one with a half-filled inner type.

    Loops and branches rebuild values from their types, so a nested constexpr would silently become None there.
    """
    if not triton.__version__.startswith(("3.6.", "3.7.")):
        return
    deserialize = ASTFunction.deserialize
    ASTFunction.deserialize = lambda self, function: _retyped(deserialize(self, function))


def _retyped(value: Any) -> Any:
    if isinstance(value, tl.tuple):
        value.type = tl.tuple_type([_retyped(item).type for item in value.values], value.type.fields)
    return value
