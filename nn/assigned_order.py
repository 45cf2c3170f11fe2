"""`@nn.sequential`: a forward that runs a module's attributes in the order of their assignment."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from tilewise.nn.activation import Activate
from tilewise.nn.containers import Function, Residual, activation_behind, as_layer
from tilewise.nn.graph.stock import Container
from tilewise.nn.registration import COLLECTIONS, find, insert

T = TypeVar("T", bound=type)

_STORES = (torch.nn.ModuleList, torch.nn.ModuleDict, torch.nn.ParameterList, torch.nn.ParameterDict)
_BY_NAME = (dict, torch.nn.ModuleDict, torch.nn.ParameterDict)


class _Source(NamedTuple):
    """What a list held when it was seen to run only in a `Sequential`."""

    steps: list[object]
    sequential: torch.nn.Module


class _InAssignedOrder(Container):
    # Kept, since a tool such as LoRA replaces layers in the Sequential and not in the list.
    _sources: Mapping[str, _Source] = {}

    def _in_order(self) -> Sequence[object]:
        attributes: dict[str, object] = dict(self._modules)
        for name, watched in self._watched.items():
            attributes = insert(attributes, name, getattr(self, name), watched.earlier)
        skipped = [name for name in self._watched if self._made_into(name) is not None]
        return list(_steps([value for name, value in attributes.items() if name not in skipped]))

    def __setattr__(self, name: str, value: Any) -> None:
        # Libraries such as accelerate replace methods of a finished model, and keep its forward under another name.
        is_patch = name == "forward" or (not self._being_built and hasattr(type(self), name))
        if _is_step(value) and not is_patch and value != self.forward:
            value = as_layer(value)
        super().__setattr__(name, value)
        if name in self._sources:
            vars(self)["_sources"] = {other: source for other, source in self._sources.items() if other != name}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_sources" not in state:  # version 0.1.0 ran no list whose layers a Sequential held
            lists = {name: set(find(state[name], torch.nn.Module)) for name in self._watched}
            vars(self)["_sources"] = {
                name: _Source(_identities(state[name]), child)
                for name, layers in lists.items()
                for child in self._sequentials().values()
                if layers and layers <= set(child._modules.values())
            }

    def _register_watched(self) -> None:
        found = {} if self._being_built else {name: self._made_into(name) for name in self._watched}
        vars(self)["_sources"] = {name: source for name, source in found.items() if source is not None}
        super()._register_watched()

    def _sequentials(self) -> dict[str, torch.nn.Module]:
        children = vars(self).get("_modules", {}).items()
        return {name: child for name, child in children if isinstance(child, (torch.nn.Sequential, Residual))}

    def _made_into(self, name: str) -> _Source | None:
        """The later Sequential that holds just what this list does. Where that is nearly so, it raises."""
        steps = _identities(getattr(self, name))
        if not steps:
            return None
        known = self._sources.get(name)
        if known is not None and known.steps == steps and self._holds(known.sequential):
            return known
        doubt = None if known is None else "a Sequential, and one of the two has changed since"
        for other, child in self._sequentials().items():
            held, is_later = _identities(list(child._modules.values())), other not in self._watched[name].earlier
            if held == steps and is_later:
                return _Source(steps, child)
            if held == steps or _is_part(steps, held) or (is_later and _is_part(held, steps)):
                doubt = f".{other}"
        if doubt is not None:
            raise TypeError(
                f"{type(self).__name__}.{name} shares its layers with {doubt}. To run them only there, keep the list "
                "in a local variable, or delete the attribute. To run the list too, make it a Sequential"
            )
        return None

    def _holds(self, module: torch.nn.Module) -> bool:
        """As a child, or inside a wrapper such as activation checkpointing's."""
        children = [child for child in self._modules.values() if child is not None]
        return module in children or any(module in child.modules() for child in children)

    def _has_already(self, members: set[object], children: Iterable[torch.nn.Module | None]) -> bool:
        """A list that runs a layer again has keys of its own, as a `Sequential` would, unless one holds it all."""
        if not any(isinstance(member, torch.nn.Module) for member in members):
            return super()._has_already(members, children)
        lists = [getattr(self, name) for name in self._sources]
        lists += [list(child._modules.values()) for child in self._sequentials().values()]
        return any(members.issubset(find(layers, torch.nn.Module)) for layers in lists)


def _is_part(steps: list[object], whole: list[object]) -> bool:
    """Functions alone do not count, as many a model applies one in several places."""
    return any(isinstance(step, torch.nn.Module) for step in steps) and all(step in whole for step in steps)


def _is_step(value: object) -> bool:
    return callable(value) and not isinstance(value, type)


def _has_forward(module: torch.nn.Module) -> bool:
    return type(module).forward is not torch.nn.Module.forward


def _steps(value: object) -> Iterator[object]:
    """The layers and functions in nested collections."""
    if isinstance(value, COLLECTIONS) or (isinstance(value, _STORES) and not _has_forward(value)):
        for item in value.values() if isinstance(value, _BY_NAME) else value:
            yield from _steps(item)
    elif _is_step(value):
        yield value


def _identities(value: object) -> list[object]:
    """The steps, such that a function equals the layer that `as_layer` makes of it."""
    return [_identity(step) for step in _steps(value)]


def _identity(step: object) -> object:
    if type(step) is Function:
        return step.function
    return step.activation if type(step) is Activate else activation_behind(step) or step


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
    cls.forward = Container.forward
    super(cls, cls).__init_subclass__()  # type: ignore[arg-type]
    return cls
