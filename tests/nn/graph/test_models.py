"""Converted models give their originals' outputs and gradients, through the kernels."""

import copy
import importlib
import inspect
import pickle

import pytest
import torch

from helpers import DEVICE, Operators, randn
from tilewise import convert, explain
from tilewise.benchmarks.suites import models
from tilewise.kernels.runtime import recording
from tilewise.kernels.runtime.introspection import map_tensors

PRODUCTS = {"mm", "addmm", "convolution", "convolution_backward"}
NORMS = {"native_batch_norm", "cudnn_batch_norm", "native_layer_norm", "rsqrt"}
OTHERS = {"relu", "relu_", "hardtanh_", "gelu", "silu", "tanh", "max_pool2d_with_indices", "mean"}

QKV, MLP = "Linear | Linear | Linear", "Linear + GELUActivation + Linear + sum"
GATED = "Linear + Linear + SiLUActivation + product + Linear"

# For each model, fusions that it must have, and which of those operators PyTorch still runs.
EXPECTED = {
    "resnet18": ({"Conv2d + BatchNorm2d", "Conv2d + BatchNorm2d + ReLU", "Conv2d + BatchNorm2d + sum + ReLU"}, set()),
    "mobilenet_v2": ({"Conv2d + BatchNorm2d", "Conv2d + BatchNorm2d + ReLU6", "Conv2d + BatchNorm2d + sum"}, set()),
    "convnext_tiny": ({"Linear + GELU + Linear", "product + sum"}, set()),
    "vit_b_16": ({"Linear + GELU + Linear + sum", "linear + sum"}, set()),
    "bert_base": ({MLP, QKV, "Linear + sum", "Linear + Tanh + Linear"}, set()),
    "gpt2": ({"Conv1D + NewGELUActivation + Conv1D + sum", "Conv1D + sum"}, set()),
    "handwritten_gpt": ({"Linear + gelu + Linear + sum", "Linear + sum"}, set()),
    "llama": ({f"{GATED} + sum", QKV, "Linear + sum"}, set()),
}


@pytest.fixture(autouse=True)
def _full_precision():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def assert_same_step(theirs, *args, **kwargs):
    """Compare a training step with the converted copy's. Returns that, and the operators that PyTorch ran in it."""
    ours, exact = convert(copy.deepcopy(theirs)), copy.deepcopy(theirs).double()

    def step(model, dtype):
        given, named = map_tensors(lambda x: x.to(dtype) if x.is_floating_point() else x, (args, kwargs))
        y = model(*given, **named)
        y = getattr(y, "logits", y)
        y.backward(torch.arange(y.numel(), device=DEVICE).sin().view(y.shape).to(dtype))
        gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
        return {"result": y, **dict(model.named_buffers()), **gradients}

    with recording() as launches, Operators() as operators:
        found = step(ours, torch.float32)
    expected, oracle = step(theirs, torch.float32), step(exact, torch.float64)
    assert launches and found.keys() == expected.keys()
    for name, value in oracle.items():
        error, their_error = ((results[name] - value).abs().max() for results in (found, expected))
        # Errors compound through the layers. Some gradients, such as a bias's before a norm, are only rounding.
        assert error <= 8 * their_error + 1e-5 * value.abs().max() + 1e-9, name
    return ours, set(operators.computing)


@pytest.mark.parametrize("case", models.SMALL, ids=lambda case: case.model)
def test_a_training_step(case):
    with torch.device(DEVICE):
        model, (args, kwargs) = models.model_of(case), models.batch_of(case)
    ours, operators = assert_same_step(model, *args, **kwargs)
    fusions, left = EXPECTED[case.model]
    assert {entry.kind for entry in explain(ours).fused} == fusions
    assert operators & (PRODUCTS | NORMS | OTHERS) <= left


