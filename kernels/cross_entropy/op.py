"""Launchers for cross-entropy, with class indices or probabilities as the target."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton.language as tl
from torch import Tensor

from tilewise.kernels import checks, reference
from tilewise.kernels.blocks.addressing import Strided, collapse, compute_dtype, scalar, strided
from tilewise.kernels.blocks.rows import Matrix, integer
from tilewise.kernels.cross_entropy.kernels import (
    Targets,
    cross_entropy_backward_kernel,
    cross_entropy_kernel,
    total_loss_kernel,
)
from tilewise.kernels.runtime import FLOATS, Workspace, launch, replayed, uses_kernels

_LABELS = frozenset({torch.int64, torch.uint8})
_TARGETS = FLOATS | _LABELS


class CrossEntropyGradients(NamedTuple):
    input: Tensor | None
    target: Tensor | None  # for probabilities


class Loss(NamedTuple):
    ignore_index: int
    reduction: str
    label_smoothing: float

    def reference(self, x: Tensor, target: Tensor, weight: Tensor | None) -> Tensor:
        return F.cross_entropy(x, target, weight, None, self.ignore_index, None, self.reduction, self.label_smoothing)


def as_loss(ignore_index: int, reduction: str, label_smoothing: float) -> Loss:
    return Loss(integer("cross_entropy", "ignore_index", ignore_index), reduction, float(label_smoothing))


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    out: Tensor | None = None,
    saved: Tensor | None = None,
    workspace: Workspace | None = None,
) -> Tensor:
    """The loss of logits [classes], [batch, classes] or [batch, classes, ...].

    `saved` receives what `cross_entropy_backward` needs. It is [3 * rows + 1] in float32 (float64 for a float64
    loss), where a row is one set of logits. A class index out of range makes the loss NaN.
    """
    op, loss = "cross_entropy", as_loss(ignore_index, reduction, label_smoothing)
    inputs = {"input": input, "target": target, "weight": weight}
    checks.check_tensors(op, ("weight",), **inputs)
    checks.check_writable(op, {"out": out, "saved": saved}, inputs)
    if served(input, target, weight, out, saved):
        y, _ = forward(workspace, loss, input, target, weight, False, False, out, saved)
        checks.mark_written(out, saved)
        return y
    y, _ = forward_results(loss, input, target, weight, False, False, out, saved)
    with reference.as_launcher(input):
        return y.copy_(loss.reference(input, target, weight))  # the reference's backward needs nothing saved


def cross_entropy_backward(
    grad_output: Tensor,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    saved: Tensor,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    out: Sequence[Tensor | None] | None = None,
    accumulate: bool = False,
) -> CrossEntropyGradients:
    """The gradients of `cross_entropy`, given its arguments again and the `saved` that it filled.

    `out` is (input, target), with None for a gradient that is not wanted. With `accumulate`, they are added to it.
    """
    op, loss = "cross_entropy_backward", as_loss(ignore_index, reduction, label_smoothing)
    inputs = {"grad_output": grad_output, "input": input, "target": target, "weight": weight, "saved": saved}
    checks.check_tensors(op, ("weight",), **inputs)
    checks.check_accumulate(op, accumulate, out)
    given, wanted = checks.gradient_buffers(op, CrossEntropyGradients._fields, out)
    if out is None:
        wanted = (True, target.is_floating_point())
    checks.check_writable(op, {"out.input": given[0], "out.target": given[1]}, inputs)
    arguments = (loss, grad_output, input, target, weight, saved, wanted, given[0], given[1])
    if served(input, target, weight, grad_output, saved, *given):
        grads = backward(None, *arguments, accumulate)
        checks.mark_written(*given)
        return CrossEntropyGradients(*grads)
    buffers = backward_results(*arguments)
    with reference.as_launcher(input):
        found = reference_gradients(loss, grad_output, input, target, weight)
        return CrossEntropyGradients(*reference.deliver_all(found, buffers, accumulate))


def served(x: Tensor, target: Tensor, *others: Tensor | None) -> bool:
    return uses_kernels(x, *others) and uses_kernels(target, dtypes=_TARGETS)


def reference_gradients(
    loss: Loss, dy: Tensor, x: Tensor, target: Tensor, weight: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """By PyTorch, in the compute dtype. They can be differentiated in turn."""
    dtype = compute_dtype(dy.dtype)
    dy, x, weight = dy.to(dtype), x.to(dtype), None if weight is None else weight.to(dtype)
    if not target.is_floating_point():
        return reference.vjp(lambda x: loss.reference(x, target, weight), [x], dy)[0], None
    dx, dtarget = reference.vjp(lambda x, target: loss.reference(x, target, weight), [x, target.to(dtype)], dy)
    return dx, dtarget


def check_arguments(op: str, loss: Loss, x: Tensor, target: Tensor, weight: Tensor | None) -> tuple[int, ...]:
    """The shape of the losses before the reduction."""
    checks.check_tensors(op, ("weight",), input=x, target=target, weight=weight)
    if loss.reduction not in ("none", "mean", "sum"):
        raise ValueError(f"{op}(): {loss.reduction} is not a valid value for reduction; use 'none', 'mean' or 'sum'")
    if not 0 <= loss.label_smoothing <= 1:
        raise RuntimeError(f"{op}(): label_smoothing must be between 0.0 and 1.0, but got {loss.label_smoothing}")
    if x.dim() == 0:
        raise IndexError(f"{op}(): input must have a dimension of classes, but it is a scalar")
    shape = tuple(x.shape[dim] for dim in _row_dims(x))
    checks.check_shape(op, (x.shape[min(x.dim() - 1, 1)],), weight=weight)
    if target.is_floating_point():
        if target.shape != x.shape:
            raise RuntimeError(
                f"{op}(): target must be class indices of dtype torch.int64, or probabilities of input's shape "
                f"{tuple(x.shape)}, but it is {target.dtype} of shape {tuple(target.shape)}"
            )
        if loss.ignore_index >= 0:
            raise RuntimeError(f"{op}(): ignore_index is not supported for floating point target")
    elif x.dim() > 1 and target.shape[:1] != x.shape[:1]:
        raise ValueError(
            f"{op}(): Expected input batch_size ({x.shape[0]}) to match target batch_size, "
            f"but target has shape {tuple(target.shape)}"
        )
    elif x.dim() > 1 or target.shape != (1,):  # one set of logits may have its label in a vector
        checks.check_shape(op, shape, target=target)
    return shape


def forward_results(
    loss: Loss,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    autocast: bool,
    save: bool,
    out: Tensor | None = None,
    saved: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Check the arguments, and give the tensors that `forward` writes."""
    op = "cross_entropy"
    shape = check_arguments(op, loss, x, target, weight)
    dtype = compute_dtype(x.dtype) if autocast else x.dtype
    if target.is_floating_point():
        dtype = checks.sum_dtype(checks.sum_dtype(dtype, target), weight)
    elif not autocast:
        checks.check_dtype(op, dtype, weight=weight)
    y = checks.result(op, "out", out, shape if loss.reduction == "none" else (), dtype, x.device)
    if save or saved is not None:
        saved = checks.result(op, "saved", saved, (3 * math.prod(shape) + 1,), compute_dtype(dtype), x.device)
    return y, saved


