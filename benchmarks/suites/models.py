"""A training step of real models, from random weights: converted, eager, and on a GPU under `torch.compile`.

The step has the loss and the model's usual dropout, which only the check goes without. The optimiser,
which is PyTorch's on every side, is left out.
"""

import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tilewise.benchmarks.compiling import compiler_on
from tilewise.benchmarks.declare import Case, Goal, Provider, Suite
from tilewise.benchmarks.suites._gpt import GPT
from tilewise.kernels.runtime import allowing_tf32
from tilewise.nn.graph.conversion import convert

# A small model, for the check without a GPU, has the same kinds of block as the full one, but few and narrow ones.
_SMALL_TEXT = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


def resnet18(small: bool, dropout: bool) -> torch.nn.Module:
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


def resnet50(small: bool, dropout: bool) -> torch.nn.Module:
    from torchvision.models import resnet

    return resnet.resnet50()


def mobilenet_v2(small: bool, dropout: bool) -> torch.nn.Module:
    from torchvision.models import MobileNetV2

    stages = [[1, 16, 1, 2], [2, 32, 2, 2]]  # expansion, channels, blocks, stride
    return MobileNetV2(10, 0.25, stages, dropout=0) if small else MobileNetV2(dropout=0.2 if dropout else 0)


def convnext_tiny(small: bool, dropout: bool) -> torch.nn.Module:
    from torchvision.models import convnext

    if not small:
        return convnext.convnext_tiny(stochastic_depth_prob=0.1 if dropout else 0.0)
    stages = [convnext.CNBlockConfig(8, 16, 1), convnext.CNBlockConfig(16, None, 1)]
    return convnext.ConvNeXt(stages, layer_scale=1.0, num_classes=10)


def vit_b_16(small: bool, dropout: bool) -> torch.nn.Module:
    from torchvision.models import VisionTransformer, vit_b_16

    model = VisionTransformer(16, 4, 2, 2, 16, 32, num_classes=10) if small else vit_b_16()
    model.heads.head.reset_parameters()  # it starts as zeros, and so would every gradient below it
    return model


def bert_base(small: bool, dropout: bool) -> torch.nn.Module:
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {**_SMALL_TEXT, "intermediate_size": 32} if small else {}
    rates = dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), 0.1 if dropout else 0.0)
    return BertForSequenceClassification(BertConfig(**sizes, **rates, problem_type="single_label_classification"))


def gpt2(small: bool, dropout: bool) -> torch.nn.Module:
    """With PyTorch's fused GELU. transformers' own takes eight passes, which would flatter us: the small one has it."""
    from transformers import GPT2Config, GPT2LMHeadModel

    full = {"activation_function": "gelu_pytorch_tanh"}
    sizes = {**_SMALL_TEXT, "bos_token_id": 0, "eos_token_id": 0} if small else full
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.1 if dropout else 0.0)
    model = GPT2LMHeadModel(GPT2Config(**sizes, **rates, **_causal_training()))
    model.loss_type = "ForCausalLM"  # or transformers logs a warning, which breaks a compiled graph
    return model


def handwritten_gpt(small: bool, dropout: bool) -> torch.nn.Module:
    return GPT(50, 16, 2, 2, dropout=0.0) if small else GPT(50304, 768, 12, 12, dropout=0.1 if dropout else 0.0)


def llama(small: bool, dropout: bool) -> torch.nn.Module:
    """At full size, with the shapes of SmolLM2-135M."""
    from transformers import LlamaConfig, LlamaForCausalLM

    full = {"vocab_size": 49152, "hidden_size": 576, "num_hidden_layers": 30, "num_attention_heads": 9}
    sizes = {**_SMALL_TEXT, "intermediate_size": 40} if small else {**full, "intermediate_size": 1536}
    sizes["num_key_value_heads"] = 1 if small else 3
    return LlamaForCausalLM(LlamaConfig(**sizes, tie_word_embeddings=True, **_causal_training()))


