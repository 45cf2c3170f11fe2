"""Containers: ModuleList and ModuleDict store layers, and the others run them in order."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import BuiltinFunctionType, FunctionType
from typing import Any, Self, TypeVar

import torch

from tilewise.kernels.activation import Activation, registered
from tilewise.nn.activation import Activate
from tilewise.nn.functional import activation as functions
from tilewise.nn.fusion import FORK, JOIN, Chain, Fork
from tilewise.nn.module import Module
from tilewise.nn.registration import MEMBERS

T = TypeVar("T", bound=type)

_FUNCTIONS = (FunctionType, BuiltinFunctionType, partial, Activation)
_MAY_RETURN_INPUT = (torch.nn.Identity, torch.nn.Flatten, torch.nn.Unflatten, torch.nn.modules.dropout._DropoutNd)


class ModuleList(Module, torch.nn.ModuleList):
    """Stores layers by position."""


class ModuleDict(Module, torch.nn.ModuleDict):
    """Stores layers by name."""


class Function(Module):
    """A plain function as a layer."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def extra_repr(self) -> str:
        return getattr(self.function, "__name__", None) or repr(self.function)


def as_layer(item: Any) -> torch.nn.Module:
    if isinstance(item, torch.nn.Module):
        return item
    if isinstance(item, Activation):
        return Activate(item)
    if isinstance(item, type):
        raise TypeError(f"expected a layer, but got the class {item.__name__}; write {item.__name__}(...)")
    if not callable(item):
        hint = "; unpack it with *" if isinstance(item, list | tuple) else ""
        hint = "; use an OrderedDict" if type(item) is dict else hint
        raise TypeError(f"expected a layer or a function, but got {type(item).__name__}{hint}")
    if getattr(item, "__module__", None) == functions.__name__ and item.__name__ in registered():
        return Activate(item.__name__)  # so that F.gelu fuses as GELU() does
    return Function(item)


class Sequential(Chain, torch.nn.Sequential):
    """Runs layers and plain functions in order, given as arguments or in an OrderedDict, and fuses neighbours."""

    def data_flow(self) -> Iterable[Any]:
        return self._modules.values()

    def add_module(self, name: str, module: Any) -> None:
        super().add_module(name, None if module is None else as_layer(module))

    def insert(self, index: int, module: Any) -> Self:
        return super().insert(index, as_layer(module))

    def __setitem__(self, index: int, module: Any) -> None:
        super().__setitem__(index, as_layer(module))

    def __add__(self, other: Any) -> "Sequential":
        if not isinstance(other, torch.nn.Sequential):
            raise ValueError(f"only a Sequential can be added to a Sequential, but got {type(other).__name__}")
        return Sequential(*_parts(self), *_parts(other))

    def __radd__(self, other: Any) -> "Sequential":
        return Sequential(*other, *_parts(self)) if isinstance(other, torch.nn.Sequential) else NotImplemented

    def __iadd__(self, other: Any) -> Self:
        return super().__iadd__(Sequential(other) if isinstance(other, Residual) else other)

    def __mul__(self, times: int) -> "Sequential":
        return Sequential(*torch.nn.Sequential(*_parts(self)) * times)


class Residual(Sequential):
    """A `Sequential` that adds its input to its output. A slice of it is a plain `Sequential`."""

    def data_flow(self) -> Iterable[Any]:
        layers = self._modules.values()
        return (Fork(torch.clone) if _overwrite_input(layers) else FORK, *layers, JOIN)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Sequential(OrderedDict(list(self._modules.items())[index]))
        return super().__getitem__(index)


def _overwrite_input(layers: Iterable[Any]) -> bool:
    """Whether a layer with `inplace=True` gets the input itself, as in a block that starts with its activation."""
    for layer in layers:
        if isinstance(layer, torch.nn.Sequential):
            return _overwrite_input(layer._modules.values())
        if layer.__dict__.get("inplace"):
            return True
        if not isinstance(layer, _MAY_RETURN_INPUT):
            break
    return False


def _parts(layers: torch.nn.Sequential) -> Iterable[torch.nn.Module]:
    return [layers] if isinstance(layers, Residual) else layers


class _InAssignedOrder(Chain):
    _collects = (*MEMBERS, *_FUNCTIONS)

    def _has_already(self, members: set[Any], children: Iterable[Any]) -> bool:
        """A list has its own turn even if its layers have had one, unless it is what a `Sequential` was made from."""
        if layers := {member for member in members if isinstance(member, torch.nn.Module)}:
            return any(isinstance(child, torch.nn.Sequential) and layers <= set(child) for child in children)
        return super()._has_already(members, children)

    def data_flow(self) -> Iterable[Any]:
        return list(_unpacked(self._modules.values()))

    def __setattr__(self, name: str, value: Any) -> None:
        is_step = isinstance(value, _FUNCTIONS) and not hasattr(type(self), name)
        super().__setattr__(name, as_layer(value) if is_step else value)


def _unpacked(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        if isinstance(item, (torch.nn.ModuleList, torch.nn.ParameterList)):
            yield from _unpacked(item)
        elif isinstance(item, (torch.nn.ModuleDict, torch.nn.ParameterDict)):
            yield from _unpacked(item.values())
        elif not isinstance(item, torch.Tensor) and callable(item):
            yield item


def sequential(cls: T) -> T:
    """A class decorator that writes `forward`: the layers and functions in the order of their assignment.

    Those in lists and dicts run in their turn, and neighbours fuse as in `Sequential`.
    """
    if not isinstance(cls, type) or not issubclass(cls, torch.nn.Module):
        raise TypeError(f"@nn.sequential decorates a subclass of nn.Module, but got {cls!r}")
    if "forward" in vars(cls):
        raise TypeError(f"@nn.sequential writes {cls.__name__}.forward, but the class already has one")
    # In place, since a subclass would send `super(Name, self).__init__()` round in a circle.
    if not issubclass(cls, _InAssignedOrder):
        cls.__bases__ = (_InAssignedOrder, *cls.__bases__)
    cls.forward = Chain.forward
    super(cls, cls).__init_subclass__()  # type: ignore[arg-type]
    return cls
