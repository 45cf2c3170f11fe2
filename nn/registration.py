"""Registering the layers and parameters that a module keeps in lists, tuples and dicts.

PyTorch finds children only in `_modules`. A collection gets there in three steps:

1. Watch. An assigned collection stays the real list or dict, so that `__init__` can go on filling it, also through a
   local variable. `__setattr__` only notes its name, and its place among the children.
2. Register. Every walk of the model, such as `parameters()` or `to()`, first looks at the watched collections. One that
   holds layers or parameters, its members, gets a container such as a `ModuleList`, which becomes a child.
3. Replace. Once `__init__` has returned, the container also takes the attribute, and the rest is up to PyTorch.

A call of the module does none of this, since a layer runs whether or not it is registered.
"""

import warnings
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import wraps
from importlib import import_module
from itertools import takewhile
from types import SimpleNamespace
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch.nn import Module, Parameter

T = TypeVar("T")

COLLECTIONS = (list, tuple, dict, deque, set)
MEMBERS = (Module, Parameter)
# PyTorch's own attributes: _modules and the like, and one that DataParallel gives its replicas.
BOOKKEEPING = frozenset({*vars(Module()), "_former_parameters"})

# Pickles of version 0.1.0 name these. `Registers.__setstate__` reads what they held.
Watch = _Watched = _Alias = _before_call = SimpleNamespace


class Watched(NamedTuple):
    earlier: set[str]  # the attributes that were assigned before the collection, and so precede it among the children
    given: Collection[object] = ()  # its dicts' keys for parameters, when it was assigned. Only those are sorted


def _registering_first(name: str) -> Any:
    """PyTorch's method of this name, which walks the model, with registration before it."""

    @wraps(getattr(Module, name))
    def method(self: "Registers", *args: object, **kwargs: object) -> object:
        if (self._watched or self._replaced) and not torch.compiler.is_compiling():
            self._check_replaced()
            self._register_watched()
        return getattr(super(Registers, self), name)(*args, **kwargs)

    return method


def _registering_afterwards(init: Callable[..., None]) -> Callable[..., None]:
    """A subclass's `__init__`, with registration after it, unless it was called by another through `super()`."""

    @wraps(init)
    def __init__(self: "Registers", *args: object, **kwargs: object) -> None:
        if torch.compiler.is_compiling() or self._being_built:
            return init(self, *args, **kwargs)
        vars(self)["_being_built"] = True
        try:
            init(self, *args, **kwargs)
        finally:
            vars(self).pop("_being_built", None)
        self._register_watched()

    return __init__


