"""Finding out what a block's `forward` does, without letting it do anything.

Its code runs with stand-ins for all that it can reach: its inputs, `self`, its globals and its closure. So no child
or function is really called. The trace lists the calls that it would have made, and everything that it read on
the way. It holds for any block that gives the same readings.

Those are all taken before the first call. So where the code reads data after a call, the trace holds only while that
call is quiet: while it runs no hook and no unknown code, which might store that data.
"""

import inspect
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewise import nn
from tilewise.nn.convert import readings
from tilewise.nn.convert.bytecode import UntraceableError, checked_globals, is_transparent, tested_variables
from tilewise.nn.convert.readings import MISSING, Fetch, Reading, is_plain
from tilewise.nn.convert.stand_ins import Claim, Fact, StandIn, Value
from tilewise.nn.replay import is_known

_HARMLESS = (enumerate, len, range, reversed, zip)
_MAY_BE_IDLE = (torch.nn.Identity, nn.Identity, torch.nn.Sequential, nn.Sequential)
_IN_ORDER = (torch.nn.Sequential.__iter__, torch.nn.ModuleList.__iter__)
_FIRST = -1  # the first input's turn


class UnquietError(UntraceableError):
    """Only a hook or a child is in the way."""


class Pattern(NamedTuple):
    """All that a trace knows of a call's arguments."""

    values: tuple[object, ...]  # None, True and False as they are, and ... for anything else
    names: tuple[str, ...] = ()  # of the last of them


def pattern_of(arguments: Sequence[object]) -> tuple[object, ...]:
    return tuple([x if x is None or type(x) is bool else ... for x in arguments])


@dataclass(eq=False)
class Found:
    """The result of a reading, as an operand."""

    index: int


@dataclass(eq=False)
class Node:
    """A traced value: one of the block's inputs, a call's result, or an item of a result that was unpacked."""

    turn: int  # its place among the calls. Otherwise -1 minus its place among the inputs, which the items follow
    function: Any = None  # a Found, an operator, or the name of a method
    args: tuple[object, ...] = ()
    kwargs: dict[str, object] = field(default_factory=dict)
    items: tuple[int, ...] | None = None  # if the result was unpacked, this node is its first item: the others' turns
    is_item: bool = False

    @property
    def operands(self) -> list["Node"]:
        return list(dict.fromkeys(x for x in (*self.args, *self.kwargs.values()) if isinstance(x, Node)))

    @property
    def sources(self) -> list["Node"]:
        """The operands that flow into it. A layer's or a function's others, such as a mask, are only handed on."""
        operands = self.operands
        if not isinstance(self.function, Found | str):
            return operands
        return [x for x in operands if x.turn >= 0] or sorted(operands, key=lambda x: -x.turn)[:1]


