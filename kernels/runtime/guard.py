"""When a recording holds: the conditions on a later call's arguments, and on the world around it."""

import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from triton import KernelInterface

from tilewise.kernels.runtime import direct, internals
from tilewise.kernels.runtime.launch import observers
from tilewise.kernels.runtime.memory import span
from tilewise.kernels.runtime.settings import settings
from tilewise.kernels.runtime.source import Code, Source
from tilewise.kernels.runtime.variable import Number, Variable

Dims = Sequence[int | None]

_FEW_CONDITIONS, _MOST_ADDRESSES = 16, 128


class Guard:
    """Collects conditions while a launcher is recorded. Argument i is `b{i}`, and its address `p{i}`."""

    def __init__(self, arguments: Sequence[object], device: torch.device) -> None:
        self.source, self.arguments = Source(), arguments
        self.conditions: dict[str, None] = {}
        self.placement: dict[str, None] = {}  # the conditions on addresses
        self.has_users_code = False
        self.required: set[object] = set()
        self.tensors: dict[int, Tensor] = {}
        self.likeness: dict[int, str] = {}  # these come first, since only a tensor has an address
        self.layouts: dict[int, tuple[Dims, Dims]] = {}
        for i, value in enumerate(arguments):
            self._describe(i, value)
        self.spans: dict[int, range] = {}

        state, forward_ad = self.source.expression(settings), self.source.expression(torch.autograd.forward_ad)
        self._add(f"{state}.generation == {settings.generation} and {forward_ad}._current_level < 0")
        self._add(f"not {self.source.expression(observers)} and not {self.source.call(direct.has_launch_hooks)}")
        self.require(torch.get_default_dtype, (), torch.get_default_dtype())
        if device.type == "cuda":
            self.require(internals.gpu_state()[0], (), device.index)

    def watch_addresses(self) -> None:
        """The tensors must be aligned, and overlap, as they do now."""
        self.spans = {i: span(x) for i, x in self.tensors.items() if x.numel()}
        for i, mine in self.spans.items():
            self._place(f"p{i} & 15 == {mine.start & 15}")
            # A storage that was freed has the address 0, and no offset into one reaches a terabyte.
            self._place(f"(p{i} > {2**40} or p{i} > 8 * b{i}.storage_offset())")
        for i, j in itertools.combinations(self.spans, 2):
            if self._overlap(i, j):  # a view of one is then known by its place in the other
                self._place(f"p{j} - p{i} == {self.spans[j].start - self.spans[i].start}")

    def loosen(self, i: int, shape: Dims = (), strides: Dims = ()) -> None:
        """An argument is the caller's to check: of a tensor, the numbers that are None here."""
        if i in self.tensors:
            self.layouts[i] = shape, strides
        else:
            self.likeness[i] = f"type(b{i}) is {self.source.expression(type(self.arguments[i]))}"

    def require(self, function: Callable[..., object], arguments: tuple[object, ...], value: object) -> None:
        """`function(*arguments)` must give `value` again."""
        if (function, arguments) not in self.required:
            self.required.add((function, arguments))
            self._add(f"{self.source.call(function, *arguments)} == {self.source.expression(value)}")

    def follow(self, code: Any) -> None:
        """A user's class, function or kernel must stay as it is, so that an edit takes effect."""
        constant = self.source.constant
        for base in [base for base in getattr(code, "__mro__", [code]) if not is_builtin(base)]:
            self.has_users_code = True
            if isinstance(base, type):
                self._add(f"len({constant(members := vars(base))}) == {len(members)}")
                for name in [name for name in members if not name.startswith("__")]:
                    self._add(f"{constant(members)}[{name!r}] is {constant(member := members[name])}")
                    if inspect.isfunction(function := getattr(member, "fget", None) or inspect.unwrap(member)):
                        self.follow(function)
            elif inspect.isfunction(base):  # IPython's autoreload replaces its code
                self._add(f"{constant(base)}.__code__ is {constant(base.__code__)}")
            for (name, _), (_, scope) in getattr(base, "used_global_vals", {}).items():  # compiled into a kernel
                if name in scope:
                    self._add(f"{constant(scope)}[{name!r}] is {constant(scope[name])}")

    def keep_apart(self, written: Tensor) -> None:
        """An argument that is written must not come to overlap another."""
        for i, j in itertools.permutations(self.spans, 2):
            if self.tensors[i] is written and not self._overlap(i, j):
                self._place(f"not {-len(self.spans[j])} < p{j} - p{i} < {len(self.spans[i])}")

    def specialised(self, variable: Variable) -> None:
        """The kernel was compiled for this kind of number."""
        number = Code(f"b{variable.slot}")
        value = number if variable.function is None else self.source.call(variable.function, number)
        same = f"{number} == {self.source.expression(variable.number)}"
        self._add(f"({same} or {self.source.call(_kind, value)} == {self.source.expression(_kind(variable.value))})")

    def finish(self, checks: Sequence[str] = ()) -> Callable[[tuple[object, ...]], bool]:
        """`checks` are more lines, which may return False."""
        alike = internals.tensor_guard(list(self.tensors.values()), list(self.layouts.values()))
        likeness = [*self.likeness.values(), self.source.call(alike, *self._names())]
        for value in self.arguments:
            if isinstance(value, Variable) and value.is_fixed:
                self._add(f"repr(b{value.slot}) == {repr(value.number)!r}")  # 0.0 equals -0.0, and NaN nothing
        lines = [
            f"if len(arguments) != {len(self.arguments)}: return False",
            "".join(f"b{i}, " for i in range(len(self.arguments))) + "= arguments",
            f"if not ({' and '.join(likeness)}): return False",
            *self._check_addresses(),
            "try:",
            f"    if not ({' and '.join(self.conditions)}): return False",
            *(f"    {line}" for line in [*checks, "return True"]),
            # A name is gone, or a size that a later condition would refuse has become a divisor of 0.
            "except (LookupError, AttributeError, ValueError, ArithmeticError): return False",
        ]
        return self.source.define("matches", "arguments", lines)

    def _check_addresses(self) -> list[str]:
        """A block has hundreds of conditions on them, but the allocator hands out the same ones at every step."""
        reads = [f"p{i} = b{i}.data_ptr()" for i in self.spans]
        check = f"if not ({' and '.join(self.placement) or True}): return False"
        if len(self.placement) <= _FEW_CONDITIONS:
            return [*reads, check]
        good, addresses = self.source.constant(set()), "".join(f"p{i}, " for i in self.spans)
        miss = [check, f"if len({good}) > {_MOST_ADDRESSES}: {good}.clear()", f"{good}.add(addresses)"]
        return [*reads, f"if (addresses := ({addresses})) not in {good}:", *[f"    {line}" for line in miss]]

    def _describe(self, i: int, value: object) -> None:
        name, constant = f"b{i}", self.source.expression
        if isinstance(value, Tensor):
            first = next((j for j, earlier in self.tensors.items() if earlier is value), None)
            if first is None:
                self.tensors[i], self.layouts[i] = value, (value.shape, value.stride())
            else:
                self.likeness[i] = f"{name} is b{first}"
        elif value is None:
            self.likeness[i] = f"{name} is None"
        elif isinstance(value, Variable):
            self.likeness[i] = f"type({name}) is {constant(type(value.number))}"
        else:
            self.likeness[i] = f"type({name}) is {constant(type(value))} and {name} == {constant(value)}"

    def _names(self) -> list[Code]:
        return [Code(f"b{i}") for i in self.tensors]

    def _overlap(self, i: int, j: int) -> bool:
        return self.spans[i].start < self.spans[j].stop and self.spans[j].start < self.spans[i].stop

    def _place(self, condition: str) -> None:
        self.placement[condition] = None

    def _add(self, condition: str) -> None:
        self.conditions[condition] = None


def is_builtin(code: Any) -> bool:
    """Whether a class, function or kernel is Tilewise's own, or Python's."""
    code = code.fn if isinstance(code, KernelInterface) else code
    return str(getattr(code, "__module__", "")).partition(".")[0] in ("tilewise", "builtins")


def _kind(value: Number) -> object:
    """What Triton may compile in of a number."""
    if type(value) is not int:
        return type(value)
    return value == 1, value % 16 == 0, -(2**31) <= value < 2**31, value < 2**63