class Registers(Module):
    """A module that registers the members of its collections."""

    # Both are by attribute name. To add or drop a name, assign a new mapping, since a shallow copy shares them.
    _watched: Mapping[str, Watched] = {}
    _replaced: Mapping[str, tuple[object, set[object]]] = {}  # the original collection, and its known members
    _being_built = False

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        if "__init__" in vars(cls):
            cls.__init__ = _registering_afterwards(cls.__init__)  # type: ignore[method-assign]

    # Every other walk, such as parameters(), apply(), to() and train(), goes through one of these.
    named_children = _registering_first("named_children")
    named_modules = _registering_first("named_modules")
    state_dict = _registering_first("state_dict")
    _load_from_state_dict = _registering_first("_load_from_state_dict")
    get_submodule = _registering_first("get_submodule")
    __repr__ = _registering_first("__repr__")

    def __setattr__(self, name: str, value: Any) -> None:
        if torch.compiler.is_compiling() or name in BOOKKEEPING:
            return super().__setattr__(name, value)
        state = vars(self)  # still empty if a dataclass assigns its fields before Module.__init__
        is_tensor = name in state.get("_parameters", ()) or name in state.get("_buffers", ())
        if is_tensor or not _is_worth_watching(value):
            self._forget(name)
            return super().__setattr__(name, value)
        children = state.get("_modules", {})
        if name in self._watched:
            earlier = self._watched[name].earlier
        else:  # it comes last, or in the place of the child of this name
            earlier = {*takewhile(name.__ne__, children), *self._watched}
        children.pop(name, None)
        object.__setattr__(self, name, value)
        state["_watched"] = {**self._watched, name: Watched(earlier, set(_parameter_keys(value)))}
        state["_replaced"] = without(self._replaced, name)

    def __delattr__(self, name: str) -> None:
        self._forget(name)
        super().__delattr__(name)

    def _forget(self, name: str) -> None:
        if name in self._watched:
            vars(self)["_watched"] = without(self._watched, name)
            vars(self).get("_modules", {}).pop(name, None)
        if name in self._replaced:
            vars(self)["_replaced"] = without(self._replaced, name)

    def _register_watched(self) -> None:
        """Give a container to each watched collection that has a member which the module would otherwise lack.

        This assigns a new `_modules`, since the caller may be iterating over the old one.
        """
        state = vars(self)
        if "_modules" not in state:  # `Module.__init__` has not run
            return
        if any(name in self._modules for name in self._watched):  # from a walk in __init__, so they may be out of date
            state["_modules"] = without(self._modules, *self._watched)
        for name, watched in self._watched.items():
            members: set[object] = set(find(state.get(name), MEMBERS))
            if members and not self._has_already(members) and not self._is_inside(members):
                container = _container_for(state[name], watched.given, f"{type(self).__name__}.{name}")
                state["_modules"] = insert(self._modules, name, container, watched.earlier)
                if not self._being_built:
                    self._replace(name, members)

    def _has_already(self, members: set[object]) -> bool:
        """Whether a container of these would only add duplicate keys, as after `Sequential(*self.layers)`."""
        return members <= {*self._parameters.values(), *_contents(self._modules.values())}

    def _is_inside(self, members: set[object]) -> bool:
        """Whether one of these holds this module, or is building it. Registering `self.owner = [owner]` would loop."""
        modules = [member for member in members if isinstance(member, Module)]
        return any("_being_built" in vars(module) for module in modules) or self in _contents(modules)

    def _replace(self, name: str, members: set[object]) -> None:
        state = vars(self)
        original = state.pop(name)  # so that the attribute is found in `_modules`
        state["_watched"] = without(self._watched, name)
        state["_replaced"] = {**self._replaced, name: (original, members)}
        # A second name for the collection follows. It stays watched, in case the first is deleted.
        state.update({other: self._modules[name] for other in self._watched if state.get(other) is original})

    def _check_replaced(self) -> None:
        """Raise if somebody has kept a replaced collection, and has added a layer to it that the model lacks."""
        for name, (original, members) in self._replaced.items():
            container = self._modules.get(name)
            added = set(find(original, MEMBERS)) - members
            if added and container is not None:
                list(container.modules())  # a walk registers the inner lists that it shares with the original
            if added and not added <= _contents([self]):
                raise RuntimeError(
                    f"a layer or parameter was added to the {type(original).__name__} that was assigned to "
                    f"{type(self).__name__}.{name}, after a ModuleList or ModuleDict had taken its place, so "
                    f"it would never be trained. Add it to model.{name} itself, or assign a copy"
                )
            members.update(added)
            if not members <= _contents([container]):  # the original would keep a removed layer's memory alive
                self._forget(name)

    def __getstate__(self) -> dict[str, object]:
        return without(super().__getstate__(), "_being_built", "_replaced")

    def __setstate__(self, state: dict[str, Any]) -> None:
        if watch := state.pop("_watch", None):  # version 0.1.0
            state["_watched"] = {name: Watched(old.earlier) for name, old in watch.watched.items()}
            state["_forward_pre_hooks"].pop(-1, None)
        if "_tilewise_converted" in state:
            return import_module("tilewise.nn.graph.pickles").restore(self, state)
        super().__setstate__(state)

    def _replicate_for_data_parallel(self) -> Self:
        replica = super()._replicate_for_data_parallel()
        vars(replica).update(_watched={}, _replaced={})  # its real lists hold the original's layers
        return replica


def find(value: object, kinds: type[T] | tuple[type[T], ...]) -> Iterator[T]:
    """The instances of `kinds` in nested collections."""
    if isinstance(value, kinds):
        yield value
    elif isinstance(value, COLLECTIONS):
        items = value.values() if isinstance(value, dict) else value
        # Asking about the types first is many times faster for a vocabulary or a list of numbers.
        if any(issubclass(kind, (kinds, COLLECTIONS)) for kind in set(map(type, items))):
            for item in items:
                yield from find(item, kinds)


def _parameter_keys(value: object) -> Iterator[str]:
    """The keys under which nested dicts hold parameters, as a container names them."""
    if isinstance(value, COLLECTIONS) and next(find(value, Parameter), None) is not None:
        if isinstance(value, dict):
            yield from (str(key) for key, item in value.items() if isinstance(item, Parameter))
        for item in value.values() if isinstance(value, dict) else value:
            yield from _parameter_keys(item)


def insert(entries: Mapping[str, T], name: str, value: T, earlier: set[str]) -> dict[str, T]:
    """The entries with one more, which follows those named in `earlier`."""
    before = {key: entry for key, entry in entries.items() if key in earlier}
    return {**before, name: value, **entries}


def without(entries: Mapping[str, T], *names: str) -> dict[str, T]:
    return {key: entry for key, entry in entries.items() if key not in names}


def _is_worth_watching(value: object) -> bool:
    """Any collection but a tuple of sizes or the like. A function in a tuple counts, since `@sequential` runs it."""
    if isinstance(value, tuple):
        return any(callable(item) or isinstance(item, Parameter) or _is_worth_watching(item) for item in value)
    return isinstance(value, COLLECTIONS)


