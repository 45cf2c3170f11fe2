"""Add and multiply at level 1, and how their operands become an Op's inputs."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tilewise.kernels import checks
from tilewise.kernels.arithmetic.op import Add, Arithmetic, ArithmeticGradients, Multiply, Operand, operands
from tilewise.kernels.op import Tensors
from tilewise.kernels.runtime import Number, Workspace
from tilewise.kernels.runtime.deferred import constant_of

_NUMBERS = (int, float, complex, torch.SymInt, torch.SymFloat)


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
    return Add(scaled=alpha != 1).run_backward(
        grad_output, a, b, number=number, alpha=alpha, out=out, accumulate=accumulate, workspace=workspace
    )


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
    return Multiply().run_backward(
        grad_output, a, b, number=number, out=out, accumulate=accumulate, workspace=workspace
    )


def as_inputs(op: str, a: Any, b: Any) -> tuple[Tensor | None, Tensor | None, Any]:
    """The operands as tensors on one device, with None for the one that is the number."""
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        if a.device != b.device and b.is_cpu and b.dim() == 0:
            b = _beside(b, a)
        elif a.device != b.device and a.is_cpu and a.dim() == 0:
            a = _beside(a, b)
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
    """PyTorch hands a lazy constant to its own rules, which spare its memory. The kernels know no complex number."""
    return constant_of(a) is not None or constant_of(b) is not None or complex in map(type, numbers)


def _beside(x: Tensor, other: Tensor) -> Operand:
    """A CPU scalar goes with a tensor on any device. As a number it needs no copy, which a graph cannot capture."""
    if not (x.requires_grad or torch.compiler.is_compiling() or constant_of(x) is not None):
        number = x.item()
        if torch.result_type(other, number) == torch.result_type(other, x):
            return number
    return x.to(other.device)


def _dtype_of(out: object) -> torch.dtype | None:
    return out.dtype if isinstance(out, Tensor) else None


def _run(op: Arithmetic, input: Operand, other: Operand, out: Tensor | None, **named: Any) -> Tensor:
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
