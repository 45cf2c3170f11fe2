"""The linear layer."""

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from tilewise.nn.activated import PlainLayer
from tilewise.nn.fusion import Affine, FusesActivation

__all__ = ["Affine", "FusesActivation", "LazyLinear", "Linear"]


class Linear(PlainLayer, Affine, torch.nn.Linear):
    """`torch.nn.Linear` with `activation=`: [..., in_features] to [..., out_features]."""


class LazyLinear(Linear, torch.nn.LazyLinear):  # type: ignore[misc]
    """A `Linear` that takes `in_features` from its first input, or from a checkpoint."""

    cls_to_become = Linear  # type: ignore[assignment]

    def initialize_parameters(self, input: Tensor, *, residual: Tensor | None = None) -> None:  # type: ignore[override]
        super().initialize_parameters(input)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, metadata: dict, *rest: object) -> None:
        super()._load_from_state_dict(state, prefix, metadata, *rest)
        if not is_lazy(self.weight):
            self.in_features = self.weight.shape[1]
