"""Finding out what a block's `forward` does, without letting it do anything.

Its code runs with stand-ins for all that it can reach: its inputs, `self`, its globals and its closure. So no child
or function is really called. The trace lists the calls that it would have made, and everything that it read on
the way. It holds for any block that gives the same readings.

Those are all taken before the first call. So where the code reads data after a call, the trace holds only while that
call is quiet: while it runs no hook and no unknown code, which might store that data.
"""

import builtins
import dis
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NoReturn

import torch

from tilewise import nn
from tilewise.nn.containers import Function
from tilewise.nn.fusion import is_watched
from tilewise.nn.module import has_stock_forward
from tilewise.nn.replay import is_known

Fetch = Callable[[Any, Any], object]

_MISSING = object()
_PLAIN = (type(None), type(...), bool, int, float, str, torch.dtype, torch.memory_format)
_HARMLESS = (enumerate, len, range, reversed, zip)
_MAY_BE_IDLE = (torch.nn.Identity, nn.Identity, torch.nn.Sequential, nn.Sequential)
_IN_ORDER = (torch.nn.Sequential.__iter__, torch.nn.ModuleList.__iter__)
_PUSHES = ("LOAD_FAST", "LOAD_CONST")


class UntraceableError(Exception):
    """The `forward` does something that a trace would miss."""


class UnquietError(UntraceableError):
    """Only a hook or a child is in the way."""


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
        return self.fetch is _child

    @property
    def is_structure(self) -> bool:
        """Whether the classes, hooks and children of the layers settle it."""
        return self.fetch in (_child, _names, _truth, _is_quiet, _is_idle)


@dataclass(eq=False)
class Found:
    """The result of a reading, as an operand."""

    index: int


@dataclass(eq=False)
class Node:
    """A traced value: one of the block's inputs, or a call's result."""

    turn: int  # its place among the calls; for an input, -1 minus its place among the inputs
    function: Any = None  # a Found, an operator, or the name of a method
    args: tuple[object, ...] = ()
    kwargs: dict[str, object] = field(default_factory=dict)

    @property
    def sources(self) -> list["Node"]:
        return list(dict.fromkeys(x for x in (*self.args, *self.kwargs.values()) if isinstance(x, Node)))


