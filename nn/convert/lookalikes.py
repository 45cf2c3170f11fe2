"""Layers of other libraries that should compute what one of ours does, and are converted if a probe agrees.

None of those libraries is imported.
"""

import torch
from torch import Tensor

from tilewise import nn
from tilewise.nn import functional as F
from tilewise.nn.convert.registry import register_lookalike
from tilewise.nn.linear import Affine
from tilewise.nn.module import Module

# Families of transformers whose norm is Llama's, with the start of their classes' names.
LLAMAS = [
    f"transformers.models.{name.lower()}.modeling_{name.lower()}.{name}"
    for name in ("Llama", "Mistral", "Qwen2", "Qwen3")
]

ACTIVATIONS = {
    "transformers.activations.GELUActivation": "gelu",
    "transformers.activations.NewGELUActivation": "gelu_tanh",
    "transformers.activations.FastGELUActivation": "gelu_tanh",
    "transformers.activations.AccurateGELUActivation": "gelu_tanh",
    "transformers.activations.GELUTanh": "gelu_tanh",
    "transformers.activations.SiLUActivation": "silu",
    "transformers.activations.MishActivation": "mish",
    "transformers.activations.ReLUSquaredActivation": "squared_relu",
    "timm.layers.activations.GELU": "gelu",
    "timm.layers.activations.GELUTanh": "gelu_tanh",
    "timm.layers.activations.Sigmoid": "sigmoid",
    "timm.layers.activations.Swish": "silu",
    "timm.layers.activations.Tanh": "tanh",
}


class TransposedLinear(Affine):
    """GPT-2's Conv1D: a linear layer whose weight is [in, out]."""

    weight: Tensor
    bias: Tensor

    def operands(self) -> tuple[Tensor, Tensor | None]:
        return self.weight.T, self.bias


class LlamaNorm(Module):
    """RMSNorm whose result has the wider of its input's and its weight's dtypes, under autocast too."""

    weight: Tensor
    variance_epsilon: float

    def forward(self, hidden_states: Tensor) -> Tensor:
        x, weight = hidden_states, self.weight
        if isinstance(x, Tensor) and x.dtype != weight.dtype:
            dtype = torch.promote_types(x.dtype, weight.dtype)
            x, weight = x.to(dtype), weight.to(dtype)
        return F.rms_norm(x, weight.shape, weight, self.variance_epsilon).to(x.dtype)


class TimmLayerNorm(nn.LayerNorm):
    @staticmethod
    def refusal(layer: torch.nn.Module) -> str | None:
        return "timm's fast norm has its own rules for autocast" if getattr(layer, "_fast_norm", False) else None


for name, activation in ACTIVATIONS.items():
    register_lookalike(name, activation)
for name in LLAMAS:
    register_lookalike(f"{name}RMSNorm", LlamaNorm)
register_lookalike("transformers.pytorch_utils.Conv1D", TransposedLinear)
register_lookalike("timm.layers.norm.LayerNorm", TimmLayerNorm)
