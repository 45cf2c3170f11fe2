"""What an Op's class declares through its methods' parameters, and the errors for declarations that do not fit."""

import dataclasses
import inspect
import sys
from collections import namedtuple
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from tilewise.kernels.protocol import checks
from tilewise.kernels.runtime import Variable

_NUMBERS = (int, float, complex, Variable, torch.SymInt, torch.SymFloat)
_SERVICES = {"forward": ("workspace",), "backward": ("workspace", "accumulate", "skip")}


class Labelled(Protocol):
    @property
    def label(self) -> str: ...


class Signature:
    """`reference` names the inputs. Its keyword-only parameters are numbers that may change at every call."""

    def __init__(self, cls: Any) -> None:
        self.owner, self.settings = cls.__name__, tuple(f.name for f in dataclasses.fields(cls) if f.init)
        _, *parameters = inspect.signature(cls.reference).parameters.values()
        inputs = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        self.inputs = tuple(p.name for p in inputs)
        self.required = frozenset(p.name for p in inputs if p.annotation is Tensor)
        self.rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), None)
        self.numbers = tuple(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)
        self.arity = len(self.inputs) if not self.numbers else sys.maxsize  # so many inputs need no `bind`
        self.defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        if not self.inputs and not self.rest:
            raise TypeError(f"{self.owner}.reference must take self and then its input tensors")
        declared = vars(cls).get("input_dtypes", {})
        if unknown := declared.keys() - set(self.inputs):
            raise TypeError(f"{self.owner}.input_dtypes names {min(unknown)!r}, which is no input of its reference")
        by_position = tuple((self.inputs.index(name), dtypes) for name, dtypes in declared.items())
        # A subclass may give the inputs other names.
        owner = next(base for base in cls.__mro__ if "input_dtypes" in vars(base))
        self.input_dtypes: Any = (
            owner.signature.input_dtypes if owner.input_dtypes and owner is not cls else by_position
        )
        self.Gradients: Any = cls.Gradients or namedtuple("Gradients", self.inputs, rename=True)
        methods = ("forward", "backward", "outputs", "reference_backward")
        self.keywords = {method: self._keywords_of(method, getattr(cls, method)) for method in methods}
        self.takes_skip = "skip" in self.keywords["backward"] and "skip" not in self.numbers

    def bind(self, op: Labelled, inputs: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
        """The inputs and then the numbers, in order. It consumes `named`."""
        extra = len(inputs) - len(self.inputs)
        if (extra == 0 or (extra > 0 and self.rest)) and tuple(named) == self.numbers:
            return inputs + tuple(named.values())
        label = op.label
        if extra > 0 and not self.rest:
            raise TypeError(f"{label}() takes ({', '.join(self.inputs)}), but got {len(inputs)} arguments")
        for name in self.inputs[len(inputs) :] + self.numbers:
            if name not in named and name not in self.defaults:
                raise TypeError(f"{label}() is missing its argument {name}")
            inputs += (named.pop(name) if name in named else self.defaults[name],)
        if named:
            raise TypeError(f"{label}() got unexpected arguments: {', '.join(named)}. Settings go to {self.owner}(...)")
        return inputs

    def split(self, arguments: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """What `bind` gave, as the inputs and the numbers by name."""
        count = len(arguments) - len(self.numbers)
        return tuple(arguments[:count]), dict(zip(self.numbers, arguments[count:], strict=True))

    def named(self, inputs: Sequence[Any]) -> dict[str, Any]:
        rest = [f"{self.rest}[{i}]" for i in range(len(inputs) - len(self.inputs))]
        return dict(zip([*self.inputs, *rest], inputs, strict=True))

    def check(self, label: str, inputs: Sequence[object]) -> None:
        """The inputs are tensors on one device, or None."""
        named = self.named(inputs)
        for name, value in named.items():
            if isinstance(value, int | float) and name not in self.required:
                raise TypeError(
                    f"{label}(): {name} must be a Tensor or None, but got {type(value).__name__}. A number is a "
                    f"field of {self.owner}, or a keyword-only parameter of {self.owner}.reference"
                )
        checks.check_tensors(label, [name for name in named if name not in self.required], **named)

    def check_numbers(self, label: str, numbers: dict[str, object]) -> None:
        for name, value in numbers.items():
            if not isinstance(value, _NUMBERS):
                raise TypeError(
                    f"{label}(): {name} must be a number, but got {type(value).__name__}. A tensor is a positional "
                    f"parameter of {self.owner}.reference, and anything else a field of {self.owner}"
                )

    def call(self, op: object, method: str, tensors: Sequence[object], offered: dict[str, Any]) -> Any:
        """`op.method(*tensors)`, with those of the `offered` keywords that it names."""
        return getattr(op, method)(*tensors, **{keyword: offered[keyword] for keyword in self.keywords[method]})

    def check_count(self, op: object, name: str, groups: dict[str, int]) -> None:
        """The method can take so many tensors of each group."""
        method = getattr(op, name)
        code = method.__code__
        count, taken = sum(groups.values()), code.co_argcount - 1
        least = taken - len(method.__defaults__ or ())
        if count < least or (count > taken and not code.co_flags & inspect.CO_VARARGS):
            parts = ", then ".join(f"{n} {group}" for group, n in groups.items() if n)
            found = ", ".join(code.co_varnames[1 : code.co_argcount])
            raise TypeError(f"{self.owner}.{name} takes ({found}), but must take {count} tensors: {parts}")

    def _keywords_of(self, name: str, method: Callable[..., object]) -> tuple[str, ...]:
        parameters = inspect.signature(method).parameters.values()
        if any(p.kind is p.VAR_KEYWORD for p in parameters):
            return self.numbers
        keywords = tuple(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)
        known = self.numbers + _SERVICES.get(name, ())
        for keyword in keywords:
            if keyword not in known:
                raise TypeError(
                    f"{self.owner}.{name} asks for {keyword}=, but can only get: {', '.join(known) or 'no keywords'}"
                )
        return keywords
