"""What a trace has read of a block, and reading it again: the trace holds for any block that gives the same."""

import builtins
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch

from tilewise.kernels.runtime.source import Code, Source
from tilewise.nn.containers import Function
from tilewise.nn.fusion import is_watched
from tilewise.nn.module import has_stock_forward
from tilewise.nn.replay import is_known

Fetch = Callable[[Any, Any], object]
Reread = Callable[[torch.nn.Module, object], list[Any] | None]

MISSING = object()
_PLAIN = (type(None), type(...), bool, int, float, str, torch.dtype, torch.memory_format)


@dataclass(frozen=True, slots=True)
class Reading:
    """`fetch(found[owner], key)` gave a `kind`. `found` holds the block, its forward, then each reading's result."""

    fetch: Fetch
    owner: int
    key: object
    kind: type
    exact: bool  # whether the value matters too. That of a child or a function does not, if it is only called
    value: object

    @property
    def is_child(self) -> bool:
        return self.fetch is child

    @property
    def is_structure(self) -> bool:
        """Whether the classes, hooks and children of the layers settle it."""
        return self.fetch in (child, child_names, truth, is_quiet, is_idle, is_called_plainly)


def rereader(readings: Sequence[Reading]) -> Reread:
    """A function of a block and its forward: `found` for them as they are now, or None if a reading differs."""
    source, lines = Source(), []
    for i, reading in enumerate(readings, start=2):
        owner, key, missing = f"f{reading.owner}", source.expression(reading.key), source.constant(MISSING)
        if reading.is_child:
            lines.append(f"f{i} = {owner}._modules.get({key}, {missing})")
        else:
            lines.append(f"f{i} = {source.call(reading.fetch, Code(owner), reading.key)}")
        differs = f" or f{i} != {source.constant(reading.value)}" if reading.exact else ""
        lines.append(f"if type(f{i}) is not {source.constant(reading.kind)}{differs}: return None")
    found = ", ".join(f"f{i}" for i in range(len(readings) + 2))
    return source.define("reread", "f0, f1", [*lines, f"return [{found}]"])


def is_plain(value: object) -> bool:
    """Whether it cannot change, and compares by value."""
    if type(value) is slice:
        return is_plain((value.start, value.stop, value.step))
    return all(map(is_plain, value)) if type(value) in (tuple, torch.Size) else type(value) in _PLAIN  # type: ignore[call-overload]


# The ways to fetch.


def child(module: torch.nn.Module, name: str) -> object:
    return module._modules.get(name, MISSING)


def attribute(owner: object, name: str) -> object:
    return getattr(owner, name, MISSING)


def method_of(block: torch.nn.Module, name: str) -> object:
    method = getattr(block, name)
    return method.__func__ if method.__self__ is block else MISSING


def global_name(function: FunctionType, name: str) -> object:
    names = function.__globals__
    return names[name] if name in names else getattr(builtins, name, MISSING)


def cell(function: FunctionType, index: int) -> object:
    return (function.__closure__ or ())[index].cell_contents


def definition(function: FunctionType, _: None) -> object:
    return function.__code__, function.__defaults__, function.__kwdefaults__


def child_names(module: torch.nn.Module, _: None) -> object:
    return tuple(module._modules)


def truth(module: torch.nn.Module, _: None) -> object:
    return bool(module)


def original_forward(block: Any, _: None) -> object:
    return block._traced_flows.original.forward


def is_quiet(layer: Any, _: None) -> bool:
    """Whether calling it runs no hook and no unknown code, either of which might store something."""
    ahead = [layer]
    while ahead:
        layer = ahead.pop()
        cls = type(layer)
        is_stock = has_stock_forward(layer) or cls.__module__.startswith("torch.nn.modules.")
        if not is_stock or cls is Function or is_watched(layer):
            return False
        if layer._modules:
            if hasattr(cls, "_calls_unknown_code") and cls._calls_unknown_code():  # it was converted
                return False
            ahead += [inner for inner in layer._modules.values() if inner is not None]
    return True


def stores_nothing(function: object, _: None) -> bool:
    return not isinstance(function, torch.nn.Module) and is_known(function)


def is_idle(layer: torch.nn.Module, _: None) -> object:
    return not layer._modules and not is_watched(layer)


def is_called_plainly(layer: torch.nn.Module, _: None) -> object:
    return has_stock_forward(layer) and not is_watched(layer)
