"""The suite that an Op declares with its `cases`."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tilewise.autograd.op import Op, registered
from tilewise.benchmarks.declare import Case, Role, Suite
from tilewise.benchmarks.report.results import BenchmarkError
from tilewise.kernels.costs.operators import attention_scores
from tilewise.kernels.launchers import specs_of
from tilewise.kernels.op import Specs
from tilewise.kernels.spec import Spec


def ops_in(module: ModuleType) -> list[Op]:
    """Those that it defines, each with the settings of its last instance at the top level, or else the defaults."""
    values = list(vars(module).values())
    instances = {type(value): value for value in values if isinstance(value, Op)}
    own = [cls for cls in registered().values() if cls.__module__ == module.__name__]
    own = [cls for cls in own if cls.cases] or own
    try:
        return [instances[cls] if cls in instances else cls() for cls in own]
    except TypeError as error:
        raise BenchmarkError(f"{error}. Make an instance at the file's top level, which is then measured") from None


def suite_of(op: Op) -> Suite:
    """The Op against its reference, on normal values, in float32 and in the first 16-bit dtype that it takes."""
    names = _input_names(op)
    if missing := [name for name in op.signature.numbers if name not in op.signature.defaults]:
        raise BenchmarkError(f"{type(op).__name__}.reference needs a default for {missing[0]}, to be measured with")
    numbers = {name: op.signature.defaults[name] for name in op.signature.numbers}
    narrow = [dtype for dtype in (torch.bfloat16, torch.float16) if dtype in op.dtypes]
    dtypes = [dtype for dtype in (*narrow[:1], torch.float32) if dtype in op.dtypes] or list(op.dtypes)[:1]

    def inputs(case: Case) -> list[Tensor | None]:
        return [None if spec is None else case.randn(*spec.shape) for spec in specs(case)]

    def specs(case: Case) -> Specs:
        shapes = [case.parameters[name] for name in names]
        return [None if shape is None else Spec(shape, case.dtype) for shape in shapes]

    def traffic(case: Case) -> tuple[float, float]:
        """Forward reads the inputs and writes the results. Backward reads as much, and writes the gradients."""
        outputs = specs_of(op, [spec and spec.empty("meta") for spec in specs(case)], numbers)
        read, written = _bytes(specs(case)), _bytes(outputs[: len(outputs) - op.saves])
        return read + written, 2 * read + written

    def flops(case: Case) -> tuple[float, float]:
        forward = _useful_flops(op, specs(case), [False] * len(names))
        return forward, _useful_flops(op, specs(case), [spec is not None for spec in specs(case)]) - forward

    cases = []
    for i, shapes in enumerate(op.cases):
        named: dict[str, Any] = {
            name: None if shape is None else tuple(shape) for name, shape in zip(names, shapes, strict=True)
        }
        roles: list[Role] = ["report", "tune"] if i or len(op.cases) == 1 else []
        roles += [] if i else ["small"]
        cases += [Case(_name(op, shapes), dtype=dtype, role=role, **named) for role in roles for dtype in dtypes]
    return Suite(
        op.name,
        description=f"{op!r} against its reference.",
        inputs=inputs,
        providers={op.name: op, "eager": op.reference},
        cases=cases,
        passes=("forward", "forward+backward") if op.defines("backward") else ("forward",),
        bytes=traffic,
        flops=flops if flops(cases[0])[0] else None,
    )


def _useful_flops(op: Op, inputs: Specs, wanted: Sequence[bool]) -> int:
    with _MaskedAttention() as masked:
        return op.flops(inputs, wanted) - masked.flops


class _MaskedAttention(TorchFunctionMode):
    """Adds up the FLOPs that PyTorch's counter gives to causal attention for scores which nothing needs."""

    flops = 0

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        kwargs = kwargs or {}
        if func is torch.nn.functional.scaled_dot_product_attention:
            self._add(*args, **kwargs)
        return func(*args, **kwargs)

    def _add(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: object = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **_: object,
    ) -> None:
        masked = attention_scores(query, key, False) - attention_scores(query, key, is_causal)
        with_keys = 1 + query.requires_grad + key.requires_grad  # products: one forward, and one for each gradient
        with_values = 1 + (query.requires_grad or key.requires_grad) + value.requires_grad
        self.flops += 2 * masked * (with_keys * query.shape[-1] + with_values * value.shape[-1])


def _input_names(op: Op) -> list[str]:
    try:
        names = list(op.signature.named(op.cases[0]))
        for case in op.cases:
            for _, shape in zip(names, case, strict=True):
                torch.Size(shape or ())
        return names
    except (IndexError, TypeError, ValueError):
        example = ", ".join("(64, 96)" for _ in op.signature.inputs)
        raise BenchmarkError(
            f"{type(op).__name__}.cases must list a shape for each of ({', '.join(op.signature.inputs)}), in a small "
            f"case and then in those to measure: cases = [[{example}], ...]"
        ) from None


def _name(op: Op, shapes: Sequence[Sequence[int] | None]) -> str:
    """As many of the shapes as tell the cases apart."""
    count = next(n for n in range(1, len(shapes) + 1) if n == len(shapes) or _are_distinct(op, n))
    return " ".join("none" if shape is None else "x".join(map(str, shape)) or "scalar" for shape in shapes[:count])


def _are_distinct(op: Op, count: int) -> bool:
    return len({repr(case[:count]) for case in op.cases}) == len(op.cases)


def _bytes(specs: Specs) -> int:
    return sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in specs if spec is not None)
