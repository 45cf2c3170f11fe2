"""Containers: ModuleList and ModuleDict store layers, and the others run them in order."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self, TypeVar

import torch

from tilewise.kernels.activation import Activation, registered
from tilewise.kernels.runtime.hooks import has_global_hooks
from tilewise.nn import functional as F
from tilewise.nn.activated import Activated
from tilewise.nn.activation import Activate, ActivationLayer
from tilewise.nn.fusion import FORK, JOIN, Chain, FusesActivation, is_watched
from tilewise.nn.module import Module, has_stock_forward
from tilewise.nn.registration import COLLECTIONS, find, insert

T = TypeVar("T", bound=type)
Layer = Callable[..., object]  # a module or a plain function

_STORES = (torch.nn.ModuleList, torch.nn.ModuleDict, torch.nn.ParameterList, torch.nn.ParameterDict)
_BY_NAME = (dict, torch.nn.ModuleDict, torch.nn.ParameterDict)
# These neither write to their input nor return it.
_SPARING = (
    *(torch.nn.Linear, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d),
    *(torch.nn.BatchNorm1d, torch.nn.BatchNorm2d, torch.nn.BatchNorm3d),
    *(torch.nn.GroupNorm, torch.nn.LayerNorm, torch.nn.RMSNorm),
)


class ModuleList(Module, torch.nn.ModuleList):
    """Stores layers by position."""


class ModuleDict(Module, torch.nn.ModuleDict):
    """Stores layers by name."""


class Function(Module):
    """A plain function as a layer."""

    def __init__(self, function: Layer) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: object, **kwargs: object) -> object:
        return self.function(*args, **kwargs)

    def extra_repr(self) -> str:
        return getattr(self.function, "__name__", None) or repr(self.function)


def as_layer(item: object) -> torch.nn.Module:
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
    name = getattr(item, "__name__", "")
    if name in registered() and item is getattr(F, name, None):
        return Activate(name)  # so that F.gelu fuses as GELU() does
    return Function(item)


class Sequential(Chain, torch.nn.Sequential):
    """Runs layers and plain functions in order, given as arguments or in an OrderedDict, and fuses neighbours."""

    def data_flow(self) -> Iterable[object]:
        return self._modules.values()

    def add_module(self, name: str, module: Layer | None) -> None:
        super().add_module(name, None if module is None else as_layer(module))

    def insert(self, index: int, module: Layer) -> Self:
        return super().insert(index, as_layer(module))

    def extend(self, sequential: "Iterable[Layer] | Residual") -> Self:
        """Append each of the layers, or a `Residual` as a whole."""
        return super().extend([sequential] if isinstance(sequential, Residual) else map(as_layer, list(sequential)))

    def __setitem__(self, index: int, module: Layer) -> None:
        super().__setitem__(index, as_layer(module))

    def __add__(self, other: "torch.nn.Sequential | Residual") -> "Sequential":
        return Sequential(*self).__iadd__(other)

    def __radd__(self, other: "torch.nn.Sequential | Residual") -> "Sequential":
        return Sequential() + other + self

    def __iadd__(self, other: "torch.nn.Sequential | Residual") -> Self:
        return self.extend(other) if isinstance(other, Residual) else super().__iadd__(other)

    def __mul__(self, times: int) -> "Sequential":
        return Sequential(*super().__mul__(times))


class Residual(Chain):
    """Runs layers as a `Sequential` does, and adds the input to the output.

    It has no length and cannot be iterated over, since whatever took it apart would lose the sum. An index gives
    one of its layers, and a slice a `Sequential`.
    """

    __iter__ = None

    def __init__(self, *layers: Layer | OrderedDict[str, Layer]) -> None:
        super().__init__()
        self._modules.update(Sequential(*layers)._modules)  # type: ignore[arg-type]

    def data_flow(self) -> Iterable[object]:
        copy = () if _spares_input(self._modules.values()) and not has_global_hooks() else (torch.clone,)
        return FORK, *copy, *self._modules.values(), JOIN

    def __getitem__(self, index: int | slice) -> torch.nn.Module:
        return Sequential(OrderedDict(self._modules))[index]  # type: ignore[arg-type]

    def __setitem__(self, index: int, layer: Layer) -> None:
        self.add_module(list(self._modules)[index], as_layer(layer))


def _spares_input(layers: Iterable[torch.nn.Module | None]) -> bool:
    """Whether the first layer is known to leave its input as it is, and to hand on another tensor."""
    first = next(iter(layers), None)
    if first is None or is_watched(first):
        return False
    if type(first) in (Sequential, torch.nn.Sequential, Activated):
        return _spares_input(first._modules.values())
    if not has_stock_forward(first):
        return type(first) in _SPARING
    return isinstance(first, (FusesActivation, Residual)) or (isinstance(first, ActivationLayer) and not first.inplace)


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


def _steps(value: object) -> Iterator[object]:
    """The layers and functions in nested collections."""
    if isinstance(value, COLLECTIONS) or (
        isinstance(value, _STORES) and type(value).forward is torch.nn.Module.forward
    ):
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