class Trace:
    def __init__(self, block: torch.nn.Module, forward: Callable[..., object]) -> None:
        self.found: list[Any] = [block, forward]
        self.readings: list[Reading] = []
        self.calls: list[Node] = []
        self._known: dict[tuple[object, ...], int] = {}
        self._roots = [0, 1]  # for each thing found, the attribute or global through which it was reached
        self._called: set[int] = set()  # roots
        self._callees: list[int] = []  # all that was called, or that could be by what it was passed to
        self._reads_outer_data = False  # in a global or in its closure, at a time that no stand-in can tell

    def run(self, inputs: Sequence[Node]) -> Node:
        result = self._sandboxed(1)(_StandIn(self, 0), *[_Value(self, node) for node in inputs])
        if not isinstance(result, _Value):
            raise UntraceableError("returns something other than one tensor")
        if self._reads_outer_data:
            self._rely_on_quiet("a global")
        return result._node_

    def read(self, fetch: Fetch, owner: int, key: object = None, *, exact: bool = False) -> int:
        """Note a reading, and return the place of its result in `found`."""
        if (fetch, owner, key, exact) not in self._known:
            value = fetch(self.found[owner], key)
            keeps = exact or _is_plain(value)
            index = self._known[fetch, owner, key, exact] = len(self.found)
            self.readings.append(Reading(fetch, owner, key, type(value), keeps, value if keeps else None))
            is_root = owner == 0 or isinstance(self.found[owner], FunctionType | ModuleType)
            self._roots.append(index if is_root else self._roots[owner])
            self.found.append(value)
        return self._known[fetch, owner, key, exact]

    def rely_on(self, index: int, fetch: Fetch = lambda value, _: value) -> Any:
        """What was found, or `fetch` of it. From now on the trace holds only for that very value."""
        return self.found[self.read(fetch, index, exact=True)]

    def attribute(self, owner: int, name: str) -> object:
        holder = self.found[owner]
        in_class = getattr(type(holder), name, None)
        if isinstance(holder, torch.nn.Module) and name in holder._modules.keys() - vars(holder) and in_class is None:
            return self._shown(self.read(_child, owner, name))
        if hasattr(in_class, "__get__") and not callable(in_class):
            raise UntraceableError(f"reads the property {name!r}")
        if self._roots[owner] in self._called:
            raise UntraceableError(f"reads {name!r} after a call that may have changed it")
        index = self.read(_attribute, owner, name)
        if not _is_code(self.found[index]):
            self._rely_on_quiet(repr(name))
        return self._shown(index)

    def calls_unknown_functions(self) -> bool:
        callees = [self.found[index] for index in self._callees]
        return not all(isinstance(callee, torch.nn.Module) or is_known(callee) for callee in callees)

    def members(self, owner: int) -> list[object]:
        if getattr(type(self.found[owner]), "__iter__", None) not in _IN_ORDER:
            raise UntraceableError(f"looks into a {type(self.found[owner]).__name__}")
        return [self._shown(self.read(_child, owner, name)) for name in self.rely_on(owner, _names)]

    def call(self, index: int, args: Sequence[object], kwargs: dict[str, object]) -> object:
        """The block's own methods are followed. Anything else is one call, whatever it does inside."""
        callee = self.found[index]
        if isinstance(callee, MethodType) and callee.__self__ is self.found[0]:
            method = self._sandboxed(self.read(_method, 0, self._name_of(index)))
            return method(_StandIn(self, 0), *args, **kwargs)
        if type(callee) in _MAY_BE_IDLE and len(args) == 1 and not kwargs and self.rely_on(index, _is_idle):
            return args[0]
        self._note_use(index)
        return self.record(Found(index), args, kwargs)

    def record(self, function: object, args: Sequence[object], kwargs: dict[str, object]) -> "_Value":
        operands = {name: self._operand(x) for name, x in kwargs.items()}
        node = Node(len(self.calls), function, tuple(map(self._operand, args)), operands)
        if not node.sources:
            raise UntraceableError("makes a call that does not depend on its input")
        self.calls.append(node)
        return _Value(self, node)

    def _note_use(self, index: int) -> None:
        self._called.add(self._roots[index])
        if callable(self.found[index]):
            self._callees.append(index)

    def _rely_on_quiet(self, what: str) -> None:
        for index in self._callees:
            if not isinstance(self.found[index], torch.nn.Module):
                if not is_known(self.rely_on(index)):
                    raise UntraceableError(f"reads {what} after unknown code that may have changed it")
            elif not self.rely_on(index, _is_quiet):
                raise UnquietError(f"reads {what} after a hook or an unknown layer that may have changed it")

    def _outer(self, fetch: Fetch, function: int, key: object) -> object:
        index = self.read(fetch, function, key)
        self._reads_outer_data |= not _is_code(self.found[index])
        return self._shown(index)

    def _name_of(self, index: int) -> object:
        return self.readings[index - 2].key

    def _operand(self, x: object) -> object:
        if isinstance(x, _Value):
            return x._node_
        if isinstance(x, _StandIn) and x._index_ != 0:
            self._note_use(x._index_)
            return Found(x._index_)
        if not _is_plain(tuple(x) if type(x) is list else x):
            raise UntraceableError("passes on itself, or a collection of tensors")
        return x

    def _shown(self, index: int) -> object:
        """What the code gets in place of a thing found."""
        value = self.found[index]
        if any(value is function for function in _HARMLESS):
            return self.rely_on(index)
        if value is getattr:
            self.rely_on(index)
            return _getattr
        if value is _MISSING:
            raise UntraceableError(f"reads {self._name_of(index)!r}, which does not exist")
        return value if _is_plain(value) else _StandIn(self, index)

    def _sandboxed(self, index: int) -> Callable[..., object]:
        """A copy of a function, with stand-ins for its globals and its closure."""
        function = self.found[index]
        if not isinstance(function, FunctionType):
            raise UntraceableError("is not a Python function")
        code, defaults, keywords = self.rely_on(index, _definition)
        if not _is_plain((*(defaults or ()), *(keywords or {}).values())):
            raise UntraceableError("has a default argument that it could change")
        names = {name: self._outer(_global, index, name) for name in _checked_globals(code)}
        cells = [CellType(self._outer(_cell, index, i)) for i in range(len(code.co_freevars))]
        copy = FunctionType(code, {**names, "__builtins__": {}}, None, defaults, tuple(cells))
        copy.__kwdefaults__ = keywords
        return copy


