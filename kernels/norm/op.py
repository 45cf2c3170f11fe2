"""What a call of a norm means: its settings, its checks, its results' shapes, and its PyTorch reference."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewise.kernels import checks, reference
from tilewise.kernels.activation import Activation
from tilewise.kernels.activation.device import MASK_BITS
from tilewise.kernels.blocks.addressing import cdiv, compute_dtype
from tilewise.kernels.blocks.rows import integer, result_in_format, runs_across


class NormGradients(NamedTuple):
    input: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    residual: Tensor | None  # of the result's shape


class Norm(NamedTuple):
    op: str  # batch_norm, layer_norm or rms_norm
    shape: tuple[int, ...]  # normalized_shape; empty for batch_norm
    eps: float
    training: bool = True  # the statistics are those of the input

    @property
    def per_channel(self) -> bool:
        return self.op == "batch_norm"

    def row_dims(self, x: Tensor) -> list[int]:
        """The dimensions that tell apart the groups with a mean and a variance of their own."""
        return [1] if self.per_channel else list(range(x.dim() - len(self.shape)))

    def rows(self, x: Tensor) -> int:
        return math.prod([x.shape[dim] for dim in self.row_dims(x)])

    def parameter_shape(self, x: Tensor) -> tuple[int, ...]:
        return (x.shape[1],) if self.per_channel else self.shape

    def keeps_mask(self, residual: Tensor | None, activation: Activation | None) -> bool:
        """Backward computes the activation's input again, unless a mask can spare it two reads of the residual."""
        return self.per_channel and residual is not None and activation is not None and activation.saves == "mask"

    def reference(
        self,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor | None = None,
        variance: Tensor | None = None,
        momentum: float = 0.0,
    ) -> Tensor:
        """The norm without its extras. `mean` and `variance` are BatchNorm's running statistics."""
        if self.op == "batch_norm":
            return F.batch_norm(x, mean, variance, weight, bias, self.training, momentum, self.eps)
        if self.op == "layer_norm":
            return F.layer_norm(x, self.shape, weight, bias, self.eps)
        return F.rms_norm(x, list(self.shape), weight, self.eps)


def over_features(op: str, x: Tensor, normalized_shape: Sequence[int], eps: float | None) -> Norm:
    if not isinstance(normalized_shape, tuple | list):
        raise TypeError(f"{op}(): normalized_shape must be a tuple of ints, but got {type(normalized_shape).__name__}")
    if eps is None:
        if op != "rms_norm":
            raise TypeError(f"{op}(): eps must be a number, but got None")
        eps = torch.finfo(compute_dtype(x.dtype)).eps
    return Norm(op, tuple([integer(op, "normalized_shape", size) for size in normalized_shape]), float(eps))


def check_types(op: str, x: Tensor, **optional: Tensor | None) -> None:
    """The one check that must come before a replay, since it cannot assume tensors."""
    for value in optional.values():
        if value is not None and not isinstance(value, Tensor):
            break
    else:
        if isinstance(x, Tensor):
            return
    checks.check_tensors(op, optional, input=x, **optional)


def check_operands(norm: Norm, x: Tensor, residual: Tensor | None, **parameters: Tensor | None) -> None:
    op = norm.op
    checks.check_tensors(op, ("residual", *parameters), input=x, residual=residual, **parameters)
    if norm.per_channel:
        if x.dim() < 2:
            raise IndexError(f"{op}(): input must be [batch, channels, ...], but its shape is {tuple(x.shape)}")
        if norm.training and x.shape[0] * math.prod(x.shape[2:]) == 1:
            raise ValueError(f"Expected more than 1 value per channel when training, got input size {x.shape}")
        if norm.eps < 0 or (norm.training and norm.eps == 0):
            raise ValueError(f"{op}(): eps must be positive (or 0 outside training), but got {norm.eps}")
    elif not norm.shape:
        raise RuntimeError(f"{op}(): Expected normalized_shape to be at least 1-dimensional, but got []")
    elif tuple(x.shape[-len(norm.shape) :]) != norm.shape:
        error = ValueError if op == "rms_norm" and x.dim() < len(norm.shape) else RuntimeError
        raise error(
            f"{op}(): Given normalized_shape={list(norm.shape)}, expected input with shape "
            f"[*, {', '.join(map(str, norm.shape))}], but got input of size {list(x.shape)}"
        )
    checks.check_shape(op, norm.parameter_shape(x), **parameters)
    checks.check_broadcasts(op, x.shape, residual=residual)


