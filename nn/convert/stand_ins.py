"""What a traced `forward` gets in the place of tensors and other objects. Each tells its trace what is done to it."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NoReturn

import torch

from tilewise.nn.convert.bytecode import UntraceableError, unpacked_count
from tilewise.nn.convert.readings import truth

if TYPE_CHECKING:
    from tilewise.nn.convert.tracing import Node, Trace


def _refuse(reason: str) -> Callable[..., NoReturn]:
    def method(*_: object) -> NoReturn:
        raise UntraceableError(reason)

    return method


class StandIn:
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
        return self._trace_.rely_on(self._index_, truth)

    __setattr__ = __delattr__ = __setitem__ = __delitem__ = _refuse("has a side effect")
    __eq__ = __ne__ = __hash__ = __repr__ = _refuse("compares or prints an object")


def _operator(function: Callable[..., object], reflected: bool = False) -> Callable[..., Value]:
    def method(self: Value, *others: object) -> Value:
        return self._trace_.record(function, (*others, self) if reflected else (self, *others), {})

    return method


class Value:
    """For an input, and for what is computed from one."""

    __slots__ = ("_node_", "_trace_")
    _node_: Node
    _trace_: Trace

    def __init__(self, trace: Trace, node: Node) -> None:
        object.__setattr__(self, "_trace_", trace)
        object.__setattr__(self, "_node_", node)

    def __getattr__(self, name: str) -> object:
        if name not in ("dtype", "shape") and not callable(getattr(torch.Tensor, name, None)):
            raise UntraceableError(f"reads a tensor's {name}")
        return Fact(self._trace_, self._node_, name)

    def __iter__(self) -> Iterator[Value]:
        if not (count := unpacked_count(sys._getframe(1))):
            raise UntraceableError("unpacks, measures or prints a tensor")
        return iter(self._trace_.unpack(self._node_, count))

    __add__, __radd__, __iadd__ = _operator(operator.add), _operator(operator.add, True), _operator(operator.iadd)
    __sub__, __rsub__, __isub__ = _operator(operator.sub), _operator(operator.sub, True), _operator(operator.isub)
    __mul__, __rmul__, __imul__ = _operator(operator.mul), _operator(operator.mul, True), _operator(operator.imul)
    __truediv__, __itruediv__ = _operator(operator.truediv), _operator(operator.itruediv)
    __pow__, __ipow__ = _operator(operator.pow), _operator(operator.ipow)
    __neg__, __getitem__ = _operator(operator.neg), _operator(operator.getitem)
    __bool__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse("compares or branches on a tensor")
    __len__ = __index__ = __hash__ = __repr__ = _refuse("unpacks, measures or prints a tensor")
    __setattr__ = __delattr__ = __setitem__ = _refuse("has a side effect")


class Fact:
    """For a value's method, `dim()`, `dtype` or `shape`. The trace refuses it unless it understands its use.

    An argument need not be a tensor, so `options.norm` may be a flag, or None, and no method.
    """

    def __init__(self, trace: Trace, node: Node, name: str) -> None:
        self._trace_, self._node_, self._name_ = trace, node, name
        trace.unexplained[self._text_] = self

    @property
    def _text_(self) -> str:
        return f"<fact {id(self)}>"

    def __call__(self, /, *args: object, **kwargs: object) -> Fact | Value:
        if self._name_ == "dim":
            return self
        self._trace_.explained(self)
        return self._trace_.record(self._name_, (Value(self._trace_, self._node_), *args), kwargs)

    def __eq__(self, other: object) -> Fact | bool:  # type: ignore[override]
        return self._trace_.compare(self, other)

    def __format__(self, _: str) -> str:
        return self._text_

    def refuse(self, *_: object) -> NoReturn:
        raise UntraceableError(f"reads a tensor's {self._name_}")

    __getattr__ = __getitem__ = __iter__ = __len__ = __index__ = __bool__ = __ne__ = __hash__ = __repr__ = refuse
    __lt__ = __le__ = __gt__ = __ge__ = __add__ = __sub__ = __mul__ = refuse


class Claim(Fact):
    """That the first input has so many dimensions. It can only be asserted."""

    def __init__(self, fact: Fact, rank: int) -> None:
        super().__init__(fact._trace_, fact._node_, "rank")
        self.rank = rank
