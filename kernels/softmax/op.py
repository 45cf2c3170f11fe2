"""Launchers for softmax and log-softmax along any dimension."""

import torch
from torch import Tensor

from tilewise.kernels import checks, reference
from tilewise.kernels.blocks.addressing import compute_dtype
from tilewise.kernels.blocks.rows import Matrix, integer
from tilewise.kernels.runtime import Workspace, replayed, uses_kernels
from tilewise.kernels.softmax.kernels import softmax_backward_kernel, softmax_kernel

_LONGEST = 16384  # these kernels hold at most two tiles, so a thread has registers for 32 elements of each


def softmax(input: Tensor, dim: int, *, out: Tensor | None = None) -> Tensor:
    """exp(input) / sum(exp(input)) along `dim`. `out` may be `input`."""
    return _apply(input, dim, False, out)


def log_softmax(input: Tensor, dim: int, *, out: Tensor | None = None) -> Tensor:
    """input - log(sum(exp(input))) along `dim`. `out` may be `input`."""
    return _apply(input, dim, True, out)


def softmax_backward(
    grad_output: Tensor, output: Tensor, dim: int, *, out: Tensor | None = None, accumulate: bool = False
) -> Tensor:
    """The gradient of `softmax`'s input, from its output. `out` may be `grad_output`, or with `accumulate` a sum."""
    return _gradient(grad_output, output, dim, False, out, accumulate)


def log_softmax_backward(
    grad_output: Tensor, output: Tensor, dim: int, *, out: Tensor | None = None, accumulate: bool = False
) -> Tensor:
    """As `softmax_backward`, for `log_softmax`."""
    return _gradient(grad_output, output, dim, True, out, accumulate)


def name_of(log: bool) -> str:
    return "log_softmax" if log else "softmax"


def softmax_reference(x: Tensor, dim: int, log: bool, dtype: torch.dtype | None = None) -> Tensor:
    return x.log_softmax(dim, dtype=dtype) if log else x.softmax(dim, dtype=dtype)


def gradient_reference(dy: Tensor, y: Tensor, dim: int, log: bool) -> Tensor:
    function = torch._log_softmax_backward_data if log else torch._softmax_backward_data
    return function(dy, y, dim, y.dtype)


def _apply(x: Tensor, dim: int, log: bool, out: Tensor | None) -> Tensor:
    checks.check_tensors(name_of(log), input=x)
    dim = integer(name_of(log), "dim", dim)
    checks.check_writable(name_of(log), {"out": out}, {"input": x}, in_place=("input",))
    if uses_kernels(x, out):
        y = forward(None, x, dim, log, x.dtype, out)
        checks.mark_written(out)
        return y
    with reference.as_launcher(x):
        return forward_result(x, dim, log, x.dtype, out).copy_(softmax_reference(x, dim, log))


def _gradient(dy: Tensor, y: Tensor, dim: int, log: bool, out: Tensor | None, accumulate: bool) -> Tensor:
    op = f"{name_of(log)}_backward"
    checks.check_tensors(op, grad_output=dy, output=y)
    dim = integer(op, "dim", dim)
    checks.check_accumulate(op, accumulate, out)
    checks.check_writable(op, {"out": out}, {"grad_output": dy, "output": y}, in_place=("grad_output", "output"))
    if uses_kernels(dy, y, out):
        dx = backward(None, dy, y, dim, log, y.dtype, out, accumulate)
        checks.mark_written(out)
        return dx
    dx = backward_result(dy, y, dim, log, y.dtype, out)
    with reference.as_launcher(dy):
        return reference.deliver(gradient_reference(dy, y, dim, log), dx, accumulate)


def forward_result(x: Tensor, dim: int, log: bool, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
    _other_dims(name_of(log), x, dim)
    return checks.result(name_of(log), "out", out, x.shape, dtype, x.device)


def backward_result(
    dy: Tensor, y: Tensor, dim: int, log: bool, dtype: torch.dtype, out: Tensor | None = None
) -> Tensor:
    op = f"{name_of(log)}_backward"
    _other_dims(op, y, dim)
    checks.check_shape(op, y.shape, grad_output=dy)
    checks.check_dtype(op, y.dtype, grad_output=dy)
    return checks.result(op, "out", out, y.shape, dtype, y.device)


@replayed
def forward(_: Workspace, x: Tensor, dim: int, log: bool, dtype: torch.dtype, out: Tensor | None) -> Tensor:
    """`dtype` is the result's, and may be wider than x's."""
    y = forward_result(x, dim, log, dtype, out)
    if y.numel():
        matrix = _matrix([x, y], dim, dtype)
        matrix.launch(softmax_kernel, *matrix.operands, LOG=log)
    return y


@replayed
def backward(
    _: Workspace, dy: Tensor, y: Tensor, dim: int, log: bool, dtype: torch.dtype, out: Tensor | None, accumulate: bool
) -> Tensor:
    """`dtype` is the input's."""
    dx = backward_result(dy, y, dim, log, dtype, out)
    if dx.numel():
        matrix = _matrix([y, dy, dx], dim, y.dtype)
        matrix.launch(softmax_backward_kernel, *matrix.operands, LOG=log, ACCUMULATE=accumulate)
    return dx


def _matrix(tensors: list[Tensor], dim: int, dtype: torch.dtype) -> Matrix:
    rows = _other_dims("softmax", tensors[0], dim)
    return Matrix(tensors, rows, compute_dtype(dtype), ragged=True, longest=_LONGEST)


def _other_dims(op: str, x: Tensor, dim: int) -> list[int]:
    rank = max(x.dim(), 1)
    if not -rank <= dim < rank:
        raise IndexError(
            f"{op}(): Dimension out of range (expected to be in range of [{-rank}, {rank - 1}], but got {dim})"
        )
    return [other for other in range(x.dim()) if other != dim % rank]
