"""Converted models give their originals' outputs and gradients, through the kernels."""

import copy

import pytest
import torch

from helpers import DEVICE, Operators, randn
from tilewise import convert, explain
from tilewise.benchmarks.suites import models
from tilewise.kernels.runtime import recording

PRODUCTS = {"mm", "addmm", "convolution", "convolution_backward"}
NORMS = {"native_batch_norm", "cudnn_batch_norm", "native_layer_norm", "rsqrt"}
OTHERS = {"relu", "relu_", "hardtanh_", "gelu", "silu", "tanh", "max_pool2d_with_indices", "mean"}

# For each model, fusions that it must have, and which of those operators PyTorch still runs.
EXPECTED = {
    "resnet18": ({"BatchNorm2d + ReLU", "BatchNorm2d + sum + ReLU"}, set()),
    "mobilenet_v2": ({"BatchNorm2d + ReLU6", "BatchNorm2d + sum"}, {"mean"}),  # it pools with a function
    "convnext_tiny": ({"Linear + GELU + Linear"}, {"native_layer_norm"}),  # LayerNorm2d
    "vit_b_16": ({"Linear + GELU + Linear"}, {"mm", "addmm"}),  # MultiheadAttention
    "bert_base": ({"Linear + GELUActivation", "Linear + sum", "Linear + Tanh"}, set()),
    "gpt2": ({"Conv1D + NewGELUActivation + Conv1D"}, set()),
    "llama": ({"SiLUActivation + product"}, set()),
}


@pytest.fixture(autouse=True)
def _full_precision():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def assert_same_step(theirs, *args, **kwargs):
    """Compare a training step with the converted copy's. Returns that, and the operators that PyTorch ran in it."""
    ours, exact = convert(copy.deepcopy(theirs)), copy.deepcopy(theirs).double()

    def step(model, dtype):
        y = model(*[x.to(dtype) if x.is_floating_point() else x for x in args], **kwargs)
        y = getattr(y, "logits", y)
        y.backward(torch.arange(y.numel(), device=DEVICE).sin().view(y.shape).to(dtype))
        return {"result": y, **dict(model.named_buffers()), **{name: p.grad for name, p in model.named_parameters()}}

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
