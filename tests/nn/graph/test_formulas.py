"""An activation, an RMSNorm or a rotary embedding that is written out runs on our kernel, and a near miss does not."""

import copy
import itertools
import math
import pkgutil

import pytest
import torch

from blocks import assert_same, pair
from helpers import DEVICE, names, only_kernels, randn
from tilewise import convert
from tilewise.kernels.runtime import recording

ACTIVATIONS = "NewGELUActivation FastGELUActivation AccurateGELUActivation MishActivation ReLUSquaredActivation".split()
RMS_NORMS = ["llama:LlamaRMSNorm", "gemma:GemmaRMSNorm", "olmo2:Olmo2RMSNorm", "t5:T5LayerNorm"]


def rms_norm(name):
    family, cls = name.split(":")
    layer = pkgutil.resolve_name(f"transformers.models.{family}.modeling_{family}:{cls}")(8, eps=0.1)
    torch.nn.init.normal_(layer.weight)
    return layer.to(DEVICE)


def kernels_in(forward, *inputs):
    ours, theirs = pair(forward)
    assert_same(ours, theirs, *inputs)
    with recording() as launches:
        ours(*inputs)
    return names(launches)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_transformers_activations(name):
    layer, x = pkgutil.resolve_name(f"transformers.activations:{name}")(), 3 * randn(50, dtype=torch.float64)
    expected = layer(x)
    with only_kernels():
        y = convert(layer)(x)
    torch.testing.assert_close(y, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    ("formula", "is_known"),
    [
        (lambda x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))), True),
        (lambda x: x / (1 + (-x).exp()), True),
        (lambda x: x * 0.5 * (1 + torch.erf(x / 1.41)), False),
        (lambda x: x.detach() * 0.5 * (1 + torch.erf(x / math.sqrt(2))), False),
        (lambda x: x * 0.5 * (1 + torch.erf(x.clamp(-1e4, 1e4) / math.sqrt(2))), False),
    ],
)
def test_an_activation_by_hand(formula, is_known):
    assert kernels_in(lambda _, x: formula(x), 3 * randn(50)) == ["activate"] * is_known


@pytest.mark.parametrize("name", RMS_NORMS)
def test_rms_norms_keep_their_own_rules_for_dtypes(name):
    dtypes = torch.float32, torch.bfloat16
    for weight_dtype, dtype, lowers in itertools.product(dtypes, dtypes, (False, True)):
        theirs, x = rms_norm(name).to(weight_dtype), randn(3, 8, dtype=dtype)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=lowers):
            with only_kernels(allow=["add"] if "gemma" in name else []):  # 1 + weight
                y = convert(copy.deepcopy(theirs))(x)
            torch.testing.assert_close(y, theirs(x), rtol=2**-6, atol=0)


@pytest.mark.parametrize(
    ("forward", "is_known"),
    [
        (lambda s, x: x / (x * x).mean(-1, keepdim=True).add(0.1).sqrt() * s.a.bias, True),
        (lambda s, x: s.a.bias * (x * (0.1 + x.square().mean(1, True)) ** -0.5), True),
        (lambda s, x: s.a.bias * (x * (x.square().mean(0, True) + 0.1).rsqrt()), False),
        (lambda s, x: s.a.bias * (x * (x.square().mean(-1) + 0.1).rsqrt()), False),
        (lambda s, x: s.a.bias * (x * (x.detach().square().mean(-1, True) + 0.1).rsqrt()), False),
        (lambda s, x: s.a.bias * (x * (root := (x.square().mean(-1, True) + 0.1).rsqrt())) - root, False),
    ],
)
def test_an_rms_norm_by_hand(forward, is_known):
    assert ("normalize" in kernels_in(forward, randn(4, 4))) == is_known


@pytest.mark.parametrize(
    ("turn", "is_known"),
    [
        (lambda x: torch.cat((-x[..., 2:], x[..., :2]), dim=-1), True),
        (lambda x: (lambda a, b: torch.cat([-b, a], 3))(*x.chunk(2, -1)), True),
        (lambda x: torch.cat((-x[..., :2], x[..., 2:]), dim=-1), False),
        (lambda x: torch.cat((-x[..., 1:], x[..., :1]), dim=-1), False),
        (lambda x: torch.cat((-x[..., 1::2], x[..., ::2]), dim=-1), False),
    ],
)
def test_a_rotary_embedding_by_hand(turn, is_known):
    cos, sin = randn(2, 3, 4)
    assert ("rotary" in kernels_in(lambda _, x: x * cos + sin * turn(x), randn(1, 2, 3, 4))) == is_known
