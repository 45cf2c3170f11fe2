"""What a user's Python reads besides its arguments. A replay skips that Python, so it must know all of it.

The bytecode gives each chain of names, such as `config.block`. One that leads to a constant or to more code becomes a
condition of the recording. One that leads to anything else, such as a dict or `random.random`, rules replay out.
"""

import builtins
import dataclasses
import dis
import enum
import functools
import inspect
from collections.abc import Iterator, Sequence
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from triton.runtime import Autotuner, Heuristics, KernelInterface

from tilewise.kernels.runtime.source import Source

_CONSTANTS = (type(None), bool, int, float, complex, str, bytes, range, enum.Enum, torch.dtype, torch.device)
# What these define depends on its arguments alone, or else the recorder sees it.
_PURE = {"tilewise", "triton", "builtins", "math", "operator", "_operator", "functools", "itertools", "typing"}
_IMPURE = {print, input, open, eval, exec, id, globals, vars, setattr, next, breakpoint}
_TORCH_MODULES = (
    torch._C._VariableFunctions,
    torch.functional,
    torch.nn.functional,
    torch.fft,
    torch.linalg,
    torch.special,
)
_TORCH_QUERIES = (torch.Size, torch.Tensor, torch.finfo, torch.iinfo, torch.device, torch.no_grad, torch.is_tensor)
_TORCH_QUERIES += (torch.cuda.get_device_properties, torch.cuda.get_device_capability)  # type: ignore[assignment]
# No operator shows what these read.
_UNSEEN_METHODS = {"tolist", "numpy", "data_ptr", "untyped_storage", "storage_offset"}
_SIDE_EFFECTS = {"STORE_GLOBAL", "STORE_ATTR", "IMPORT_NAME"}
_GENERATED = {"__init__", "__repr__", "__eq__", "__hash__", "__setattr__", "__delattr__", "__replace__"}
_NOT_REPLAYED = ("reference", "flops", "autocast")  # how the names of an Op's other methods start


