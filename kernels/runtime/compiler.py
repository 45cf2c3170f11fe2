"""Repairs to Triton's compiler, for kernel arguments that are nested tuples, dtypes and functions."""

import dataclasses
from collections.abc import Callable

import triton
import triton.language as tl
from triton.backends import backends
from triton.compiler.code_generator import ASTFunction
from triton.runtime import jit

from tilewise.kernels.runtime.patching import wraps

# What a launch may name beside its kernel's arguments.
OPTIONS = frozenset(
    field.name
    for backend in backends.values()
    for name, value in backend.compiler.parse_options.__globals__.items()
    if name.endswith("Options") and dataclasses.is_dataclass(value)
    for field in dataclasses.fields(value)
)


def repair() -> None:
    wraps(jit, "serialize_specialization_data")(_serialize_any_constant)
    if triton.__version__.startswith(("3.6.", "3.7.")):
        wraps(ASTFunction, "deserialize")(lambda deserialize, *args: _retyped(deserialize(*args)))


def _serialize_any_constant(
    serialize: Callable[..., str], name: str, signature: object, constants: dict[object, object], *rest: object
) -> str:
    """Triton shows its compile hooks the constexprs as JSON, and raises for those that JSON cannot hold."""
    try:
        return serialize(name, signature, constants, *rest)
    except TypeError:
        return serialize(name, signature, {key: repr(value) for key, value in constants.items()}, *rest)


def _retyped(value: tl.tensor | tl.tuple) -> tl.tensor | tl.tuple:
    """Triton 3.6 fills a function's tuples leaf by leaf, and can leave an outer one with a half-filled inner type.

    Loops and branches rebuild values from their types, so a nested constexpr would silently become None there.
    """
    if isinstance(value, tl.tuple):
        value.type = tl.tuple_type([_retyped(item).type for item in value.values], value.type.fields)
    return value
