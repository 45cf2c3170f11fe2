"""Convolution: y = activation(convolution(x, weight) + bias + residual), plain or transposed, in 1 to 3 dimensions."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewise.kernels.activation import ActivationLike, split_activation
from tilewise.kernels.blocks.bits import MASK_BITS
from tilewise.kernels.blocks.copy import EpilogueBackward
from tilewise.kernels.blocks.epilogue import Epilogue
from tilewise.kernels.conv import algorithms, passes, reference
from tilewise.kernels.conv.geometry import Geometry, parse, result_is_channels_last, result_shape
from tilewise.kernels.fused.op import Affine, AffineGradients
from tilewise.kernels.protocol import checks
from tilewise.kernels.protocol.checks import Sizes
from tilewise.kernels.protocol.op import Op, Specs, Tensors
from tilewise.kernels.protocol.spec import Spec, is_channels_last
from tilewise.kernels.runtime import Workspace


class Windowed(Op):
    """The fields of a `Geometry`, and the algorithm if one is named."""

    stride: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int = 1
    transposed: bool = False
    algorithm: str | None = None

    replays = True
    strided = True

    @property
    def geometry(self) -> Geometry:
        return Geometry(self.stride, self.before, self.after, self.dilation, self.groups, self.transposed)

    @property
    def label(self) -> str:
        return self.geometry.name

    # Every derivative of a convolution consists of these three operations. Level 2 replaces them with calls of Ops.

    def convolve(self, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
        return reference.convolve(x, weight, None, geometry)

    def input_gradient(self, dy: Tensor, weight: Tensor, shape: Sequence[int]) -> Tensor:
        if not all(shape):
            return dy.new_zeros(shape)
        return self.convolve(dy, weight, self.geometry.adjoint(shape[-self.geometry.rank :], weight.shape[2:]))

    def weight_gradient(self, dy: Tensor, x: Tensor, shape: Sequence[int]) -> Tensor:
        return reference.weight_gradient(dy, x, shape, self.geometry)


class Conv(Windowed, Affine):
    """For input [batch, in, *spatial], whose batch is optional, and PyTorch's weight."""

    @property
    def channel_dim(self) -> int:
        return self.geometry.channel_dim

    def reference(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
        *parameters: Tensor,
    ) -> Tensor:
        """In the kernels' memory format. PyTorch's own varies with the backend, and with a residual's format."""
        y = self.finish(self.product(input, weight, bias), residual, parameters)
        if any(x.layout is not torch.strided for x in (input, weight, y)):
            return y
        return self.product_spec(input, weight, bias).lay_out(y)

    def product(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        self._checked_shape(input, weight, bias)
        return reference.convolve(input, weight, bias, self.geometry)

    def product_gradients(self, dz: Tensor, x: Tensor, weight: Tensor, specs: Specs) -> Tensors:
        dx, dw, db = specs
        return (
            dx and self.input_gradient(dz, weight, dx.shape),
            dw and self.weight_gradient(dz, x, dw.shape),
            db and self._bias_gradient(dz, db.shape),
        )

    def _bias_gradient(self, dz: Tensor, shape: Sequence[int]) -> Tensor:
        return self.sum_to(dz, (*shape, *[1] * self.geometry.rank)).view(shape) if dz.numel() else dz.new_zeros(shape)

    def product_spec(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Spec:
        shape = self._checked_shape(input, weight, bias)
        return Spec.image(shape, input.dtype, result_is_channels_last(input, weight), self.channel_dim)

    def operand_specs(self, input: Tensor, weight: Tensor) -> Specs:
        channels = result_shape(input.shape, weight.shape, self.geometry)[self.channel_dim]
        return (
            Spec.image(input.shape, input.dtype, result_is_channels_last(input, weight), self.channel_dim),
            Spec.image(weight.shape, input.dtype, is_channels_last(weight, (3, 4, 5))),
            Spec((channels or len(weight),), input.dtype),
        )

    def packs_mask(self, weight: Tensor, result: Spec) -> bool:
        channels = result.shape[self.channel_dim]
        if channels <= MASK_BITS // 2:
            return False
        if weight.shape[1] == 1 and weight.shape[0] == self.groups:
            return result.order is not None and algorithms.named(self.algorithm) in (None, "direct")
        return self.groups == 1 or channels // self.groups % MASK_BITS == 0

    def multiply(self, x: Tensor, weight: Tensor, epilogue: Epilogue, workspace: Workspace) -> None:
        passes.forward(self.geometry, self.algorithm, x, weight, epilogue, workspace)

    def propagate(
        self, job: EpilogueBackward, operands: Tensors, grads: Tensors, workspace: Workspace, skip: Tensor | None
    ) -> None:
        passes.backward(self.geometry, self.algorithm, job, operands, grads, workspace, skip)

    def _checked_shape(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[int, ...]:
        shape = result_shape(input.shape, weight.shape, self.geometry)
        checks.check_shape(self.label, (shape[self.channel_dim] or len(weight),), bias=bias)
        algorithms.check(algorithms.named(self.algorithm), weight.shape, self.geometry)
        return shape


class ConvWeightGradient(Windowed):
    """For second derivatives. It is bilinear, so its own gradients are the other two operations."""

    shape: tuple[int, ...] = dataclasses.field(kw_only=True)

    def reference(self, dy: Tensor, x: Tensor) -> Tensor:
        return reference.weight_gradient(dy, x, self.shape, self.geometry)

    def outputs(self, dy: Tensor, x: Tensor) -> Spec:
        return Spec(self.shape, x.dtype)

    def forward(self, dy: Tensor, x: Tensor, out: Tensor, *, workspace: Workspace) -> None:
        if not dy.numel():
            out.zero_()
            return
        passes.backward(self.geometry, self.algorithm, EpilogueBackward(dy), (x, None), (None, out), workspace)

    def keep(self, wanted: Sequence[bool], dy: Tensor, x: Tensor, out: Tensor) -> Tensors:
        return dy if wanted[1] else None, x if wanted[0] else None

    def reference_backward(self, douts: Sequence[Tensor], kept: Sequence[Tensor], specs: Specs) -> Tensors:
        (grad,), (dy, x), (ddy, dx) = douts, kept, specs
        return ddy and self.convolve(x, grad, self.geometry), dx and self.input_gradient(dy, grad, dx.shape)


def conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    activation: ActivationLike = None,
    residual: Tensor | None = None,
    algorithm: str | None = None,
    out: Tensor | None = None,
    saved: Tensor | None = None,
    workspace: Workspace | None = None,
) -> Tensor:
    """activation(convolution + bias + residual), in 1, 2 or 3 spatial dimensions.

    `input` is [batch, in, *spatial] and `weight` [out, in / groups, *kernel]. `residual` may be `out`. `saved`, of
    the result's shape, receives what `conv_backward` needs of the activation: its input, or its output if it
    saves that.
    """
    op, parameters = _op(weight, activation, algorithm, stride, padding, dilation, groups)
    return op.run(input, weight, bias, residual, *parameters, out=out, saved=saved, workspace=workspace)


def conv_transpose(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    *,
    activation: ActivationLike = None,
    residual: Tensor | None = None,
    algorithm: str | None = None,
    out: Tensor | None = None,
    saved: Tensor | None = None,
    workspace: Workspace | None = None,
) -> Tensor:
    """As `conv`, but transposed, for weight [in, out / groups, *kernel]."""
    op, parameters = _op(weight, activation, algorithm, stride, padding, dilation, groups, True, output_padding)
    return op.run(input, weight, bias, residual, *parameters, out=out, saved=saved, workspace=workspace)


def conv_backward(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    activation: ActivationLike = None,
    saved: Tensor | None = None,
    algorithm: str | None = None,
    out: Tensors | None = None,
    accumulate: bool = False,
    workspace: Workspace | None = None,
) -> AffineGradients:
    """The gradients of `conv`. With an activation, pass the `saved` that the forward call filled.

    `out` is (input, weight, bias), with None for a gradient that is not wanted. With `accumulate`, the
    gradients are added to it.
    """
    op, parameters = _op(weight, activation, algorithm, stride, padding, dilation, groups)
    inputs = *op.backward_inputs(grad_output, input, weight, saved), *parameters
    return op.run_backward(grad_output, *inputs, saved=saved, out=out, accumulate=accumulate, workspace=workspace)


def conv_transpose_backward(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    *,
    activation: ActivationLike = None,
    saved: Tensor | None = None,
    algorithm: str | None = None,
    out: Tensors | None = None,
    accumulate: bool = False,
    workspace: Workspace | None = None,
) -> AffineGradients:
    """The gradients of `conv_transpose`, with the arguments of `conv_backward`."""
    op, parameters = _op(weight, activation, algorithm, stride, padding, dilation, groups, True, output_padding)
    inputs = *op.backward_inputs(grad_output, input, weight, saved), *parameters
    return op.run_backward(grad_output, *inputs, saved=saved, out=out, accumulate=accumulate, workspace=workspace)


def _op(
    weight: Tensor, activation: ActivationLike, algorithm: str | None, *arguments: Any
) -> tuple[Conv, list[Tensor]]:
    """The Op for PyTorch's `arguments`, and the activation's tensors."""
    checks.check_tensors("conv", weight=weight)
    if not 3 <= weight.dim() <= 5:
        raise RuntimeError(f"conv(): weight must have 3, 4 or 5 dimensions, but has shape {tuple(weight.shape)}")
    geometry = parse(weight.dim() - 2, weight.shape[2:], *arguments)
    setting, parameters = split_activation(activation, dim=-1 - geometry.rank)
    return Conv.of(*geometry, algorithm, activation=setting, by_hand=True), parameters
