"""The linear layer, and what lets a container fuse a layer with its neighbours."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewise.autograd.linear import linear
from tilewise.kernels.activation import ActivationLike, as_activation
from tilewise.nn.module import Module


class FusesActivation(Module):
    """A layer whose kernel can add a residual and apply an activation before it stores.

    A subclass writes `fused`, and `result_shape` if it changes the shape. `Sequential` then hands it the sum
    and the activation that follow it.
    """

    # A class-level default, for layers that were converted and never ran our __init__.
    activation: ActivationLike = None

    def forward(self, input: Tensor, *, residual: Tensor | None = None) -> Tensor:
        """activation(layer(input) + residual)."""
        return self.fused(input, self.activation, residual)

    def fused(self, input: Tensor, activation: ActivationLike, residual: Tensor | None) -> Tensor:
        """`forward`, with `activation` in the place of the layer's own."""
        raise NotImplementedError(f"{type(self).__name__} must define fused(input, activation, residual)")

    def result_shape(self, input: Tensor) -> Sequence[int]:
        return input.shape

    def __setattr__(self, name: str, value: Any) -> None:
        # Unchecked, a layer assigned here would become a child that the class's default hides, and never run.
        super().__setattr__(name, as_activation(value) if name == "activation" else value)

    def extra_repr(self) -> str:
        return super().extra_repr() + ("" if self.activation is None else f", activation={self.activation!r}")


class Affine(FusesActivation):
    """A layer that computes input @ weight.T + bias. Several in a row run as one `F.mlp`."""

    def operands(self) -> tuple[Tensor, Tensor | None]:
        """The weight [out, in] and the bias."""
        return self.weight, self.bias  # type: ignore[return-value]

    def fused(self, input: Tensor, activation: ActivationLike, residual: Tensor | None) -> Tensor:
        return linear(input, *self.operands(), activation=activation, residual=residual)

    def result_shape(self, input: Tensor) -> Sequence[int]:
        return (*input.shape[:-1], self.operands()[0].shape[0])


class Linear(Affine, torch.nn.Linear):
    """`torch.nn.Linear`, with an optional fused activation: [..., in_features] to [..., out_features]."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        activation: ActivationLike = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.activation = activation


class LazyLinear(torch.nn.LazyLinear, Linear):  # type: ignore[misc]
    """A `Linear` that takes `in_features` from its first input, or from a checkpoint."""

    cls_to_become = Linear  # type: ignore[assignment]

    def __init__(
        self,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        activation: ActivationLike = None,
    ) -> None:
        super().__init__(out_features, bias, device, dtype)
        self.activation = activation

    def initialize_parameters(self, input: Tensor, *, residual: Tensor | None = None) -> None:  # type: ignore[override]
        super().initialize_parameters(input)
