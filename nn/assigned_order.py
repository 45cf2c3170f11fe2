"""`@nn.sequential`: a forward that runs a module's attributes in the order of their assignment."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch

from tilewise.nn.activation import Activate
from tilewise.nn.containers import Function, Residual, as_layer
from tilewise.nn.fusion import Chain
from tilewise.nn.registration import COLLECTIONS, find, insert

T = TypeVar("T", bound=type)

_STORES = (torch.nn.ModuleList, torch.nn.ModuleDict, torch.nn.ParameterList, torch.nn.ParameterDict)
_BY_NAME = (dict, torch.nn.ModuleDict, torch.nn.ParameterDict)


class _InAssignedOrder(Chain):
    _made_into_sequential: frozenset[str] = frozenset()  # the lists that run only there

    def data_flow(self) -> Iterable[object]:
        attributes: dict[str, object] = dict(self._modules)
        for name, watched in self._watched.items():
            attributes = insert(attributes, name, getattr(self, name), watched.earlier)
        return list(_steps([value for name, value in attributes.items() if name not in self._made_into_sequential]))

    def __setattr__(self, name: str, value: Any) -> None:
        # Libraries such as accelerate replace methods of a finished model, and keep its forward under another name.
        is_patch = name == "forward" or (not self._being_built and hasattr(type(self), name))
        if _is_step(value) and not is_patch and value != self.forward:
            value = as_layer(value)
        super().__setattr__(name, value)
        vars(self)["_made_into_sequential"] = self._made_into_sequential - {name}
        if isinstance(value, (torch.nn.Sequential, Residual)):
            self._note_lists_in(name)
        elif name in self._watched and (steps := _identities(value)):
            for other, child in self._sequentials().items():
                if steps == _identities(list(child._modules.values())):
                    raise self._doubt(name, other)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_made_into_sequential" not in state:  # version 0.1.0
            lists = {name: set(find(state[name], torch.nn.Module)) for name in self._watched}
            skipped = [name for name, layers in lists.items() if layers and self._is_in_a_sequential(layers)]
            vars(self)["_made_into_sequential"] = frozenset(skipped)

    def _sequentials(self) -> dict[str, torch.nn.Module]:
        children = vars(self).get("_modules", {}).items()
        return {name: child for name, child in children if isinstance(child, (torch.nn.Sequential, Residual))}

    def _note_lists_in(self, sequential: str) -> None:
        held = _identities(list(self._sequentials()[sequential]._modules.values()))
        for name in self._watched.keys() - self._made_into_sequential:
            steps = _identities(vars(self)[name])
            if steps and steps == held:
                vars(self)["_made_into_sequential"] = self._made_into_sequential | {name}
            elif any(isinstance(step, torch.nn.Module) for step in steps) and all(step in held for step in steps):
                raise self._doubt(name, sequential)

    def _doubt(self, name: str, sequential: str) -> TypeError:
        return TypeError(
            f"all that is in {type(self).__name__}.{name} is in .{sequential} too. To run it only there, keep it in a "
            "local variable. To run it twice, make it a Sequential"
        )

    def _has_already(self, members: set[object], children: Iterable[torch.nn.Module | None]) -> bool:
        """A list that runs a layer again has keys of its own, as a `Sequential` would, unless one holds it all."""
        if not any(isinstance(member, torch.nn.Module) for member in members):
            return super()._has_already(members, children)
        return self._is_in_a_sequential(members)

    def _is_in_a_sequential(self, members: Iterable[object]) -> bool:
        return any(set(child._modules.values()).issuperset(members) for child in self._sequentials().values())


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
    layers = map(as_layer, _steps(value))
    return [x.function if type(x) is Function else x.activation if type(x) is Activate else x for x in layers]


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
