"""Add and multiply, with PyTorch's broadcasting and type promotion."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from tilewise.kernels.arithmetic.kernels import add_kernel, encode, multiply_kernel
from tilewise.kernels.blocks.addressing import compute_dtype, memory_order
from tilewise.kernels.blocks.broadcast import broadcast_shape, expanded, result_order
from tilewise.kernels.blocks.elementwise import launch_elementwise
from tilewise.kernels.op import Op, Specs, Tensors
from tilewise.kernels.runtime import Number, Variable, Workspace
from tilewise.kernels.spec import Spec
from tilewise.kernels.sum_to.launcher import sum_into

Operand = Tensor | Number

DTYPES = {
    torch.bool: tl.int1,
    torch.uint8: tl.uint8,
    torch.int8: tl.int8,
    torch.int16: tl.int16,
    torch.int32: tl.int32,
    torch.int64: tl.int64,
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.float32: tl.float32,
    torch.float64: tl.float64,
}


class ArithmeticGradients(NamedTuple):
    input: Tensor | None
    other: Tensor | None


class Arithmetic(Op):
    """An operand that is None stands for `number`."""

    dtype: torch.dtype | None = None  # that the result is cast to

    strided = True
    dtypes = DTYPES
    may_overwrite = ("input", "other")
    Gradients = ArithmeticGradients

    def outputs(self, input: Tensor | None, other: Tensor | None, *, number: Number) -> Spec:
        tensors = [x for x in (input, other) if x is not None]
        shape, dtype = broadcast_shape(self.name, tensors), torch.result_type(*operands(input, other, number))
        if not torch.can_cast(dtype, self.dtype or dtype):
            raise RuntimeError(f"{self.name}(): the result's dtype {dtype} can't be cast to out's dtype {self.dtype}")
        return Spec(shape, self.dtype or dtype, tuple(result_order(shape, tensors)))

    def reference(self, input: Tensor | None, other: Tensor | None, *, number: Number = 0) -> Tensor:
        raise NotImplementedError

    def gradient(self, dy: Tensor, factor: Operand | None, spec: Spec) -> Tensor:
        """dy * factor, summed to an operand's shape."""
        if factor is not None:
            dy = dy * (factor.conj() if isinstance(factor, Tensor) else factor.conjugate())
        return dy.sum_to_size(spec.shape)


class Add(Arithmetic):
    """input + alpha * other."""

    scaled: bool = False  # otherwise alpha is 1

    def reference(self, input: Tensor | None, other: Tensor | None, *, number: Number = 0, alpha: Number = 1) -> Tensor:
        return torch.add(*operands(input, other, number), alpha=alpha)

    def forward(
        self, input: Tensor | None, other: Tensor | None, out: Tensor, *, number: Variable, alpha: Variable
    ) -> None:
        dtype = torch.result_type(*operands(input, other, number.number))
        scale = alpha.map(partial(_encode_alpha, dtype=dtype))
        _launch(add_kernel, (input, other, out), number, dtype, alpha=scale, SCALED=self.scaled)

    @property
    def passes(self) -> tuple[str, ...]:
        return ("input",) if self.scaled else ("input", "other")

    def keep(self, wanted: Sequence[bool], *tensors: Tensor | None) -> Tensors:
        return ()

    def backward(
        self,
        dy: Tensor,
        dinput: Tensor | None,
        dother: Tensor | None,
        *,
        alpha: Variable,
        workspace: Workspace,
        accumulate: bool,
    ) -> None:
        _scale_and_sum(dy, [(dinput, None), (dother, alpha if self.scaled else None)], workspace, accumulate)

    def reference_backward(self, douts: Sequence[Tensor], kept: Tensors, specs: Specs, *, alpha: Number) -> Tensors:
        factors = None, alpha if self.scaled else None
        return [spec and self.gradient(douts[0], factor, spec) for factor, spec in zip(factors, specs, strict=True)]


