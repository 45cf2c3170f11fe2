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
from tilewise.kernels.runtime.memory import are_apart, span
from tilewise.kernels.runtime.settings import settings
from tilewise.kernels.runtime.source import Code, Source
from tilewise.kernels.runtime.variable import Number, Variable

Dims = Sequence[int | None]

_FEW_ADDRESS_CONDITIONS = 16  # with more, a guard remembers the addresses that have passed them
_MOST_REMEMBERED = 128  # sets of addresses


class Guard:
    """Collects conditions while a launcher is recorded. Argument i is `b{i}`, and its address `p{i}`."""

    def __init__(self, arguments: Sequence[object], device: torch.device) -> None:
        self.source, self.arguments = Source(), arguments
        self.type_conditions: dict[int, str] = {}  # by argument. They come first, since only a tensor has an address
        self.address_conditions: list[str] = []
        self.conditions: list[str] = []  # all others
        self.flags: set[object] = set()  # those that `require` has read
        self.has_users_code = False
        self.tensors: dict[int, Tensor] = {}  # the distinct ones, by argument
        self.layouts: dict[int, tuple[Dims, Dims]] = {}  # their shapes and strides
        self.spans: dict[int, range] = {}  # their addresses
        for i, value in enumerate(arguments):
            self._describe(i, value)

        state, forward_ad, watching = map(self.source.constant, (settings, torch.autograd.forward_ad, observers))
        self.conditions += [f"{state}.generation == {settings.generation}", f"{forward_ad}._current_level < 0"]
        self.conditions += [f"not {watching}", f"not {self.source.call(direct.has_launch_hooks)}"]
        self.require(torch.get_default_dtype)
        if device.type == "cuda":
            self.conditions.append(f"{self.source.call(internals.gpu_state()[0])} == {device.index}")

    def watch_addresses(self) -> None:
        """The tensors must be aligned, and overlap, as they do now."""
        self.spans = {i: span(x) for i, x in self.tensors.items() if x.numel()}
        for i, mine in self.spans.items():
            self.address_conditions.append(f"p{i} & 15 == {mine.start & 15}")
            # A storage that was freed has the address 0, and no offset into one reaches a terabyte.
            self.address_conditions.append(f"(p{i} > {2**40} or p{i} > 8 * b{i}.storage_offset())")
        for i, j in itertools.combinations(self.spans, 2):
            if not are_apart(self.tensors[i], self.tensors[j]):  # a view of one may be recorded as a part of the other
                self.address_conditions.append(f"p{j} - p{i} == {self.spans[j].start - self.spans[i].start}")

    def loosen(self, i: int, shape: Dims = (), strides: Dims = ()) -> None:
        """Accept any number where a tensor has None here, or any value of another argument's type."""
        if i in self.tensors:
            self.layouts[i] = shape, strides
        else:
            self.type_conditions[i] = f"type(b{i}) is {self.source.expression(type(self.arguments[i]))}"

    def require(self, flag: Callable[..., Any], *arguments: object) -> Any:
        """`flag(*arguments)`, which must give the same again."""
        value = flag(*arguments)
        if (flag, arguments) not in self.flags:
            self.flags.add((flag, arguments))
            self.conditions.append(f"{self.source.call(flag, *arguments)} == {self.source.expression(value)}")
        return value

    def follow(self, code: Any) -> None:
        """A user's class, function or kernel must stay as it is, so that an edit takes effect."""
        constant = self.source.constant
        for base in [base for base in getattr(code, "__mro__", [code]) if not is_builtin(base)]:
            self.has_users_code = True
            if isinstance(base, type):
                self.conditions.append(f"len({constant(members := vars(base))}) == {len(members)}")
                for name in [name for name in members if not name.startswith("__")]:
                    self.conditions.append(f"{constant(members)}[{name!r}] is {constant(member := members[name])}")
                    if inspect.isfunction(function := getattr(member, "fget", None) or inspect.unwrap(member)):
                        self.follow(function)
            elif inspect.isfunction(base):  # IPython's autoreload replaces its code
                self.conditions.append(f"{constant(base)}.__code__ is {constant(base.__code__)}")
            for (name, _), (_, scope) in getattr(base, "used_global_vals", {}).items():  # compiled into a kernel
                if name in scope:
                    self.conditions.append(f"{constant(scope)}[{name!r}] is {constant(scope[name])}")

    def keep_apart(self, written: Tensor) -> None:
        """An argument that is written must not come to overlap another."""
        for i, j in itertools.permutations(self.spans, 2):
            if self.tensors[i] is written and are_apart(written, self.tensors[j]):
                self.address_conditions.append(f"not {-len(self.spans[j])} < p{j} - p{i} < {len(self.spans[i])}")

    def specialised(self, variable: Variable) -> None:
        """A kernel was compiled for this number, so a later one must be of the same `_kind`."""
        number = Code(f"b{variable.slot}")
        value = number if variable.function is None else self.source.call(variable.function, number)
        same = f"{number} == {self.source.expression(variable.number)}"
        kind = self.source.expression(_kind(variable.value))
        self.conditions.append(f"({same} or {self.source.call(_kind, value)} == {kind})")

    def finish(self, checks: Sequence[str] = ()) -> Callable[[tuple[object, ...]], bool]:
        """The function that tests a later call's arguments. `checks` are more lines for it, which may return False."""
        alike = internals.tensor_guard(list(self.tensors.values()), list(self.layouts.values()))
        types = [*self.type_conditions.values(), self.source.call(alike, *[Code(f"b{i}") for i in self.tensors])]
        for value in self.arguments:
            if isinstance(value, Variable) and value.is_fixed:
                self.conditions.append(f"repr(b{value.slot}) == {repr(value.number)!r}")  # for -0.0 and NaN
        lines = [
            f"if len(arguments) != {len(self.arguments)}: return False",
            "".join(f"b{i}, " for i in range(len(self.arguments))) + "= arguments",
            f"if not ({_all_of(types)}): return False",
            *self._check_addresses(),
            "try:",
            f"    if not ({_all_of(self.conditions)}): return False",
            *(f"    {line}" for line in [*checks, "return True"]),
            # A name is gone, or a size that a later condition would refuse has become a divisor of 0.
            "except (LookupError, AttributeError, ValueError, ArithmeticError): return False",
        ]
        return self.source.define("matches", "arguments", lines)

    def _check_addresses(self) -> list[str]:
        """A block has hundreds of conditions on them, but the allocator hands out the same ones at every step."""
        reads = [f"p{i} = b{i}.data_ptr()" for i in self.spans]
        check = f"if not ({_all_of(self.address_conditions)}): return False"
        if len(self.address_conditions) <= _FEW_ADDRESS_CONDITIONS:
            return [*reads, check]
        good, addresses = self.source.constant(set()), "".join(f"p{i}, " for i in self.spans)
        miss = [check, f"if len({good}) > {_MOST_REMEMBERED}: {good}.clear()", f"{good}.add(addresses)"]
        return [*reads, f"if (addresses := ({addresses})) not in {good}:", *[f"    {line}" for line in miss]]

    def _describe(self, i: int, value: object) -> None:
        name, constant = f"b{i}", self.source.expression
        if isinstance(value, Tensor):
            first = next((j for j, earlier in self.tensors.items() if earlier is value), None)
            if first is None:
                self.tensors[i], self.layouts[i] = value, (value.shape, value.stride())
            else:
                self.type_conditions[i] = f"{name} is b{first}"
        elif value is None:
            self.type_conditions[i] = f"{name} is None"
        elif isinstance(value, Variable):
            self.type_conditions[i] = f"type({name}) is {constant(type(value.number))}"
        else:
            self.type_conditions[i] = f"type({name}) is {constant(type(value))} and {name} == {constant(value)}"


def _all_of(conditions: Sequence[str]) -> str:
    return " and ".join(dict.fromkeys(conditions)) or "True"


def is_builtin(code: Any) -> bool:
    """Whether a class, function or kernel is Tilewise's own, or Python's."""
    code = code.fn if isinstance(code, KernelInterface) else code
    return str(getattr(code, "__module__", "")).partition(".")[0] in ("tilewise", "builtins")


def _kind(value: Number) -> object:
    """What Triton may compile in of a number."""
    if type(value) is not int:
        return type(value)
    return value == 1, value % 16 == 0, -(2**31) <= value < 2**31, value < 2**63