class Readings:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.conditions: dict[str, None] = {}
        self.are_known = True
        self._followed: dict[int, object] = {}
        self.names: set[str] = set()  # that the followed code uses
        self._members: list[tuple[type, str]] = []  # of the followed classes, until some code uses their name

    def follow(self, value: object) -> None:
        """A function, kernel or Op that runs while a launcher is recorded."""
        self.are_known &= self._is_fixed(value)
        while used := [(cls, name) for cls, name in self._members if name in self.names]:
            self._members = [member for member in self._members if member not in used]
            self.are_known &= all(self._member(cls, name) for cls, name in used)

    def _is_fixed(self, value: Any) -> bool:
        """Whether, under the conditions, the object behaves the same at every call."""
        if isinstance(value, _CONSTANTS) or id(value) in self._followed:
            return True
        self._followed[id(value)] = value
        if isinstance(value, KernelInterface):
            return self._kernel(value)
        if isinstance(value, tuple | frozenset):
            return self._are_fixed(value)
        if isinstance(value, MethodType):
            return self._are_fixed([value.__self__, value.__func__])
        if isinstance(value, BuiltinFunctionType) and not isinstance(value.__self__, ModuleType | type | None):
            return self._is_fixed(value.__self__)
        if isinstance(value, functools.partial):
            return self._are_fixed([value.func, *value.args, *value.keywords.values()])
        if isinstance(value, property | staticmethod | classmethod | functools.cached_property):
            return self._is_fixed(getattr(value, "fget", None) or getattr(value, "func", None) or value.__func__)  # type: ignore[union-attr]
        if _is_library(value):
            return True
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if dataclasses.is_dataclass(value) and value.__dataclass_params__.frozen:  # type: ignore[union-attr]
            return self._are_fixed([type(value), *getattr(value, "__dict__", {}).values()])
        return False

    def _are_fixed(self, values: Any) -> bool:
        return all(map(self._is_fixed, values))

    def _kernel(self, kernel: Any) -> bool:
        """Its decorators run on the host. Its body is compiled, and Triton lists the globals that went into it."""
        hooks: list[object] = []
        while isinstance(kernel, KernelInterface):
            if isinstance(kernel, Heuristics):
                hooks += kernel.values.values()
            elif isinstance(kernel, Autotuner):
                hooks += [kernel.early_config_prune, *(config.pre_hook for config in kernel.configs)]
            for (name, _), (_, scope) in getattr(kernel, "used_global_vals", {}).items():
                if name in scope:
                    self._require(f"{self.source.constant(scope)}[{name!r}]", scope[name])
            kernel = kernel.fn
        return self._are_fixed(hooks)

    def _class(self, cls: type) -> bool:
        """Python calls its special methods, and a library those that it overrides. Others count once they are named."""
        libraries = [base for base in cls.__mro__ if _is_library(base)]
        members = {name: x for base in reversed(cls.__mro__) if base not in libraries for name, x in vars(base).items()}
        called = []
        for name, member in members.items():
            is_code = isinstance(member, FunctionType | property | staticmethod | classmethod)
            if name.startswith("__"):
                called += [name] if is_code and not (dataclasses.is_dataclass(cls) and name in _GENERATED) else []
            elif is_code and any(name in vars(base) for base in libraries) and not name.startswith(_NOT_REPLAYED):
                called.append(name)
            else:
                self._members.append((cls, name))
        if "reference" in members and "outputs" not in members:  # it then gives the results' shapes
            called.append("reference")
        factories = [field.default_factory for field in getattr(cls, "__dataclass_fields__", {}).values()]
        has_fixed_fields = self._are_fixed(factory for factory in factories if factory is not dataclasses.MISSING)
        return has_fixed_fields and all(self._member(cls, name) for name in called)

    def _member(self, cls: type, name: str) -> bool:
        self._require(f"{self.source.constant(cls)}.{name}", getattr(cls, name))
        return self._is_fixed(inspect.getattr_static(cls, name))

    def _function(self, function: FunctionType) -> bool:
        code = function.__code__
        self._require(f"{self.source.constant(function)}.__code__", code)  # IPython's autoreload replaces it
        self.names.update(names_in(code))
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if not self._are_fixed([function.__defaults__, *(function.__kwdefaults__ or {}).values()]):
            return False
        if not _UNSEEN_METHODS.isdisjoint(names_in(code)):
            return False
        for opname, name, attributes in _chains_in(code):
            if opname in _SIDE_EFFECTS or (opname == "STORE_DEREF" and name in cells):
                return False
            if opname == "LOAD_GLOBAL":
                scope = function.__globals__ if name in function.__globals__ else vars(builtins)
                root = f"{self.source.constant(scope)}[{name!r}]"
            elif opname == "LOAD_DEREF" and name in cells:
                root = f"{self.source.constant(cells[name])}.cell_contents"
            else:
                continue
            if not self._chain(root, attributes):
                return False
        return True

    def _chain(self, root: str, attributes: Sequence[str]) -> bool:
        expression = root
        try:
            first = value = self.source.evaluate(root)
            for attribute in attributes:
                if isinstance(value, _CONSTANTS):
                    break
                expression, value = f"{expression}.{attribute}", getattr(value, attribute)
        except (LookupError, AttributeError, ValueError):  # the name has no value yet
            return False
        in_library = first is torch or (isinstance(first, ModuleType) and _is_library(first))
        if not in_library or (isinstance(value, _CONSTANTS) and not isinstance(value, torch.dtype)):  # or a flag of it
            self._require(expression, value)
        return self._is_fixed(value)

    def _require(self, expression: str, value: object) -> None:
        name = self.source.constant(value)
        equal = f" or {expression} == {name}" if isinstance(value, MethodType) else ""  # these are made at each use
        equal = f" or repr({expression}) == {repr(value)!r}" if isinstance(value, int | float | str) else equal
        self.conditions[f"({expression} is {name}{equal})"] = None


def _is_library(value: object) -> bool:
    """Whether it comes from a library, and reads no state of the process."""
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] in _PURE - {"builtins"}
    is_code = callable(value) and hasattr(value, "__name__")
    module = getattr(value if is_code else type(value), "__module__", None) or ""
    if module.partition(".")[0] == "torch":
        name = getattr(value, "__name__", "")
        is_operator = module.startswith("torch._ops") or any(getattr(m, name, None) is value for m in _TORCH_MODULES)
        return is_operator or any(value is query for query in _TORCH_QUERIES)
    if module == "builtins":
        return is_code and value not in _IMPURE
    return module.partition(".")[0] in _PURE


def _chains_in(code: CodeType) -> Iterator[tuple[str, str, list[str]]]:
    """Each instruction's name and argument, and the attributes that are then read from its value."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for i, step in enumerate(steps):
        attributes = []
        while (i := i + 1) < len(steps) and steps[i].opname in ("LOAD_ATTR", "LOAD_METHOD"):
            if steps[i].is_jump_target:
                break
            attributes.append(steps[i].argval)
        yield step.opname, step.argval, attributes
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _chains_in(constant)


def names_in(code: CodeType) -> Iterator[str]:
    """The globals and attributes that it uses, in its inner functions too."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)
