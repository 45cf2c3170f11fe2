"""The suite that an Op declares with its `cases`."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from inspect import signature
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tilewise.autograd.op import Op, registered
from tilewise.autograd.settings import settings_of
from tilewise.benchmarks.declare import Case, Provider, Role, Suite
from tilewise.benchmarks.report.results import BenchmarkError
from tilewise.kernels.activation.definition import Activation, as_activation
from tilewise.kernels.costs.operators import attention_scores
from tilewise.kernels.protocol.launchers import specs_of
from tilewise.kernels.protocol.op import Shapes, Specs
from tilewise.kernels.protocol.spec import Spec

Parameters = dict[str, Any]

_CASE_KEYWORDS = frozenset(Case.__init__.__kwdefaults__ or ())


def ops_in(module: ModuleType) -> list[Op]:
    """The module's Ops, each with the settings of its last instance at the top level, or else the defaults."""
    values = list(vars(module).values())
    instances = {type(value): value for value in values if isinstance(value, Op)}
    own = [cls for cls in registered().values() if cls.__module__ == module.__name__]
    own = [cls for cls in own if cls.cases] or own
    try:
        return [instances[cls] if cls in instances else cls() for cls in own]
    except TypeError as error:
        raise BenchmarkError(f"{error}. Make an instance at the file's top level, which is then measured") from None


def suite_of(op: Op) -> Suite:
    """The Op against its reference, on normal values, in float32 and in the first 16-bit dtype that it takes.

    A case's parameters are its dimensions, or else its inputs' shapes, and then the Op's settings.
    """
    if missing := [name for name in op.signature.numbers if name not in op.signature.defaults]:
        raise BenchmarkError(f"{type(op).__name__}.reference needs a default for {missing[0]}, to be measured with")
    numbers = {name: op.signature.defaults[name] for name in op.signature.numbers}
    narrow = [dtype for dtype in (torch.bfloat16, torch.float16) if dtype in op.dtypes]
    dtypes = [dtype for dtype in (*narrow[:1], torch.float32) if dtype in op.dtypes] or list(op.dtypes)[:1]
    declared = _by_dimensions(op) if op.defines("input_shapes") else _by_shapes(op)

    def inputs(case: Case) -> list[Tensor | None]:
        return [None if spec is None else case.randn(*spec.shape) for spec in _specs(op, case)]

    def traffic(case: Case) -> tuple[float, float]:
        """Forward reads the inputs and writes the results. Backward reads as much, and writes the gradients."""
        configured, specs = _op_for(op, case), _specs(op, case)
        outputs = specs_of(configured, [spec and spec.empty("meta") for spec in specs], numbers)
        read, written = _bytes(specs), _bytes(outputs[: len(outputs) - configured.saves])
        return read + written, 2 * read + written

    def flops(case: Case) -> tuple[float, float]:
        configured, specs = _op_for(op, case), _specs(op, case)
        forward = _useful_flops(configured, specs, [False] * len(specs))
        return forward, _useful_flops(configured, specs, [spec is not None for spec in specs]) - forward

    cases = []  # the first one declared is the small case. If it is the only one, it is measured too
    for i, (name, parameters) in enumerate(declared):
        roles: list[Role] = ["report", "tune"] if i or len(declared) == 1 else []
        roles += [] if i else ["small"]
        cases += [Case(name, dtype=dtype, role=role, **parameters) for role in roles for dtype in dtypes]
    return Suite(
        op.name,
        description=f"{op!r} against its reference.",
        inputs=inputs,
        # A resumed run's digest of the code sees the Op inside a partial, and not inside a closure.
        providers={op.name: Provider(build=partial(_op_for, op)), "eager": Provider(build=partial(_reference_for, op))},
        cases=cases,
        passes=("forward", "forward+backward") if op.defines("backward") else ("forward",),
        bytes=traffic,
        flops=flops if flops(cases[0])[0] else None,
    )


def _by_dimensions(op: Op) -> list[tuple[str, Parameters]]:
    """Each case's name and parameters, from dicts of dimensions and settings."""
    owner, dimensions, settings = type(op).__name__, signature(op.input_shapes).parameters, _settings(op)
    if taken := dimensions.keys() & _CASE_KEYWORDS:
        raise BenchmarkError(f"{owner}.input_shapes cannot call a dimension {min(taken)!r}, which benchmarks use")
    defaults = {name: p.default for name, p in dimensions.items() if p.default is not p.empty} | settings
    required, known = dimensions.keys() - defaults.keys(), dict.fromkeys([*dimensions, *settings])
    found = []
    for case in op.cases or [()]:
        if not isinstance(case, Mapping) or not required <= case.keys() <= known.keys():
            raise BenchmarkError(
                f"{owner}.cases must list dicts, each with the dimensions of input_shapes ({', '.join(dimensions)}) "
                f"and any settings, but has {case!r}"
            )
        given = {name: _as_parameter(value) for name, value in case.items()}
        name = " ".join(f"{key}={value}" for key, value in given.items())
        found.append((name, {key: (defaults | given)[key] for key in known}))
    return found


