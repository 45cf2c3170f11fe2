"""LayerNorm and RMSNorm: the norms over the last dimensions."""

from collections.abc import Sequence
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewise.kernels.activation import Activation, ActivationLike, split_activation
from tilewise.kernels.blocks.addressing import compute_dtype
from tilewise.kernels.blocks.rows import choose_chunks
from tilewise.kernels.norm.backward_kernels import Grads, column_gradients_kernel
from tilewise.kernels.norm.launcher import Job, Pair, pair
from tilewise.kernels.norm.op import Norm, NormGradients
from tilewise.kernels.protocol import checks
from tilewise.kernels.protocol.op import Tensors
from tilewise.kernels.protocol.spec import is_channels_last
from tilewise.kernels.runtime import Workspace
from tilewise.kernels.runtime.memo import memoised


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

    def launch_backward(self, job: Job, grads: Grads, statistics: Tensor, affine_grads: Tensors) -> None:
        matrix = job.matrix
        row_sums = _row_sums(job, grads, statistics) if matrix.steps > 1 and grads.dx is not None else None
        chunks = choose_chunks(matrix.steps, matrix.row_tiles, matrix.tile.warps, job.target)
        partials = [None if grad is None else job.partials(1, grad.shape, chunks)[0] for grad in affine_grads]
        flat = pair([None if partial is None else partial.flatten(0, -2) for partial in partials])
        arguments = job.operands, grads, pair(statistics), row_sums, flat
        matrix.launch(column_gradients_kernel, *arguments, grid=(matrix.steps, chunks), **job.functions)
        if any(grad is not None for grad in affine_grads):
            job.add_chunks(partials, affine_grads, grads.ACCUMULATE.value)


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


def _row_sums(job: Job, grads: Grads, statistics: Tensor) -> Pair:
    """The two sums along each row that dx needs, by a pass of their own, for rows that are longer than a tile."""
    partials = job.partials(2, [job.matrix.M], job.chunks)
    job.row_gradients(grads._replace(dx=None, dresidual=None), statistics, list(partials))
    if job.chunks == 1:
        return pair(partials[..., 0])
    totals = pair(job.scratch((2, job.matrix.M)))
    job.add_chunks(list(partials), [None, None], accumulate=False, totals=totals)
    return totals


def default_eps(x: Tensor, eps: float | None) -> float:
    """RMSNorm's eps, with PyTorch's default for None."""
    if eps is None:
        checks.check_tensors("rms_norm", input=x)
        return torch.finfo(compute_dtype(x.dtype)).eps
    return eps


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: ActivationLike = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
    saved: Tensor | None = None,
    workspace: Workspace | None = None,
) -> Tensor:
    """Normalise each row of input [..., *normalized_shape].

    `saved`, [2, rows] in float32 (float64 for a float64 result), receives the mean and the variance.
    """
    setting, parameters = split_activation(activation, dim=-1)
    op = LayerNorm.parse(input, normalized_shape, eps, setting)
    return op.run(input, weight, bias, residual, *parameters, out=out, saved=saved, workspace=workspace)


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    activation: ActivationLike = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
    saved: Tensor | None = None,
    workspace: Workspace | None = None,
) -> Tensor:
    """Divide each row of input [..., *normalized_shape] by its root mean square."""
    setting, parameters = split_activation(activation, dim=-1)
    op = RMSNorm.parse(input, normalized_shape, default_eps(input, eps), setting)
    return op.run(input, weight, None, residual, *parameters, out=out, saved=saved, workspace=workspace)


def layer_norm_backward(
    grad_output: Tensor,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    saved: Tensor,
    activation: ActivationLike = None,
    residual: Tensor | None = None,
    out: Tensors | None = None,
    accumulate: bool = False,
    workspace: Workspace | None = None,
) -> NormGradients:
    """The gradients of `layer_norm`. `out` is (input, weight, bias, residual), with None for those not wanted."""
    setting, parameters = split_activation(activation, dim=-1)
    op = LayerNorm.parse(input, normalized_shape, eps, setting)
    inputs = input, weight, bias, op.expanded_residual(input, residual, saved), *parameters
    return op.run_backward(grad_output, *inputs, saved=saved, out=out, accumulate=accumulate, workspace=workspace)


def rms_norm_backward(
    grad_output: Tensor,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    saved: Tensor,
    activation: ActivationLike = None,
    residual: Tensor | None = None,
    out: Tensors | None = None,
    accumulate: bool = False,
    workspace: Workspace | None = None,
) -> NormGradients:
    """The gradients of `rms_norm`. `out` is (input, weight, None, residual), with None for those not wanted."""
    setting, parameters = split_activation(activation, dim=-1)
    op = RMSNorm.parse(input, normalized_shape, default_eps(input, eps), setting)
    inputs = input, weight, None, op.expanded_residual(input, residual, saved), *parameters
    return op.run_backward(grad_output, *inputs, saved=saved, out=out, accumulate=accumulate, workspace=workspace)
