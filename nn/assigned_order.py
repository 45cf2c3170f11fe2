"""`@nn.sequential`: a forward that runs a module's attributes in the order of their assignment.

The steps are the children and the watched collections, which `registration.py` keeps in order. One idiom needs care:

    self.layers = [...]
    self.net = nn.Sequential(*self.layers)

Here the list is the source of `net`, and its layers must run only once. Where a list shares layers with a `Sequential`
in any other way, its author may have meant either, so the decorator raises.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from tilewise.nn.activation import Activate
from tilewise.nn.containers import Function, Residual, activation_behind, as_layer
from tilewise.nn.graph.stock import Container
from tilewise.nn.registration import COLLECTIONS, find, insert, without

T = TypeVar("T", bound=type)

_STORES = (torch.nn.ModuleList, torch.nn.ModuleDict, torch.nn.ParameterList, torch.nn.ParameterDict)
_BY_NAME = (dict, torch.nn.ModuleDict, torch.nn.ParameterDict)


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
    super(cls, cls).__init_subclass__()  # type: ignore[arg-type]  # as if it had been defined with these bases
    return cls


class _Source(NamedTuple):
    """What a list held when it was found to be the source of a `Sequential`."""

    steps: list[object]
    sequential: torch.nn.Module


class _InAssignedOrder(Container):
    # By the list's name. They are remembered, since a tool such as LoRA replaces layers in the Sequential alone.
    _sources: Mapping[str, _Source] = {}

    def _in_order(self) -> Sequence[object]:
        attributes: dict[str, object] = dict(self._modules)
        for name, watched in self._watched.items():
            attributes = insert(attributes, name, getattr(self, name), watched.earlier)
        sources = [name for name in self._watched if self._as_source(name) is not None]
        return list(_steps(without(attributes, *sources)))

    def __setattr__(self, name: str, value: Any) -> None:
        # Libraries such as accelerate replace methods of a finished model, and keep its forward under another name.
        is_patch = name == "forward" or (not self._being_built and hasattr(type(self), name))
        if _is_step(value) and not is_patch and value != self.forward:
            value = as_layer(value)
        super().__setattr__(name, value)
        if name in self._sources:
            vars(self)["_sources"] = without(self._sources, name)

    def _register_watched(self) -> None:
        found = {} if self._being_built else {name: self._as_source(name) for name in self._watched}
        vars(self)["_sources"] = {name: source for name, source in found.items() if source is not None}
        super()._register_watched()

    def _has_already(self, members: set[object]) -> bool:
        """A list that runs a layer again has keys of its own, as a `Sequential` would, unless one holds all of it."""
        if not any(isinstance(member, torch.nn.Module) for member in members):
            return super()._has_already(members)
        lists = [getattr(self, name) for name in self._sources]
        lists += [list(child._modules.values()) for child in self._sequentials().values()]
        return any(members.issubset(find(layers, torch.nn.Module)) for layers in lists)

    def _as_source(self, name: str) -> _Source | None:
        """None if this watched list runs in its own turn. It raises if that is unclear."""
        steps = _comparable_steps(getattr(self, name))
        if not steps:
            return None
        known = self._sources.get(name)
        if known is not None and known.steps == steps and self._holds(known.sequential):
            return known
        shared_with = None if known is None else "a Sequential, and one of the two has changed since"
        for other, child in self._sequentials().items():
            held = _comparable_steps(child._modules)
            is_later = other not in self._watched[name].earlier
            if held == steps and is_later:
                return _Source(steps, child)
            if held == steps or _is_part(steps, held) or (is_later and _is_part(held, steps)):
                shared_with = f".{other}"
        if shared_with is not None:
            raise TypeError(
                f"{type(self).__name__}.{name} shares its layers with {shared_with}. To run them only there, keep the "
                "list in a local variable, or delete the attribute. To run the list too, make it a Sequential"
            )
        return None

    def _sequentials(self) -> dict[str, torch.nn.Module]:
        children = vars(self).get("_modules", {}).items()
        return {name: child for name, child in children if isinstance(child, (torch.nn.Sequential, Residual))}

    def _holds(self, module: torch.nn.Module) -> bool:
        """Whether it is a child, or inside a wrapper such as activation checkpointing's."""
        children = [child for child in self._modules.values() if child is not None]
        return module in children or any(module in child.modules() for child in children)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_sources" not in state:  # in version 0.1.0, any list whose layers a Sequential held was its source
            lists = {name: set(find(state[name], torch.nn.Module)) for name in self._watched}
            vars(self)["_sources"] = {
                name: _Source(_comparable_steps(state[name]), child)
                for name, layers in lists.items()
                for child in self._sequentials().values()
                if layers and layers <= set(child._modules.values())
            }


def _is_step(value: object) -> bool:
    return callable(value) and not isinstance(value, type)


def _steps(value: Any) -> Iterator[object]:
    """The layers and functions in nested collections. A `ModuleList` with a `forward` of its own is one step."""
    only_stores = isinstance(value, _STORES) and type(value).forward is torch.nn.Module.forward
    if only_stores or isinstance(value, COLLECTIONS):
        for item in value.values() if isinstance(value, _BY_NAME) else value:
            yield from _steps(item)
    elif _is_step(value):
        yield value


def _comparable_steps(value: object) -> list[object]:
    """The steps, in a form in which a function equals the layer that `as_layer` makes of it."""
    return [_unwrapped(step) for step in _steps(value)]


def _unwrapped(step: object) -> object:
    if type(step) is Function:
        return step.function
    return step.activation if type(step) is Activate else activation_behind(step) or step


def _is_part(steps: list[object], whole: list[object]) -> bool:
    """Whether `whole` has all the steps. Functions alone do not count, as a model may apply one in several places."""
    return any(isinstance(step, torch.nn.Module) for step in steps) and all(step in whole for step in steps)