def reread(readings: Sequence[Reading], block: torch.nn.Module, forward: object) -> list[Any] | None:
    """`found` for this block as it is now, or None if a reading differs."""
    found: list[Any] = [block, forward]
    for reading in readings:
        owner = found[reading.owner]
        if reading.fetch is _child:  # as most are, and this runs at every call
            value = owner._modules.get(reading.key, _MISSING)
        else:
            value = reading.fetch(owner, reading.key)
        if type(value) is not reading.kind or (reading.exact and value != reading.value):
            return None
        found.append(value)
    return found


def _refuse(reason: str) -> Callable[..., NoReturn]:
    def method(*_: object) -> NoReturn:
        raise UntraceableError(reason)

    return method


class _StandIn:
    """For the block, and for anything but a plain value that its code reaches."""

    __slots__ = ("_index_", "_trace_")
    _index_: int
    _trace_: Trace

    def __init__(self, trace: Trace, index: int) -> None:
        object.__setattr__(self, "_trace_", trace)
        object.__setattr__(self, "_index_", index)

    def __getattr__(self, name: str) -> object:
        return self._trace_.attribute(self._index_, name)

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return self._trace_.call(self._index_, args, kwargs)

    def __iter__(self) -> Iterator[object]:
        return iter(self._trace_.members(self._index_))

    def __len__(self) -> int:
        return len(self._trace_.members(self._index_))

    def __getitem__(self, index: int | slice) -> object:
        return self._trace_.members(self._index_)[index]

    def __bool__(self) -> bool:
        if not isinstance(self._trace_.found[self._index_], torch.nn.Module):
            raise UntraceableError("branches on a tensor or another object")
        return self._trace_.rely_on(self._index_, _truth)

    __setattr__ = __delattr__ = __setitem__ = __delitem__ = _refuse("has a side effect")
    __eq__ = __ne__ = __hash__ = __repr__ = _refuse("compares or prints an object")


def _operator(function: Callable[..., object], reflected: bool = False) -> Callable[..., "_Value"]:
    def method(self: "_Value", *others: object) -> "_Value":
        return self._trace_.record(function, (*others, self) if reflected else (self, *others), {})

    return method


class _Value:
    """For an input, and for what is computed from one."""

    __slots__ = ("_node_", "_trace_")
    _node_: Node
    _trace_: Trace

    def __init__(self, trace: Trace, node: Node) -> None:
        object.__setattr__(self, "_trace_", trace)
        object.__setattr__(self, "_node_", node)

    def __getattr__(self, name: str) -> Callable[..., "_Value"]:
        if not callable(getattr(torch.Tensor, name, None)):
            raise UntraceableError(f"reads a tensor's {name}")
        return lambda *args, **kwargs: self._trace_.record(name, (self, *args), kwargs)

    __add__, __radd__, __iadd__ = _operator(operator.add), _operator(operator.add, True), _operator(operator.iadd)
    __sub__, __rsub__, __isub__ = _operator(operator.sub), _operator(operator.sub, True), _operator(operator.isub)
    __mul__, __rmul__, __imul__ = _operator(operator.mul), _operator(operator.mul, True), _operator(operator.imul)
    __truediv__, __itruediv__ = _operator(operator.truediv), _operator(operator.itruediv)
    __pow__, __ipow__ = _operator(operator.pow), _operator(operator.ipow)
    __neg__, __getitem__ = _operator(operator.neg), _operator(operator.getitem)
    __bool__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse("compares or branches on a tensor")
    __iter__ = __len__ = __index__ = __hash__ = __repr__ = _refuse("unpacks, measures or prints a tensor")
    __setattr__ = __delattr__ = __setitem__ = _refuse("has a side effect")