def from_timm(name):
    from timm.models import ConvNeXt, EfficientNet, MobileNetV3, VisionTransformer, regnet
    from timm.models.efficientnet import decode_arch_def

    blocks = decode_arch_def([["ir_r1_k3_s1_e2_c8_se0.25"]])
    if name == "efficientnet":
        model = EfficientNet(blocks, num_classes=3, num_features=8, stem_size=8, act_layer=torch.nn.SiLU)
    elif name == "mobilenet_v3":
        model = MobileNetV3(blocks, num_classes=3, num_features=8, stem_size=8, act_layer=torch.nn.Hardswish)
    elif name == "vit":
        model = VisionTransformer(8, 4, num_classes=3, embed_dim=8, depth=1, num_heads=2, mlp_ratio=1.5)
    elif name == "regnet":
        model = regnet.RegStage(1, 3, 8, 2, 1, group_size=4, se_ratio=0.25)  # a whole RegNet has four
    else:
        model = ConvNeXt(
            num_classes=3, depths=(1, 0, 0, 0), dims=(8,) * 4, patch_size=1, kernel_sizes=3, ls_init_value=1.0
        )
    return model, {"x": randn(3, 3, 8, 8)}


def from_transformers(name):
    import transformers as hf

    tokens, image = torch.tensor([[3, 4, 5], [6, 7, 3]]), {"pixel_values": randn(2, 3, 8, 8)}
    encoder = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
    special = {"vocab_size": 9, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    decoder = {**encoder, **special, "num_key_value_heads": 1, "head_dim": 4}
    if name == "vit":
        return hf.ViTForImageClassification(hf.ViTConfig(**encoder, image_size=8, patch_size=4)), image
    if name == "convnext":
        config = hf.ConvNextConfig(num_stages=1, hidden_sizes=[8], depths=[1], layer_scale_init_value=1.0)
        return hf.ConvNextForImageClassification(config), image
    if name == "roberta":
        return hf.RobertaForMaskedLM(hf.RobertaConfig(**encoder, **special)).eval(), {"input_ids": tokens}
    if name == "whisper":
        sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 12}
        sizes = {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sizes.items()}
        config = hf.WhisperConfig(**sizes, **special, d_model=8, num_mel_bins=4, max_source_positions=3)
        inputs = {"input_features": randn(2, 4, 6), "decoder_input_ids": tokens}
        return hf.WhisperForConditionalGeneration(config), inputs
    if name.startswith("t5"):
        sizes = {"d_model": 8, "d_kv": 4, "d_ff": 12, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
        config = hf.T5Config(**sizes, vocab_size=9, feed_forward_proj=name.removeprefix("t5 "))
        return hf.T5ForConditionalGeneration(config), {"input_ids": tokens, "decoder_input_ids": tokens}
    return hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(name, **decoder)), {"input_ids": tokens}


TODAY = [
    (from_timm, "efficientnet", {"Conv2d + batch_norm + SiLU", "Conv2d + batch_norm + sum"}),
    (from_timm, "mobilenet_v3", {"Conv2d + batch_norm + Hardswish", "Conv2d + batch_norm + sum"}),
    (from_timm, "regnet", {"Conv2d + batch_norm + ReLU", "Conv2d + batch_norm + sum + ReLU"}),
    (from_timm, "convnext", {"Linear + GELU + Linear"}),
    (from_timm, "vit", {"Linear + GELU + Linear + sum", "Linear + sum"}),
    (from_transformers, "convnext", {"Linear + GELUActivation + Linear"}),
    (from_transformers, "vit", {MLP, QKV, "Linear + sum"}),
    (from_transformers, "roberta", {MLP, QKV, "Linear + sum"}),
    (from_transformers, "whisper", {MLP, "Linear | Linear", "Linear + sum"}),
    (from_transformers, "t5 relu", {"Linear + ReLU + Linear + sum"}),
    (from_transformers, "t5 gated-gelu", {"Linear + Linear + NewGELUActivation + product + Linear + sum"}),
    (from_transformers, "gemma3_text", {"Linear + Linear + GELUTanh + product + Linear", QKV}),
    (from_transformers, "phi3", {"SiLUActivation + product", "Linear + sum"}),
    (from_transformers, "olmo2", {GATED, QKV}),
]


@pytest.mark.parametrize(("build", "name", "fusions"), TODAY, ids=[f"{f.__name__} {name}" for f, name, _ in TODAY])
def test_models_of_other_libraries(build, name, fusions):
    with torch.device(DEVICE):
        model, inputs = build(name)
    ours, operators = assert_same_step(model, **inputs)
    assert fusions <= {entry.kind for entry in explain(ours).fused} and not operators & (PRODUCTS | NORMS)


