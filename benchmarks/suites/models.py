"""A training step of real models, from random weights, before and after `convert`.

Dropout is off, so that results can be checked. The optimiser, which is PyTorch's on both sides, is left out.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from tilewise.benchmarks.declare import Case, Goal, Provider, Suite
from tilewise.nn.convert import convert

# A small model has its namesake's blocks, but few and narrow ones.
_SMALL_TEXT = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


def resnet18(small: bool) -> torch.nn.Module:
    from torchvision.models import resnet

    if not small:
        return resnet.resnet18()
    with torch.device("meta"):  # its widths are fixed, so every layer is replaced
        model = resnet.resnet18()
    model.conv1, model.bn1, model.inplanes = torch.nn.Conv2d(3, 8, 7, 2, 3, bias=False), torch.nn.BatchNorm2d(8), 8
    for stage, (width, blocks, stride) in enumerate([(8, 2, 1), (16, 1, 2), (16, 1, 1), (24, 1, 1)], 1):
        setattr(model, f"layer{stage}", model._make_layer(resnet.BasicBlock, width, blocks, stride))
    model.fc = torch.nn.Linear(24, 10)
    return model


def mobilenet_v2(small: bool) -> torch.nn.Module:
    from torchvision.models import MobileNetV2

    stages = [[1, 16, 1, 2], [2, 32, 2, 2]]  # expansion, channels, blocks, stride
    return MobileNetV2(10, 0.25, stages, dropout=0) if small else MobileNetV2(dropout=0)


def convnext_tiny(small: bool) -> torch.nn.Module:
    from torchvision.models import convnext

    if not small:
        return convnext.convnext_tiny(stochastic_depth_prob=0.0)
    stages = [convnext.CNBlockConfig(8, 16, 1), convnext.CNBlockConfig(16, None, 1)]
    return convnext.ConvNeXt(stages, layer_scale=1.0, num_classes=10)


def vit_b_16(small: bool) -> torch.nn.Module:
    from torchvision.models import VisionTransformer, vit_b_16

    model = VisionTransformer(16, 4, 2, 2, 16, 32, num_classes=10) if small else vit_b_16()
    model.heads.head.reset_parameters()  # it starts as zeros, and so would every gradient below it
    return model


def bert_base(small: bool) -> torch.nn.Module:
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {**_SMALL_TEXT, "intermediate_size": 32} if small else {}
    return BertForSequenceClassification(BertConfig(**sizes, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0))


def gpt2(small: bool) -> torch.nn.Module:
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {**_SMALL_TEXT, "bos_token_id": 0, "eos_token_id": 0} if small else {}
    return GPT2LMHeadModel(GPT2Config(**sizes, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0))


def llama(small: bool) -> torch.nn.Module:
    """At full size, with the shapes of SmolLM2-135M."""
    from transformers import LlamaConfig, LlamaForCausalLM

    full = {"vocab_size": 49152, "hidden_size": 576, "num_hidden_layers": 30, "num_attention_heads": 9}
    sizes = {**_SMALL_TEXT, "intermediate_size": 40} if small else {**full, "intermediate_size": 1536}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_key_value_heads=1 if small else 3, tie_word_embeddings=True))


MODELS = {make.__name__: make for make in (resnet18, mobilenet_v2, convnext_tiny, vit_b_16, bert_base, gpt2, llama)}


def model_of(case: Case) -> torch.nn.Module:
    model: Any = MODELS[case.model](case.role == "small")
    return model.to(case.dtype, memory_format=torch.channels_last)


def batch_of(case: Case) -> tuple[tuple[Tensor, ...], dict[str, Any]]:
    """The model's positional and keyword arguments."""
    if "side" in case.parameters:
        return (case.randn(case.batch, case.side, case.side, 3, grad=False).permute(0, 3, 1, 2),), {}
    tokens = torch.randint(_SMALL_TEXT["vocab_size"] if case.role == "small" else 30000, (case.batch, case.length))
    if "padding" not in case.parameters:
        return (tokens,), {}
    # Lengths spread evenly up to the longest. Given a mask of rank 2, transformers would read it on the host.
    lengths = torch.linspace(1 - 2 * case.padding, 1, case.batch) * case.length
    mask = torch.arange(case.length) < lengths.clamp(min=1)[:, None]
    return (tokens,), {"attention_mask": mask[:, None, None, :]}


def inputs(case: Case) -> tuple[Any, ...]:
    model = model_of(case)
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}, *batch_of(case)


def provider(change: Callable[[torch.nn.Module], torch.nn.Module]) -> Provider:
    def build(case: Case) -> Callable[..., Tensor]:
        with torch.device("meta"):  # the weights are inputs, which every provider shares
            model = change(model_of(case))

        def logits(state: dict[str, Tensor], args: tuple[Tensor, ...], kwargs: dict[str, Any]) -> Tensor:
            result = torch.func.functional_call(model, state, args, kwargs)
            return result if isinstance(result, Tensor) else result.logits

        return logits

    return Provider(build=build)


def precision_of(case: Case) -> AbstractContextManager[None]:
    """Small cases are checked against the CPU, whose convolutions have no TF32."""
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False) if case.role == "small" else nullcontext()


IMAGES = {"ResNet-18": "resnet18", "MobileNetV2": "mobilenet_v2", "ConvNeXt-T": "convnext_tiny", "ViT-B/16": "vit_b_16"}
PADDED_BERT = Case("BERT-base, half padding", model="bert_base", batch=32, length=128, padding=0.5)
FULL_SIZE = [
    *(Case(name, model=model, batch=32, side=224, autotune=model == "convnext_tiny") for name, model in IMAGES.items()),
    PADDED_BERT,
    PADDED_BERT.with_(dtype=torch.float32, autotune=True),
    Case("GPT-2", model="gpt2", batch=8, length=1024, autotune=True),
    Case("Llama, 135M", model="llama", batch=8, length=1024),
]
SMALL = [
    case.with_(
        role="small",
        dtype=torch.float32,
        autotune=False,
        batch=2,
        **({"side": 16} if "side" in case.parameters else {"length": 8}),
    )
    for case in FULL_SIZE
    if case.dtype == torch.bfloat16
]

suite = Suite(
    "models",
    description="Forward and backward through whole models after `convert`. Images are channels-last.",
    inputs=inputs,
    providers={"tilewise": provider(convert), "eager": provider(lambda model: model)},
    cases=[*FULL_SIZE, *SMALL],
    passes=("forward+backward",),
    needs=("torchvision", "transformers"),
    context=precision_of,
    goals=[
        Goal("padded BERT-base in float32: 2x eager", 2.0, against="eager", where=lambda c: c.dtype == torch.float32),
        Goal(
            "MobileNetV2 and ConvNeXt-T: 1.3x eager",
            1.3,
            against="eager",
            where=lambda case: case.model in ("mobilenet_v2", "convnext_tiny"),
            each=True,
        ),
        Goal("no model slower than eager", 1.0, against="eager", each=True),
    ],
)
