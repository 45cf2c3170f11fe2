"""Linear layers and convolutions. Each of their derivatives is a product again, so all orders run on the kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewise.autograd import autocast
from tilewise.autograd.activation import Activate
from tilewise.autograd.arithmetic import Uncast, add, sum_to
from tilewise.autograd.op import Op
from tilewise.autograd.tape import taped
from tilewise.kernels.conv import op as conv
from tilewise.kernels.conv.geometry import Geometry
from tilewise.kernels.linear import op as linear
from tilewise.kernels.protocol import checks
from tilewise.kernels.runtime.deferred import constant_of


class _Affine(Op):
    @taped
    def autocast(
        self: Any, dtype: torch.dtype, input: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any
    ) -> Tensor:
        operands, (residual, *parameters) = autocast.cast(dtype, input, weight, bias), rest
        summed = checks.sum_dtype(operands[0].dtype, residual)
        if autocast.activation_dtype(self.activation, summed, input) == summed:
            return self.apply(*operands, *rest)
        return Activate.of(self.activation)(self.with_(activation=None).apply(*operands, residual), None, *parameters)

    def shortcut(self: Any, input: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor | None:
        """The product of a Zero is Zero, by the lazy tensor's own rule. What is left is the epilogue."""
        if not any(constant_of(x) == 0 and not x.requires_grad for x in (input, weight)):
            return None
        residual, *parameters = rest
        spec, _ = self.outputs(input, weight, bias, residual, *parameters)
        y = self.product(input, weight, None)
        for term in (None if bias is None else bias.view(-1, *[1] * (-1 - self.channel_dim)), residual):
            y = y if term is None else add(y, term)
        y = y if self.activation is None else Activate.of(self.activation)(y, None, *parameters)
        return y if constant_of(y) is not None else spec.lay_out(y)

    def sum_to(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        return sum_to(x, shape)


class Linear(_Affine, linear.Linear):
    def snapshots(self, input: Tensor | None, *_: Tensor | None) -> Sequence[int]:
        """PyTorch saves views: of the weight, and of an input that it flattens."""
        return (1,) if input is None or input.dim() == 2 else (0, 1)

    def again(self, input: Tensor, weight: Tensor) -> Tensor:
        return Linear.of()(input, weight, None, None)

    def shortcut(self, input: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor | None:
        """PyTorch also takes a weight [in], and any bias that broadcasts to the result."""
        residual, *parameters = rest
        if weight.dim() == 1:
            bias, residual = (None if x is None else x[..., None] for x in (bias, residual))
            return self.apply(input, weight[None], bias, residual, *parameters)[..., 0].clone()
        if weight.dim() == 2 and bias is not None and bias.shape != weight.shape[:1]:
            checks.check_broadcasts("linear", linear.result_shape(input, weight), bias=bias)
            checks.check_dtype("linear", input.dtype, bias=bias)
            return self.apply(input, weight, None, bias if residual is None else add(bias, residual), *parameters)
        return super().shortcut(input, weight, bias, *rest)


class _Windowed:
    algorithm: str | None
    geometry: Geometry

    def convolve(self, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
        return Conv.of(*geometry, self.algorithm)(x, weight, None, None)

    def weight_gradient(self, dy: Tensor, x: Tensor, shape: Sequence[int]) -> Tensor:
        return ConvWeightGradient.of(*self.geometry, self.algorithm, shape=tuple(shape))(dy, x)


class Conv(_Windowed, _Affine, conv.Conv):  # type: ignore[misc]
    pass


class ConvWeightGradient(_Windowed, Uncast, conv.ConvWeightGradient):  # type: ignore[misc]
    pass
