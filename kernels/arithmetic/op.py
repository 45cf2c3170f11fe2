"""Launchers for add and multiply, with PyTorch's broadcasting and type promotion."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from tilewise.kernels import checks, reference
from tilewise.kernels.arithmetic.kernels import add_kernel, multiply_kernel
from tilewise.kernels.blocks.addressing import compute_dtype, memory_order, scalar
from tilewise.kernels.blocks.broadcast import broadcast_shape, empty_result, expanded
from tilewise.kernels.blocks.elementwise import launch_elementwise
from tilewise.kernels.runtime import FLOATS, Workspace, replayed, uses_kernels
from tilewise.kernels.runtime.deferred import constant_of
from tilewise.kernels.sum_to import op as sum_to

Number = int | float | bool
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
_NUMBERS = (int, float, complex, torch.SymInt, torch.SymFloat)


class ArithmeticGradients(NamedTuple):
    input: Tensor | None
    other: Tensor | None


def add(input: Operand, other: Operand, *, alpha: Number = 1, out: Tensor | None = None) -> Tensor:
    """input + alpha * other, as `torch.add`.

    `out` may be either operand, and may have any dtype that the result can be cast to.
    """
    return apply("add", input, other, alpha, out)


def multiply(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """input * other, as `torch.mul`. `out` is as for `add`."""
    return apply("multiply", input, other, 1, out)


def add_backward(
    grad_output: Tensor,
    input: Operand,
    other: Operand,
    *,
    alpha: Number = 1,
    out: Sequence[Tensor | None] | None = None,
    accumulate: bool = False,
    workspace: Workspace | None = None,
) -> ArithmeticGradients:
    """The gradients of `add`, each summed to its operand's shape. The operands' values are not read.

    `out` is (input, other), with None for a gradient that is not wanted. With `accumulate`, they are added to
    it. An operand that is not a floating-point tensor has no gradient.
    """
    return _apply_backward("add", grad_output, input, other, alpha, out, accumulate, workspace)


def multiply_backward(
    grad_output: Tensor,
    input: Operand,
    other: Operand,
    *,
    out: Sequence[Tensor | None] | None = None,
    accumulate: bool = False,
    workspace: Workspace | None = None,
) -> ArithmeticGradients:
    """The gradients of `multiply`, with arguments as for `add_backward`.

    Products are summed as they are made, and unless both operands broadcast, `grad_output` is read once.
    """
    return _apply_backward("multiply", grad_output, input, other, 1, out, accumulate, workspace)


def arithmetic_reference(op: str, a: Any, b: Any, alpha: Any = 1, out: Tensor | None = None) -> Tensor:
    if out is None:
        return torch.add(a, b, alpha=alpha) if op == "add" else torch.mul(a, b)
    return torch.add(a, b, alpha=alpha, out=out) if op == "add" else torch.mul(a, b, out=out)


def operands(op: str, a: Any, b: Any, alpha: Any) -> tuple[Any, Any, Any]:
    """The arguments as Python numbers, and tensors on one device."""
    if type(alpha) is not int:
        alpha = _number(op, "alpha", alpha.item() if isinstance(alpha, Tensor) and alpha.dim() == 0 else alpha)
    if not isinstance(a, Tensor):
        return _number(op, "input", a), b if isinstance(b, Tensor) else _number(op, "other", b), alpha
    if not isinstance(b, Tensor):
        return a, _number(op, "other", b), alpha
    if a.device == b.device:
        return a, b, alpha
    if b.is_cpu and b.dim() == 0:
        return a, _beside(b, a), alpha
    if not (a.is_cpu and a.dim() == 0):
        checks.check_tensors(op, input=a, other=b)
    return _beside(a, b), b, alpha


def _number(op: str, name: str, value: Any) -> Any:
    if isinstance(value, _NUMBERS):
        return value
    if isinstance(value, np.number | np.bool_):
        return value.item()
    wanted = "a number" if name == "alpha" else "a Tensor or a number"
    raise TypeError(f"{op}(): {name} must be {wanted}, but got {type(value).__name__}")


def _beside(x: Tensor, other: Tensor) -> Any:
    """A CPU scalar goes with a tensor on any device. As a number it needs no copy, which a graph cannot capture."""
    if not (x.requires_grad or torch.compiler.is_compiling() or constant_of(x) is not None):
        number = x.item()
        if torch.result_type(other, number) == torch.result_type(other, x):
            return number
    return x.to(other.device)


def served(a: Any, b: Any, alpha: Any, out: Tensor | None = None) -> bool:
    """Whether the kernels take these. PyTorch hands a lazy constant to its own rules, which spare its memory."""
    if constant_of(a) is not None or constant_of(b) is not None or isinstance(alpha, complex):
        return False
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return uses_kernels(a, b, out, dtypes=DTYPES)
    tensor, number = (a, b) if isinstance(a, Tensor) else (b, a)
    return isinstance(tensor, Tensor) and not isinstance(number, complex) and uses_kernels(tensor, out, dtypes=DTYPES)


def describe(op: str, a: Any, b: Any, alpha: Any) -> tuple[list[Tensor], tuple[int, ...], torch.dtype]:
    """Check the arguments, and return the tensors among them with the result's shape and dtype."""
    tensors = [x for x in (a, b) if isinstance(x, Tensor)]
    dtype = torch.result_type(a, b)
    _check_alpha(op, alpha, dtype)
    return tensors, broadcast_shape(op, tensors) if tensors else (), dtype