def _causal_training() -> dict[str, object]:
    """No cache, and the same attention in a graph as outside one.

    Under capture, transformers cannot read whether it needs a mask, so it builds one and leaves flash attention.
    An implementation of another name is given no mask.
    """
    from transformers import AttentionInterface

    AttentionInterface.register("causal", AttentionInterface()["sdpa"])
    return {"use_cache": False, "attn_implementation": "causal"}


CNNS = (resnet18, resnet50, mobilenet_v2, convnext_tiny)
LANGUAGE_MODELS = (gpt2, llama, handwritten_gpt)
MODELS = {make.__name__: make for make in (*CNNS, vit_b_16, bert_base, *LANGUAGE_MODELS)}


def model_of(case: Case) -> torch.nn.Module:
    model = MODELS[case.model](case.role == "small", case.dropout)
    return model.to(case.dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]


def batch_of(case: Case) -> tuple[tuple[Tensor, ...], dict[str, Tensor]]:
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


def is_language_model(case: Case) -> bool:
    return MODELS[case.model] in LANGUAGE_MODELS


class Loss(torch.nn.Module):
    """Returns the loss alone, so that `torch.compile` need not keep a model's other results."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor, labels: Tensor, **kwargs: Tensor) -> Tensor:
        if x.is_floating_point():  # images
            return torch.nn.functional.cross_entropy(self.model(x), labels)
        result = self.model(x, labels=labels, **kwargs)
        return result if isinstance(result, Tensor) else result.loss


def inputs(case: Case) -> tuple[object, ...]:
    model, ((x,), kwargs) = Loss(model_of(case)), batch_of(case)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            # With its usual 0, rounding grows from layer to layer until no gradient of a deep model can be checked.
            torch.nn.init.ones_(layer.bias)
    labels = x if is_language_model(case) else torch.randint(10 if "side" in case.parameters else 2, (case.batch,))
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}, x, labels, kwargs


def step_of(case: Case, converted: bool = False, logits: bool = True, compiled: bool = False) -> Callable[..., Tensor]:
    lengths = case.parameters.get("lengths")
    with torch.device("meta"):  # the weights are inputs, which every provider shares
        model = Loss(convert(model_of(case), logits=logits) if converted else model_of(case))
    if compiled:  # in the default mode, as people train. max-autotune takes many minutes a model
        model.forward = torch.compile(model.forward, dynamic=None if lengths else False)  # type: ignore[method-assign]
    cuts = itertools.cycle(range(case.length // 3 + 1, case.length // 2 + 1) if lengths else ())

    def loss(state: dict[str, Tensor], x: Tensor, labels: Tensor, kwargs: dict[str, Tensor]) -> Tensor:
        return torch.func.functional_call(model, state, (x, labels), kwargs)

    def loss_of_two(state: dict[str, Tensor], x: Tensor, labels: Tensor, kwargs: dict[str, Tensor]) -> Tensor:
        """Cuts the text in two at a new place, so that every call has new lengths but as many tokens as any other."""
        cut = next(cuts) if lengths == "changing" else case.length // 3
        first, second = x[:, :cut].contiguous(), x[:, cut:].contiguous()
        return loss(state, first, first, kwargs) + loss(state, second, second, kwargs)

    return loss_of_two if lengths else loss


def checked(case: Case) -> Case:
    """The case without dropout or changing lengths, so that every call gives the same result."""
    if case.parameters.get("lengths") == "changing":
        return case.with_(dropout=False, lengths="fixed")
    return case.with_(dropout=False) if case.dropout else case


def oracle_of(case: Case) -> Callable[..., Tensor]:
    """A language model takes one sequence at a time: in float64, a batch's attention would fill the card."""
    loss = step_of(case)

    def mean_loss(state: dict[str, Tensor], x: Tensor, labels: Tensor, kwargs: dict[str, Tensor]) -> Tensor:
        pairs = zip(x.split(1), labels.split(1), strict=True)
        return torch.stack([checkpoint(loss, state, *pair, kwargs, use_reentrant=False) for pair in pairs]).mean()

    return mean_loss if is_language_model(case) else loss