def backward_results(
    loss: Loss,
    dy: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    saved: Tensor,
    wanted: Sequence[bool],
    dx: Tensor | None = None,
    dtarget: Tensor | None = None,
) -> tuple[Tensor | None, Tensor | None]:
    op = "cross_entropy_backward"
    shape = check_arguments(op, loss, x, target, weight)
    checks.check_shape(op, shape if loss.reduction == "none" else (), grad_output=dy)
    checks.result(op, "saved", saved, (3 * math.prod(shape) + 1,), compute_dtype(dy.dtype), x.device)
    if wanted[1] and not target.is_floating_point():
        raise ValueError(f"{op}(): out.target is given, but class indices have no gradient")
    return (
        checks.result_like(op, "out.input", dx, x, x.dtype) if wanted[0] else None,
        checks.result_like(op, "out.target", dtarget, x, target.dtype) if wanted[1] else None,
    )


@replayed
def forward(
    workspace: Workspace,
    loss: Loss,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    autocast: bool,
    save: bool,
    out: Tensor | None,
    saved: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """The loss, in float32 under `autocast`, and with `save` three numbers a row and the mean's divisor."""
    y, saved = forward_results(loss, x, target, weight, autocast, save, out, saved)
    if not x.numel():
        return y.fill_(math.nan if loss.reduction == "mean" or target.numel() else 0.0), saved
    compute, reduces = compute_dtype(y.dtype), loss.reduction != "none"
    matrix, targets, losses = _describe(loss, x, target, weight, None if reduces else y, [], compute)
    partials = workspace.take((matrix.row_tiles, 2), compute) if reduces else None
    matrix.launch(cross_entropy_kernel, matrix.operands[0], targets, losses, partials, _per_row(saved))
    if reduces:
        divisor, mean = None if saved is None else saved[-1], loss.reduction == "mean"
        launch(total_loss_kernel, (1,), partials, matrix.row_tiles, y, divisor, mean, BLOCK=2048, num_warps=8)
    return y, saved


@replayed
def backward(
    _: Workspace,
    loss: Loss,
    dy: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    saved: Tensor,
    wanted: tuple[bool, ...],
    dx: Tensor | None,
    dtarget: Tensor | None,
    accumulate: bool,
) -> tuple[Tensor | None, Tensor | None]:
    grads = backward_results(loss, dy, x, target, weight, saved, wanted, dx, dtarget)
    if x.numel() and any(wanted):
        matrix, targets, dloss = _describe(loss, x, target, weight, dy, grads, saved.dtype)
        divisor = saved[-1] if loss.reduction == "mean" else None
        logits, _probabilities, *written = matrix.operands
        arguments = (logits, targets, dloss, divisor, _per_row(saved), *written)
        matrix.launch(cross_entropy_backward_kernel, *arguments, ACCUMULATE=accumulate)
    return grads


def _row_dims(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())] if x.dim() > 1 else []


def _per_row(saved: Tensor | None) -> tuple[Strided | None, ...] | None:
    return None if saved is None else tuple(map(strided, saved[:-1].view(3, -1)))


def _describe(
    loss: Loss,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    losses: Tensor | None,
    grads: Sequence[Tensor | None],
    compute: torch.dtype,
) -> tuple[Matrix, Targets, Strided | None]:
    """The matrix of x, the probabilities and `grads`; and as kernel arguments the targets and `losses`."""
    soft = target.is_floating_point()
    # The kernels read each logit once, so they gain nothing from holding a whole long row.
    matrix = Matrix([x, target if soft else None, *grads], _row_dims(x), compute, ragged=True, longest=4096)
    shape = [x.shape[dim] for dim in _row_dims(x)]
    vectors: list[Any] = [None if soft else target.view(shape), None if losses is None else losses.expand(shape)]
    sizes: Any = ()
    if vectors[0] is not None or vectors[1] is not None:
        layout = collapse(vectors, range(len(shape)))
        vectors, sizes = list(map(strided, vectors, layout.strides)), layout.inner_sizes
    numbers = (loss.ignore_index, scalar(loss.label_smoothing, compute), tl.constexpr(soft or loss.label_smoothing > 0))
    return matrix, Targets(vectors[0], matrix.operands[1], strided(weight), sizes, *numbers), vectors[1]