class Multiply(Arithmetic):
    """input * other."""

    def reference(self, input: Tensor | None, other: Tensor | None, *, number: Number = 0) -> Tensor:
        return torch.mul(*operands(input, other, number))

    def forward(self, input: Tensor | None, other: Tensor | None, out: Tensor, *, number: Variable) -> None:
        _launch(multiply_kernel, (input, other, out), number, torch.result_type(*operands(input, other, number.number)))

    def keep(self, wanted: Sequence[bool], input: Tensor | None, other: Tensor | None, out: Tensor) -> Tensors:
        return input if wanted[1] else None, other if wanted[0] else None

    def backward(
        self,
        dy: Tensor,
        input: Tensor | None,
        other: Tensor | None,
        *grads: Tensor | None,
        number: Variable,
        workspace: Workspace,
        accumulate: bool,
    ) -> None:
        _scale_and_sum(dy, list(zip(grads, operands(other, input, number), strict=True)), workspace, accumulate)

    def reference_backward(self, douts: Sequence[Tensor], kept: Tensors, specs: Specs, *, number: Number) -> Tensors:
        factors = operands(kept[1], kept[0], number)
        return [spec and self.gradient(douts[0], factor, spec) for factor, spec in zip(factors, specs, strict=True)]


def operands(input: Tensor | None, other: Tensor | None, number: object) -> tuple[Any, Any]:
    return number if input is None else input, number if other is None else other


def _launch(kernel: object, tensors: Tensors, number: Variable | None, dtype: torch.dtype, **named: object) -> None:
    """`tensors` are the two operands and the result, which is computed as one of `dtype`."""
    out = tensors[-1]
    assert out is not None
    integers = torch.int64 if dtype == torch.int64 else torch.int32
    compute = compute_dtype(dtype) if dtype.is_floating_point else integers
    encoded = number.map(partial(encode, dtype=dtype)) if number and any(x is None for x in tensors) else 0
    views = [expanded(x, out.shape) for x in tensors]
    named |= {"number": encoded, "RESULT": DTYPES[dtype], "COMPUTE": DTYPES[compute]}
    launch_elementwise(kernel, views, memory_order(out.stride()), **named)


def _encode_alpha(alpha: Number, dtype: torch.dtype) -> int:
    if isinstance(alpha, bool) and dtype != torch.bool:
        raise RuntimeError(f"add(): Boolean alpha only supported for Boolean results, but the result is {dtype}")
    if isinstance(alpha, float) and not dtype.is_floating_point:
        raise RuntimeError("add(): For integral input tensors, argument alpha must not be a floating point number")
    if not dtype.is_floating_point and dtype != torch.bool:
        limits = torch.iinfo(dtype)
        if not (limits.min or -limits.max) <= alpha <= limits.max:  # an unsigned type subtracts by wrapping
            raise RuntimeError(f"add(): alpha={alpha} cannot be converted to {dtype} without overflow")
    return encode(alpha, dtype)


def _scale_and_sum(
    dy: Tensor, pairs: Sequence[tuple[Tensor | None, Tensor | Variable | None]], workspace: Workspace, accumulate: bool
) -> None:
    """For each (gradient, factor): dy times the factor, summed to the gradient's shape."""
    jobs = sorted(
        ((grad, factor) for grad, factor in pairs if grad is not None), key=lambda job: job[0].shape == dy.shape
    )
    (last, last_factor), side = jobs[-1], None
    if len(jobs) == 2 and last.shape == dy.shape and isinstance(last_factor, Tensor):
        side = last_factor, jobs.pop()[0]  # it needs no sum, so it can share the other's pass over dy
    for grad, factor in jobs:
        tensor, scale = (factor, None) if isinstance(factor, Tensor) else (None, factor)
        if grad.shape == dy.shape and factor is not None and side is None and not accumulate:
            _launch(multiply_kernel, (dy, tensor, grad), scale, dy.dtype)
        else:
            sum_into(grad, dy, workspace, factor=tensor, scale=scale, accumulate=accumulate, side=side)
