"""Differentiable add and multiply, and the sum that undoes a broadcast."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewise.autograd.op import Op
from tilewise.kernels.arithmetic import op as level_1
from tilewise.kernels.arithmetic.op import Operand, operands
from tilewise.kernels.protocol import checks
from tilewise.kernels.protocol.backward import Backward
from tilewise.kernels.protocol.op import Tensors
from tilewise.kernels.protocol.spec import Spec
from tilewise.kernels.runtime import Number
from tilewise.kernels.runtime.deferred import constant_of
from tilewise.kernels.sum_to import op as sums


class Uncast(Op):
    """An operator that autocast leaves alone."""

    def autocast(self, dtype: torch.dtype, *inputs: Any, **numbers: Any) -> Any:
        return self.apply(*inputs, *numbers.values())


class _Arithmetic(Uncast):
    def backward_by_library(self, plan: Backward, *groups: Any) -> Tensors:
        """A compiled graph gets the reference's separate steps, which a pass over it can then drop one by one."""
        backward = self.backward_by_reference if plan.is_traced else super().backward_by_library
        return backward(plan, *groups)

    def gradient(self, dy: Tensor, factor: Operand | None, spec: Spec) -> Tensor:
        return sum_to(dy if factor is None else multiply(dy, factor), spec.shape)


class Add(_Arithmetic, level_1.Add):
    pass


class Multiply(_Arithmetic, level_1.Multiply):
    pass


class AddProduct(_Arithmetic, level_1.AddProduct):
    pass


class SumTo(Uncast, sums.SumTo):
    pass


_ADD, _ADD_SCALED, _MULTIPLY = Add(), Add(scaled=True), Multiply()


def add(input: Operand, other: Operand, *, alpha: Number = 1, out: Tensor | None = None) -> Tensor:
    """input + alpha * other, as `torch.add`. A lazy Zero or One is never read."""
    if out is None and type(alpha) is int and alpha == 1 and _are_plain(input, other):
        return _ADD.apply(input, other, 0, 1)
    alpha = level_1.as_number("add", "alpha", alpha)
    a, b, number = level_1.as_inputs("add", input, other)
    if out is not None:
        return _into(out, add, level_1.add, input, other, alpha=alpha)
    if level_1.stays_in_pytorch(a, b, number, alpha):
        return torch.add(*operands(a, b, number), alpha=alpha)
    return (_ADD if alpha == 1 else _ADD_SCALED).apply(a, b, number, alpha)


def multiply(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """input * other, as `torch.mul`. A lazy Zero or One is never read, and Zero times anything is Zero."""
    if out is None and _are_plain(input, other):
        return _MULTIPLY.apply(input, other, 0)
    a, b, number = level_1.as_inputs("multiply", input, other)
    if out is not None:
        return _into(out, multiply, level_1.multiply, input, other)
    if level_1.stays_in_pytorch(a, b, number):
        return torch.mul(*operands(a, b, number))
    return _MULTIPLY.apply(a, b, number)


def sum_to(input: Tensor, shape: Sequence[int]) -> Tensor:
    """`input` summed over the dimensions along which `shape` broadcasts to it, in a fixed order.

    Like `Tensor.sum_to_size`, it returns `input` itself if that has the shape already.
    """
    checks.check_tensors("sum_to", input=input)
    if input.shape == tuple(shape) or constant_of(input) == 0:
        return input.sum_to_size(shape)
    return SumTo.of(tuple(shape))(input, None)


def _are_plain(a: object, b: object) -> bool:
    """The usual operands, which need no parsing."""
    return type(a) is Tensor and type(b) is Tensor and a.is_cpu == b.is_cpu


def _into(out: Tensor, function: Any, launcher: Any, *operands: Operand, **named: Number) -> Tensor:
    """The call with `out=`: by level 1's `launcher`, or in a compiled graph by `function` and a copy."""
    op = function.__name__
    checks.check_tensors(op, out=out)
    if torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in (*operands, out)):
        raise RuntimeError(
            f"{op}(): functions with out=... arguments don't support automatic differentiation, but one of the "
            "arguments requires grad"
        )
    if not torch.compiler.is_compiling():
        return launcher(*operands, out=out, **named)
    result = function(*operands, **named)
    loses_fraction = result.is_floating_point() and not out.is_floating_point()
    if loses_fraction or (out.dtype == torch.bool and result.dtype != torch.bool):
        raise RuntimeError(f"{op}(): the result's dtype {result.dtype} can't be cast to out's dtype {out.dtype}")
    checks.check_shape(op, result.shape, out=out)
    return out.copy_(result)
