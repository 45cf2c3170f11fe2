"""The base of layers whose kernel has an epilogue."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tilewise.kernels.activation import ActivationLike, as_activation
from tilewise.nn.module import Module


class FusesActivation(Module):
    """A layer whose kernel can add a residual and apply an activation before it stores.

    A subclass writes `fused`, and `result_shape` if it changes the shape. `Sequential` then hands it the sum
    and the activation that follow it.
    """

    activation: ActivationLike = None

    @property
    def channel_dim(self) -> int:
        """The result's dimension of channels, along which `fused` applies an activation's per-channel parameter."""
        return -1

    def forward(self, input: Tensor, *, residual: Tensor | None = None) -> Tensor:
        """activation(layer(input) + residual)."""
        return self.fused(input, self.activation, residual)

    def fused(self, input: Tensor, activation: ActivationLike, residual: Tensor | None) -> Tensor:
        """`forward`, with `activation` in the place of the layer's own. It leaves `input` as it is."""
        raise NotImplementedError(f"{type(self).__name__} must define fused(input, activation, residual)")

    def result_shape(self, input: Tensor) -> Sequence[int]:
        return input.shape

    def __setattr__(self, name: str, value: Any) -> None:
        # Unchecked, a layer assigned here would become a child that the class's default hides, and never run.
        super().__setattr__(name, as_activation(value) if name == "activation" else value)

    def extra_repr(self) -> str:
        return super().extra_repr() + ("" if self.activation is None else f", activation={self.activation!r}")
