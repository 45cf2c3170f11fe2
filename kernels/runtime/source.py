"""Writing a recording out as Python. Walking its nested arguments at each call would cost more than the launches."""

from collections.abc import Callable
from typing import Any


class Code(str):
    """An expression, to be evaluated at each call."""


class Source:
    """The constants of some generated functions, and the means to write them."""

    def __init__(self) -> None:
        self.constants: dict[str, object] = {}
        self.names: dict[int, str] = {}

    def expression(self, value: object) -> str:
        """Python that builds `value`, in which each `Code` is evaluated. All else is built only once."""
        if isinstance(value, Code):
            return value
        if isinstance(value, tuple | list) and _has_code(value):
            items = "".join(f"{self.expression(item)}, " for item in value)
            if hasattr(value, "_fields"):
                return f"{self.expression(type(value))}({items})"
            return f"({items})" if isinstance(value, tuple) else f"[{items}]"
        if value is None or type(value) in (int, bool, str) or _are_integers(value):
            return repr(value)
        return self.constant(value)

    def constant(self, value: object) -> str:
        """A name for this very object."""
        name = self.names.setdefault(id(value), f"constant_{len(self.names)}")
        self.constants[name] = value
        return name

    def call(self, function: object, *args: object, **named: object) -> Code:
        keywords = [f"{name}={self.expression(value)}" for name, value in named.items()]
        return Code(f"{self.expression(function)}({', '.join([*map(self.expression, args), *keywords])})")

    def define(self, name: str, parameters: str, lines: list[str]) -> Callable[..., Any]:
        text = "\n    ".join([f"def {name}({parameters}):", *lines])
        exec(compile(text, f"<tilewise {name}>", "exec"), self.constants)
        return self.constants.pop(name)  # type: ignore[return-value]


def _are_integers(value: object) -> bool:
    return type(value) is tuple and all(type(x) is int for x in value)


def _has_code(value: object) -> bool:
    return any(map(_has_code, value)) if isinstance(value, tuple | list) else isinstance(value, Code)
