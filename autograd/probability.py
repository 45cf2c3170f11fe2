"""Differentiable softmax, log-softmax and cross-entropy."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import _reduction
from torch.nn.functional import _get_softmax_dim  # type: ignore[attr-defined]

from tilewise.autograd import support
from tilewise.autograd.lazy.function import Function
from tilewise.autograd.library import opaque
from tilewise.kernels import checks
from tilewise.kernels.blocks.addressing import compute_dtype
from tilewise.kernels.blocks.rows import integer
from tilewise.kernels.cross_entropy import op as losses
from tilewise.kernels.cross_entropy.op import Loss
from tilewise.kernels.runtime import FLOATS, uses_kernels
from tilewise.kernels.softmax import op as softmaxes


def softmax(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None) -> Tensor:
    """exp(input) / sum(exp(input)) along `dim`, after a cast to `dtype` if one is given."""
    return _either(input, dim, False, _stacklevel, dtype)


def log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    """input - log(sum(exp(input))) along `dim`, after a cast to `dtype` if one is given."""
    return _either(input, dim, True, _stacklevel, dtype)


def _either(x: Tensor, dim: int | None, log: bool, stacklevel: int, dtype: torch.dtype | None) -> Tensor:
    if not isinstance(x, Tensor):
        checks.check_tensors(softmaxes.name_of(log), input=x)
    if dim is None:
        dim = _get_softmax_dim(softmaxes.name_of(log), x.dim(), stacklevel + 1)
    elif type(dim) is not int:
        dim = integer(softmaxes.name_of(log), "dim", dim)
    if dtype is not None and not (x.dtype in FLOATS and dtype in FLOATS and dtype.itemsize > x.dtype.itemsize):
        x = x.to(dtype)  # the kernel widens as it loads, but makes no other cast
    if not uses_kernels(x):
        return softmaxes.softmax_reference(x, dim, log, dtype)
    if dtype is None:
        dtype = x.dtype if support.autocast_dtype(x) is None else compute_dtype(x.dtype)
    if not support.needs_graph(x):
        return _softmax(x, dim, log, dtype)[0]
    return Softmax.apply(x, dim, log, dtype)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The loss of logits [classes], [batch, classes] or [batch, classes, ...], against indices or probabilities.

    Ignored rows are not read. A class index out of range makes the loss NaN.
    """
    if size_average is not None or reduce is not None:
        reduction = _reduction.legacy_get_string(size_average, reduce)
    loss = losses.as_loss(ignore_index, reduction, label_smoothing)
    if not (
        isinstance(input, Tensor) and isinstance(target, Tensor) and (weight is None or isinstance(weight, Tensor))
    ):
        checks.check_tensors("cross_entropy", ("weight",), input=input, target=target, weight=weight)
    if not losses.served(input, target, weight) or support.needs_graph(weight):
        return loss.reference(input, target, weight)
    autocast = support.autocast_dtype(input) is not None
    if not support.needs_graph(input, target):
        return _cross_entropy(input, target, weight, *loss, autocast, False)[0]
    return CrossEntropy.apply(*support.distinct(input, target, weight), loss, autocast)


@opaque("softmax", lambda *arguments: (softmaxes.forward_result(*arguments),))
def _softmax(x: Tensor, dim: int, log: bool, dtype: torch.dtype) -> tuple[Tensor]:
    return (softmaxes.forward(None, x, dim, log, dtype, None),)


@opaque("softmax_backward", lambda *arguments: (softmaxes.backward_result(*arguments),))
def _softmax_backward(dy: Tensor, y: Tensor, dim: int, log: bool, dtype: torch.dtype) -> tuple[Tensor | None, ...]:
    return (softmaxes.backward(None, dy, y, dim, log, dtype, None, False),)


@opaque("cross_entropy", lambda x, t, w, *rest: losses.forward_results(Loss(*rest[:3]), x, t, w, *rest[3:]))
def _cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    smoothing: float,
    autocast: bool,
    save: bool,
) -> tuple[Tensor, Tensor | None]:
    loss = Loss(ignore_index, reduction, smoothing)
    return losses.forward(None, loss, x, target, weight, autocast, save, None, None)


@opaque("cross_entropy_backward", lambda *arguments: losses.backward_results(Loss(*arguments[6:]), *arguments[:6]))
def _cross_entropy_backward(
    dy: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    saved: Tensor,
    wanted: list[bool],
    ignore_index: int,
    reduction: str,
    smoothing: float,
) -> tuple[Tensor | None, ...]:
    loss = Loss(ignore_index, reduction, smoothing)
    return losses.backward(None, loss, dy, x, target, weight, saved, tuple(wanted), None, None, False)


class Softmax(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, log: bool, dtype: torch.dtype) -> Any:
        (y,) = _softmax(x, dim, log, dtype)
        ctx.dim, ctx.log, ctx.dtype = dim, log, x.dtype
        support.save(ctx, y)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (y,) = ctx.saved_tensors
        if support.is_plain_backward(dy):
            return _softmax_backward(dy, y, ctx.dim, ctx.log, ctx.dtype)[0], None, None, None
        return softmaxes.gradient_reference(dy, y, ctx.dim, ctx.log), None, None, None


class CrossEntropy(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, target: Tensor, weight: Tensor | None, loss: Loss, autocast: bool) -> Any:
        y, saved = _cross_entropy(x, target, weight, *loss, autocast, True)
        ctx.loss = loss
        support.save(ctx, x, target, weight, saved)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, target, weight, saved = ctx.saved_tensors
        wanted = [ctx.needs_input_grad[0], ctx.needs_input_grad[1]]
        if support.is_plain_backward(dy):
            return *_cross_entropy_backward(dy, x, target, weight, saved, wanted, *ctx.loss), None, None, None
        dx, dtarget = losses.reference_gradients(ctx.loss, dy, x, target, weight)
        return dx if wanted[0] else None, dtarget if wanted[1] else None, None, None, None
