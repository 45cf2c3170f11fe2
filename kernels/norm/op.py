"""The norms: y = activation(norm(input) * weight + bias + residual).

Each saves its statistics, [2, rows] in the compute dtype: the mean and the variance of each row of its matrix.
"""

import dataclasses
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
import triton.language as tl
from torch import Tensor

from tilewise.kernels import checks, reference
from tilewise.kernels.activation import Activation, gradients
from tilewise.kernels.blocks.addressing import cdiv, compute_dtype, scalar
from tilewise.kernels.blocks.bits import MASK_BITS, unpack_in_pytorch
from tilewise.kernels.blocks.rows import runs_across
from tilewise.kernels.fused import Fused
from tilewise.kernels.norm import launcher
from tilewise.kernels.norm.backward_kernels import Flow
from tilewise.kernels.norm.forward_kernels import Running
from tilewise.kernels.norm.launcher import Sweep, Terms, pair
from tilewise.kernels.op import Specs, Tensors
from tilewise.kernels.runtime import Variable, Workspace
from tilewise.kernels.runtime.memo import memoised
from tilewise.kernels.spec import Spec, is_channels_last


class NormGradients(NamedTuple):
    input: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    residual: Tensor | None


class Kept(NamedTuple):
    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    residual: Tensor | None
    statistics: Tensor
    mask: Tensor | None