def precision_of(case: Case) -> AbstractContextManager[None]:
    """Small cases are checked against the CPU, which has no TF32."""
    return allowing_tf32(matmul=False, conv=False) if case.role == "small" else nullcontext()


def _images(name: str, model: str, dropout: bool, autotune: bool = False) -> Case:
    return Case(name, model=model, batch=32, side=224, dropout=dropout, autotune=autotune)


PADDED_BERT = Case("BERT-base, half padding", model="bert_base", batch=32, length=128, padding=0.5, dropout=True)
FULL_SIZE = [
    PADDED_BERT.with_(dtype=torch.float32, autotune=True),
    PADDED_BERT,
    Case("GPT-2", model="gpt2", batch=8, length=1024, dropout=True, autotune=True),
    Case("Llama, 135M", model="llama", batch=8, length=1024, dropout=False),
    Case("Llama, changing lengths", model="llama", batch=8, length=768, lengths="changing", dropout=False),
    Case("Hand-written GPT", model="handwritten_gpt", batch=8, length=1024, dropout=True),
    _images("ResNet-18", "resnet18", dropout=False),
    _images("ResNet-50", "resnet50", dropout=False),
    _images("MobileNetV2", "mobilenet_v2", dropout=True),
    _images("ConvNeXt-T", "convnext_tiny", dropout=True, autotune=True),
    _images("ViT-B/16", "vit_b_16", dropout=False),
]
SMALL = [
    case.with_(
        f"small {case.name.partition(',')[0]}",
        role="small",
        dtype=torch.float32,
        autotune=False,
        batch=2,
        dropout=False,
        **({"side": 16} if "side" in case.parameters else {"length": 8}),
    )
    for case in FULL_SIZE
    if case.dtype == torch.bfloat16 and case.model != "resnet50" and "lengths" not in case.parameters
]

_TO_COMPILE = partial(Goal, against="compile")
_TO_EAGER = partial(Goal, against="eager", each=True)
_MEMORY = partial(_TO_COMPILE, of="peak", provider="tilewise-no-logits", each=True)

suite = Suite(
    "models",
    description="Forward, loss and backward through whole models, with their usual dropout. Images are channels-last. "
    "tilewise is convert(model), and tilewise-no-logits is convert(model, logits=False).",
    inputs=inputs,
    providers={
        "tilewise": Provider(build=partial(step_of, converted=True)),
        "tilewise-no-logits": Provider(build=partial(step_of, converted=True, logits=False), when=is_language_model),
        "eager": Provider(build=step_of),
        "compile": Provider(build=partial(step_of, compiled=True), context=compiler_on, gpu_only=True),
    },
    reference=Provider(build=oracle_of),
    checked=checked,
    cases=[*FULL_SIZE, *SMALL],
    passes=("forward+backward",),
    needs=("torchvision", "transformers"),
    nonzero_rows=lambda case: 1 - case.parameters.get("padding", 0),
    context=precision_of,
    goals=[
        _TO_COMPILE("BERT-base in float32: 2.5x torch.compile", 2.5, where=lambda case: case.dtype == torch.float32),
        _TO_COMPILE("bfloat16: 1.25x torch.compile", 1.25, where=lambda case: case.dtype == torch.bfloat16),
        _TO_COMPILE("bfloat16: 1.5x torch.compile", 1.5, where=lambda case: case.dtype == torch.bfloat16),
        _MEMORY("language models without logits: 0.7 of torch.compile's peak", 1 / 0.7),
        _MEMORY("language models without logits: half of torch.compile's peak", 2.0),
        _TO_EAGER("GPT-2 and Llama: 2x eager", 2.0, where=lambda case: case.name in ("GPT-2", "Llama, 135M")),
        _TO_EAGER("CNNs: 1.3x eager", 1.3, where=lambda case: MODELS[case.model] in CNNS),
        _TO_EAGER("no model slower than eager", 1.0),
    ],
)