def _check_alpha(op: str, alpha: Any, dtype: torch.dtype) -> None:
    if isinstance(alpha, bool) and dtype != torch.bool:
        raise RuntimeError(f"{op}(): Boolean alpha only supported for Boolean results, but the result is {dtype}")
    if isinstance(alpha, complex) and not dtype.is_complex:
        raise RuntimeError(f"{op}(): for a result of {dtype}, argument alpha must not be a complex number")
    if not dtype.is_floating_point and not dtype.is_complex:
        if isinstance(alpha, float):
            raise RuntimeError(
                f"{op}(): For integral input tensors, argument alpha must not be a floating point number"
            )
        if dtype != torch.bool:
            limits = torch.iinfo(dtype)
            if not (limits.min or -limits.max) <= alpha <= limits.max:  # an unsigned type subtracts by wrapping
                raise RuntimeError(f"{op}(): alpha={alpha} cannot be converted to {dtype} without overflow")


def can_cast(source: torch.dtype, to: torch.dtype) -> bool:
    """As `torch.can_cast`, which is an operator, and would keep a launcher from being replayed."""
    ranks = [(dtype.is_complex, dtype.is_floating_point, dtype != torch.bool) for dtype in (source, to)]
    return ranks[0] <= ranks[1]


def check_out(op: str, out: Tensor, tensors: list[Tensor], shape: Sequence[int], dtype: torch.dtype) -> None:
    if not can_cast(dtype, out.dtype):
        raise RuntimeError(f"{op}(): the result's dtype {dtype} can't be cast to out's dtype {out.dtype}")
    checks.result(op, "out", out, shape, out.dtype, tensors[0].device if tensors else out.device)


def apply(op: str, a: Any, b: Any, alpha: Any, out: Tensor | None) -> Tensor:
    a, b, alpha = operands(op, a, b, alpha)
    if out is not None:
        checks.check_tensors(op, out=out)
        if out.numel() == 0 and out is not a and out is not b:  # PyTorch gives an empty `out` the result's shape
            tensors, shape, dtype = describe(op, a, b, alpha)
            check_out(op, out, tensors, out.shape, dtype)
            if out.shape != shape:
                out.resize_(shape)
    if not served(a, b, alpha, out):
        if out is not None:
            check_out(op, out, *describe(op, a, b, alpha))
        with torch.no_grad():
            return arithmetic_reference(op, a, b, alpha, out)
    if out is None:
        return forward(op, a, b, alpha, None)
    checks.check_writable(op, {"out": out}, {"input": a, "other": b}, in_place=("input", "other"))
    forward(op, a, b, alpha, out)
    checks.mark_written(out)
    return out


def forward_result(op: str, a: Any, b: Any, alpha: Any) -> Tensor:
    tensors, shape, dtype = describe(op, a, b, alpha)
    return empty_result(shape, tensors, dtype, tensors[0].device)


def forward(op: str, a: Any, b: Any, alpha: Any, out: Tensor | None) -> Tensor:
    """Numbers stay out of the replay's signature, so one that changes at every step costs no more than a fixed one."""
    dtype, number = torch.result_type(a, b), 0
    if not isinstance(a, Tensor):
        a, number = None, _encode(a, dtype)
    elif not isinstance(b, Tensor):
        b, number = None, _encode(b, dtype)
    if type(alpha) is not int or alpha != 1:
        _check_alpha(op, alpha, dtype)
    scaled = alpha != 1
    return _forward(None, op, a, b, dtype, scaled, out, number=number, alpha=_encode(alpha, dtype) if scaled else 0)


