"""Registering the layers and parameters that a module keeps in lists, tuples and dicts.

An assigned collection stays the real thing, so that it can be filled under any name, and is watched. Once
`__init__` has returned, one that holds layers gives way to a ModuleList or the like. The others stay watched, and
are looked at again whenever the module is walked. Calls are left alone, since a layer needs no registration to run.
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
# PyTorch's own dicts: _modules and the like, and one that DataParallel gives its replicas.
BOOKKEEPING = frozenset({*vars(Module()), "_former_parameters"})

# Pickles of version 0.1.0 name these. `Registers.__setstate__` reads what they held.
Watch = _Watched = _Alias = _before_call = SimpleNamespace


class Watched(NamedTuple):
    earlier: set[str]  # the attributes that were assigned before it, and so come first among the children
    given: Collection[int] = ()  # the ids of the parameters that it held when it was assigned


class Replaced(NamedTuple):
    collection: object  # whoever still holds it could add a layer to it in vain
    members: set[object]


def _registering_first(name: str) -> Any:
    """PyTorch's method of this name, after a look at the module's collections."""

    @wraps(getattr(Module, name))
    def method(self: "Registers", *args: object, **kwargs: object) -> object:
        if (self._watched or self._replaced) and not torch.compiler.is_compiling():
            self._check_replaced()
            self._register_watched()
        return getattr(super(Registers, self), name)(*args, **kwargs)

    return method


def _registering_afterwards(init: Callable[..., None]) -> Callable[..., None]:
    @wraps(init)
    def __init__(self: "Registers", *args: object, **kwargs: object) -> None:
        if torch.compiler.is_compiling() or self._being_built:  # only the outermost __init__ finishes
            return init(self, *args, **kwargs)
        vars(self)["_being_built"] = True
        try:
            init(self, *args, **kwargs)
        finally:
            vars(self).pop("_being_built", None)
        self._register_watched()

    return __init__


class Registers(Module):
    """A module that registers the layers and parameters in its collections."""

    # These two are replaced and never changed, so a shallow copy may share them.
    _watched: Mapping[str, Watched] = {}
    _replaced: Mapping[str, Replaced] = {}
    _being_built = False

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        if "__init__" in vars(cls):
            cls.__init__ = _registering_afterwards(cls.__init__)  # type: ignore[method-assign]

    # Everything else that walks a model, such as parameters(), apply(), to() and train(), goes through these.
    named_children = _registering_first("named_children")
    named_modules = _registering_first("named_modules")
    state_dict = _registering_first("state_dict")
    _load_from_state_dict = _registering_first("_load_from_state_dict")
    get_submodule = _registering_first("get_submodule")
    __repr__ = _registering_first("__repr__")

    def __setattr__(self, name: str, value: Any) -> None:
        if torch.compiler.is_compiling() or name in BOOKKEEPING:
            return super().__setattr__(name, value)
        state = vars(self)  # a dataclass assigns its fields before Module.__init__ has filled this
        is_tensor = name in state.get("_parameters", ()) or name in state.get("_buffers", ())
        if is_tensor or not (isinstance(value, COLLECTIONS) and _may_hold_members(value)):
            self._forget(name)
            return super().__setattr__(name, value)
        children = state.get("_modules", {})
        if name in self._watched:
            earlier = self._watched[name].earlier
        else:  # in the place of a child, it keeps that one's turn
            earlier = {*takewhile(name.__ne__, children), *self._watched}
        children.pop(name, None)
        object.__setattr__(self, name, value)
        state["_watched"] = {**self._watched, name: Watched(earlier, set(map(id, find(value, Parameter))))}
        state["_replaced"] = _without(self._replaced, name)

    def __delattr__(self, name: str) -> None:
        self._forget(name)
        super().__delattr__(name)

    def __getstate__(self) -> dict[str, object]:
        return _without(super().__getstate__(), "_being_built", "_replaced")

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

    def _forget(self, name: str) -> None:
        if name in self._watched:
            vars(self)["_watched"] = _without(self._watched, name)
            vars(self).get("_modules", {}).pop(name, None)
        if name in self._replaced:
            vars(self)["_replaced"] = _without(self._replaced, name)

    def _has_already(self, members: set[object], children: Iterable[Module | None]) -> bool:
        """Whether registering a collection of these would only add duplicate keys."""
        return members <= {*self._parameters.values(), *_within(children)}

    def _register_watched(self) -> None:
        """Make a child of every watched collection that has a member which the module would otherwise lack."""
        if not self._watched:
            return
        state = vars(self)
        # A new dict, since the caller may be iterating over the old one.
        children = _without(state.get("_modules", {}), *self._watched)
        containers: dict[int, Module] = {}  # by the id of the collection
        for name, watched in self._watched.items():
            value = state.get(name)
            members: set[object] = set(find(value, MEMBERS))
            if members and not self._has_already(members, children.values()) and not self._is_led_back_to(members):
                containers[id(value)] = _stand_in(value, watched.given, f"{type(self).__name__}.{name}")
                children = insert(children, name, containers[id(value)], watched.earlier)
        if list(children.items()) != list(state.get("_modules", {}).items()):
            state["_modules"] = children
        if self._being_built:
            return
        for name in self._watched:
            value = state.get(name)
            if name in children:
                state["_replaced"] = {**self._replaced, name: Replaced(value, set(find(value, MEMBERS)))}
                state["_watched"] = _without(self._watched, name)
                del state[name]
            elif id(value) in containers:  # a second name for one list stays watched, in case the first is deleted
                state[name] = containers[id(value)]

    def _check_replaced(self) -> None:
        for name, (collection, members) in self._replaced.items():
            container = self._modules.get(name)
            added = set(find(collection, MEMBERS)) - members
            if added and container is not None:
                list(container.modules())  # registers the real lists that the two still share
            if added and not added <= _within([self]):
                raise RuntimeError(
                    f"a layer or parameter was added to the {type(collection).__name__} that was assigned to "
                    f"{type(self).__name__}.{name}, after a ModuleList or ModuleDict had taken its place, so "
                    f"it would never be trained. Add it to model.{name} itself, or assign a copy"
                )
            members.update(added)
            if not members <= _within([container]):  # it would keep a removed layer's memory
                vars(self)["_replaced"] = _without(self._replaced, name)

    def _is_led_back_to(self, members: set[object]) -> bool:
        """`self.owner = [owner]` is the usual way to refer to a parent, and registering that would make a cycle."""
        modules = [member for member in members if isinstance(member, Module)]
        return any("_being_built" in vars(module) for module in modules) or self in _within(modules)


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


def insert(entries: Mapping[str, T], name: str, value: T, earlier: set[str]) -> dict[str, T]:
    """The entries with one more, which follows those named in `earlier`."""
    before = {key: entry for key, entry in entries.items() if key in earlier}
    return {**before, name: value, **entries}


def _without(entries: Mapping[str, T], *names: str) -> dict[str, T]:
    return {key: entry for key, entry in entries.items() if key not in names}


def _may_hold_members(value: object) -> bool:
    """False for a tuple of sizes and the like. A function counts, as `@sequential` runs it."""
    if isinstance(value, tuple):
        return any(map(_may_hold_members, value))
    return isinstance(value, (COLLECTIONS, Parameter)) or callable(value)


def _within(modules: Iterable[Module | None]) -> set[object]:
    """The modules, their descendants and all their parameters, found without registering anything."""
    found: set[object] = set()
    waiting = list(modules)
    while waiting:
        if (module := waiting.pop()) is not None and module not in found:
            found.update([module, *module._parameters.values()])
            waiting += module._modules.values()
    return found


def _stand_in(value: Any, given: Collection[int], where: str) -> Any:
    """`value` with containers for its collections of members. The others stay real, watched by their container."""
    if not isinstance(value, COLLECTIONS) or next(find(value, MEMBERS), None) is None:
        return value
    if isinstance(value, set):
        raise TypeError(f"{where} keeps layers in a set, which has no order; use a list or a ModuleList")
    if isinstance(value, dict):
        entries = {key: _stand_in(item, given, where) for key, item in value.items()}
        if all(isinstance(key, str) and isinstance(item, Module) for key, item in entries.items()):
            return torch.nn.ModuleDict(entries)
        container = MixedDict(list(entries.items()))
        if not isinstance(value, OrderedDict):  # a ParameterDict sorts the dict that it is made from
            parameters = container._parameters
            first = {key: parameters[key] for key in sorted(parameters) if id(parameters[key]) in given}
            container._parameters = first | parameters
        return container
    items = [_stand_in(item, given, where) for item in value]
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

    def append(self, module: Module) -> Self:
        if len(self) == self.maxlen:
            del self[0]
        return super().append(module)

    def extend(self, modules: Iterable[Module]) -> Self:
        for module in list(modules):
            self.append(module)
        return self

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
