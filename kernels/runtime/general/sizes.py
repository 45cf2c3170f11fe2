"""Integers that remember how they were computed, and what was asked about them."""

import functools
import math
import operator
import re
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

import torch

from tilewise.kernels.runtime.source import Code, Source

P = ParamSpec("P")
R = TypeVar("R")

_NAME = re.compile(r"\bn\d+\b")
in_use: list["Arithmetic"] = []  # those of the launchers that are running with sizes, on any thread


class Arithmetic:
    """What one run of a launcher computed from its sizes and asked about them, as code. Size i is `n{i}`."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.names: dict[str, str] = {}  # by expression
        self.conditions: dict[str, bool] = {}  # whether each is slow, and so is best checked last
        self.steps = 0  # it rises whenever a size is computed or compared
        self.is_fixed = False  # a size that came in was used as a plain integer, so the run holds for that one alone

    def size(self, expression: str, value: Any, is_input: bool = False) -> Any:
        self.steps += 1
        return Size(self, self.names.setdefault(expression, f"n{len(self.names)}"), value, is_input)

    def require(self, condition: str, is_slow: bool = False) -> None:
        self.steps += 1
        self.conditions[condition] = is_slow

    def checks(self) -> list[str]:
        """The conditions, as lines of a guard."""
        quick_first = sorted(self.conditions, key=self.conditions.__getitem__)
        return self.with_definitions(f"if not ({condition}): return False" for condition in quick_first)

    def code(self, value: Any) -> Any:
        return map_sizes(value, lambda size: Code(size.name))

    def with_definitions(self, lines: Iterable[str]) -> list[str]:
        """Each size is computed before the first line that uses it."""
        pending, result = {name: expression for expression, name in self.names.items()}, []

        def add(line: str) -> None:
            for name in _NAME.findall(line):
                if name in pending:
                    add(f"{name} = {pending.pop(name)}")
            result.append(line)

        for line in lines:
            add(line)
        return result


class Size(torch.SymInt):
    """It acts as its number. A comparison's answer, or the number itself if that is taken, becomes a condition.

    It has no hash, so that no cache can keep it. Its base class makes PyTorch accept it without taking its number.
    """

    def __init__(self, arithmetic: Arithmetic, name: str, value: Any, is_input: bool) -> None:
        self.arithmetic, self.name, self.value, self.is_input = arithmetic, name, value, is_input

    def __index__(self) -> int:
        self.arithmetic.require(f"{self.name} == {self.value}")
        self.arithmetic.is_fixed |= self.is_input
        return operator.index(self.value)

    def __bool__(self) -> bool:
        return _combine("!=", operator.ne, self, 0)

    def __neg__(self) -> Any:
        return self.arithmetic.size(f"-{self.name}", -self.value)

    def __abs__(self) -> Any:
        return self.arithmetic.size(f"abs({self.name})", abs(self.value))

    def __ceil__(self) -> Any:
        return self.arithmetic.size(f"-int(-{self.name} // 1)", math.ceil(self.value))

    def __floor__(self) -> Any:
        return self.arithmetic.size(f"int({self.name} // 1)", math.floor(self.value))

    def bit_length(self) -> Any:
        return self.arithmetic.size(f"{self.name}.bit_length()", self.value.bit_length())

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance(size, int)`."""
        return type(self.value)

    __int__ = __index__
    __hash__ = __round__ = as_integer_ratio = None  # type: ignore[assignment]


def map_sizes(value: Any, change: Callable[[Any], object]) -> Any:
    """`value` with `change` applied to each `Size` in its tuples, lists and dicts."""
    if type(value) is Size:
        return change(value)
    if type(value) is slice:
        return slice(*map_sizes((value.start, value.stop, value.step), change))
    if isinstance(value, dict):
        return {name: map_sizes(item, change) for name, item in value.items()}
    if isinstance(value, tuple | list):
        kind = tuple if type(value) is torch.Size else type(value)  # that holds nothing but integers
        return getattr(value, "_make", kind)([map_sizes(item, change) for item in value])
    return value


def concrete(value: Any) -> Any:
    """`value` with plain numbers for its sizes. Unlike `int(size)`, this adds no condition."""
    return map_sizes(value, operator.attrgetter("value"))


def choice(function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a pure function whose answer is one of a few, such as a tile.

    A recording for many shapes then calls it again with each new shape, and holds while the answer is the same. So
    the comparisons inside it do not become conditions, and shapes that take other branches can share a recording.
    """

    @functools.wraps(function)
    def call(*args: P.args, **named: P.kwargs) -> R:
        if not in_use:
            return function(*args, **named)
        found: list[Size] = []
        map_sizes((args, named), found.append)
        answer = function(*concrete(args), **concrete(named))
        if found:
            arithmetic, source = found[0].arithmetic, found[0].arithmetic.source
            asked = source.call(function, *arithmetic.code(args), **arithmetic.code(named))
            arithmetic.require(f"{asked} == {source.constant(answer)}", is_slow=True)
        return answer

    return call


def _combine(symbol: str, function: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    if not all(isinstance(x, int | float) for x in (a, b)):
        return NotImplemented
    size, other = (a, b) if type(a) is Size else (b, a)
    if type(other) is int and other == {"+": 0, "*": 1}.get(symbol):
        return size
    texts = [x.name if type(x) is Size else size.arithmetic.source.expression(x) for x in (a, b)]
    expression, value = f" {symbol} ".join(texts), function(concrete(a), concrete(b))
    if type(value) is not bool:
        return size.arithmetic.size(expression, value)
    if texts[0] != texts[1]:
        size.arithmetic.require(expression if value else f"not {expression}")
    return value


def _define(name: str, symbol: str, reflects: bool) -> None:
    function = getattr(operator, f"__{name}__")
    setattr(Size, f"__{name}__", lambda a, b: _combine(symbol, function, a, b))
    if reflects:
        setattr(Size, f"__r{name}__", lambda b, a: _combine(symbol, function, a, b))


for _name, _symbol in {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items():
    _define(_name, _symbol, reflects=False)
for _name, _symbol in {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%"}.items():
    _define(_name, _symbol, reflects=True)
for _name, _symbol in {"lshift": "<<", "rshift": ">>", "and": "&", "or": "|"}.items():
    _define(_name, _symbol, reflects=True)