def _contents(modules: Iterable[Module | None]) -> set[object]:
    """The modules, their descendants and all their parameters, found without registering anything."""
    found: set[object] = set()
    waiting = list(modules)
    while waiting:
        if (module := waiting.pop()) is not None and module not in found:
            found.update([module, *module._parameters.values()])
            waiting += module._modules.values()
    return found


def _container_for(value: Any, given: Collection[object], where: str) -> Any:
    """`value` with a container for each collection that has members. The others stay real, and their holder watches."""
    if not isinstance(value, COLLECTIONS) or next(find(value, MEMBERS), None) is None:
        return value
    if isinstance(value, set):
        raise TypeError(f"{where} keeps layers in a set, which has no order; use a list or a ModuleList")
    if isinstance(value, dict):
        entries = {key: _container_for(item, given, where) for key, item in value.items()}
        if all(isinstance(key, str) and isinstance(item, Module) for key, item in entries.items()):
            return torch.nn.ModuleDict(entries)
        container = MixedDict(list(entries.items()))
        if not isinstance(value, OrderedDict):  # a ParameterDict sorts the dict that it is made from
            parameters = container._parameters
            first = {key: parameters[key] for key in sorted(parameters) if key in given}
            container._parameters = first | parameters
        return container
    items = [_container_for(item, given, where) for item in value]
    only_layers = all(isinstance(item, Module) for item in items)
    if isinstance(value, deque) and value.maxlen is not None:
        if not only_layers:
            raise TypeError(f"{where} is a deque with a maxlen, which can be registered only if it holds layers alone")
        return BoundedList(items, value.maxlen)
    fields = getattr(value, "_fields", ())
    return torch.nn.ModuleList(items) if only_layers and not fields else MixedList(items, fields)


class BoundedList(torch.nn.ModuleList):
    """The last `maxlen` layers that were added, as in a deque."""

    def __init__(self, layers: Iterable[Module] = (), maxlen: int | None = None) -> None:
        self.maxlen = maxlen
        super().__init__(layers)

    def add_module(self, name: str, module: Module | None) -> None:
        super().add_module(name, module)  # `append` and `extend` come here
        if len(self) - 1 == self.maxlen:
            del self[0]

    def extend(self, modules: Iterable[Module]) -> Self:
        return super().extend(list(modules))  # they may be its own

    def insert(self, index: int, module: Module) -> None:
        if len(self) == self.maxlen:
            raise IndexError("deque already at its maximum size")
        super().insert(index, module)


class MixedList(Registers, torch.nn.ParameterList):
    """Parameters, layers and anything else, by position, and by name if they came in a named tuple."""

    def __init__(self, values: Iterable[object] = (), fields: tuple[str, ...] = ()) -> None:
        super().__init__(values)
        self._fields = fields

    def __setitem__(self, index: int, value: object) -> None:
        setattr(self, self._get_abs_string_index(index), value)  # ParameterList would start to train a plain tensor

    def __getattr__(self, name: str) -> Any:
        fields = vars(self).get("_fields", ())
        return self[fields.index(name)] if name in fields else super().__getattr__(name)

    def extra_repr(self) -> str:
        return _describe(enumerate(self))


class MixedDict(Registers, torch.nn.ParameterDict):
    """Parameters, layers and anything else, under keys of any type."""

    def _key_to_attr(self, key: object) -> str:
        return str(key)

    def __setitem__(self, key: str, value: object) -> None:
        if "." in str(key) or (key not in self._keys and hasattr(self, str(key))):
            raise KeyError(f"{key!r} cannot name an entry beside layers: as in a ModuleDict, it becomes an attribute")
        setattr(self, str(key), value)
        self._keys[key] = None

    def _load_from_state_dict(self, state: dict[str, torch.Tensor], prefix: str, metadata: dict, *rest: object) -> None:
        ours = [prefix + name for name in self._parameters if prefix + name in state]
        # Without a version the keys have been through some other format, and their order says nothing.
        if "version" in metadata and ours != [key for key in state if key in ours]:
            warnings.warn(
                f"the checkpoint has the parameters {ours} in another order, as version 0.1.0 did not sort a dict. "
                "They load rightly, but an optimiser's state from that run would pair with the wrong ones. To resume "
                "it, make the model's dict an OrderedDict",
                stacklevel=2,
            )
        super()._load_from_state_dict(state, prefix, metadata, *rest)

    def extra_repr(self) -> str:
        return _describe(self.items())


def _describe(entries: Iterable[tuple[object, object]]) -> str:
    """A line for each entry but the layers, which print themselves."""
    return "\n".join(
        f"({key}): {type(item).__name__}{list(item.shape) if isinstance(item, torch.Tensor) else ''}"
        for key, item in entries
        if not isinstance(item, Module)
    )
