"""Replaying a chain of layers for as long as none of them has changed.

A replay skips the layers' Python, so all of that must be Tilewise's or PyTorch's, and all that it reads is read again
at each call: the classes, attributes, hooks and children. That takes about a microsecond a layer.
"""

import numbers
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import itemgetter
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from tilewise.autograd.tape import Programs
from tilewise.kernels.activation import Activation
from tilewise.kernels.runtime import checkpoints, hooks
from tilewise.kernels.runtime.dispatch import has_kernels
from tilewise.kernels.runtime.source import Source
from tilewise.nn.module import Module, home_of
from tilewise.nn.registration import BOOKKEEPING

R = TypeVar("R")
Tensors = tuple[Tensor | None, ...]

_STATES = 4  # kept for a chain, such as training and evaluation
_CALLS_A_STATE = 64  # beyond those. A setting that changes at every step must not cost a new state each time
_CALLS_A_RETRY = 256  # a state with unknown code does not notice all that may have removed it
_CAPACITY = 256  # states that chains may share
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_PLAIN = (type(None), numbers.Number, str, torch.dtype, torch.device, torch.memory_format)
_PACKAGES = ("tilewise.", "torch.nn.modules.", "torchvision.ops.misc", "builtins")
_CONTAINERS = (torch.nn.Sequential, torch.nn.ModuleList, torch.nn.ModuleDict)
_WAYS_IN = {"__call__", "_call_impl", "__getattr__", "__getattribute__"}


class Replayable(Module):
    """A module that runs no code but its children's and Tilewise's, and reads only its own attributes."""


class Conditional(Replayable):
    """One that runs other code, and says what that reads."""

    def _replay_conditions(self, source: Source, name: str) -> list[str] | None:
        """Code that is true while the module of that name does what this one does, given equal children.

        None if that cannot be told.
        """
        raise NotImplementedError


class Part(NamedTuple):
    """Some layers of a block that also runs unknown code. With the `plan`, they settle what a function does."""

    plan: object
    layers: tuple[torch.nn.Module, ...]


class State(NamedTuple):
    """It holds no layer and no tensor, so equal chains share one, with all that was learnt."""

    read: Callable[[Replayable | Part], Tensors | None]  # the chain's tensors, if it is in this state
    programs: Programs | None  # None if code of the user's would run


@dataclass
class _History:
    states: tuple[State, ...] = ()
    calls: int = 0
    changes: int = 0


_histories: dict[int, _History] = {}  # by the layer's id
_shared: list[tuple[object, State]] = []


class _Local(threading.local):
    is_inside = False  # of a chain that has programs, which will cover the chains in it


_local = _Local()


def can_replay(x: object) -> bool:
    """Whether a chain that is called now, on x, may have programs of its own."""
    return not (torch.compiler.is_dynamo_compiling() or _local.is_inside) and isinstance(x, Tensor) and has_kernels(x)


def replayed(chain: Replayable | Part, inputs: Sequence[object], function: Callable[..., R], *arguments: object) -> R:
    """`function(*arguments)`, which is the chain's forward for these inputs."""
    if not can_replay(inputs[0]):
        return function(*arguments)
    owner = chain.layers[0] if isinstance(chain, Part) else chain
    programs, tensors = (None, ()) if hooks.has_global_hooks() else _look_up(chain, owner)
    if not checkpoints.as_in_forward((owner, "replays"), programs is not None):
        return function(*arguments)
    _local.is_inside = True
    try:
        return function(*arguments) if programs is None else programs.run((*inputs, *tensors), function, *arguments)
    finally:
        _local.is_inside = False


def is_inside() -> bool:
    """Whether a chain that may be replayed is running. It has no hooks, or had none in a checkpoint's forward."""
    return not torch.compiler.is_dynamo_compiling() and _local.is_inside


def as_in_forward(key: Hashable, decision: R) -> R:
    """A replay skips the decisions inside its chain, so those are neither noted nor recalled."""
    return decision if is_inside() else checkpoints.as_in_forward(key, decision)


def has_global_hooks() -> bool:
    return not is_inside() and checkpoints.as_in_forward("global hooks", hooks.has_global_hooks())


def is_known(function: object) -> bool:
    """Whether it is PyTorch's or ours, and so stores nothing."""
    # A wrapper copies `__module__`, and keeps its own globals or class.
    home = home_of(function) if isinstance(function, FunctionType) else type(function).__module__
    homes = [getattr(function, "__module__", None), *([] if isinstance(function, BuiltinFunctionType) else [home])]
    return all(str(name).partition(".")[0] in ("torch", "tilewise") for name in homes)


def _look_up(chain: Replayable | Part, owner: torch.nn.Module) -> tuple[Programs | None, Tensors]:
    if (history := _histories.get(id(owner))) is None:
        history = _histories[id(owner)] = _History()
        weakref.finalize(owner, _histories.pop, id(owner), None)
    history.calls += 1
    if history.calls % _CALLS_A_RETRY == 0:
        history.states = tuple(state for state in history.states if state.programs is not None)
    for state in history.states:
        if (tensors := state.read(chain)) is not None:
            return state.programs, tensors
    if history.changes < _STATES + history.calls // _CALLS_A_STATE:
        state = _Reader(chain).finish()
        history.states, history.changes = (state, *history.states[: _STATES - 1]), history.changes + 1
        if (tensors := state.read(chain)) is not None:
            return state.programs, tensors
    return None, ()


