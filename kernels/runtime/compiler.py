"""Repairs to Triton's compiler, for kernel arguments that are nested tuples, dtypes and functions."""

import dataclasses

import triton
import triton.language as tl
from triton.backends import backends
from triton.compiler.code_generator import ASTFunction
from triton.runtime import jit

# What a launch may name beside its kernel's arguments.
OPTIONS = frozenset(
    field.name
    for backend in backends.values()
    for name, value in backend.compiler.parse_options.__globals__.items()
    if name.endswith("Options") and dataclasses.is_dataclass(value)
    for field in dataclasses.fields(value)
)


def repair() -> None:
    _describe_any_constant()
    if triton.__version__.startswith(("3.6.", "3.7.")):
        _retype_tuples()


def _describe_any_constant() -> None:
    """Triton shows its compile hooks the constexprs as JSON, and raises for those that JSON cannot hold."""
    serialize = jit.serialize_specialization_data

    def serialize_anything(name: str, signature: object, constants: dict[object, object], *rest: object) -> str:
        try:
            return serialize(name, signature, constants, *rest)
        except TypeError:
            return serialize(name, signature, {key: repr(value) for key, value in constants.items()}, *rest)

    jit.serialize_specialization_data = serialize_anything


def _retype_tuples() -> None:
    """3.6 fills a function's tuples leaf by leaf, and can leave an outer one with a half-filled inner type.

    Loops and branches rebuild values from their types, so a nested constexpr would silently become None there.
    """
    deserialize = ASTFunction.deserialize
    ASTFunction.deserialize = lambda self, function: _retyped(deserialize(self, function))


def _retyped(value: tl.tensor | tl.tuple) -> tl.tensor | tl.tuple:
    if isinstance(value, tl.tuple):
        value.type = tl.tuple_type([_retyped(item).type for item in value.values], value.type.fields)
    return value
