"""GroupNorm: y = activation(norm(input) * weight + bias + residual), over groups of channels in each image."""

from collections.abc import Sequence
from typing import Self

import torch.nn.functional as F
from torch import Tensor

from tilewise.kernels.activation import Activation, ActivationLike, channels_apart
from tilewise.kernels.blocks.addressing import compute_dtype, power_of_two
from tilewise.kernels.blocks.rows import Matrix, RowTile
from tilewise.kernels.group_norm.kernels import group_gradient_kernel, group_statistics_kernel, group_sums_kernel
from tilewise.kernels.norm import launcher
from tilewise.kernels.norm.backward_kernels import Flow
from tilewise.kernels.norm.launcher import Sweep, Terms, pair
from tilewise.kernels.norm.op import Kept, Norm, NormGradients
from tilewise.kernels.protocol import checks
from tilewise.kernels.protocol.op import Tensors
from tilewise.kernels.protocol.spec import is_channels_last
from tilewise.kernels.runtime import Workspace
from tilewise.kernels.runtime.memo import memoised
from tilewise.kernels.sum_to.launcher import sum_into


class GroupNorm(Norm):
    """For input [batch, channels, ...]. It saves [4, batch * channels]: mean, variance, weight and bias."""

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

    def terms(self, kept: Kept, parameters: Sequence[Tensor] = ()) -> Terms:
        _mean, _variance, weight, bias = kept.statistics
        return super().terms(kept._replace(weight=weight, bias=bias), parameters)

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
        compute, (batch, channels) = compute_dtype(out.dtype), input.shape[:2]
        statistics = workspace.take((4, batch * channels), compute) if statistics is None else statistics
        terms = self.terms(Kept(input, None, None, residual, statistics, None), parameters)
        sweep = Sweep(terms, [out], compute, workspace)
        affine = [None if x is None else x.expand(batch, channels)[..., None] for x in (weight, bias)]
        (pivots,) = sweep.partials(1, [batch * channels], sweep.chunks)
        parts = sweep.moments(pivots)
        tensors = [parts.means.ptr, parts.squares.ptr, pivots, *affine, *statistics[..., None]]
        matrix = self._by_group(tensors, batch, sweep)
        means, squares, origins, scale, shift, *written = matrix.operands
        sizes = sweep.matrix.N, sweep.span, sweep.chunks
        matrix.launch(group_statistics_kernel, means, squares, origins, scale, shift, tuple(written), *sizes)
        launcher.normalize(terms, out, workspace, given=list(statistics))

    def sweep_back(self, sweep: Sweep, flow: Flow, statistics: Tensor, grads: Tensors) -> None:
        rows, batch = sweep.matrix.M, sweep.shape[0]
        sums = list(sweep.partials(2, [rows], sweep.chunks))
        sweep.sum_rows(flow._replace(dx=None), statistics, None, sums)
        if flow.dx is not None:
            means = sweep.workspace.take((2, rows), sweep.compute)
            matrix = self._by_group([*sums, statistics[2, :, None], *means[..., None]], batch, sweep)
            first, second, weight, *written = matrix.operands
            matrix.launch(group_sums_kernel, (first, second), weight, tuple(written), sweep.matrix.N, sweep.chunks)
            only_dx = flow._replace(dresidual=None)
            sweep.walk(group_gradient_kernel, only_dx, pair(statistics), pair(means), **sweep.functions)
        for grad, partials in zip(grads, sums, strict=True):
            if grad is not None:
                sum_into(grad, partials.T.unflatten(1, (batch, -1)), sweep.workspace, accumulate=flow.ACCUMULATE.value)

    def _by_group(self, tensors: Tensors, batch: int, sweep: Sweep) -> Matrix:
        """Tensors [batch * channels, chunks or 1] as matrices whose rows are the groups."""
        shape = (batch, self.groups, sweep.shape[1] // self.groups)
        views = [None if x is None else x.view(*shape, x.shape[-1]).expand(*shape, sweep.chunks) for x in tensors]
        block_n = power_of_two(shape[-1] * sweep.chunks, 16, 512)
        return Matrix(views, [0, 1], sweep.compute, tile=RowTile(512 // block_n, block_n, 4, 1))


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
    setting, parameters = channels_apart(activation, input)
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
    setting, parameters = channels_apart(activation, input)
    op = GroupNorm.parse(num_groups, eps, setting)
    inputs = input, weight, bias, op.whole(input, residual, saved), *parameters
    return op.run_backward(grad_output, *inputs, saved=saved, out=out, accumulate=accumulate, workspace=workspace)