@pytest.mark.parametrize("kind", ["self", "cross", "separate"])
def test_multihead_attention_s_projections(kind):
    settings = {"kdim": 3, "vdim": 5} if kind == "separate" else {"batch_first": kind == "self"}
    theirs, x, memory = torch.nn.MultiheadAttention(8, 2, **settings).to(DEVICE), randn(3, 3, 8), randn(3, 3, 8)
    torch.nn.init.normal_(theirs.in_proj_bias), torch.nn.init.normal_(theirs.out_proj.bias)
    ours = pickle.loads(pickle.dumps(convert(copy.deepcopy(theirs))))
    inputs = {"self": (x, x, x), "cross": (x, memory, memory), "separate": (x, x[..., :3], x[..., :5])}[kind]
    padding = torch.eye(3, dtype=torch.bool, device=DEVICE)

    def step(layer):
        y, weights = layer(*inputs, key_padding_mask=padding, need_weights=kind != "self")
        return y, weights, torch.autograd.grad(y.sin().sum(), list(layer.parameters()))

    with Operators() as operators:
        found = step(ours)
    with recording() as launches:
        torch.testing.assert_close(found, step(theirs))
    assert not PRODUCTS & set(operators.computing) and not launches


def test_converted_attention_sees_a_later_patch(monkeypatch):
    layer, x = convert(torch.nn.MultiheadAttention(8, 2, bias=False)).to(DEVICE), randn(3, 8)
    assert layer(x, x, x, need_weights=False)[0].any()
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", lambda q, *_, **__: 0 * q)
    assert not layer(x, x, x, need_weights=False)[0].any()


def attention_of(family, name, width=8):
    """With its inputs, and its module."""
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8, "pad_token_id": 0}
    config = getattr(module, f"{name}{'Text' * (family == 'gemma3')}Config")(**sizes, attn_implementation="eager")
    inputs = {"hidden_states": randn(2, 3, 16), "position_embeddings": (randn(1, 3, width), randn(1, 3, width))}
    return getattr(module, f"{name}Attention")(config, 0).to(DEVICE), {**inputs, "attention_mask": None}, module


def rotations(layer, inputs):
    with recording() as launches:
        y = layer(**inputs)[0]
    return y, sum(launch.name == "rotary_kernel" for launch in launches)


@pytest.mark.parametrize(
    ("family", "name", "width", "count"),
    [
        ("llama", "Llama", 8, 2),
        ("gemma3", "Gemma3", 8, 2),
        ("olmo2", "Olmo2", 8, 2),  # it keeps its input's dtype
        ("phi3", "Phi3", 8, 2),
        ("phi3", "Phi3", 4, 0),  # it turns a part of each head
        ("cohere", "Cohere", 8, 0),  # it pairs neighbours
    ],
)
def test_rotary_embedding_is_ours_where_it_is_the_same(family, name, width, count):
    theirs, inputs, _ = attention_of(family, name, width=width)
    ours = pickle.loads(pickle.dumps(convert(copy.deepcopy(theirs))))
    (found, ours_count), (expected, their_count) = rotations(ours, inputs), rotations(theirs, inputs)
    torch.testing.assert_close(found, expected)
    assert (ours_count, their_count) == (count, 0)
    assert inspect.signature(ours.forward) == inspect.signature(theirs.forward)


def test_rotary_embedding_compiles_and_gives_way_to_a_patch(monkeypatch):
    theirs, inputs, module = attention_of("llama", "Llama")
    ours = convert(copy.deepcopy(theirs))
    torch.testing.assert_close(torch.compile(ours, fullgraph=True, backend="eager")(**inputs), theirs(**inputs))
    monkeypatch.setattr(module, "apply_rotary_pos_emb", lambda query, key, *_: (query, key))
    torch.testing.assert_close(rotations(ours, inputs), rotations(theirs, inputs))


