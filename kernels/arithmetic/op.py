"""Add and multiply, with PyTorch's broadcasting and type promotion, and the two in one pass."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from tilewise.kernels.arithmetic.kernels import add_kernel, add_product_kernel, encode, multiply_kernel
from tilewise.kernels.blocks.addressing import compute_dtype, memory_order
from tilewise.kernels.blocks.broadcast import broadcast_shape, expanded, result_order
from tilewise.kernels.blocks.elementwise import launch_elementwise
from tilewise.kernels.protocol import checks
from tilewise.kernels.protocol.op import Op, Specs, Tensors
from tilewise.kernels.protocol.spec import Spec
from tilewise.kernels.runtime import Number, Variable, Workspace
from tilewise.kernels.runtime.deferred import constant_of
from tilewise.kernels.sum_to.launcher import sum_into

Operand = Tensor | Number
_NUMBERS = (int, float, complex, torch.SymInt, torch.SymFloat)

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
    """An Op in which each input's gradient is the result's times a factor, summed to the input's shape."""

    replays = True
    strided = True

    def factors(self, *kept: Any, **numbers: Any) -> Sequence[Any]:
        """Each input's factor: a tensor, a number, or None for 1."""
        raise NotImplementedError

    def reference_backward(self, douts: Sequence[Tensor], kept: Tensors, specs: Specs, **numbers: Any) -> Tensors:
        pairs = zip(self.factors(*kept, **numbers), specs, strict=True)
        return [spec and self.gradient(douts[0], factor, spec) for factor, spec in pairs]

    def gradient(self, dy: Tensor, factor: Operand | None, spec: Spec) -> Tensor:
        """One input's gradient, by differentiable calls."""
        if factor is not None:
            dy = dy * (factor.conj() if isinstance(factor, Tensor) else factor.conjugate())
        return dy.sum_to_size(spec.shape)


class Binary(Arithmetic):
    """Arithmetic on two operands, `input` and `other`. One that is None stands for `number`."""

    dtype: torch.dtype | None = None  # that the result is cast to

    dtypes = DTYPES
    may_overwrite = ("input", "other")
    Gradients = ArithmeticGradients

    def reference(self, input: Tensor | None, other: Tensor | None, *, number: Number = 0) -> Tensor:
        raise NotImplementedError

    def outputs(self, input: Tensor | None, other: Tensor | None, *, number: Number | Variable) -> Spec:
        tensors = [x for x in (input, other) if x is not None]
        shape, dtype = broadcast_shape(self.name, tensors), _promoted(input, other, number)
        if not torch.can_cast(dtype, self.dtype or dtype):
            raise RuntimeError(f"{self.name}(): the result's dtype {dtype} can't be cast to out's dtype {self.dtype}")
        return Spec(shape, self.dtype or dtype, tuple(result_order(shape, tensors)))


class Add(Binary):
    """input + alpha * other."""

    scaled: bool = False  # otherwise alpha is 1

    @property
    def passes(self) -> tuple[str, ...]:
        return ("input",) if self.scaled else ("input", "other")

    def reference(self, input: Tensor | None, other: Tensor | None, *, number: Number = 0, alpha: Number = 1) -> Tensor:
        return torch.add(*operands(input, other, number), alpha=alpha)

    def forward(
        self, input: Tensor | None, other: Tensor | None, out: Tensor, *, number: Variable, alpha: Variable
    ) -> None:
        dtype = _promoted(input, other, number)
        scale = alpha.map(partial(_encode_alpha, dtype=dtype))
        _launch(add_kernel, (input, other), out, number, dtype, alpha=scale, SCALED=self.scaled)

    def keep(self, wanted: Sequence[bool], *tensors: Tensor | None) -> Tensors:
        return ()

    def factors(self, *, alpha: Number | Variable, **_: object) -> Sequence[Any]:
        return None, alpha if self.scaled else None

    def backward(self, dy: Tensor, *grads: Tensor, alpha: Variable, workspace: Workspace, accumulate: bool) -> None:
        _scale_and_sum(dy, self.factors(alpha=alpha), grads, workspace, accumulate)