class Norm(Fused):
    """What the norms share. Backward computes the activation's input again from x, which it reads anyway."""

    eps: float = dataclasses.field(kw_only=True)
    dtype: torch.dtype | None = dataclasses.field(default=None, kw_only=True)  # autocast's choice for the result

    Gradients = NormGradients
    saves = 1
    per_row = True  # weight and bias have one element a row, and not one a column
    centers = True
    statistics = 2  # saved for each row

    # What a subclass writes.

    def normalized(self, x: Tensor, weight: Tensor | None, bias: Tensor | None, statistics: Tensor | None) -> Tensor:
        """The norm without its extras, in PyTorch. In a backward pass it gets the saved statistics."""
        raise NotImplementedError

    def parameter_shape(self, x: Tensor) -> Sequence[int]:
        """Check x, and give the weight's shape."""
        raise NotImplementedError

    def row_dims(self, x: Tensor) -> Sequence[int]:
        """The dimensions that tell apart the rows of the matrix."""
        raise NotImplementedError

    def is_channels_last(self, x: Tensor) -> bool:
        return False

    def sweep_back(self, sweep: Sweep, flow: Flow, statistics: Tensor, grads: Tensors) -> None:
        raise NotImplementedError

    # The Op.

    def reference(
        self,
        input: Tensor,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
        *parameters: Tensor,
    ) -> Any:
        if self.dtype is not None and self.dtype.itemsize > 2:  # the kernels cast as they load and store
            input = input.to(self.dtype)
            weight, bias = (None if x is None else x.to(self.dtype) for x in (weight, bias))
        return self.finish(self.normalized(input, weight, bias, None), residual, parameters)

    def outputs(
        self, input: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, *parameters: Tensor
    ) -> Specs:
        self.check_parameters(input, weight=weight, bias=bias)
        self.check_extras(input.shape, residual, parameters)
        y = self.like_input(input, checks.sum_dtype(self.dtype or input.dtype, residual))
        rows = math.prod([input.shape[dim] for dim in self.row_dims(input)])
        return y, Spec((self.statistics, rows), compute_dtype(y.dtype))

    def check_parameters(self, x: Tensor, **parameters: Tensor | None) -> None:
        """16-bit input may have float32 parameters, as in PyTorch."""
        checks.check_shape(self.name, self.parameter_shape(x), **parameters)
        if self.dtype is None:
            mixed = {name: p for name, p in parameters.items() if p is not None and p.dtype != compute_dtype(x.dtype)}
            checks.check_dtype(self.name, x.dtype, **mixed)

    def terms(self, kept: Kept, parameters: Sequence[Tensor] = ()) -> Terms:
        layout = {"row_dims": self.row_dims(kept.x), "per_row": self.per_row, "centers": self.centers}
        tensors = kept.x, kept.weight, kept.bias, kept.residual
        return Terms(*tensors, self.activation, self.eps, **layout, parameters=parameters, mask=kept.mask)  # type: ignore[arg-type]

    def like_input(self, x: Tensor, dtype: torch.dtype) -> Spec:
        return Spec.image(x.shape, dtype, self.is_channels_last(x))

    def forward(
        self,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        *rest: Tensor,
        workspace: Workspace,
    ) -> None:
        *parameters, out, statistics = rest
        terms = self.terms(Kept(input, weight, bias, residual, statistics, None), parameters)
        launcher.normalize(terms, out, None, statistics, None, workspace)

    def gradients(
        self, input: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, *rest: Tensor
    ) -> Specs:
        dx = self.like_input(input, input.dtype)
        affine = [None if x is None else Spec(x.shape, x.dtype) for x in (weight, bias)]
        return dx, *affine, self.residual_spec(residual, dx), *(None if x is None else Spec.like(x) for x in rest)

    def keep(self, wanted: Sequence[bool], input: Tensor, weight: Tensor | None, *rest: Tensor) -> Tensors:
        bias, residual, *parameters, _out, statistics = rest
        added = (None, None) if self.activation is None else (bias, residual)
        return input, weight, *added, statistics, None, *parameters

    def backward(self, dy: Tensor, *tensors: Tensor, workspace: Workspace, accumulate: bool) -> None:
        kept = Kept._make(tensors[: len(Kept._fields)])
        parameters, grads = self.split_off(tensors[len(Kept._fields) :])
        dx, dweight, dbias, dresidual = grads[:4]
        terms = self.terms(kept._replace(x=dy) if kept.x is None else kept)  # then only its shape counts
        if self.activation is not None and parameters:
            z = torch.empty_like(dy)
            launcher.normalize(terms._replace(activation=None), z, list(kept.statistics), None, None, workspace)
            gradients.with_parameters(dy, z, self.activation, parameters, [z, *grads[-len(parameters) :]], workspace)
            dy, terms = z, terms._replace(activation=None)
        if terms.activation is None:
            terms = terms._replace(bias=None, residual=None)
        with self.whole_residual(dresidual, dy, terms.activation is not None, workspace, accumulate) as whole:
            if any(grad is not None for grad in (dx, dweight, dbias, whole)):
                sweep, flow = launcher.backward_sweep(
                    terms, [dy, dx, whole], kept.statistics.dtype, workspace, accumulate
                )
                self.sweep_back(sweep, flow, kept.statistics, [dweight, dbias])

    def reference_saved(self, input: Tensor, *_: Tensor | None) -> Tensors:
        dims = tuple(self.row_dims(input))
        x = input.to(compute_dtype(input.dtype)).movedim(dims, tuple(range(len(dims))))
        rows = x.reshape(math.prod(x.shape[: len(dims)]), math.prod(x.shape[len(dims) :]))
        mean = rows.mean(1) if self.centers else rows.new_zeros(len(rows))
        return [torch.stack([mean, (rows - mean[:, None]).square().mean(1)])]

    def reference_backward(self, douts: Sequence[Tensor], kept: Sequence[Tensor], specs: Specs) -> Tensors:
        """In the statistics' dtype. What was not kept does not change the gradients, so zeros stand in for it."""
        (x, weight, bias, residual, statistics, mask), parameters = Kept._make(kept[:6]), kept[6:]
        dy, activation = douts[0].to(statistics.dtype), self.activation
        if activation is not None and mask is not None:
            (dy,), activation = gradients.by_reference(dy, _unpack_mask(mask, dy), activation), None

        def function(
            x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, *tensors: Tensor
        ) -> Tensor:
            z = self.normalized(x, weight, bias, statistics)
            z = z if residual is None else z + residual
            return z if activation is None else activation.reference(z, *tensors)

        inputs = [dy.new_zeros(dy.shape) if x is None else x, weight, bias, residual]
        inputs = [dy.new_zeros(spec.shape) if x is None and spec else x for x, spec in zip(inputs, specs, strict=False)]
        if inputs[1] is None and inputs[2] is not None:  # PyTorch's second derivatives want a weight beside a bias
            inputs[1] = dy.new_ones(inputs[2].shape)
        grads = reference.vjp(function, [None if x is None else x.to(dy.dtype) for x in (*inputs, *parameters)], dy)
        return *grads[:4], *[None] * (len(specs) - len(grads)), *grads[4:]