class Trace:
    def __init__(self, block: torch.nn.Module, forward: Callable[..., object]) -> None:
        self.found: list[Any] = [block, forward]
        self.readings: list[Reading] = []
        self.calls: list[Node] = []
        self.start = Node(_FIRST)
        self.given = 0  # inputs and items
        self.assumptions: list[Callable[[Tensor], bool]] = []  # about the first input
        self.unexplained: dict[str, Fact] = {}  # by their text, until the code makes a known use of them
        self._known: dict[tuple[object, ...], int] = {}
        self._blocks = {0}  # whose code was followed
        self._roots = [0, 1]  # for each thing found, the attribute or global through which it was reached
        self._called: set[int] = set()  # roots
        self._callees: list[int] = []  # all that was called, or that could be by what it was passed to
        self._reads_outer_data = False  # in a global or in its closure, at a time that no stand-in can tell

    def run(self, pattern: Pattern) -> tuple[Node, tuple[object, ...] | None]:
        """The result. If that is a tuple: its first item, and the others."""
        self.given = len(pattern.values)
        # The other inputs count as if they followed from the first.
        nodes = [self.start, *[Node(_FIRST - i, args=(self.start,)) for i in range(1, self.given)]]
        values = [Value(self, node) if x is ... else x for node, x in zip(nodes, pattern.values, strict=True)]
        count = len(values) - len(pattern.names)
        result = self._follow(1, 0, values[:count], dict(zip(pattern.names, values[count:], strict=True)))
        first, *rest = result if type(result) is tuple and result else (result,)
        others = tuple(map(self._operand, rest))
        if not isinstance(first, Value) or any(type(x) is list or (type(x) is Node and x.turn >= 0) for x in others):
            raise UntraceableError("returns something other than one tensor, and what it only hands on")
        for fact in self.unexplained.values():
            fact.refuse()
        if self._reads_outer_data:
            self._rely_on_quiet("a global")
        return self._node(first), others if type(result) is tuple else None

    def calls_unknown_functions(self) -> bool:
        callees = [self.found[index] for index in self._callees]
        return not all(isinstance(callee, torch.nn.Module) or is_known(callee) for callee in callees)

    def is_repeatable(self, node: Node) -> bool:
        """Whether a replay would notice all that can change the call.

        It knows nothing of what an object holds, and of a layer only what that does with one argument.
        """
        operands = (*node.args, *node.kwargs.values())
        if isinstance(self.callee(node), torch.nn.Module) and len(operands) > 1:
            return False
        return all(isinstance(self.found[x.index], Tensor) for x in operands if isinstance(x, Found))

    def callee(self, node: Node) -> object:
        return self.found[node.function.index] if isinstance(node.function, Found) else None

    def read(self, fetch: Fetch, owner: int, key: object = None, *, exact: bool = False) -> int:
        """Note a reading, and return the place of its result in `found`."""
        if (fetch, owner, key, exact) not in self._known:
            value = fetch(self.found[owner], key)
            keeps = exact or is_plain(value)
            index = self._known[fetch, owner, key, exact] = len(self.found)
            self.readings.append(Reading(fetch, owner, key, type(value), keeps, value if keeps else None))
            is_root = owner in self._blocks or isinstance(self.found[owner], FunctionType | ModuleType)
            self._roots.append(index if is_root else self._roots[owner])
            self.found.append(value)
        return self._known[fetch, owner, key, exact]

    def rely_on(self, index: int, fetch: Fetch = lambda value, _: value) -> Any:
        """What was found, or `fetch` of it. From now on the trace holds only for that very value."""
        return self.found[self.read(fetch, index, exact=True)]

    def stores_nothing(self, index: int) -> bool:
        """Whether it is a known function. Only then does the trace keep it: any other may hold a model."""
        if not readings.stores_nothing(self.found[index], None):
            return self.rely_on(index, readings.stores_nothing)
        self.rely_on(index)
        return True

    # What the stand-ins report.

    def attribute(self, owner: int, name: str) -> object:
        holder = self.found[owner]
        in_class = getattr(type(holder), name, None)
        if isinstance(holder, torch.nn.Module) and name in holder._modules.keys() - vars(holder) and in_class is None:
            return self._shown(self.read(readings.child, owner, name))
        if hasattr(in_class, "__get__") and not callable(in_class):
            raise UntraceableError(f"reads the property {name!r}")
        if self._roots[owner] in self._called:
            raise UntraceableError(f"reads {name!r} after a call that may have changed it")
        index = self.read(readings.attribute, owner, name)
        if not _is_code(self.found[index]):
            self._rely_on_quiet(repr(name))
        return self._shown(index)

    def members(self, owner: int) -> list[object]:
        if getattr(type(self.found[owner]), "__iter__", None) not in _IN_ORDER:
            raise UntraceableError(f"looks into a {type(self.found[owner]).__name__}")
        names = self.rely_on(owner, readings.child_names)
        return [self._shown(self.read(readings.child, owner, name)) for name in names]

    def call(self, index: int, args: Sequence[object], kwargs: dict[str, object]) -> object:
        """The block's own methods are followed, and so are some blocks. Anything else is one call, whatever it does."""
        callee, reading = self.found[index], self.readings[index - 2]
        is_own = isinstance(callee, MethodType) and callee.__self__ is self.found[reading.owner]
        if is_own and reading.owner in self._blocks:
            return self._follow(self.read(readings.method_of, reading.owner, reading.key), reading.owner, args, kwargs)
        if type(callee) in _MAY_BE_IDLE and len(args) == 1 and not kwargs and self.rely_on(index, readings.is_idle):
            return args[0]
        if isinstance(callee, FunctionType) and (meaning := _UNDERSTOOD.get((callee.__module__, callee.__qualname__))):
            self.rely_on(index)
            return meaning(self, *args, **kwargs)
        if hasattr(type(callee), "_traced_flows") and self._follows_block(index, args, kwargs):
            self._blocks.add(index)
            return self._follow(self.read(readings.original_forward, index), index, args, kwargs)
        has_list = any(type(x) is list for x in (*args, *kwargs.values()))
        if has_list and not self.stores_nothing(index):
            raise UntraceableError("passes a list to code that may change it")
        self._note_use(index)
        return self.record(Found(index), args, kwargs)

    def record(self, function: object, args: Sequence[object], kwargs: dict[str, object]) -> Value:
        operands = {name: self._operand(x) for name, x in kwargs.items()}
        node = Node(len(self.calls), function, tuple(map(self._operand, args)), operands)
        if not node.sources:
            raise UntraceableError("makes a call that does not depend on its input")
        if any(source.is_item for source in node.sources):
            raise UntraceableError("computes with more than one item of a result")
        self.calls.append(node)
        return Value(self, node)

    def unpack(self, node: Node, count: int) -> list[Value]:
        """The first item flows on. The others can only be handed on."""
        if not self.calls or node is not self.calls[-1] or node.items is not None or callable(node.function):
            raise UntraceableError("unpacks something other than the result of its last call")
        items = [Node(_FIRST - self.given - i, is_item=True) for i in range(count - 1)]
        self.given += len(items)
        self.calls[-1] = replace(node, items=tuple(item.turn for item in items))
        return [Value(self, item) for item in (self.calls[-1], *items)]

    def compare(self, fact: Fact, other: object) -> Fact | bool:
        self.explained(fact)
        if fact._name_ == "dim" and fact._node_ is self.start and type(other) is int:
            return Claim(fact, other)
        if fact._name_ != "dtype" or other is not torch.float16 or not self._includes_input(fact._node_):
            fact.refuse()
        self.assumptions.append(_keeps_sums_from_float16)
        return False

    def explained(self, fact: Fact) -> None:
        self.unexplained.pop(fact._text_, None)

    # Functions whose meaning is known.

    def _assertion(self, claim: object, message: object) -> None:
        if not isinstance(claim, Claim):
            raise UntraceableError("asserts something other than its input's rank")
        self.assumptions.append(partial(_has_rank, claim.rank))
        self.explained(claim)
        if isinstance(message, str):
            self.unexplained = {text: fact for text, fact in self.unexplained.items() if text not in message}

    def _in_chunks(self, function: Callable[..., object], size: object, dim: object, *inputs: object) -> object:
        if type(size) is not int or size > 0:
            raise UntraceableError("works in chunks")
        return function(*inputs)

    # The rest.

    def _follows_block(self, index: int, args: Sequence[object], kwargs: dict[str, object]) -> bool:
        """A chain can take in another only if one tensor goes in and one comes out."""
        block, arguments = self.found[index], (*args, *kwargs.values())
        flow, _ = block._traced_flows.find(block, Pattern(pattern_of(arguments), tuple(kwargs)))
        meet = len({x._node_ for x in arguments if isinstance(x, Value) and x._node_.turn >= _FIRST}) > 1
        if not meet and flow.others is None:
            return False
        if not self.rely_on(index, readings.is_called_plainly) and meet:
            raise UnquietError("passes two tensors to a block that has a hook or a wrapper")
        return self.rely_on(index, readings.is_called_plainly)

    def _includes_input(self, node: object) -> bool:
        """Whether it is a sum, or a LayerNorm of one, whose dtype is at least as wide as the first input's."""
        if not isinstance(node, Node):
            return False
        if type(self.callee(node)) in (torch.nn.LayerNorm, nn.LayerNorm) and len(node.args) == 1:
            if not self.rely_on(node.function.index, readings.is_quiet):
                raise UnquietError("reads the dtype of a result that a hook may have changed")
            return self._includes_input(node.args[0])
        if node.function not in (operator.add, operator.iadd):
            return node is self.start
        return any(map(self._includes_input, node.args if node.function is operator.add else node.args[:1]))

    def _note_use(self, index: int) -> None:
        self._called.add(self._roots[index])
        if callable(self.found[index]):
            self._callees.append(index)

    def _rely_on_quiet(self, what: str) -> None:
        for index in self._callees:
            if not isinstance(self.found[index], torch.nn.Module):
                if not self.stores_nothing(index):
                    raise UntraceableError(f"reads {what} after unknown code that may have changed it")
            elif not self.rely_on(index, readings.is_quiet):
                raise UnquietError(f"reads {what} after a hook or an unknown layer that may have changed it")

    def _outer(self, fetch: Fetch, function: int, key: object) -> object:
        index = self.read(fetch, function, key)
        self._reads_outer_data |= not _is_code(self.found[index])
        return self._shown(index)

    def _node(self, x: Value) -> Node:
        node = x._node_
        if node.turn >= 0 and self.calls[node.turn] is not node:
            raise UntraceableError("uses a result both whole and unpacked")
        return node

    def _operand(self, x: object) -> object:
        if isinstance(x, Value):
            return self._node(x)
        if isinstance(x, Fact):
            x.refuse()
        if isinstance(x, StandIn) and x._index_ != 0:
            self._note_use(x._index_)
            return Found(x._index_)
        if not is_plain(tuple(x) if type(x) is list else x):
            raise UntraceableError("passes on itself, or a collection of tensors")
        return x.copy() if type(x) is list else x

    def _shown(self, index: int) -> object:
        """What the code gets in place of a thing found."""
        value = self.found[index]
        if any(value is function for function in _HARMLESS):
            return self.rely_on(index)
        if value is getattr:
            self.rely_on(index)
            return _getattr
        if value is MISSING:
            raise UntraceableError(f"reads {self.readings[index - 2].key!r}, which does not exist")
        return value if is_plain(value) else StandIn(self, index)

    def _follow(self, index: int, block: int, args: Sequence[object], kwargs: dict[str, object]) -> object:
        """Run a copy of a block's method, with stand-ins for its globals and its closure."""
        while is_transparent(self.found[index]):
            function = self.rely_on(index)
            cells = dict(zip(function.__code__.co_freevars, function.__closure__, strict=True))
            if "old_name" in cells and cells["old_name"].cell_contents in kwargs:
                raise UntraceableError("gets a deprecated argument")
            index = self.read(readings.attribute, index, "__wrapped__")
        if not isinstance(self.found[index], FunctionType):
            raise UntraceableError("is not a Python function")
        code, defaults, keywords = self.rely_on(index, readings.definition)
        if not is_plain((*(defaults or ()), *(keywords or {}).values())):
            raise UntraceableError("has a default argument that it could change")
        names = {name: self._outer(readings.global_name, index, name) for name in checked_globals(code)}
        closure = [CellType(self._outer(readings.cell, index, i)) for i in range(len(code.co_freevars))]
        copy = FunctionType(code, {**names, "__builtins__": {}}, None, defaults, tuple(closure))
        copy.__kwdefaults__ = keywords
        given = inspect.signature(copy).bind(None, *args, **kwargs).arguments
        for x in map(given.get, tested_variables(code)):
            if isinstance(x, Value) and (x._node_.turn >= 0 or x._node_.is_item):
                raise UntraceableError("branches on the identity of a result")
        return copy(StandIn(self, block), *args, **kwargs)


_UNDERSTOOD: dict[tuple[str, str], Callable[..., object]] = {
    ("torch", "_assert"): Trace._assertion,
    ("transformers.pytorch_utils", "apply_chunking_to_forward"): Trace._in_chunks,
}


def _has_rank(rank: int, x: Tensor) -> bool:
    return x.dim() == rank


def _keeps_sums_from_float16(x: Tensor) -> bool:
    return x.dim() > 0 and x.dtype in (torch.float32, torch.bfloat16, torch.float64)


def _getattr(owner: object, name: str, *default: object) -> object:
    if name.startswith("__"):
        raise UntraceableError("inspects an object")
    return getattr(owner, name, *default)


def _is_code(value: object) -> bool:
    return callable(value) or isinstance(value, ModuleType)