class Multiply(Binary):
    """input * other."""

    def reference(self, input: Tensor | None, other: Tensor | None, *, number: Number = 0) -> Tensor:
        return torch.mul(*operands(input, other, number))

    def forward(self, input: Tensor | None, other: Tensor | None, out: Tensor, *, number: Variable) -> None:
        _launch(multiply_kernel, (input, other), out, number, _promoted(input, other, number))

    def keep(self, wanted: Sequence[bool], input: Tensor | None, other: Tensor | None, out: Tensor) -> Tensors:
        return input if wanted[1] else None, other if wanted[0] else None

    def factors(self, input: Tensor | None, other: Tensor | None, *, number: Number | Variable) -> Sequence[Any]:
        return operands(other, input, number)

    def backward(self, dy: Tensor, *tensors: Tensor, number: Variable, workspace: Workspace, accumulate: bool) -> None:
        input, other, *grads = tensors
        _scale_and_sum(dy, self.factors(input, other, number=number), grads, workspace, accumulate)


class AddProduct(Arithmetic):
    """residual + input * factor in one pass: the end of a block with a layer scale or stochastic depth.

    The factor broadcasts to the input, and the residual has its shape. The result has the input's memory format.
    """

    passes = ("residual",)

    def reference(self, input: Tensor, factor: Tensor, residual: Tensor) -> Tensor:
        return input * factor + residual

    def outputs(self, input: Tensor, factor: Tensor, residual: Tensor) -> Spec:
        checks.check_broadcasts(self.name, input.shape, factor=factor)
        checks.check_shape(self.name, input.shape, residual=residual)
        return Spec.like(input, torch.promote_types(torch.result_type(input, factor), residual.dtype))

    def forward(self, input: Tensor, factor: Tensor, residual: Tensor, out: Tensor) -> None:
        views = [expanded(x, out.shape) for x in (input, factor, residual, out)]
        compute = DTYPES[compute_dtype(out.dtype)]
        launch_elementwise(add_product_kernel, views, memory_order(out.stride()), COMPUTE=compute)

    def keep(self, wanted: Sequence[bool], input: Tensor, factor: Tensor, residual: Tensor, out: Tensor) -> Tensors:
        return input if wanted[1] else None, factor if wanted[0] else None

    def factors(self, input: Tensor | None, factor: Tensor | None) -> Sequence[Any]:
        return factor, input, None

    def backward(self, dy: Tensor, input: Tensor, factor: Tensor, *grads: Tensor, workspace: Workspace) -> None:
        _scale_and_sum(dy, self.factors(input, factor), grads, workspace, accumulate=False)


def operands(input: Tensor | None, other: Tensor | None, number: object) -> tuple[Any, Any]:
    """With `number` in the place of None."""
    return number if input is None else input, number if other is None else other


def _promoted(input: Tensor | None, other: Tensor | None, number: Number | Variable) -> torch.dtype:
    """The result's dtype. Only the number's type counts, so a replay may change its value."""
    return torch.result_type(*operands(input, other, number.number if isinstance(number, Variable) else number))


def _launch(kernel: object, inputs: Tensors, out: Tensor, number: Any, dtype: torch.dtype, **named: object) -> None:
    """Compute as PyTorch does for a result of `dtype`, and store in `out`, which may have another."""
    integers = torch.int64 if dtype == torch.int64 else torch.int32
    compute = compute_dtype(dtype) if dtype.is_floating_point else integers
    encoded = number.map(partial(encode, dtype=dtype)) if any(x is None for x in inputs) else 0
    views = [expanded(x, out.shape) for x in (*inputs, out)]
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


def _scale_and_sum(dy: Tensor, factors: Sequence[Any], grads: Tensors, workspace: Workspace, accumulate: bool) -> None:
    """Fill each wanted gradient with dy times its factor, summed to its shape."""
    jobs = [(grad, factor) for grad, factor in zip(grads, factors, strict=True) if grad is not None]
    jobs.sort(key=lambda job: job[0].shape == dy.shape)  # those that need a sum come first
    (last, last_factor), side = jobs[-1], None
    if len(jobs) == 2 and last.shape == dy.shape and isinstance(last_factor, Tensor):
        side = last_factor, jobs.pop()[0]  # it needs no sum, so it can share the other's pass over dy
    for grad, factor in jobs:
        tensor, scale = (factor, None) if isinstance(factor, Tensor) else (None, factor)
        if grad.shape == dy.shape and factor is not None and side is None and not accumulate:
            _launch(multiply_kernel, (dy, tensor), grad, scale, dy.dtype)
        else:
            sum_into(grad, dy, workspace, factor=tensor, scale=scale, accumulate=accumulate, side=side)


def add(input: Operand, other: Operand, *, alpha: Number = 1, out: Tensor | None = None) -> Tensor:
    """input + alpha * other, as `torch.add`.

    `out` may be either operand, and may have any dtype that the result can be cast to.
    """
    alpha = as_number("add", "alpha", alpha)
    return _run(Add(_dtype_of(out), scaled=alpha != 1), input, other, out, alpha=alpha)


