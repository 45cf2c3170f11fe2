"""BatchNorm: the norm whose rows are the channels, and which keeps running statistics."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
import triton.language as tl
from torch import Tensor

from tilewise.kernels.activation import Activation, ActivationLike, split_activation
from tilewise.kernels.blocks.addressing import cdiv, compute_dtype, scalar
from tilewise.kernels.blocks.bits import MASK_BITS
from tilewise.kernels.blocks.moments import Parts
from tilewise.kernels.blocks.rows import runs_across
from tilewise.kernels.norm import launcher
from tilewise.kernels.norm.backward_kernels import Grads
from tilewise.kernels.norm.forward_kernels import Running
from tilewise.kernels.norm.launcher import Job, pair
from tilewise.kernels.norm.op import Norm, NormGradients
from tilewise.kernels.protocol import checks
from tilewise.kernels.protocol.op import Specs, Tensors
from tilewise.kernels.protocol.spec import Spec, is_channels_last
from tilewise.kernels.runtime import Variable, Workspace


class BatchNorm(Norm):
    """Normalise each channel of input [batch, channels, ...].

    Its results are y, the running statistics if it `updates` them, and `batches` plus one if it `counts` too.
    The input `rate` stands for `momentum` where that is a tensor on the device.
    """

    training: bool  # the statistics are those of the input
    updates: bool
    counts: bool = dataclasses.field(default=False, kw_only=True)

    input_dtypes = {"batches": (torch.int64,)}  # noqa: RUF012
    saves = 2  # the statistics, and the activation's mask

    @classmethod
    def parse(
        cls,
        x: Tensor,
        running: Tensors,
        training: bool,
        eps: float,
        activation: Activation | None,
        batches: Tensor | None = None,
    ) -> Self:
        updates = bool(training) and all(statistic is not None for statistic in running)
        updates = updates and isinstance(x, Tensor) and bool(x.numel() > 0)
        counts = updates and _is_counter(batches, x)
        return cls.of(bool(training), updates, counts=counts, eps=float(eps), activation=activation)

    @property
    def overwrites(self) -> tuple[str | None, ...]:
        counter = ("batches",) if self.counts else ()
        return (None, "running_mean", "running_var", *counter) if self.updates else ()

    def serves(self, input: Tensor, *others: Tensor | None) -> bool:
        """Two empty inputs are left to PyTorch: one that would update the statistics, and the shape (0,)."""
        return input.numel() > 0 or not (self.updates or input.dim() == 1)

    def reference(  # type: ignore[override]
        self,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        rate: Tensor | None = None,
        batches: Tensor | None = None,
        *parameters: Tensor,
        momentum: float = 0.1,
    ) -> Any:
        mean, variance = (None if x is None else x.clone() for x in (running_mean, running_var))
        momentum = momentum if rate is None or rate.is_meta else float(rate)
        y = F.batch_norm(input, mean, variance, weight, bias, self.training, momentum, self.eps)
        y = self.finish(y.to(self.dtype or y.dtype), residual, parameters)
        if self.counts and batches is not None:
            return y, mean, variance, batches + 1
        return (y, mean, variance) if self.updates else y

    def normalized(self, x: Tensor, weight: Tensor | None, bias: Tensor | None, statistics: Tensor | None) -> Tensor:
        mean, variance = (None, None) if self.training or statistics is None else statistics
        return F.batch_norm(x, mean, variance, weight, bias, self.training, 0.0, self.eps)

    def reference_saved(self, input: Tensor, *others: Tensor) -> Tensors:
        _weight, _bias, _residual, mean, variance, *_ = others
        return *(super().reference_saved(input) if self.training else [torch.stack([mean, variance])]), None

    def parameter_shape(self, x: Tensor) -> Sequence[int]:
        if x.dim() < 2:
            raise IndexError(f"batch_norm(): input must be [batch, channels, ...], but its shape is {tuple(x.shape)}")
        if self.training and launcher.positions(x) == 1:
            raise ValueError(f"Expected more than 1 value per channel when training, got input size {x.shape}")
        if self.eps < 0 or (self.training and self.eps == 0):
            raise ValueError(f"batch_norm(): eps must be positive (or 0 outside training), but got {self.eps}")
        return (x.shape[1],)

    def is_channels_last(self, x: Tensor) -> bool:
        """Where a size of 1 makes the format ambiguous, PyTorch's BatchNorm prefers channels-last."""
        is_dense = x.dim() in (4, 5) and x.movedim(1, -1).is_contiguous() and not x.is_contiguous()
        return is_dense or is_channels_last(x)

    def keeps_mask(self, residual: Tensor | None) -> bool:
        """A mask spares backward two reads of the residual."""
        return residual is not None and self.activation is not None and self.activation.saves == "mask"

    def outputs(
        self, input: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, *rest: Tensor
    ) -> Specs:
        mean, variance, _rate, batches, *parameters = rest
        y, statistics = super().outputs(input, weight, bias, residual, *parameters)
        self.check_parameters(input, running_mean=mean, running_var=variance)
        if not self.training and (mean is None or variance is None):
            raise RuntimeError("batch_norm(): running_mean and running_var must be defined in evaluation mode")
        if (mean is None) != (variance is None):
            raise ValueError("batch_norm(): running_mean and running_var must either both be None or neither be None")
        mask, channels = None, input.shape[1]
        if self.keeps_mask(residual):
            mask = Spec((channels, cdiv(launcher.positions(input), MASK_BITS)), torch.int32)
            if runs_across(input, [1]):
                mask = Spec((cdiv(channels, MASK_BITS), launcher.positions(input)), torch.int32, (1, 0))
        state = [mean, variance, batches][: len(self.updated)]
        return y, *[Spec.like(x) for x in state], statistics, mask

    def row_dims(self, x: Tensor) -> Sequence[int]:
        return [1]

    def forward(self, *tensors: Tensor, momentum: Variable, workspace: Workspace) -> None:  # type: ignore[override]
        self.normalize(tensors, None, momentum, workspace)

    def normalize(self, tensors: Sequence[Any], parts: Parts | None, momentum: Variable, workspace: Workspace) -> None:
        """`forward`, for an input whose moments may be known, as `parts`."""
        x, weight, bias, residual, mean, variance, rate, batches, *others = tensors
        parameters, (out, *new, statistics, mask) = self.split_off(others)
        old, running = (mean, variance), None
        if self.updates:
            share = momentum.map(partial(scalar, dtype=compute_dtype(out.dtype))) if rate is None else rate
            running = Running(pair(old), pair(new), share, tl.constexpr(rate is not None))
        terms = self.terms((x, weight, bias, residual), parameters, mask)
        given, counter = None if self.training else old, (batches, new[-1]) if self.counts else None
        launcher.normalize(
            terms, out, workspace, given=given, parts=parts, saved=statistics, running=running, batches=counter
        )

    def gradients(self, *inputs: Any) -> Specs:
        dx, dweight, dbias, dresidual, _mean, _variance, _rate, _batches, *dparameters = super().gradients(*inputs)
        return dx, dweight, dbias, dresidual, None, None, None, None, *dparameters

    def keep(self, wanted: Sequence[bool], input: Tensor, weight: Tensor | None, *rest: Tensor) -> Tensors:
        bias, residual, _mean, _variance, _rate, _batches, *others = rest
        parameters, (*_results, statistics, mask) = self.split_off(others)
        recomputes = self.activation is not None and mask is None
        x = input if self.training or recomputes or wanted[1] else None
        return x, weight, *((bias, residual) if recomputes else (None, None)), statistics, mask, *parameters

    def launch_backward(self, job: Job, grads: Grads, statistics: Tensor, affine_grads: Tensors) -> None:
        """A channel's two sums are dweight and dbias. In training, dx needs them too."""
        accumulate, dx_needs_sums = grads.ACCUMULATE.value, self.training and grads.dx is not None
        sums = [None if grad is None else grad[:, None] for grad in affine_grads]
        if job.chunks == 1 or not (dx_needs_sums or any(grad is not None for grad in affine_grads)):
            job.row_gradients(grads, statistics, sums, TRAINING=self.training, ADD_SUMS=accumulate)
            return
        partials = list(job.partials(2, [job.matrix.M], job.chunks))
        if dx_needs_sums:
            job.row_gradients(grads._replace(dx=None), statistics, partials)
            job.row_gradients(grads._replace(dresidual=None), statistics, sums, pair(partials), ADD_SUMS=accumulate)
        else:
            job.row_gradients(grads, statistics, partials, TRAINING=self.training)
            job.add_chunks(partials, affine_grads, accumulate)


