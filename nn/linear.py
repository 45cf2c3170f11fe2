"""The linear layer."""

from typing import Any

import torch
from torch import Tensor

from tilewise.autograd.linear import linear
from tilewise.kernels.activation import ActivationLike, as_activation
from tilewise.nn.module import Module


class FusesActivation(Module):
    """A layer whose kernel can apply an activation before it stores."""

    # A class-level default, for layers that were converted and never ran our __init__.
    activation: ActivationLike = None

    def _set_activation(self, activation: ActivationLike) -> None:
        self.activation = as_activation(activation)

    def extra_repr(self) -> str:
        return super().extra_repr() + ("" if self.activation is None else f", activation={self.activation!r}")


class Linear(FusesActivation, torch.nn.Linear):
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
        self._set_activation(activation)

    def forward(self, input: Tensor, *, residual: Tensor | None = None) -> Tensor:
        """activation(input @ weight.T + bias + residual)."""
        return linear(input, self.weight, self.bias, activation=self.activation, residual=residual)
