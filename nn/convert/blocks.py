"""Blocks of other libraries whose data flow is known, so that their layers can fuse.

The order of a block's children proves nothing: a ResNet block calls its one ReLU two or three times. So each
class here restates its original's `forward`, and is used only while that still mentions the same names.
"""

from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor

from tilewise.autograd.activation import gated
from tilewise.nn.activation import ActivationLayer
from tilewise.nn.convert.lookalikes import LLAMAS
from tilewise.nn.convert.registry import register_lookalike
from tilewise.nn.fusion import FORK, JOIN, Chain, Fork, can_bypass, has_global_hooks, run
from tilewise.nn.module import Module


class Restated(Module):
    mentions: ClassVar[str]  # the attributes and globals in the original method
    restates: ClassVar[str] = "forward"

    @classmethod
    def refusal(cls, layer: Any) -> str | None:
        code = getattr(getattr(type(layer), cls.restates, None), "__code__", None)
        if code is None or cls.restates in vars(layer) or set(code.co_names) != set(cls.mentions.split()):
            return f"its {cls.restates} is not the one that Tilewise knows, so its layers do not fuse"
        return None


class Block(Restated, Chain):
    def forward(self, x: Tensor) -> Tensor:  # the originals' name for the argument
        return run(self.data_flow(), x)


class TextBlock(Restated, Chain):
    def forward(self, hidden_states: Tensor) -> Tensor:
        return run(self.data_flow(), hidden_states)


class BasicBlock(Block):
    mentions = "conv1 bn1 relu conv2 bn2 downsample"

    def data_flow(self) -> Iterable[Any]:
        return Fork(self.downsample), self.conv1, self.bn1, self.relu, self.conv2, self.bn2, JOIN, self.relu


class Bottleneck(Block):
    mentions = "conv1 bn1 relu conv2 bn2 conv3 bn3 downsample"

    def data_flow(self) -> Iterable[Any]:
        body = self.conv1, self.bn1, self.relu, self.conv2, self.bn2, self.relu, self.conv3, self.bn3
        return Fork(self.downsample), *body, JOIN, self.relu


class ResNet(Block):
    restates = "_forward_impl"
    mentions = "conv1 bn1 relu maxpool layer1 layer2 layer3 layer4 avgpool torch flatten fc"

    def data_flow(self) -> Iterable[Any]:
        stages = self.layer1, self.layer2, self.layer3, self.layer4
        return self.conv1, self.bn1, self.relu, self.maxpool, *stages, self.avgpool, _flatten, self.fc


class InvertedResidual(Block):
    mentions = "use_res_connect conv"

    def data_flow(self) -> Iterable[Any]:
        return (FORK, self.conv, JOIN) if self.use_res_connect else (self.conv,)


class TimmBasicBlock(Block):
    mentions = "conv1 bn1 drop_block act1 aa conv2 bn2 se drop_path downsample act2"

    def data_flow(self) -> Iterable[Any]:
        body = self.conv1, self.bn1, self.drop_block, self.act1, self.aa, self.conv2, self.bn2
        return Fork(self.downsample), *body, *_present(self.se, self.drop_path), JOIN, self.act2


class TimmBottleneck(Block):
    mentions = "conv1 bn1 act1 conv2 bn2 drop_block act2 aa conv3 bn3 se drop_path downsample act3"

    def data_flow(self) -> Iterable[Any]:
        body = self.conv1, self.bn1, self.act1, self.conv2, self.bn2, self.drop_block, self.act2, self.aa
        return Fork(self.downsample), *body, self.conv3, self.bn3, *_present(self.se, self.drop_path), JOIN, self.act3


class TimmMlp(Block):
    mentions = "fc1 act drop1 norm fc2 drop2"

    def data_flow(self) -> Iterable[Any]:
        return self.fc1, self.act, self.drop1, self.norm, self.fc2, self.drop2


class Gpt2Mlp(TextBlock):
    mentions = "c_fc act c_proj dropout"

    def data_flow(self) -> Iterable[Any]:
        return self.c_fc, self.act, self.c_proj, self.dropout


class BertIntermediate(TextBlock):
    mentions = "dense intermediate_act_fn"

    def data_flow(self) -> Iterable[Any]:
        return self.dense, self.intermediate_act_fn


class BertOutput(Restated, Chain):
    mentions = "dense dropout LayerNorm"

    def data_flow(self) -> Iterable[Any]:
        return self.dense, self.dropout, JOIN, self.LayerNorm

    def forward(self, hidden_states: Tensor, input_tensor: Tensor) -> Tensor:  # type: ignore[override]
        return run((Fork(lambda _: input_tensor), *self.data_flow()), hidden_states)


class GatedMlp(Restated):
    """Llama's feed-forward block."""

    mentions = "down_proj act_fn gate_proj up_proj"
    gate_proj: torch.nn.Module
    up_proj: torch.nn.Module
    down_proj: torch.nn.Module
    act_fn: Any

    def fuses_gate(self) -> bool:
        return isinstance(self.act_fn, ActivationLayer) and can_bypass(self.act_fn) and not has_global_hooks()

    def forward(self, x: Tensor) -> Tensor:
        if self.fuses_gate():
            return self.down_proj(gated(self.gate_proj(x), self.up_proj(x), self.act_fn.activation))
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


def _flatten(x: Tensor) -> Tensor:
    return x.flatten(1)


def _present(*layers: Any) -> list[Any]:
    return [layer for layer in layers if layer is not None]


BLOCKS: dict[str, type[Restated]] = {
    "torchvision.models.resnet.BasicBlock": BasicBlock,
    "torchvision.models.resnet.Bottleneck": Bottleneck,
    "torchvision.models.resnet.ResNet": ResNet,
    "torchvision.models.mobilenetv2.InvertedResidual": InvertedResidual,
    "timm.models.resnet.BasicBlock": TimmBasicBlock,
    "timm.models.resnet.Bottleneck": TimmBottleneck,
    "timm.layers.mlp.Mlp": TimmMlp,
    "transformers.models.gpt2.modeling_gpt2.GPT2MLP": Gpt2Mlp,
    "transformers.models.bert.modeling_bert.BertIntermediate": BertIntermediate,
    "transformers.models.bert.modeling_bert.BertOutput": BertOutput,
    "transformers.models.bert.modeling_bert.BertSelfOutput": BertOutput,
    **{f"{name}MLP": GatedMlp for name in LLAMAS},
}

for name, block in BLOCKS.items():
    register_lookalike(name, block)