class LayerNorm(Norm):
    """Normalise each row of input [..., *shape]."""

    shape: tuple[int, ...]

    per_row = False

    @classmethod
    def parse(cls, x: Tensor, shape: Sequence[int], eps: float, activation: Activation | None) -> Self:
        if not isinstance(shape, (tuple, list)):
            checks.check_tensors(cls.name, input=x)
            raise TypeError(f"{cls.name}(): normalized_shape must be a tuple of ints, but got {type(shape).__name__}")
        return cls._parse(eps, activation, *shape)

    @classmethod
    @memoised
    def _parse(cls, eps: float, activation: Activation | None, *shape: int) -> Self:
        if eps is None:
            raise TypeError(f"{cls.name}(): eps must be a number, but got None")
        sizes = tuple([checks.integer(cls.name, "normalized_shape", size) for size in shape])
        return cls(sizes, eps=float(eps), activation=activation)

    def normalized(self, x: Tensor, weight: Tensor | None, bias: Tensor | None, statistics: Tensor | None) -> Tensor:
        return F.layer_norm(x, self.shape, weight, bias, self.eps)

    def parameter_shape(self, x: Tensor) -> Sequence[int]:
        if not self.shape:
            raise RuntimeError(f"{self.name}(): Expected normalized_shape to be at least 1-dimensional, but got []")
        if tuple(x.shape[-len(self.shape) :]) != self.shape:
            error = ValueError if isinstance(self, RMSNorm) and x.dim() < len(self.shape) else RuntimeError
            raise error(
                f"{self.name}(): Given normalized_shape={list(self.shape)}, expected input with shape "
                f"[*, {', '.join(map(str, self.shape))}], but got input of size {list(x.shape)}"
            )
        return self.shape

    def row_dims(self, x: Tensor) -> Sequence[int]:
        return range(x.dim() - len(self.shape))

    def sweep_back(self, sweep: Sweep, flow: Flow, statistics: Tensor, grads: Tensors) -> None:
        launcher.down_columns(sweep, flow, statistics, grads)


class RMSNorm(LayerNorm):
    """Divide each row of input [..., *shape] by its root mean square. There is no bias."""

    centers = False

    def normalized(self, x: Tensor, weight: Tensor | None, bias: Tensor | None, statistics: Tensor | None) -> Tensor:
        return F.rms_norm(x, list(self.shape), weight, self.eps)

    def check_parameters(self, x: Tensor, **parameters: Tensor | None) -> None:
        """The weight may have any dtype, as in PyTorch."""
        checks.check_shape(self.name, self.parameter_shape(x), **parameters)

    def is_channels_last(self, x: Tensor) -> bool:
        return is_channels_last(x)


def default_eps(x: Tensor, eps: float | None) -> float:
    """RMSNorm's."""
    if eps is None:
        checks.check_tensors("rms_norm", input=x)
        return torch.finfo(compute_dtype(x.dtype)).eps
    return eps