class _Reader:
    """Writes the function that reads a chain's state. Layer i is `m{i}`, and its attributes are `d{i}`.

    It stops at the first layer that runs unknown code, since the rest then makes no difference.
    """

    def __init__(self, chain: Replayable | Part) -> None:
        self.source = Source()
        self.lines: list[str] = []
        self.tensors: list[str] = []
        self.names: dict[int, str] = {}
        self.classes: set[type] = set()
        if isinstance(chain, Part):
            count = len(chain.layers)
            self._require(f"chain.plan is {self.source.constant(chain.plan)} and len(chain.layers) == {count}")
            self.is_known = all(self._visit(chain.layers[i], f"chain.layers[{i}]") for i in range(count))
        else:
            self.is_known = self._visit(chain, "chain", is_root=True)

    def finish(self) -> State:
        lines = [*self.lines, f"return ({''.join(f'{tensor}, ' for tensor in self.tensors if self.is_known)})"]
        key = lines, self.is_known, list(self.source.constants.values())
        state = next((state for known, state in _shared if known == key), None)
        if state is None:
            # An attribute is gone, or has become a tensor, which has no truth value.
            lines = ["try:", *[f"    {line}" for line in lines], "except Exception: return None"]
            state = State(self.source.define("read", "chain", lines), Programs() if self.is_known else None)
            _shared[:] = (key, state), *_shared[: _CAPACITY - 1]
        return state

    def _visit(self, layer: torch.nn.Module | None, expression: str, is_root: bool = False) -> bool:
        """Whether the layer and its children are known."""
        if layer is None or id(layer) in self.names:
            self._require(f"{expression} is {self.names.get(id(layer))}")
            return True
        cls: Any = type(layer)
        constant = self.source.constant
        m, d = f"m{len(self.names)}", f"d{len(self.names)}"
        self.names[id(layer)] = m
        self.lines.append(f"{d} = ({m} := {expression}).__dict__")
        self._require(f"type({m}) is {constant(cls)} and len({d}) == {len(vars(layer))}")
        if cls not in self.classes:
            self.classes.add(cls)
            for name in ("forward", "__call__"):
                self._require(f"{constant(cls)}.{name} is {constant(getattr(cls, name))}")
        if not is_known(cls.__call__) or not _runs_known_code(cls, cls.forward):
            return False

        # The chain's own hooks and wrappers have run by now.
        own = vars(layer).keys() - BOOKKEEPING - ({"forward", "_compiled_call_impl"} if is_root else set())
        is_hooked = not is_root and any(getattr(layer, name) for name in _HOOKS)
        if not is_root:
            self._require(f"{'' if is_hooked else 'not '}({' or '.join(f'{d}[{name!r}]' for name in _HOOKS)})")
        children = layer._modules
        self._require(f"tuple({d}['_modules']) == {tuple(children)}" if children else f"not {d}['_modules']")
        if is_hooked or (children and not isinstance(layer, (Replayable, *_CONTAINERS))):
            return False
        if any(name == "_compiled_call_impl" or callable(getattr(cls, name, None)) for name in own):
            return False

        if isinstance(layer, Conditional):
            conditions = layer._replay_conditions(self.source, m)
            if conditions is None:
                return False
            self._require(" and ".join(conditions) or "True")
        elif not isinstance(layer, _CONTAINERS) and not self._settings(vars(layer), sorted(own), d):
            return False
        for group in ("_parameters", "_buffers"):
            self.tensors += [f"{d}[{group!r}][{name!r}]" for name in vars(layer)[group]]
        return all(self._visit(child, f"{d}['_modules'][{name!r}]") for name, child in children.items())

    def _settings(self, attributes: dict[str, Any], names: Sequence[str], d: str) -> bool:
        plain = {"training": attributes["training"]}
        for name in names:
            value = attributes[name]
            if _is_plain(value):
                plain[name] = value.copy() if type(value) is list else value
            elif isinstance(value, Tensor):
                self.tensors.append(f"{d}[{name!r}]")
            elif callable(value) and is_known(value):
                plain[name] = value
            else:  # such as a note that a tool has left. Holding it might keep the model alive
                self._require(f"id({d}[{name!r}]) == {id(value)}")
                if callable(value):
                    return False
        getter = _getter(*plain)
        self._require(f"{self.source.constant(getter)}({d}) == {self.source.constant(getter(plain))}")
        return True

    def _require(self, condition: str) -> None:
        self.lines.append(f"if not ({condition}): return None")


_getter = lru_cache(itemgetter)


def _is_plain(value: object) -> bool:
    if type(value) in (tuple, list, torch.Size):
        return all(_is_plain(item) and type(item) is not list for item in value)  # type: ignore[attr-defined]
    return _is_plain(value.values) if isinstance(value, Activation) else isinstance(value, _PLAIN)


@lru_cache(1024)
def _runs_known_code(cls: type, forward: object) -> bool:
    """Whether `forward` is ours or PyTorch's, and a subclass has replaced nothing that it may use."""
    known = [base for base in cls.__mro__ if base.__module__.startswith(_PACKAGES)]
    layers = [base for base in known if base not in Module.__mro__]
    used = _WAYS_IN.union(*[[name for name in vars(base) if not name.startswith("__")] for base in layers])
    used -= {"forward", "_stock_forward", "extra_repr", "reset_parameters"}
    if not issubclass(cls, Conditional):
        used |= {name for base in cls.__mro__ for name, member in vars(base).items() if isinstance(member, property)}
    owners = [next(base for base in cls.__mro__ if name in vars(base)) for name in used]
    return home_of(forward).startswith(_PACKAGES) and set(owners) <= set(known)
