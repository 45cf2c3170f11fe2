"""Differentiable BatchNorm, LayerNorm and RMSNorm."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewise.autograd import support
from tilewise.autograd.arithmetic import sum_to
from tilewise.autograd.lazy.function import Function, readable
from tilewise.autograd.library import opaque
from tilewise.kernels import checks, reference
from tilewise.kernels.activation import Activation, ActivationLike, as_activation
from tilewise.kernels.blocks.addressing import compute_dtype
from tilewise.kernels.norm import launcher
from tilewise.kernels.norm import op as definition
from tilewise.kernels.norm.functions import momentum_for
from tilewise.kernels.norm.op import Norm, over_features
from tilewise.kernels.runtime import uses_kernels
from tilewise.kernels.runtime.deferred import constant_of

# The norms that CUDA's autocast runs in float32. Whether rms_norm is one depends on PyTorch's version.
_IN_FLOAT32 = tuple(
    op
    for op in ("layer_norm", "rms_norm")
    if torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{op}", "AutocastCUDA")
)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: Tensor | float = 0.1,
    eps: float = 1e-5,
    *,
    activation: ActivationLike = None,
    residual: Tensor | None = None,
) -> Tensor:
    """activation(batch_norm(input) + residual), for input [batch, channels, ...].

    `momentum` may be a one-element tensor, which is read on the device.
    """
    norm = Norm("batch_norm", (), float(eps), bool(training))
    return _normalize(norm, input, weight, bias, residual, activation, running_mean, running_var, momentum)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: ActivationLike = None,
    residual: Tensor | None = None,
) -> Tensor:
    """activation(layer_norm(input) + residual), for input [..., *normalized_shape]."""
    norm = over_features("layer_norm", input, normalized_shape, eps)
    return _normalize(norm, input, weight, bias, residual, activation)


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    activation: ActivationLike = None,
    residual: Tensor | None = None,
) -> Tensor:
    """activation(rms_norm(input) + residual), for input [..., *normalized_shape]."""
    definition.check_types("rms_norm", input)
    norm = over_features("rms_norm", input, normalized_shape, eps)
    return _normalize(norm, input, weight, None, residual, activation)


def _normalize(
    norm: Norm,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: ActivationLike,
    mean: Tensor | None = None,
    variance: Tensor | None = None,
    momentum: Tensor | float = 0.0,
) -> Tensor:
    activation, addend, residual = as_activation(activation), residual, readable(residual)
    definition.check_types(
        norm.op, x, weight=weight, bias=bias, residual=residual, running_mean=mean, running_var=variance
    )
    if not uses_kernels(x, weight, bias, residual, mean, variance) or (norm.per_channel and x.shape == (0,)):
        if residual is not None and not x.is_nested:
            checks.check_broadcasts(norm.op, x.shape, residual=residual)
        return reference.finish(norm.reference(x, weight, bias, mean, variance, float(momentum)), residual, activation)

    dtype = None
    if support.autocast_dtype(x) is not None:  # the kernels cast as they load and store
        dtype = compute_dtype(x.dtype) if norm.op in _IN_FLOAT32 else x.dtype
        if activation is not None:
            dtype = support.autocast_result(activation, checks.sum_dtype(dtype, residual), x)
    updates = norm.training and mean is not None and variance is not None and x.numel() > 0
    compiling = torch.compiler.is_compiling()
    if updates and not compiling:
        checks.check_writable(norm.op, {"running_mean": mean, "running_var": variance}, {})
    momentum = momentum_for(x, momentum)
    number, tensor = (0.0, momentum) if isinstance(momentum, Tensor) else (momentum, None)
    settings: tuple[Any, ...] = (mean, variance, dtype, number, tensor, updates, updates and compiling)
    if support.needs_graph(x, weight, bias, residual):
        if activation is not None and residual is not None and not norm.keeps_mask(residual, activation):
            # Backward reads the residual, which the unfused sequence would leave the caller free to overwrite.
            residual = residual.clone() if constant_of(addend) is None else residual
        y, *new = Normalize.apply(*support.distinct(x, weight, bias, residual), activation, norm, settings)
    else:
        y, _, _, *new = _forward(*_flat(norm), x, weight, bias, residual, activation, False, *settings)
    if updates and compiling:  # a compiled graph's operators change nothing, so it is told of the write
        assert mean is not None and variance is not None
        mean.copy_(new[0])
        variance.copy_(new[1])
    elif updates:
        checks.mark_written(mean, variance)
    return y


def _flat(norm: Norm) -> tuple[str, list[int], float, bool]:
    return norm.op, list(norm.shape), norm.eps, norm.training


def _forward_results(op: str, shape: list[int], eps: float, training: bool, *arguments: Any) -> tuple[Any, ...]:
    x, weight, bias, residual, activation, save, mean, variance, dtype, *_, copies = arguments
    norm = Norm(op, tuple(shape), eps, training)
    results = definition.forward_results(norm, x, weight, bias, residual, activation, mean, variance, dtype, save)
    return *results, *(torch.empty_like(old) if copies else None for old in (mean, variance))


@opaque("normalize", _forward_results)
def _forward(
    op: str,
    shape: list[int],
    eps: float,
    training: bool,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: Activation | None,
    save: bool,
    mean: Tensor | None,
    variance: Tensor | None,
    dtype: torch.dtype | None,
    momentum: float,
    momentum_tensor: Tensor | None,
    updates: bool,
    copies: bool,
) -> tuple[Tensor | None, ...]:
    """(y, statistics, mask, new mean, new variance). Without `copies`, the running statistics change in place."""
    new = (mean, variance) if updates else (None, None)
    if copies and mean is not None and variance is not None:
        new = torch.empty_like(mean), torch.empty_like(variance)
    arguments = (Norm(op, tuple(shape), eps, training), x, weight, bias, residual, activation, mean, variance, dtype)
    rate = momentum if momentum_tensor is None else momentum_tensor
    return *launcher.forward(None, *arguments, save, rate, *new, None, None), *(new if copies else (None, None))


def _backward_results(op: str, shape: list[int], eps: float, training: bool, *arguments: Any) -> tuple[Any, ...]:
    dy, x, weight, bias, residual, _, saved, _, wanted = arguments
    norm = Norm(op, tuple(shape), eps, training)
    return definition.backward_results(norm, dy, x, weight, bias, residual, saved, wanted)


@opaque("normalize_backward", _backward_results)
def _backward(
    op: str,
    shape: list[int],
    eps: float,
    training: bool,
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: Activation | None,
    saved: Tensor,
    mask: Tensor | None,
    wanted: list[bool],
) -> tuple[Tensor | None, ...]:
    norm = Norm(op, tuple(shape), eps, training)
    return launcher.backward(None, norm, dy, x, weight, bias, residual, activation, saved, mask, tuple(wanted), False)


class Normalize(Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        activation: Activation | None,
        norm: Norm,
        settings: tuple[Any, ...],
    ) -> tuple[Any, ...]:
        y, saved, mask, mean, variance = _forward(*_flat(norm), x, weight, bias, residual, activation, True, *settings)
        if mean is not None:
            ctx.mark_non_differentiable(mean, variance)
        recomputes = activation is not None and mask is None
        needs_x = norm.training or recomputes or ctx.needs_input_grad[1]
        added = (bias, residual) if recomputes else (None, None)
        support.save(ctx, x if needs_x else None, weight, *added, saved, mask)
        ctx.bias_dtype = None if bias is None else bias.dtype
        ctx.norm, ctx.activation = norm, activation
        ctx.residual_shape = None if residual is None else residual.shape
        return y, mean, variance

    @staticmethod
    def backward(ctx: Any, dy: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
        x, weight, bias, residual, saved, mask = ctx.saved_tensors
        needs, norm, activation = ctx.needs_input_grad, ctx.norm, ctx.activation
        if support.is_plain_backward(dy):
            wanted = [needs[0], needs[1], needs[2], needs[3] and activation is not None]
            x = dy if x is None else x  # then only its shape counts
            if bias is None and needs[2]:
                bias = x.new_empty(norm.parameter_shape(x), dtype=ctx.bias_dtype)
            *grads, dresidual = _backward(*_flat(norm), dy, x, weight, bias, residual, activation, saved, mask, wanted)
        else:
            x = saved.new_zeros(dy.shape) if x is None else x
            if mask is not None:
                dy, activation = reference.activation_gradient(dy, definition.unpack_mask(mask, x), activation), None
            *found, dresidual = definition.reference_gradients(norm, dy, x, weight, bias, residual, activation, saved)
            grads = [grad if needed else None for grad, needed in zip(found, needs, strict=False)]
        dresidual = sum_to(dy if dresidual is None else dresidual, ctx.residual_shape) if needs[3] else None
        return *grads, dresidual, None, None, None