def _is_counter(batches: Tensor | None, x: Tensor) -> bool:
    """Whether the kernel that normalises x can also add 1 to this count of batches."""
    return batches is not None and batches.dtype == torch.int64 and batches.dim() == 0 and batches.device == x.device


def momentum_of(x: Tensor, momentum: Tensor | float) -> tuple[Tensor | None, float]:
    """(rate, momentum). One that is on x's device stays there, so that the host need not wait for it."""
    if isinstance(momentum, Tensor) and momentum.numel() == 1 and momentum.device == getattr(x, "device", None):
        return momentum, 0.0
    return None, float(momentum)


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
    out: Tensor | None = None,
    saved: Tensor | None = None,
    workspace: Workspace | None = None,
) -> Tensor:
    """Normalise each channel of input [batch, channels, ...]. Training updates the running statistics in place.

    `saved`, [2, channels] in float32 (float64 for a float64 result), receives the mean and the variance.
    """
    setting, parameters = split_activation(activation, dim=1, x=input)
    op = BatchNorm.parse(input, (running_mean, running_var), training, eps, setting)
    rate, momentum = momentum_of(input, momentum)
    inputs = input, weight, bias, residual, running_mean, running_var, rate, None, *parameters
    results = op.run(*inputs, momentum=momentum, out=out, saved=saved, workspace=workspace)
    return results[0] if op.updates else results


def batch_norm_backward(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    eps: float = 1e-5,
    *,
    saved: Tensor,
    activation: ActivationLike = None,
    residual: Tensor | None = None,
    out: Tensors | None = None,
    accumulate: bool = False,
    workspace: Workspace | None = None,
) -> NormGradients:
    """The gradients of `batch_norm`. `out` is (input, weight, bias, residual), with None for those not wanted."""
    setting, parameters = split_activation(activation, dim=1, x=input)
    op = BatchNorm.of(bool(training), False, eps=float(eps), activation=setting)
    residual = op.expanded_residual(input, residual, saved)
    checks.check_shape("batch_norm_backward", (2, *input.shape[1:2]), saved=saved)
    running = (None, None) if training else saved.unbind()
    inputs = input, weight, bias, residual, *running, None, None, *parameters
    return op.run_backward(grad_output, *inputs, saved=saved, out=out, accumulate=accumulate, workspace=workspace)
