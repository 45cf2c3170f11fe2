"""Layers of other libraries that compute what one of ours does. None of those libraries is imported."""

from typing import Any

import torch
from torch import Tensor

from tilewise import nn
from tilewise.nn import functional as F
from tilewise.nn.convert.registry import register_lookalike
from tilewise.nn.linear import Affine
from tilewise.nn.module import Module

# Families of transformers whose norm and feed-forward block are Llama's, with the start of their classes' names.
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

SEQUENTIALS = [
    "torchvision.ops.misc.ConvNormActivation",
    "torchvision.ops.misc.Conv2dNormActivation",
    "torchvision.ops.misc.Conv3dNormActivation",
    "torchvision.ops.misc.MLP",
    "torchvision.models.vision_transformer.MLPBlock",
]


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
        if x.dtype != weight.dtype:
            dtype = torch.promote_types(x.dtype, weight.dtype)
            x, weight = x.to(dtype), weight.to(dtype)
        return F.rms_norm(x, weight.shape, weight, self.variance_epsilon).to(x.dtype)


class TimmLayerNorm(nn.LayerNorm):
    @staticmethod
    def refusal(layer: Any) -> str | None:
        return "timm's fast norm has its own rules for autocast" if getattr(layer, "_fast_norm", False) else None


for name, activation in ACTIVATIONS.items():
    register_lookalike(name, activation)
for name in SEQUENTIALS:
    register_lookalike(name, nn.Sequential)
for name in LLAMAS:
    register_lookalike(f"{name}RMSNorm", LlamaNorm)
register_lookalike("transformers.pytorch_utils.Conv1D", TransposedLinear)
register_lookalike("timm.layers.norm.LayerNorm", TimmLayerNorm)
