"""An Op's settings as arguments of its `torch.library` operator."""

import dataclasses
import types
import typing
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import torch

from tilewise.kernels.activation import Activation, required
from tilewise.kernels.runtime import internals

_SCHEMAS: dict[object, str] = {
    bool: "bool",
    int: "SymInt",
    float: "float",
    str: "str",
    torch.dtype: "ScalarType",
    tuple[int, ...]: "SymInt[]",
    tuple[float, ...]: "float[]",
}
_ACTIVATIONS = tuple[Activation | None, ...]


class Setting(NamedTuple):
    name: str
    schema: str | None  # None for activations, which travel as their names and their parameters' values
    is_tuple: bool

    def declaration(self) -> str:
        if self.schema is None:
            return f"str {self.name}, float[] {self.name}_values"
        return f"{self.schema} {self.name}"

    def encode(self, value: Any) -> list[object]:
        if isinstance(value, str):
            return [escaped(value)]
        if self.schema is not None:
            return [list(value) if self.is_tuple and value is not None else value]
        labels, values = [], []
        for activation in value if self.is_tuple else [value]:
            if activation is None:
                labels.append("")
                continue
            # What it saves shapes the results, so the label also holds that, and with it the key of Inductor's cache.
            tensors = "".join(["t" if x is None else "-" for x in activation.values])
            labels.append(f"{activation.saves}:{tensors}:{escaped(activation.name)}")
            values += [0.0 if x is None else x for x in activation.values]
        return [",".join(labels), values]

    def decode(self, flat: Iterator[Any]) -> object:
        value = next(flat)
        if self.schema is not None:
            return unescaped(value) if isinstance(value, str) else value
        values = iter(next(flat))
        activations = tuple(_activation(label, values) if label else None for label in value.split(","))
        return activations if self.is_tuple else activations[0]


@internals.assume_constant_result
def escaped(text: str) -> str:
    """Inductor pastes an operator's strings into the code and the comments that it writes, as they are."""
    return quote(text, errors="surrogatepass")


def unescaped(text: str) -> str:
    return unquote(text, errors="surrogatepass")


def settings_of(cls: Any) -> tuple[Setting, ...]:
    hints = typing.get_type_hints(cls)
    return tuple(_setting(cls.__name__, field.name, hints[field.name]) for field in dataclasses.fields(cls))


def _setting(owner: str, name: str, hint: Any) -> Setting:
    is_union = typing.get_origin(hint) in (types.UnionType, typing.Union)
    kinds = [kind for kind in typing.get_args(hint) if kind is not type(None)] if is_union else [hint]
    kind = kinds[0] if len(kinds) == 1 else None
    if kind == _ACTIVATIONS or (isinstance(kind, type) and issubclass(kind, Activation)):
        return Setting(name, None, kind == _ACTIVATIONS)
    if kind not in _SCHEMAS:
        raise TypeError(
            f"{owner}.{name} is annotated {getattr(hint, '__name__', hint)}, which a compiled graph cannot hold. A "
            "setting is a bool, int, float, str, torch.dtype, tuple[int, ...], tuple[float, ...] or Activation, or one "
            "of those | None. Make a tensor an input of reference()"
        )
    return Setting(name, f"{_SCHEMAS[kind]}?", _SCHEMAS[kind].endswith("[]"))


def _activation(label: str, values: Iterator[float]) -> Activation:
    _saves, tensors, name = map(unescaped, label.split(":"))
    rows = zip(required(name).parameters, tensors, values, strict=False)
    return Activation.named(name, {key: None if kind == "t" else value for key, kind, value in rows})
