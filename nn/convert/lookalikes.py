"""Layers of other libraries that should compute what one of ours does, and are converted if a probe agrees.

None of those libraries is imported.
"""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from tilewise import nn
from tilewise.kernels.activation import ActivationLike
from tilewise.nn import functional as F
from tilewise.nn.convert.flow import Gate
from tilewise.nn.convert.registry import register_lookalike
from tilewise.nn.convert.scaling import DropPath, StochasticDepth
from tilewise.nn.fusion import Chain, OwnWork
from tilewise.nn.linear import Affine
from tilewise.nn.module import Module
from tilewise.nn.normalization import NormAfterConv, after_conv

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
        return self.weight.t(), self.bias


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


class OlmoNorm(LlamaNorm):
    """Its result has its input's dtype."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        return super().forward(hidden_states).to(hidden_states.dtype)


class T5Norm(LlamaNorm):
    """Its result has its weight's dtype, if that has 16 bits."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        y = super().forward(hidden_states)
        return y.to(self.weight.dtype) if self.weight.dtype.itemsize == 2 else y


class GemmaNorm(Module):
    """RMSNorm that scales by 1 + weight, a sum that 16 bits would round too much. Its result has its input's dtype."""

    weight: Tensor
    eps: float

    def forward(self, x: Tensor) -> Tensor:
        scale = 1 + self.weight.to(torch.promote_types(x.dtype, torch.float32))
        return F.rms_norm(x, scale.shape, scale, self.eps).to(x.dtype)


class TimmLayerNorm(nn.LayerNorm):
    @staticmethod
    def refusal(layer: torch.nn.Module) -> str | None:
        return "timm's fast norm has its own rules for autocast" if getattr(layer, "_fast_norm", False) else None


class ChannelNorm(Module):
    """LayerNorm over the channels of [batch, channels, height, width]."""

    refusal = staticmethod(TimmLayerNorm.refusal)

    def forward(self, x: Tensor) -> Tensor:
        return _layer_norm(self, x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class ConvNextNorm(ChannelNorm):
    """transformers' serves both layouts."""

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features) if self.data_format == "channels_first" else _layer_norm(self, features)


def _layer_norm(layer: Any, x: Tensor) -> Tensor:
    return nn.LayerNorm.fused(layer, x, None, None)


class OwnBatchNorm(OwnWork):
    channel_dim = 1

    def fused(self, input: Tensor, activation: ActivationLike, residual: Tensor | None) -> Tensor:
        return nn.BatchNorm2d.fused(self.module, input, activation, residual)  # type: ignore[arg-type]

    def after(self, layer: object) -> NormAfterConv | None:
        return after_conv(layer, self.module)  # type: ignore[arg-type]


class BatchNormAct(Chain):
    """timm's BatchNorm, which holds the dropout and the activation that follow it."""

    def data_flow(self) -> Iterable[object]:
        return OwnBatchNorm(self), self.drop, self.act

    def forward(self, x: Tensor) -> Tensor:
        return Chain.forward(self, x)


class T5Mlp(Chain):
    """T5 may keep its last layer in float32, and casts that layer's input to match."""

    wo: torch.nn.Linear

    def data_flow(self) -> Iterable[object]:
        return self.wi, self.act, self.dropout, self._cast, self.wo

    def forward(self, hidden_states: Tensor) -> Tensor:
        return Chain.forward(self, hidden_states)

    def _cast(self, x: Tensor) -> Tensor:
        weight = self.wo.weight
        return x.to(weight.dtype) if isinstance(weight, Tensor) and weight.dtype != torch.int8 else x


class T5GatedMlp(T5Mlp):
    def data_flow(self) -> Iterable[object]:
        return Gate([self.wi_0, self.act], [self.wi_1], operator.mul), self.dropout, self._cast, self.wo


class PackedGatedMlp(Chain):
    """Phi-3's, in which one layer gives the gate and then what it multiplies."""

    def data_flow(self) -> Iterable[object]:
        gate = Gate([operator.itemgetter(0), self.activation_fn], [operator.itemgetter(1)], operator.mul)
        return self.gate_up_proj, _halves, gate, self.down_proj

    def forward(self, hidden_states: Tensor) -> Tensor:
        return Chain.forward(self, hidden_states)


def _halves(x: Tensor) -> tuple[Tensor, ...]:
    return x.chunk(2, dim=-1)


def _in_transformers(family: str, name: str) -> str:
    return f"transformers.models.{family}.modeling_{family}.{name}"


RMS_NORMS: dict[str, type[Module]] = {
    _in_transformers("llama", "LlamaRMSNorm"): LlamaNorm,
    _in_transformers("mistral", "MistralRMSNorm"): LlamaNorm,
    _in_transformers("qwen2", "Qwen2RMSNorm"): LlamaNorm,
    _in_transformers("qwen3", "Qwen3RMSNorm"): LlamaNorm,
    _in_transformers("phi3", "Phi3RMSNorm"): LlamaNorm,
    _in_transformers("olmo2", "Olmo2RMSNorm"): OlmoNorm,
    _in_transformers("t5", "T5LayerNorm"): T5Norm,
    _in_transformers("gemma", "GemmaRMSNorm"): GemmaNorm,
    _in_transformers("gemma2", "Gemma2RMSNorm"): GemmaNorm,
    _in_transformers("gemma3", "Gemma3RMSNorm"): GemmaNorm,
}

OTHERS: dict[str, type[Module]] = {
    "timm.layers.drop.DropPath": DropPath,
    "timm.layers.linear.Linear": nn.Linear,
    "timm.layers.norm.LayerNorm": TimmLayerNorm,
    "timm.layers.norm.LayerNorm2d": ChannelNorm,
    "timm.layers.norm_act.BatchNormAct2d": BatchNormAct,
    "torchvision.models.convnext.LayerNorm2d": ChannelNorm,
    "torchvision.ops.stochastic_depth.StochasticDepth": StochasticDepth,
    "transformers.pytorch_utils.Conv1D": TransposedLinear,
    _in_transformers("convnext", "ConvNextLayerNorm"): ConvNextNorm,
    _in_transformers("phi3", "Phi3MLP"): PackedGatedMlp,
    _in_transformers("t5", "T5DenseActDense"): T5Mlp,
    _in_transformers("t5", "T5DenseGatedActDense"): T5GatedMlp,
}

for name, activation in ACTIVATIONS.items():
    register_lookalike(name, activation)
for name, behaviour in (RMS_NORMS | OTHERS).items():
    register_lookalike(name, behaviour)