class BatchNorm(Norm):
    """Normalise each channel of input [batch, channels, ...].

    Its results are y and, if it `updates` them, the running statistics. `rate` is a momentum that is on the device.
    """

    training: bool  # the statistics are those of the input
    updates: bool

    saves = 2  # and a mask

    @classmethod
    def parse(cls, x: Tensor, running: Tensors, training: bool, eps: float, activation: Activation | None) -> Self:
        updates = bool(training) and running[0] is not None and running[1] is not None
        updates = updates and isinstance(x, Tensor) and x.numel() > 0
        return cls.of(bool(training), updates, eps=float(eps), activation=activation)

    @property
    def overwrites(self) -> tuple[str | None, ...]:
        return (None, "running_mean", "running_var") if self.updates else ()

    def serves(self, *inputs: Any) -> bool:
        """PyTorch takes the shape (0,), which has no channels, and no empty input changes its statistics."""
        return super().serves(*inputs) and (inputs[0].numel() > 0 or not (self.updates or inputs[0].dim() == 1))

    def reference(  # type: ignore[override]
        self,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        rate: Tensor | None = None,
        *parameters: Tensor,
        momentum: float = 0.1,
    ) -> Any:
        mean, variance = (None if x is None else x.clone() for x in (running_mean, running_var))
        momentum = momentum if rate is None or rate.is_meta else float(rate)
        y = F.batch_norm(input, mean, variance, weight, bias, self.training, momentum, self.eps)
        y = self.finish(y.to(self.dtype or y.dtype), residual, parameters)
        return (y, mean, variance) if self.updates else y

    def normalized(self, x: Tensor, weight: Tensor | None, bias: Tensor | None, statistics: Tensor | None) -> Tensor:
        mean, variance = (None, None) if self.training or statistics is None else statistics
        return F.batch_norm(x, mean, variance, weight, bias, self.training, 0.0, self.eps)

    def reference_saved(self, input: Tensor, *others: Tensor | None) -> Tensors:
        running: Any = others[3:5]
        return *(super().reference_saved(input) if self.training else [torch.stack(running)]), None

    def parameter_shape(self, x: Tensor) -> Sequence[int]:
        if x.dim() < 2:
            raise IndexError(f"batch_norm(): input must be [batch, channels, ...], but its shape is {tuple(x.shape)}")
        if self.training and _positions(x) == 1:
            raise ValueError(f"Expected more than 1 value per channel when training, got input size {x.shape}")
        if self.eps < 0 or (self.training and self.eps == 0):
            raise ValueError(f"batch_norm(): eps must be positive (or 0 outside training), but got {self.eps}")
        return (x.shape[1],)

    def is_channels_last(self, x: Tensor) -> bool:
        """Unlike its other operators, PyTorch's goes by a dense tensor's layout where a size of 1 hides it."""
        is_dense = x.dim() in (4, 5) and x.movedim(1, -1).is_contiguous() and not x.is_contiguous()
        return is_dense or is_channels_last(x)

    def keeps_mask(self, residual: Tensor | None) -> bool:
        """A mask spares backward two reads of the residual."""
        return residual is not None and self.activation is not None and self.activation.saves == "mask"

    def outputs(
        self, input: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, *rest: Tensor
    ) -> Specs:
        mean, variance, _rate, *parameters = rest
        y, statistics = super().outputs(input, weight, bias, residual, *parameters)
        self.check_parameters(input, running_mean=mean, running_var=variance)
        if not self.training and (mean is None or variance is None):
            raise RuntimeError("batch_norm(): running_mean and running_var must be defined in evaluation mode")
        if (mean is None) != (variance is None):
            raise ValueError("batch_norm(): running_mean and running_var must either both be None or neither be None")
        mask, channels = None, input.shape[1]
        if self.keeps_mask(residual):
            mask = Spec((channels, cdiv(_positions(input), MASK_BITS)), torch.int32)
            if runs_across(input, [1]):
                mask = Spec((cdiv(channels, MASK_BITS), _positions(input)), torch.int32, (1, 0))
        return y, *([Spec.like(mean), Spec.like(variance)] if self.updates else []), statistics, mask

    def row_dims(self, x: Tensor) -> Sequence[int]:
        return [1]

    def forward(  # type: ignore[override]
        self,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        *rest: Tensor,
        momentum: Variable,
        workspace: Workspace,
    ) -> None:
        old, rate = rest[:2], rest[2]
        parameters, (out, *new, statistics, mask) = self.split_off(rest[3:])
        running = None
        if self.updates:
            share = momentum.map(partial(scalar, dtype=compute_dtype(out.dtype))) if rate is None else rate
            running = Running(pair(old), pair(new), share, tl.constexpr(rate is not None))
        terms = self.terms(Kept(input, weight, bias, residual, statistics, mask), parameters)
        launcher.normalize(terms, out, None if self.training else old, statistics, running, workspace)

    def gradients(self, *inputs: Any) -> Specs:
        specs = super().gradients(*inputs)
        return *specs[:4], None, None, None, *specs[7:]

    def keep(self, wanted: Sequence[bool], input: Tensor, weight: Tensor | None, *rest: Tensor) -> Tensors:
        bias, residual, _mean, _variance, _rate, *rest_ = rest
        parameters, (*_results, statistics, mask) = self.split_off(rest_)
        recomputes = self.activation is not None and mask is None
        x = input if self.training or recomputes or wanted[1] else None
        return x, weight, *((bias, residual) if recomputes else (None, None)), statistics, mask, *parameters

    def sweep_back(self, sweep: Sweep, flow: Flow, statistics: Tensor, grads: Tensors) -> None:
        launcher.along_rows(sweep, flow, statistics, grads, self.training)


def momentum_of(x: Tensor, momentum: Tensor | float) -> tuple[Tensor | None, float]:
    """(rate, momentum). One that is on x's device stays there, so that the host need not wait for it."""
    if isinstance(momentum, Tensor) and momentum.numel() == 1 and momentum.device == getattr(x, "device", None):
        return momentum, 0.0
    return None, float(momentum)


def _positions(x: Tensor) -> int:
    return x.shape[0] * math.prod(x.shape[2:])


def _unpack_mask(mask: Tensor, x: Tensor) -> Tensor:
    """BatchNorm's mask as booleans of x's shape."""
    if launcher.packs_channels(mask, x):
        flags = unpack_in_pytorch(mask.T, x.shape[1]).T
    else:
        flags = unpack_in_pytorch(mask, _positions(x))
    return flags.unflatten(1, (x.shape[0], *x.shape[2:])).transpose(0, 1)