def _by_shapes(op: Op) -> list[tuple[str, Parameters]]:
    """Each case's name and parameters, from lists of shapes."""
    try:
        cases = [_by_input(op, case) for case in op.cases or [()]]
    except (TypeError, ValueError):
        example = ", ".join("(64, 96)" for _ in op.signature.inputs)
        raise BenchmarkError(
            f"{type(op).__name__}.cases must list a shape for each of ({', '.join(op.signature.inputs)}), in a small "
            f"case and then in those to measure: cases = [[{example}], ...]. Dicts of dimensions need input_shapes()"
        ) from None
    return [(_name(op, list(shapes.values())), shapes | _settings(op)) for shapes in cases]


def _by_input(op: Op, shapes: Any) -> Parameters:
    if not shapes:
        raise ValueError("there is no shape")
    return op.signature.named([None if shape is None else tuple(torch.Size(shape)) for shape in shapes])


def _settings(op: Op) -> Parameters:
    """The Op's settings whose names are free to be a case's parameters."""
    taken = {*_CASE_KEYWORDS, *op.signature.inputs}
    return {name: _as_parameter(getattr(op, name)) for name in op.signature.settings if name not in taken}


def _as_parameter(setting: object) -> object:
    """An activation and a dtype go by their names, as on the command line."""
    if isinstance(setting, torch.dtype):
        return str(setting).removeprefix("torch.")
    return setting.name if isinstance(setting, Activation) else setting


def _op_for(op: Op, case: Case) -> Op:
    """The Op with the case's settings."""
    changed = {name: case.parameters[name] for name, own in _settings(op).items() if case.parameters[name] != own}
    for setting in settings_of(type(op)):
        if isinstance(text := changed.get(setting.name), str) and setting.schema != "str?":
            changed[setting.name] = as_activation(text) if setting.schema is None else getattr(torch, text)
    return op.with_(**changed) if changed else op


def _reference_for(op: Op, case: Case) -> Callable[..., object]:
    return _op_for(op, case).reference


def _specs(op: Op, case: Case) -> Specs:
    """The shape and dtype of each input in this case."""
    op = _op_for(op, case)
    if op.defines("input_shapes"):
        given = op.input_shapes(**{name: case.parameters[name] for name in signature(op.input_shapes).parameters})
    else:
        given = [case.parameters[name] for name in _by_input(op, op.cases[0])]
    try:
        shapes = _by_input(op, given).values()
    except (TypeError, ValueError):
        raise BenchmarkError(
            f"{type(op).__name__}.input_shapes must return a list with a shape for each of "
            f"({', '.join(op.signature.inputs)}), but gave {given!r}"
        ) from None
    return [None if shape is None else Spec(shape, case.dtype) for shape in shapes]


def _useful_flops(op: Op, inputs: Specs, wanted: Sequence[bool]) -> int:
    with _MaskedAttention() as masked:
        return op.flops(inputs, wanted) - masked.flops


class _MaskedAttention(TorchFunctionMode):
    """Adds up the FLOPs that PyTorch's counter gives to causal attention for scores which nothing needs."""

    flops = 0

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        kwargs = kwargs or {}
        if func is torch.nn.functional.scaled_dot_product_attention:
            names = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"
            given = dict(zip(names, args, strict=False)) | kwargs
            if given.get("is_causal"):
                self._add(given["query"], given["key"], given["value"])
        return func(*args, **kwargs)

    def _add(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        masked = attention_scores(query, key, is_causal=False) - attention_scores(query, key, is_causal=True)
        with_keys = 1 + query.requires_grad + key.requires_grad  # products: one forward, and one for each gradient
        with_values = 1 + (query.requires_grad or key.requires_grad) + value.requires_grad
        self.flops += 2 * masked * (with_keys * query.shape[-1] + with_values * value.shape[-1])


def _name(op: Op, shapes: Shapes) -> str:
    """A case's name: its first shapes, as many as tell the cases apart."""
    lengths = range(1, len(shapes))
    distinct = [n for n in lengths if len({repr(list(case)[:n]) for case in op.cases}) == len(op.cases)]
    shown = shapes[: min(distinct, default=len(shapes))]
    return " ".join("none" if shape is None else "x".join(map(str, shape)) or "scalar" for shape in shown)


def _bytes(specs: Specs) -> int:
    return sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in specs if spec is not None)
