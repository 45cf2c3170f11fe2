"""Registering the layers and parameters that a module keeps in lists, tuples and dicts.

An assigned collection stays the real thing, so that it can be filled under any name, and is watched. Once
`__init__` has returned, one that holds layers gives way to a ModuleList or the like. The others stay watched,
and are looked at again whenever the module is called or traversed.
"""

import sys
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice, takewhile
from typing import Any

import torch
from torch.nn import Module, Parameter

COLLECTIONS = (list, tuple, dict, deque, set)
MEMBERS = (Module, Parameter)
_SCALARS = (int, float, str)

# The key of our forward pre-hook. PyTorch's own count up from 0.
_HOOK = -1
# A call looks at only this many of a collection's last items, or a growing log of losses would slow every step.
_RECENT = 32


def find(value: Any, kinds: Any, recent: int | None = None) -> Iterator[Any]:
    """The instances of `kinds` in nested collections, with the outer ones first."""
    if isinstance(value, kinds):
        yield value
    if isinstance(value, COLLECTIONS):
        items: Any = value.values() if isinstance(value, dict) else value
        if recent is not None and not isinstance(value, set):
            items = list(islice(reversed(items), recent))
        # Asking about the types first is many times faster for a vocabulary or a list of numbers.
        if any(issubclass(kind, (kinds, COLLECTIONS)) for kind in set(map(type, items))):
            for item in items:
                yield from find(item, kinds, recent)


def holds(value: Any, kinds: Any) -> bool:
    return next(find(value, kinds), None) is not None


@dataclass
class _Watched:
    earlier: set[str]  # the attributes that were assigned before it, and so come first among the children
    seen: set[Any]  # its members at the last look


@dataclass
class _Alias:
    """A list or dict that a container has replaced. Whoever still holds it could add a layer to it in vain."""

    name: str
    collection: Any
    seen: set[Any]

    def references(self) -> int:
        return sys.getrefcount(self.collection)


_UNSHARED = _Alias("", [], set())


class Watch:
    """One module's collections. It holds no reference to the module, so that deleting that frees it at once."""

    def __init__(self) -> None:
        self.watched: dict[str, _Watched] = {}
        self.aliases: list[_Alias] = []

    def copy(self) -> "Watch":
        other = Watch()
        other.watched = {name: replace(watched) for name, watched in self.watched.items()}
        other.aliases = list(self.aliases)
        return other

    def add(self, module: Module, name: str) -> None:
        """Watch what has just been assigned. If it replaces a child or a collection, it keeps that one's place."""
        children = vars(module).get("_modules", {})  # a dataclass assigns its fields before Module.__init__ runs
        if name in self.watched:
            earlier = self.watched[name].earlier
        else:
            earlier = {*takewhile(name.__ne__, children), *self.watched}
        children.pop(name, None)
        self.aliases = [alias for alias in self.aliases if alias.name != name]
        self.watched[name] = _Watched(earlier, set())
        self._set_hook(module)

    def remove(self, module: Module, name: str) -> None:
        self.aliases = [alias for alias in self.aliases if alias.name != name]
        if self.watched.pop(name, None) is not None:
            vars(module).get("_modules", {}).pop(name, None)
        self._set_hook(module)

    def register(self, module: Any) -> None:
        """Make a child of every watched collection that has a member which the module would otherwise lack."""
        self._check_aliases(module, None)
        state, kinds = vars(module), module._collects
        filled = {name: members for name in self.watched if (members := set(find(state.get(name), kinds)))}
        if not filled and module._modules.keys().isdisjoint(self.watched):
            return
        from tilewise.nn.stand_ins import stand_in  # they are modules with a watch themselves

        # A new dict, since the caller may be iterating over the old one.
        children = {name: child for name, child in module._modules.items() if name not in self.watched}
        containers = {id(child): child for child in children.values()}
        for name, members in filled.items():
            value, watched = state[name], self.watched[name]
            watched.seen = members
            if id(value) not in containers:
                if module._has_already(members, children.values()) or _leads_back(members, module):
                    continue
                children[name] = containers[id(value)] = stand_in(value, kinds, f"{type(module).__name__}.{name}")
                for later in [key for key in children if key not in watched.earlier and key != name]:
                    children[later] = children.pop(later)
            if not is_being_built(module):
                replaced = [part for part in find(value, (list, dict, deque)) if holds(part, kinds)]
                self.aliases += [_Alias(name, part, members) for part in replaced]
                if name in children:
                    del self.watched[name], state[name]
                else:  # a second name for one list stays watched, in case the first is deleted
                    state[name] = containers[id(value)]
        if list(children.items()) != list(module._modules.items()):
            state["_modules"] = children
        self._set_hook(module)

    def before_call(self, module: Any) -> None:
        self._check_aliases(module, _RECENT)
        state = vars(module)
        for name, watched in self.watched.items():
            if not watched.seen.issuperset(find(state.get(name), module._collects, _RECENT)):
                return self.register(module)

    def _check_aliases(self, module: Module, recent: int | None) -> None:
        if not self.aliases:
            return
        # Forgetting a list that nobody else holds releases the lists inside it, which come later.
        waiting, self.aliases = deque(self.aliases), []
        while waiting:
            if (alias := waiting.popleft()).references() > _UNSHARED.references():
                self.aliases.append(alias)
        self._set_hook(module)
        for alias in self.aliases:
            added = set(find(alias.collection, MEMBERS, recent)) - alias.seen
            if added and not added <= within(module._modules.values()):
                raise RuntimeError(
                    f"a layer or parameter was added to the {type(alias.collection).__name__} that was assigned to "
                    f"{type(module).__name__}.{alias.name}, after a ModuleList or ModuleDict had taken its place, so "
                    f"it would never be trained. Add it to model.{alias.name} itself, or assign a copy"
                )

    def _set_hook(self, module: Module) -> None:
        """Only a module with something to look for pays for a look at each call."""
        hooks = vars(module).get("_forward_pre_hooks", {})
        if self.aliases or not all(_holds_scalars(vars(module).get(name)) for name in self.watched):
            hooks[_HOOK] = _before_call
        else:
            hooks.pop(_HOOK, None)


def needs_watching(value: Any) -> bool:
    """False for what can never hold a layer, such as a tuple of sizes."""
    return any(map(needs_watching, value)) if isinstance(value, tuple) else isinstance(value, (COLLECTIONS, MEMBERS))


def is_being_built(module: Any) -> bool:
    return "_being_built" in vars(module)


def _before_call(module: Any, _: Any) -> None:
    # A shallow copy shares its original's hooks, so a module may get this one without having a watch.
    if not torch.compiler.is_compiling() and (watch := vars(module).get("_watch")) is not None:
        watch.before_call(module)


def _holds_scalars(value: Any) -> bool:
    items = value.values() if isinstance(value, dict) else value
    return bool(value) and all(isinstance(item, _SCALARS) for item in islice(items, _RECENT))


def within(modules: Iterable[Module | None]) -> set[Any]:
    """The modules, their descendants and all their parameters, found without registering anything."""
    found: set[Any] = set()
    waiting = list(modules)
    while waiting:
        if (module := waiting.pop()) is not None and module not in found:
            found.update([module, *module._parameters.values()])
            waiting += module._modules.values()
    return found


def _leads_back(members: set[Any], module: Module) -> bool:
    """`self.owner = [owner]` is the usual way to refer to a parent, and registering that would make a cycle."""
    modules = [member for member in members if isinstance(member, Module)]
    return any(map(is_being_built, modules)) or module in within(modules)
