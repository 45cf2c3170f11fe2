"""The norms: y = activation(norm(input) * weight + bias + residual).

Each saves its statistics, [2, rows] in the compute dtype: the mean and the variance of each row of its matrix.
At level 1 they go to `saved`, and backward takes that and the forward call's arguments again.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from tilewise.kernels.activation import gradients
from tilewise.kernels.blocks.addressing import compute_dtype
from tilewise.kernels.blocks.broadcast import expanded
from tilewise.kernels.fused.op import Fused
from tilewise.kernels.norm import launcher
from tilewise.kernels.norm.backward_kernels import Grads
from tilewise.kernels.norm.launcher import Job, Terms
from tilewise.kernels.protocol import checks, reference
from tilewise.kernels.protocol.op import Specs, Tensors
from tilewise.kernels.protocol.spec import Spec
from tilewise.kernels.runtime import Workspace


class NormGradients(NamedTuple):
    input: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    residual: Tensor | None


class Norm(Fused):
    """What the norms share. Backward computes the activation's input again from x, which it reads anyway."""

    eps: float = dataclasses.field(kw_only=True)
    dtype: torch.dtype | None = dataclasses.field(default=None, kw_only=True)  # autocast's choice for the result

    Gradients = NormGradients
    saves = 1  # the statistics
    per_row = True  # weight and bias have one element a row, and not one a column
    centers = True  # the mean is subtracted
    statistics = 2  # numbers that are saved for each row

    # What a subclass writes.

    def normalized(self, x: Tensor, weight: Tensor | None, bias: Tensor | None, statistics: Tensor | None) -> Tensor:
        """The norm without residual or activation, in PyTorch. In a backward pass it gets the saved statistics."""
        raise NotImplementedError

    def parameter_shape(self, x: Tensor) -> Sequence[int]:
        """Check x, and give the weight's shape."""
        raise NotImplementedError

    def row_dims(self, x: Tensor) -> Sequence[int]:
        """The dimensions of x that number the rows of the matrix."""
        raise NotImplementedError

    def launch_backward(self, job: Job, grads: Grads, statistics: Tensor, affine_grads: Tensors) -> None:
        """Fill the `grads`, and the `affine_grads` of the weight and the bias."""
        raise NotImplementedError

    def is_channels_last(self, x: Tensor) -> bool:
        """Whether the result and x's gradient are."""
        return False

    def affine(self, weight: Tensor | None, bias: Tensor | None, statistics: Tensor) -> Tensors:
        """The weight and the bias that backward's kernels read."""
        return weight, bias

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

    def terms(self, operands: Sequence[Any], parameters: Sequence[Tensor] = (), mask: Tensor | None = None) -> Terms:
        x, weight, bias, residual = operands
        settings = self.activation, self.eps, self.row_dims(x), self.per_row, self.centers
        return Terms(x, weight, bias, residual, parameters, mask, *settings)

    def like_input(self, x: Tensor, dtype: torch.dtype) -> Spec:
        return Spec.image(x.shape, dtype, self.is_channels_last(x))

    def forward(self, *tensors: Tensor, workspace: Workspace) -> None:
        x, weight, bias, residual, *parameters, out, statistics = tensors
        launcher.normalize(self.terms((x, weight, bias, residual), parameters), out, workspace, saved=statistics)

    def gradients(
        self, input: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, *rest: Tensor
    ) -> Specs:
        dx = self.like_input(input, input.dtype)
        affine = [None if x is None else Spec(x.shape, x.dtype) for x in (weight, bias)]
        return dx, *affine, self.residual_spec(residual, dx), *(None if x is None else Spec.like(x) for x in rest)

    def keep(self, wanted: Sequence[bool], input: Tensor, weight: Tensor | None, *rest: Tensor) -> Tensors:
        """(x, weight, bias, residual, statistics, mask, *parameters). Only BatchNorm may have a mask."""
        bias, residual, *parameters, _out, statistics = rest
        added = (None, None) if self.activation is None else (bias, residual)
        return input, weight, *added, statistics, None, *parameters

    def backward(
        self, dy: Tensor, *tensors: Tensor, workspace: Workspace, accumulate: bool, skip: Tensor | None
    ) -> None:
        x, weight, bias, residual, statistics, mask, *rest = tensors
        parameters, (dx, dweight, dbias, dresidual, *others) = self.split_off(rest)
        x = dy if x is None else x  # it was not kept, so only its shape counts
        terms = self.terms((x, *self.affine(weight, bias, statistics), residual), mask=mask)
        if self.activation is not None and parameters:  # an activation that learns is differentiated first, on its own
            z, terms = torch.empty_like(dy), terms._replace(activation=None)
            launcher.normalize(terms, z, workspace, given=list(statistics))
            gradients.with_parameters(dy, z, self.activation, parameters, [z, *others[-len(parameters) :]], workspace)
            dy = z
        if terms.activation is None:
            terms = terms._replace(bias=None, residual=None)
        with self.whole_residual(dresidual, dy, terms.activation is not None, workspace, accumulate) as dz:
            if any(grad is not None for grad in (dx, dweight, dbias, dz)):
                job = launcher.backward_job(terms, [dy, dx, dz, skip], statistics.dtype, workspace)
                grads = Grads._make([*job.others, tl.constexpr(accumulate)])
                self.launch_backward(job, grads, statistics, [dweight, dbias])

    def reference_saved(self, input: Tensor, *_: Tensor) -> Tensors:
        dims = tuple(self.row_dims(input))
        x = input.to(compute_dtype(input.dtype)).movedim(dims, tuple(range(len(dims))))
        rows = x.reshape(math.prod(x.shape[: len(dims)]), math.prod(x.shape[len(dims) :]))
        mean = rows.mean(1) if self.centers else rows.new_zeros(len(rows))
        return [torch.stack([mean, (rows - mean[:, None]).square().mean(1)])]

    def reference_backward(self, douts: Sequence[Tensor], kept: Sequence[Tensor], specs: Specs) -> Tensors:
        """In the statistics' dtype. What was not kept does not change the gradients, so zeros stand in for it."""
        x, weight, bias, residual, statistics, mask, *parameters = kept
        dy, activation = douts[0].to(statistics.dtype), self.activation
        if activation is not None and mask is not None:
            (dy,), activation = gradients.by_reference(dy, launcher.unpack_mask(mask, dy), activation), None

        def function(
            x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, *tensors: Tensor
        ) -> Tensor:
            z = self.normalized(x, weight, bias, statistics)
            z = z if residual is None else z + residual
            return z if activation is None else activation.reference(z, *tensors)

        x = statistics.new_zeros(dy.shape) if x is None else x
        pairs = zip((weight, bias, residual), specs[1:4], strict=True)
        weight, bias, residual = (statistics.new_zeros(spec.shape) if t is None and spec else t for t, spec in pairs)
        if weight is None and bias is not None:  # PyTorch's second derivatives want a weight beside a bias
            weight = statistics.new_ones(bias.shape)
        inputs = [None if t is None else t.to(dy.dtype) for t in (x, weight, bias, residual, *parameters)]
        dx, dweight, dbias, dresidual, *dparameters = reference.vjp(function, inputs, dy)
        return dx, dweight, dbias, dresidual, *[None] * (len(specs) - len(inputs)), *dparameters

    def expanded_residual(self, input: Tensor, residual: Tensor | None, saved: Tensor) -> Tensor | None:
        """For level 1's backward: the residual with the result's shape, which its gradient then has."""
        checks.check_tensors(f"{self.name}_backward", ("residual",), input=input, residual=residual, saved=saved)
        checks.check_broadcasts(f"{self.name}_backward", input.shape, residual=residual)
        return expanded(residual, input.shape)