@replayed
def _forward(
    _: Workspace,
    op: str,
    a: Tensor | None,
    b: Tensor | None,
    dtype: torch.dtype,
    scaled: bool,
    out: Tensor | None,
    *,
    number: int,
    alpha: int,
) -> Tensor:
    tensors = [x for x in (a, b) if x is not None]
    shape = broadcast_shape(op, tensors)
    if out is None:
        out = empty_result(shape, tensors, dtype, tensors[0].device)
    else:
        check_out(op, out, tensors, shape, dtype)
    compute = compute_dtype(dtype) if dtype in FLOATS else torch.int64 if dtype == torch.int64 else torch.int32
    named = {"number": number, "RESULT": DTYPES[dtype], "COMPUTE": DTYPES[compute]}
    if op == "add":
        named |= {"alpha": alpha, "SCALED": scaled}
    views = [expanded(x, shape) for x in (a, b)]
    kernel = add_kernel if op == "add" else multiply_kernel
    launch_elementwise(kernel, (*views, out), memory_order(out.stride()), **named)
    return out


def _encode(number: Number, dtype: torch.dtype) -> int:
    """A number for `decode`, in a computation whose result is `dtype`."""
    if dtype in FLOATS:
        return int(scalar(number, torch.float64))
    return int(bool(number)) if dtype == torch.bool else (int(number) + 2**63) % 2**64 - 2**63


def _apply_backward(
    op: str, dy: Tensor, a: Any, b: Any, alpha: Any, out: Any, accumulate: bool, workspace: Workspace | None
) -> ArithmeticGradients:
    name = f"{op}_backward"
    a, b, alpha = operands(name, a, b, alpha)
    tensors = {key: x for key, x in (("input", a), ("other", b)) if isinstance(x, Tensor)}
    checks.check_tensors(name, (), grad_output=dy, **tensors)
    checks.check_accumulate(name, accumulate, out)
    given, wanted = checks.gradient_buffers(name, ArithmeticGradients._fields, out)
    read = tensors if op == "multiply" else {}
    checks.check_writable(name, {"out.input": given[0], "out.other": given[1]}, {"grad_output": dy, **read})
    _, shape, dtype = describe(name, a, b, alpha)
    checks.check_shape(name, shape, grad_output=dy)
    checks.check_dtype(name, dtype, grad_output=dy)
    likes = []
    for key, x, buffer, is_wanted in zip(ArithmeticGradients._fields, (a, b), given, wanted, strict=True):
        has_gradient = isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex())
        if buffer is not None:
            if not has_gradient:
                raise RuntimeError(f"{name}(): out.{key} must be None, since {key} is not a floating-point tensor")
            checks.result(name, f"out.{key}", buffer, x.shape, x.dtype, x.device)
        likes.append((tuple(x.shape), x.dtype) if is_wanted and has_gradient else None)
    factors = (b, a) if op == "multiply" else (1, alpha)
    if served(a, b, alpha) and uses_kernels(dy, *given):
        grads = backward(workspace, dy, factors[0], factors[1], likes[0], likes[1], given[0], given[1], accumulate)
        checks.mark_written(*given)
        return ArithmeticGradients(*grads)
    results: list[Tensor | None] = [None, None]
    with torch.no_grad():
        for i, (like, factor, buffer) in enumerate(zip(likes, factors, given, strict=True)):
            if like is not None:
                grad = (dy * (factor.conj() if isinstance(factor, Tensor) else factor.conjugate())).sum_to_size(like[0])
                buffer = checks.result_like(name, "out", buffer, grad, like[1])
                results[i] = reference.deliver(grad if buffer.is_complex() else grad.real, buffer, accumulate)
    return ArithmeticGradients(*results)


Like = tuple[tuple[int, ...], torch.dtype]


@replayed
def backward(
    workspace: Workspace,
    dy: Tensor,
    factor_a: Any,
    factor_b: Any,
    like_a: Like | None,
    like_b: Like | None,
    da: Tensor | None,
    db: Tensor | None,
    accumulate: bool,
) -> tuple[Tensor | None, ...]:
    """For each operand whose (shape, dtype) is given: dy times its factor, a tensor or a number, summed to it."""
    grads: list[Tensor | None] = [None, None]
    jobs = []
    for i, (factor, like, grad) in enumerate(((factor_a, like_a, da), (factor_b, like_b, db))):
        if like is not None:
            tensor, scale = (factor, 1.0) if isinstance(factor, Tensor) else (None, float(factor))
            grad = grads[i] = sum_to.result(dy, tensor, *like) if grad is None else grad
            jobs.append((grad, tensor, scale))
    jobs.sort(key=lambda job: job[0].shape == dy.shape)
    side = None
    if len(jobs) == 2 and jobs[1][0].shape == dy.shape and (unsummed := jobs[1][1]) is not None:
        side = unsummed, jobs.pop()[0]
    for grad, tensor, scale in jobs:
        sum_to.sum_into(grad, dy, workspace, tensor, scale, accumulate, side)
    return tuple(grads)