def test_layers_of_other_libraries_compile_to_one_graph():
    from timm.layers import ConvNormAct, LayerNorm2d
    from transformers.models.phi3.modeling_phi3 import Phi3Config, Phi3MLP
    from transformers.models.t5.modeling_t5 import T5Config, T5DenseGatedActDense

    phi = Phi3MLP(Phi3Config(hidden_size=4, intermediate_size=4, num_attention_heads=1))
    t5 = T5DenseGatedActDense(T5Config(d_model=4, d_ff=4))
    layers = torch.nn.Sequential(ConvNormAct(2, 3), LayerNorm2d(3), phi, t5).to(DEVICE).eval()
    attention, x = torch.nn.MultiheadAttention(4, 1).to(DEVICE), randn(1, 2, 2, 4)

    def model(x):
        y = layers(x)[0]
        return attention(y, y, y)

    expected = model(x)
    convert(layers), convert(attention)
    torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="eager")(x), expected)


def other_blocks():
    from timm.layers import Mlp
    from timm.models import resnet as timm_resnet
    from torchvision.models import resnet

    return {
        "bottleneck": resnet.Bottleneck(8, 2),
        "timm basic": timm_resnet.BasicBlock(8, 8, downsample=torch.nn.Tanh(), drop_path=torch.nn.Softsign()),
        "timm bottleneck": timm_resnet.Bottleneck(8, 2, drop_block=torch.nn.Softsign),
        "timm mlp": Mlp(3, 8, norm_layer=torch.nn.LayerNorm),
    }


@pytest.mark.parametrize("name", ["bottleneck", "timm basic", "timm bottleneck", "timm mlp"])
def test_blocks_that_those_models_lack(name):
    ours, _ = assert_same_step(other_blocks()[name].to(DEVICE), randn(2, 8, 3, 3))
    assert explain(ours).fused


def test_a_hook_on_a_shared_relu_sees_every_call():
    from torchvision.models.resnet import BasicBlock

    block, x, seen = BasicBlock(4, 4).to(DEVICE).eval(), randn(1, 4, 3, 3), []
    block.relu.register_forward_hook(lambda _, __, y: seen.append(y.clone()))
    block(x)
    convert(block)(x)
    torch.testing.assert_close(seen[2:], seen[:2])


def test_converted_blocks_compile_to_one_graph():
    from torchvision.models.resnet import BasicBlock
    from transformers import GPT2Config
    from transformers.models.gpt2.modeling_gpt2 import GPT2MLP

    shortcut = torch.nn.Sequential(torch.nn.Conv2d(4, 4, 1))
    layers = BasicBlock(4, 4, downsample=shortcut), GPT2MLP(8, GPT2Config(n_embd=3, resid_pdrop=0.0))
    model, x = convert(torch.nn.Sequential(*layers)).to(DEVICE), randn(2, 4, 3, 3)
    results = []
    for function in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
        with recording() as launches:
            y = function(x)
            results.append((y, torch.autograd.grad(y.square().sum(), list(model.parameters())), len(launches)))
    torch.testing.assert_close(*results)


@pytest.mark.slow
def test_pretrained_resnet():
    import timm
    from sklearn.datasets import load_sample_image

    model = timm.create_model("resnet18.a1_in1k", pretrained=True).to(DEVICE).eval()
    photo = torch.tensor(load_sample_image("flower.jpg"), device=DEVICE).permute(2, 0, 1)[None] / 255
    x = (torch.nn.functional.interpolate(photo, (96, 96), mode="area") - 0.45) / 0.225
    assert_same_predictions(model, x)


@pytest.mark.slow
def test_pretrained_gpt2():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    tokens = AutoTokenizer.from_pretrained(name)("The capital of France is", return_tensors="pt").input_ids
    assert_same_predictions(AutoModelForCausalLM.from_pretrained(name).to(DEVICE).eval(), tokens.to(DEVICE))


@torch.no_grad()
def assert_same_predictions(model, x):
    expected = model(x)
    convert(model)
    with Operators() as operators:
        found = model(x)
    found, expected = (getattr(y, "logits", y) for y in (found, expected))
    assert not set(operators.computing) & (PRODUCTS | NORMS)
    assert torch.equal(found.topk(5).indices, expected.topk(5).indices)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
