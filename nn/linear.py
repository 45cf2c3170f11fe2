"""The linear layer."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from tilewise.kernels.activation import ActivationLike
from tilewise.nn import functional as F
from tilewise.nn.activated import PlainLayer
from tilewise.nn.fusing import FusesActivation as FusesActivation  # its documented home


class Linear(PlainLayer, torch.nn.Linear):
    """`torch.nn.Linear` with `activation=`: [..., in_features] to [..., out_features]."""

    def fused(self, input: Tensor, activation: ActivationLike, residual: Tensor | None) -> Tensor:
        return F.linear(input, self.weight, self.bias, activation=activation, residual=residual)

    def result_shape(self, input: Tensor) -> Sequence[int]:
        return (*input.shape[:-1], self.weight.shape[0])


class LazyLinear(Linear, torch.nn.LazyLinear):  # type: ignore[misc]
    """A `Linear` that takes `in_features` from its first input, or from a checkpoint."""

    cls_to_become = Linear  # type: ignore[assignment]

    def initialize_parameters(self, input: Tensor, *, residual: Tensor | None = None) -> None:  # type: ignore[override]
        super().initialize_parameters(input)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, metadata: dict, *rest: object) -> None:
        super()._load_from_state_dict(state, prefix, metadata, *rest)
        if not is_lazy(self.weight):
            self.in_features = self.weight.shape[1]
