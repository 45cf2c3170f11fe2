"""Numbers that may change from call to call without a new recording."""

import operator
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

from torch.utils._pytree import tree_map_only

Number = int | float | bool


class Variable:
    """Pass it to a kernel as it is, or after `map`, and one recording serves every value.

    Used in any other way it acts as its number, and a recording then holds for that value alone.
    """

    def __init__(self, slot: int | None, number: Number, function: Callable[[Number], Number] | None = None) -> None:
        self.slot = slot  # among the recorded launcher's arguments. None for a number that the launcher made itself
        self.number, self.function = number, function
        self.origin = self  # the argument that it was mapped from
        self.is_fixed = False  # the launcher has used it as a plain number

    def map(self, function: Callable[[Number], Number]) -> "Variable":
        """A replay calls `function` on its own number."""
        first = self.function
        if isinstance(function, FunctionType) and function.__closure__:  # a loop may rebind what it has captured
            cells = tuple(CellType(cell.cell_contents) for cell in function.__closure__)
            copy = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
            copy.__kwdefaults__ = function.__kwdefaults__
            function = copy
        mapped = Variable(self.slot, self.number, function if first is None else lambda n: function(first(n)))
        mapped.origin = self.origin
        return mapped

    @property
    def value(self) -> Number:
        return self.number if self.function is None else self.function(self.number)

    def fixed(self) -> Number:
        """The value, for code that decides by it."""
        self.origin.is_fixed = True
        return self.value

    @classmethod
    def __torch_function__(cls, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        args, kwargs = tree_map_only(Variable, Variable.fixed, (args, kwargs or {}))
        return func(*args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance(number, int)`. A recording holds for one type."""
        return type(self.value)


def fixed(value: Any) -> Any:
    return value.fixed() if isinstance(value, Variable) else value


def _act_as_number(name: str, function: Callable[..., object], reflects: bool = False) -> None:
    setattr(Variable, f"__{name}__", lambda self, *others: function(self.fixed(), *map(fixed, others)))
    if reflects:
        setattr(Variable, f"__r{name}__", lambda self, other: function(other, self.fixed()))


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "xor"):
    _act_as_number(_name, getattr(operator, _name), reflects=True)
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "index"):
    _act_as_number(_name, getattr(operator, _name))
for _function in (bool, int, float, hash, round, str, repr, format):
    _act_as_number(_function.__name__, _function)
