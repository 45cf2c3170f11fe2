"""The containers that take the place of a module's lists, tuples and dicts of layers."""

from collections.abc import Iterable
from typing import Any

import torch

from tilewise.nn.module import Module
from tilewise.nn.registration import COLLECTIONS, holds


def stand_in(value: Any, kinds: Any, where: str) -> Any:
    """`value` with its collections of `kinds` as containers. The others stay real, and their container watches them."""
    if not isinstance(value, COLLECTIONS) or not holds(value, kinds):
        return value
    if isinstance(value, set):
        raise TypeError(f"{where} keeps layers in a set, which has no order; use a list or a ModuleList")
    if isinstance(value, dict):
        entries = {key: stand_in(item, kinds, where) for key, item in value.items()}
        if all(isinstance(key, str) and isinstance(item, torch.nn.Module) for key, item in entries.items()):
            return torch.nn.ModuleDict(entries)
        return MixedDict(list(entries.items()))
    items = [stand_in(item, kinds, where) for item in value]
    if all(isinstance(item, torch.nn.Module) for item in items) and not hasattr(value, "_fields"):
        return torch.nn.ModuleList(items)
    return MixedList(items, getattr(value, "_fields", ()))


class MixedList(Module, torch.nn.ParameterList):
    """Parameters, layers and anything else, by position, and by name if they came in a named tuple."""

    def __init__(self, values: Iterable[Any] = (), fields: tuple[str, ...] = ()) -> None:
        super().__init__(values)
        self._fields = fields

    def __setitem__(self, index: int, value: Any) -> None:
        setattr(self, self._get_abs_string_index(index), value)  # ParameterList would start to train a plain tensor

    def __getattr__(self, name: str) -> Any:
        fields = vars(self).get("_fields", ())
        return self[fields.index(name)] if name in fields else super().__getattr__(name)

    def extra_repr(self) -> str:
        return _describe(enumerate(self))


class MixedDict(Module, torch.nn.ParameterDict):
    """Parameters, layers and anything else, under keys of any type."""

    def _key_to_attr(self, key: Any) -> str:
        return str(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        if "." in str(key) or (key not in self._keys and hasattr(self, str(key))):
            raise KeyError(f"{key!r} cannot name an entry beside layers: as in a ModuleDict, it becomes an attribute")
        setattr(self, str(key), value)
        self._keys[key] = None

    def extra_repr(self) -> str:
        return _describe(self.items())


def _describe(entries: Iterable[tuple[Any, Any]]) -> str:
    """A line for each entry but the layers, which print themselves."""
    return "\n".join(
        f"({key}): {type(item).__name__}{list(item.shape) if isinstance(item, torch.Tensor) else ''}"
        for key, item in entries
        if not isinstance(item, torch.nn.Module)
    )