@cache
def _checked_globals(code: CodeType) -> tuple[str, ...]:
    """The globals that the code reads. Raises for what it could do without any stand-in noticing."""
    if code.co_exceptiontable:
        raise UntraceableError("has a try, a with or a yield")
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    stores = [step for i, step in enumerate(steps) if "STORE_FAST" in step.opname and not _stores_getattr(steps, i)]
    assigned = " ".join(step.argrepr for step in stores).replace(",", " ").split()
    for i, step in enumerate(steps):
        action, _, place = step.opname.partition("_")
        is_outer = place == "GLOBAL" or (place == "DEREF" and step.argval in code.co_freevars)
        if action == "IMPORT" or (action in ("STORE", "DELETE") and is_outer):
            raise UntraceableError("has a side effect")
        if action == "MATCH" or (place in ("ATTR", "METHOD") and step.argval.startswith("__")):
            raise UntraceableError("inspects an object")
        # A stand-in is never None, nor any other object. That is known to be right only for what was read or given.
        if action == "IS" or place.endswith("_NONE"):
            tested = steps[i - 2] if action == "IS" and steps[i - 1].opname == "LOAD_CONST" else steps[i - 1]
            is_given = tested.opname.startswith("LOAD_FAST") and tested.argval not in assigned
            is_read = tested.opname in ("LOAD_ATTR", "LOAD_GLOBAL")
            if not (is_given or is_read) or (action == "IS" and tested is steps[i - 1]):
                raise UntraceableError("branches on the identity of a result")
    inner = [name for const in code.co_consts if isinstance(const, CodeType) for name in _checked_globals(const)]
    return (*[step.argval for step in steps if step.opname == "LOAD_GLOBAL"], *inner)


def _stores_getattr(steps: list[dis.Instruction], end: int) -> bool:
    """Whether the statement that ends there is as simple as `name = getattr(self, "name", None)`."""
    start = next((i for i in reversed(range(end)) if steps[i].opname == "LOAD_GLOBAL"), end)
    rest = [step for step in steps[start + 1 : end + 1] if step.opname != "PRECALL"]
    if steps[start].argval != "getattr" or any(step.is_jump_target for step in rest):
        return False
    return [step.opname for step in rest if not step.opname.startswith(_PUSHES)] == ["CALL", "STORE_FAST"]


def _getattr(owner: object, name: str, *default: object) -> object:
    if name.startswith("__"):
        raise UntraceableError("inspects an object")
    return getattr(owner, name, *default)


def _is_plain(value: object) -> bool:
    """Whether it cannot change, and compares by value."""
    if type(value) is slice:
        return _is_plain((value.start, value.stop, value.step))
    return all(map(_is_plain, value)) if type(value) in (tuple, torch.Size) else type(value) in _PLAIN  # type: ignore[call-overload]


def _child(module: torch.nn.Module, name: str) -> object:
    return module._modules.get(name, _MISSING)


def _attribute(owner: object, name: str) -> object:
    return getattr(owner, name, _MISSING)


def _method(block: torch.nn.Module, name: str) -> object:
    method = getattr(block, name)
    return method.__func__ if method.__self__ is block else _MISSING


def _global(function: FunctionType, name: str) -> object:
    names = function.__globals__
    return names[name] if name in names else getattr(builtins, name, _MISSING)


def _cell(function: FunctionType, index: int) -> object:
    return (function.__closure__ or ())[index].cell_contents


def _definition(function: FunctionType, _: None) -> object:
    return function.__code__, function.__defaults__, function.__kwdefaults__


def _names(module: torch.nn.Module, _: None) -> object:
    return tuple(module._modules)


def _truth(module: torch.nn.Module, _: None) -> object:
    return bool(module)


def _is_code(value: object) -> bool:
    return callable(value) or isinstance(value, ModuleType)


def _is_quiet(layer: Any, _: None) -> bool:
    cls = type(layer)
    is_stock = has_stock_forward(layer) or cls.__module__.startswith("torch.nn.modules.")
    flows = getattr(cls, "_flows", None)  # of a converted block
    if not is_stock or cls is Function or is_watched(layer) or (flows is not None and flows.calls_unknown_code):
        return False
    return all(child is None or _is_quiet(child, None) for child in layer._modules.values())


def _is_idle(layer: torch.nn.Module, _: None) -> object:
    return not layer._modules and not is_watched(layer)
