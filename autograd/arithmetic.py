"""Differentiable add and multiply, which know lazy constants, and the sum that undoes a broadcast."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewise.autograd import support
from tilewise.autograd.lazy.function import Function
from tilewise.autograd.library import opaque
from tilewise.kernels import checks
from tilewise.kernels.arithmetic import op as launchers
from tilewise.kernels.arithmetic.op import DTYPES, Number, Operand
from tilewise.kernels.runtime import uses_kernels
from tilewise.kernels.runtime.deferred import constant_of
from tilewise.kernels.sum_to import op as sums


def add(input: Operand, other: Operand, *, alpha: Number = 1, out: Tensor | None = None) -> Tensor:
    """input + alpha * other, as `torch.add`. A lazy Zero or One is never read."""
    return _apply("add", input, other, alpha, out)


def multiply(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """input * other, as `torch.mul`. A lazy Zero or One is never read, and Zero times anything is Zero."""
    return _apply("multiply", input, other, 1, out)


def sum_to(input: Tensor, shape: Sequence[int]) -> Tensor:
    """`input` summed over the dimensions along which `shape` broadcasts to it, in a fixed order.

    Like `Tensor.sum_to_size`, it returns `input` itself if that has the shape already.
    """
    if not isinstance(input, Tensor):
        checks.check_tensors("sum_to", input=input)
    if input.shape == tuple(shape):
        return input
    if constant_of(input) == 0 or not uses_kernels(input):
        return input.sum_to_size(shape)
    if not support.needs_graph(input):
        return _sum(input, None, 1.0, list(shape), input.dtype)[0]  # type: ignore[return-value]
    return SumTo.apply(input, list(shape))


def _apply(op: str, a: Any, b: Any, alpha: Any, out: Tensor | None) -> Tensor:
    a, b, alpha = launchers.operands(op, a, b, alpha)
    tensors = [x for x in (a, b) if isinstance(x, Tensor)]
    if out is not None:
        checks.check_tensors(op, out=out)
        if support.needs_graph(*tensors, out):
            raise RuntimeError(
                f"{op}(): functions with out=... arguments don't support automatic differentiation, "
                "but one of the arguments requires grad"
            )
        if not torch.compiler.is_compiling():
            return launchers.apply(op, a, b, alpha, out)
        y = _apply(op, a, b, alpha, None)
        launchers.check_out(op, out, tensors, y.shape, y.dtype)
        return out.copy_(y)
    if launchers.served(a, b, alpha):
        if not support.needs_graph(*tensors):
            return _forward(op, a, b, alpha)
    elif not (support.needs_graph(*tensors) and _is_lazy_beside_kernels(a, b, alpha)):
        return launchers.arithmetic_reference(op, a, b, alpha)
    a, b = support.distinct(a, b)
    return Add.apply(a, b, alpha) if op == "add" else Multiply.apply(a, b)


def _is_lazy_beside_kernels(a: Any, b: Any, alpha: Any) -> bool:
    """Whether only a lazy constant keeps the kernels from the forward pass. They then serve the backward pass."""
    if constant_of(a) is None and constant_of(b) is None:
        return False
    a, b = (x if constant_of(x) is None else x.new_empty(0) for x in (a, b))
    return launchers.served(a, b, alpha)


def _forward(op: str, a: Any, b: Any, alpha: Any) -> Tensor:
    if constant_of(a) is not None or constant_of(b) is not None:
        return launchers.arithmetic_reference(op, a, b, alpha)
    if not torch.compiler.is_compiling():
        return launchers.forward(op, a, b, alpha, None)
    number = a if not isinstance(a, Tensor) else b if not isinstance(b, Tensor) else 0
    a, b = (x if isinstance(x, Tensor) else None for x in (a, b))
    return _arithmetic(op, a, b, number, alpha)[0]  # type: ignore[return-value]


def with_number(a: Any, b: Any, number: Any) -> tuple[Any, Any]:
    """The operands of `tilewise::arithmetic`, whose `number` stands for the one that is None."""
    return number if a is None else a, number if b is None else b


@opaque("arithmetic", lambda op, a, b, n, alpha: (launchers.forward_result(op, *with_number(a, b, n), alpha),))
def _arithmetic(
    op: str, a: Tensor | None, b: Tensor | None, number: Number, alpha: Number
) -> tuple[Tensor | None, ...]:
    return (launchers.forward(op, *with_number(a, b, number), alpha, None),)


@opaque("sum_to", lambda x, factor, _, shape, dtype: (sums.result(x, factor, shape, dtype),))
def _sum(
    x: Tensor, factor: Tensor | None, scale: Number, shape: list[int], dtype: torch.dtype
) -> tuple[Tensor | None, ...]:
    return (sums.forward(None, x, factor, float(scale), tuple(shape), dtype, None, False),)


def _remember(ctx: Any, a: Any, b: Any) -> None:
    needs = ctx.needs_input_grad
    ctx.likes = [(x.shape, x.dtype) if needs[i] else None for i, x in enumerate((a, b))]


def _gradient(dy: Tensor, factor: Any, like: Any) -> Tensor | None:
    """dy * factor, summed to the (shape, dtype) `like`."""
    if like is None:
        return None
    shape, dtype = like
    is_tensor = isinstance(factor, Tensor)
    differentiated = is_tensor and support.needs_graph(factor)
    is_one = (constant_of(factor) if is_tensor else factor) == 1 and not differentiated
    if is_one and shape == dy.shape:
        return dy
    if not support.is_plain_backward(dy) or (is_tensor and not _is_plain(factor)):
        return sum_to(dy if is_one else multiply(dy, factor), shape)
    if shape == dy.shape:
        return _forward("multiply", dy, factor, 1)
    return _sum(dy, factor if is_tensor else None, 1.0 if is_tensor else factor, list(shape), dtype)[0]


def _is_plain(factor: Tensor) -> bool:
    return constant_of(factor) is None and uses_kernels(factor, dtypes=DTYPES)


class Add(Function):
    @staticmethod
    def forward(ctx: Any, a: Any, b: Any, alpha: Any) -> Tensor:
        _remember(ctx, a, b)
        ctx.alpha = alpha
        return _forward("add", a, b, alpha)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return _gradient(dy, 1, ctx.likes[0]), _gradient(dy, ctx.alpha, ctx.likes[1]), None


class Multiply(Function):
    @staticmethod
    def forward(ctx: Any, a: Any, b: Any) -> Tensor:
        _remember(ctx, a, b)
        factors = [b if ctx.needs_input_grad[0] else None, a if ctx.needs_input_grad[1] else None]
        support.save(ctx, *(x if isinstance(x, Tensor) else None for x in factors))
        ctx.number = a if not isinstance(a, Tensor) else b if not isinstance(b, Tensor) else None
        return _forward("multiply", a, b, 1)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        b, a = ctx.saved_tensors
        a, b = with_number(a, b, ctx.number)
        like_a, like_b = ctx.likes
        both = like_a is not None and like_b is not None
        # A compiled graph keeps the two apart, so that a pass can drop either.
        if (
            both
            and not torch.compiler.is_compiling()
            and support.is_plain_backward(dy)
            and _is_plain(a)
            and _is_plain(b)
        ):
            return launchers.backward(None, dy, b, a, like_a, like_b, None, None, False)
        return _gradient(dy, b, like_a), _gradient(dy, a, like_b)


class SumTo(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, shape: list[int]) -> Any:
        ctx.shape = x.shape
        return _sum(x, None, 1.0, shape, x.dtype)[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return dy.expand(ctx.shape), None