def check_parameter_dtypes(norm: Norm, x: Tensor, **parameters: Tensor | None) -> None:
    """16-bit input may have float32 parameters, and RMSNorm's weight may have any dtype, as in PyTorch."""
    if norm.op != "rms_norm":
        mixed = {name: p for name, p in parameters.items() if p is not None and p.dtype != compute_dtype(x.dtype)}
        checks.check_dtype(norm.op, x.dtype, **mixed)


def forward_results(
    norm: Norm,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: Activation | None,
    mean: Tensor | None,
    variance: Tensor | None,
    dtype: torch.dtype | None,
    save: bool,
    out: Tensor | None = None,
    saved: Tensor | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Check the arguments, and give y, the statistics and the activation's mask. `dtype` is autocast's choice."""
    op = norm.op
    parameters = {"weight": weight, "bias": bias, "running_mean": mean, "running_var": variance}
    check_operands(norm, x, residual, **parameters)
    if dtype is None:
        check_parameter_dtypes(norm, x, **parameters)
    if not norm.training and (mean is None or variance is None):
        raise RuntimeError(f"{op}(): running_mean and running_var must be defined in evaluation mode")
    if (mean is None) != (variance is None):
        raise ValueError(f"{op}(): running_mean and running_var must either both be None or neither be None")
    y = _like_input(norm, "out", out, x, checks.sum_dtype(dtype or x.dtype, residual))
    if save or saved is not None:
        saved = checks.result(op, "saved", saved, (2, norm.rows(x)), compute_dtype(y.dtype), x.device)
    if not (save and norm.keeps_mask(residual, activation)):
        return y, saved, None
    channels, positions = x.shape[1], x.shape[0] * math.prod(x.shape[2:])
    if runs_across(x, [1]):
        mask = torch.empty_permuted((cdiv(channels, MASK_BITS), positions), (1, 0), dtype=torch.int32, device=x.device)
        return y, saved, mask
    return y, saved, x.new_empty((channels, cdiv(positions, MASK_BITS)), dtype=torch.int32)


def packs_channels(mask: Tensor, x: Tensor) -> bool:
    return mask.shape[0] != x.shape[1]


def unpack_mask(mask: Tensor, x: Tensor) -> Tensor:
    """The mask as booleans of x's shape."""
    if packs_channels(mask, x):
        flags = reference.unpack_mask(mask.T, x.shape[1]).T
    else:
        flags = reference.unpack_mask(mask, x.shape[0] * math.prod(x.shape[2:]))
    return flags.unflatten(1, (x.shape[0], *x.shape[2:])).transpose(0, 1)


def backward_results(
    norm: Norm,
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    saved: Tensor,
    wanted: Sequence[bool],
    *given: Tensor | None,
) -> tuple[Tensor | None, ...]:
    """Check the arguments, and give the `wanted` ones of (dx, dweight, dbias, dresidual)."""
    op = f"{norm.op}_backward"
    check_operands(norm, x, residual, weight=weight, bias=bias)
    checks.check_shape(op, x.shape, grad_output=dy)
    checks.result(op, "saved", saved, (2, norm.rows(x)), compute_dtype(dy.dtype), x.device)
    dx, dweight, dbias, dresidual = given or (None,) * 4

    def like(name: str, buffer: Tensor | None, parameter: Tensor | None) -> Tensor:
        if parameter is None:
            raise ValueError(f"{op}(): out.{name} is given, but {name} is None")
        return checks.result(op, f"out.{name}", buffer, parameter.shape, parameter.dtype, x.device)

    return (
        _like_input(norm, "out.input", dx, x, x.dtype) if wanted[0] else None,
        like("weight", dweight, weight) if wanted[1] else None,
        like("bias", dbias, bias) if wanted[2] else None,
        _like_input(norm, "out.residual", dresidual, x, dy.dtype) if wanted[3] else None,
    )


def reference_gradients(
    norm: Norm,
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: Activation | None,
    saved: Tensor,
) -> list[Tensor]:
    """The four gradients by PyTorch, in the statistics' dtype. They can be differentiated in turn."""
    ones = saved.new_ones(norm.parameter_shape(x))
    operands = [x, ones if weight is None else weight, ones * 0 if bias is None else bias]
    operands.append((saved.new_zeros(()) if residual is None else residual).expand(x.shape))
    mean, variance = (None, None) if norm.training else saved

    def function(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
        return reference.finish(norm.reference(x, weight, bias, mean, variance), residual, activation)

    return list(reference.vjp(function, [operand.to(saved.dtype) for operand in operands], dy.to(saved.dtype)))


def _like_input(norm: Norm, name: str, given: Tensor | None, x: Tensor, dtype: torch.dtype) -> Tensor:
    if norm.per_channel:
        return result_in_format(norm.op, name, given, x, x.shape, dtype)
    return checks.result(norm.op, name, given, x.shape, dtype, x.device)
