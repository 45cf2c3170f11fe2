"""GroupNorm: y = activation(norm(input) * weight + bias + residual), over groups of channels in each image."""

from collections.abc import Sequence
from typing import Self

import torch.nn.functional as F
from torch import Tensor

from tilewise.kernels.activation import Activation, ActivationLike, split_activation
from tilewise.kernels.blocks.addressing import compute_dtype, power_of_two
from tilewise.kernels.blocks.rows import Matrix, RowTile
from tilewise.kernels.group_norm.kernels import group_gradient_kernel, group_statistics_kernel, group_sums_kernel
from tilewise.kernels.norm import launcher
from tilewise.kernels.norm.backward_kernels import Grads
from tilewise.kernels.norm.launcher import Job, pair
from tilewise.kernels.norm.op import Norm, NormGradients
from tilewise.kernels.protocol import checks
from tilewise.kernels.protocol.op import Tensors
from tilewise.kernels.protocol.spec import is_channels_last
from tilewise.kernels.runtime import Workspace
from tilewise.kernels.runtime.memo import memoised
from tilewise.kernels.sum_to.launcher import sum_into

_GROUP_TILE = 512  # elements in a tile of the small kernels that merge chunks into groups. Unmeasured


class GroupNorm(Norm):
    """For input [batch, channels, ...].

    It saves [4, batch * channels]: a mean, a variance, a weight and a bias for each channel of each image. With those
    as its rows' own, BatchNorm's kernels serve it.
    """

    groups: int

    statistics = 4

    @classmethod
    @memoised
    def parse(cls, groups: int, eps: float, activation: Activation | None) -> Self:
        return cls(checks.integer(cls.name, "num_groups", groups, 1), eps=float(eps), activation=activation)

    def normalized(self, x: Tensor, weight: Tensor | None, bias: Tensor | None, statistics: Tensor | None) -> Tensor:
        return F.group_norm(x, self.groups, weight, bias, self.eps)

    def parameter_shape(self, x: Tensor) -> Sequence[int]:
        if x.dim() < 2 or x.shape[1] % self.groups:
            raise RuntimeError(
                f"group_norm(): input must be [batch, channels, ...] with a multiple of num_groups={self.groups} "
                f"channels, but its shape is {tuple(x.shape)}"
            )
        if x.numel() == self.groups and x.shape[0] == 1:
            raise ValueError(f"Expected more than 1 value per channel when training, got input size {list(x.shape)}")
        return (x.shape[1],)

    def is_channels_last(self, x: Tensor) -> bool:
        return is_channels_last(x)

    def reference_saved(self, input: Tensor, *_: Tensor) -> Tensors:
        return [None]

    def row_dims(self, x: Tensor) -> Sequence[int]:
        return [0, 1]

    def affine(self, weight: Tensor | None, bias: Tensor | None, statistics: Tensor) -> Tensors:
        return list(statistics)[2:]

    def forward(self, *tensors: Tensor, workspace: Workspace) -> None:
        x, weight, bias, residual, *parameters, out, statistics = tensors
        compute, (batch, channels) = compute_dtype(out.dtype), x.shape[:2]
        statistics = workspace.take((4, batch * channels), compute) if statistics is None else statistics
        terms = self.terms((x, *self.affine(weight, bias, statistics), residual), parameters)
        job = Job(terms, [out], compute, workspace, loops=False)
        (pivots,) = job.partials(1, [batch * channels], job.chunks)
        parts = job.moments(pivots)

        affine = [None if p is None else p.expand(batch, channels)[..., None] for p in (weight, bias)]
        matrix = self._by_group([parts.means.ptr, parts.squares.ptr, pivots, *affine, *statistics[..., None]], job)
        read, written = matrix.operands[:5], tuple(matrix.operands[5:])
        span = job.steps * job.matrix.tile.block_n
        matrix.launch(group_statistics_kernel, *read, written, job.matrix.N, span, job.chunks)
        launcher.normalize(terms, out, workspace, given=list(statistics))

    def launch_backward(self, job: Job, grads: Grads, statistics: Tensor, affine_grads: Tensors) -> None:
        sums = list(job.partials(2, [job.matrix.M], job.chunks))
        job.row_gradients(grads._replace(dx=None), statistics, sums)
        if grads.dx is not None:
            means = job.scratch((2, job.matrix.M))
            matrix = self._by_group([*sums, statistics[2, :, None], *means[..., None]], job)
            products, totals, weight, *written = matrix.operands
            matrix.launch(group_sums_kernel, (products, totals), weight, tuple(written), job.matrix.N, job.chunks)
            only_dx = grads._replace(dresidual=None)
            job.launch(group_gradient_kernel, only_dx, pair(statistics), pair(means), **job.functions)
        for grad, partials in zip(affine_grads, sums, strict=True):
            if grad is not None:
                by_image = partials.T.unflatten(1, (job.shape[0], -1))
                sum_into(grad, by_image, job.workspace, accumulate=grads.ACCUMULATE.value)

    def _by_group(self, tensors: Tensors, job: Job) -> Matrix:
        """Tensors [batch * channels, chunks or 1] as matrices whose rows are the groups."""
        shape = (job.shape[0], self.groups, job.shape[1] // self.groups)
        views = [None if x is None else x.view(*shape, x.shape[-1]).expand(*shape, job.chunks) for x in tensors]
        block_n = power_of_two(shape[-1] * job.chunks, 16, _GROUP_TILE)
        return Matrix(views, [0, 1], job.compute, tile=RowTile(_GROUP_TILE // block_n, block_n, warps=4, stages=1))


def group_norm(
    input: Tensor,
    num_groups: int,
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
    """Normalise each group of channels in each image of input [batch, channels, ...].

    `saved`, [4, batch * channels] in float32 (float64 for a float64 result), receives what backward needs.
    """
    setting, parameters = split_activation(activation, dim=1, x=input)
    op = GroupNorm.parse(num_groups, eps, setting)
    return op.run(input, weight, bias, residual, *parameters, out=out, saved=saved, workspace=workspace)


def group_norm_backward(
    grad_output: Tensor,
    input: Tensor,
    num_groups: int,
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
    """The gradients of `group_norm`. `out` is (input, weight, bias, residual), with None for those not wanted."""
    setting, parameters = split_activation(activation, dim=1, x=input)
    op = GroupNorm.parse(num_groups, eps, setting)
    inputs = input, weight, bias, op.expanded_residual(input, residual, saved), *parameters
    return op.run_backward(grad_output, *inputs, saved=saved, out=out, accumulate=accumulate, workspace=workspace)