def multiply(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """input * other, as `torch.mul`. `out` is as for `add`."""
    return _run(Multiply(_dtype_of(out)), input, other, out)


def add_backward(
    grad_output: Tensor,
    input: Operand,
    other: Operand,
    *,
    alpha: Number = 1,
    out: Tensors | None = None,
    accumulate: bool = False,
    workspace: Workspace | None = None,
) -> ArithmeticGradients:
    """The gradients of `add`, each summed to its operand's shape. The operands' values are not read.

    `out` is (input, other), with None for a gradient that is not wanted. With `accumulate`, they are added to
    it. An operand that is not a floating-point tensor has no gradient.
    """
    a, b, number = as_inputs("add_backward", input, other)
    alpha = as_number("add_backward", "alpha", alpha)
    op, numbers = Add(scaled=alpha != 1), {"number": number, "alpha": alpha}
    return op.run_backward(grad_output, a, b, **numbers, out=out, accumulate=accumulate, workspace=workspace)


def multiply_backward(
    grad_output: Tensor,
    input: Operand,
    other: Operand,
    *,
    out: Tensors | None = None,
    accumulate: bool = False,
    workspace: Workspace | None = None,
) -> ArithmeticGradients:
    """The gradients of `multiply`, with arguments as for `add_backward`.

    Products are summed as they are made, and unless both operands broadcast, `grad_output` is read once.
    """
    a, b, number = as_inputs("multiply_backward", input, other)
    op = Multiply()
    return op.run_backward(grad_output, a, b, number=number, out=out, accumulate=accumulate, workspace=workspace)


def as_inputs(op: str, a: Any, b: Any) -> tuple[Tensor | None, Tensor | None, Any]:
    """(input, other, number), as a `Binary` takes them: tensors on one device, with None in the number's place."""
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        if a.device != b.device and b.is_cpu and b.dim() == 0:
            b = _for_device_of(b, a)
        elif a.device != b.device and a.is_cpu and a.dim() == 0:
            a = _for_device_of(a, b)
    if not isinstance(b, Tensor):
        if not isinstance(a, Tensor):
            a = torch.tensor(as_number(op, "input", a))
        return a, None, as_number(op, "other", b)
    return (a, b, 0) if isinstance(a, Tensor) else (None, b, as_number(op, "input", a))


def as_number(op: str, name: str, value: Any) -> Any:
    if isinstance(value, _NUMBERS):
        return value
    if isinstance(value, np.number | np.bool_) or (isinstance(value, Tensor) and value.dim() == 0):
        return value.item()
    wanted = "a number" if name == "alpha" else "a Tensor or a number"
    raise TypeError(f"{op}(): {name} must be {wanted}, but got {type(value).__name__}")


def stays_in_pytorch(a: Tensor | None, b: Tensor | None, *numbers: object) -> bool:
    """True for a lazy Zero or One, whose own rules do not allocate it, and for complex numbers, which kernels lack."""
    return constant_of(a) is not None or constant_of(b) is not None or complex in map(type, numbers)


def _for_device_of(x: Tensor, other: Tensor) -> Operand:
    """A CPU scalar x, for arithmetic with `other`. A number spares the copy, which a CUDA graph cannot capture."""
    if not (x.requires_grad or torch.compiler.is_compiling() or constant_of(x) is not None):
        number = x.item()
        if torch.result_type(other, number) == torch.result_type(other, x):
            return number
    return x.to(other.device)


def _dtype_of(out: object) -> torch.dtype | None:
    return out.dtype if isinstance(out, Tensor) else None


def _run(op: Binary, input: Operand, other: Operand, out: Tensor | None, **named: Any) -> Tensor:
    a, b, number = as_inputs(op.name, input, other)
    if isinstance(out, Tensor) and out.numel() == 0 and out is not a and out is not b:
        checks.check_tensors(op.name, ("input", "other"), input=a, other=b, out=out)
        out.resize_(op.outputs(a, b, number=number).shape)  # as PyTorch does with an empty `out`
    if not stays_in_pytorch(a, b, number, *named.values()):
        return op.run(a, b, number=number, out=out, **named)
    if out is not None:
        checks.check_buffers(op.name, out=[out])
        checks.buffer(op.name, "out", out, op.outputs(a, b, number=number), out.device)
    with torch.no_grad():
        return (torch.add if isinstance(op, Add) else torch.mul)(*operands(a, b, number), out=out, **named)  # type: ignore[operator]
