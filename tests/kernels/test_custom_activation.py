"""A user's own activation gets everything from one definition."""

import copy
import pickle

import pytest
import torch
import triton
import triton.language as tl

import tilewise
from helpers import compare, randn, saved_tensors
from tilewise import Activation, nn
from tilewise.kernels.activation import definition
from tilewise.nn import functional as F


@triton.jit
def squareplus(x, b):
    return (x + tl.sqrt(x * x + b)) / 2


@triton.jit
def squareplus_derivative(x, b):
    return (1 + x / tl.sqrt(x * x + b)) / 2


@triton.jit
def absolute(x):
    return tl.abs(x)


@triton.jit
def sign(x):
    return tl.where(x < 0, -1.0, 1.0)


@triton.jit
def exp(x):
    return tl.exp(x)


@triton.jit
def same(y):
    return y


def reference(x, b):
    return (x + torch.sqrt(x * x + b)) / 2


@pytest.fixture
def mine():
    yield Activation(
        "mine", forward=squareplus, derivative=squareplus_derivative, reference=reference, parameters={"b": 4}
    )
    del definition._definitions["mine"], definition._defaults["mine"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_alone_gated_and_fused(mine, dtype):
    mine = mine.with_(b=0.1)
    x, w = randn(20, 8, dtype=dtype), randn(20, 8, dtype=dtype)
    linear = torch.nn.functional.linear
    compare(mine, lambda x: reference(x, 0.1), x)
    compare(lambda x, w: F.gated(x, w, mine), lambda x, w: reference(x, 0.1) * w, x, w)
    compare(lambda x, w: F.linear(x, w, activation=mine), lambda x, w: reference(linear(x, w), 0.1), x, w, terms=linear)


def test_second_derivatives_and_compile(mine):
    x = randn(4, 3, dtype=torch.float64, grad=True)
    assert torch.autograd.gradgradcheck(lambda x: F.linear(x, x, activation="mine"), x, fast_mode=True)
    compiled = torch.compile(lambda x: mine.with_(b=2.0)(x), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), reference(x, 2.0))


def test_copies_hold_the_name_and_parameters(mine, runs_kernels):
    x = randn(4, 3)
    layer = nn.Linear(3, 5, activation=mine.with_(b=1), device=x.device)
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert other.activation == mine.with_(b=1) != mine
        torch.testing.assert_close(other(x), reference(x @ layer.weight.T + layer.bias, 1))
    with pytest.raises(AttributeError):
        mine.name = "other"


def test_defining_it_again_runs_the_new_code(mine):
    x, layer = randn(4, 3), nn.Activate("mine")
    for _ in range(3):
        torch.testing.assert_close(layer(x), reference(x, 4))
    Activation("mine", exp, same, torch.exp, saves="output")
    compare(layer, torch.exp, x)
    with pytest.raises(RuntimeError, match="output_derivative"):
        torch.autograd.grad(layer(x.requires_grad_()).sum(), x, create_graph=True)


def test_a_mask_with_its_own_slopes(mine):
    with pytest.raises(ValueError, match="also -1"):
        Activation("mine", absolute, sign, torch.abs, saves="mask")
    with pytest.raises(ValueError, match="first of the two slopes must be 0"):
        Activation("mine", absolute, sign, torch.abs, saves="mask", slopes=lambda: (-1, 1), cuts_gradient=True)
    magnitude = Activation("mine", absolute, sign, torch.abs, saves="mask", slopes=lambda: (-1, 1))
    compare(magnitude, torch.abs, randn(64))
    with saved_tensors() as saved:
        magnitude(randn(64, grad=True))
    assert saved[0].nbytes == 8


def test_bad_definitions(mine):
    with pytest.raises(ValueError, match="built-in"):
        Activation("relu", absolute, sign, torch.abs)
    with pytest.raises(TypeError, match=r"forward must be a @triton\.jit function"):
        Activation("mine", torch.abs, sign, torch.abs)
    with pytest.raises(TypeError, match="must take a tile and then the parameters"):
        Activation("mine", squareplus, sign, torch.abs)
    with pytest.raises(TypeError, match="has no parameter 'c'; it has: b"):
        mine.with_(c=1)
    assert tilewise.registered_activations()["mine"].parameters == {"b": 4}
