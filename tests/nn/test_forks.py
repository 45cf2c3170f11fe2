"""The two gradients of a skip connection add up inside the kernel that makes one of them."""

import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tilewise
from blocks import block
from helpers import DEVICE, compare, randn, same_bits
from tilewise import nn

FLAT, IMAGE = (5, 8), (2, 4, 3, 3)
BRANCHES = {
    "linear": (lambda: [nn.Linear(8, 8)], FLAT),
    "mlp": (lambda: [nn.Linear(8, 12), nn.GELU(), nn.Linear(12, 8)], FLAT),
    "two linears": (lambda: [nn.Linear(8, 12), nn.Linear(12, 8)], FLAT),
    "an activation": (lambda: [nn.Linear(8, 8), nn.GELU()], FLAT),
    "layer norm": (lambda: [nn.LayerNorm(8), nn.Linear(8, 8)], FLAT),
    "rms norm": (lambda: [nn.RMSNorm(8, eps=1e-5)], FLAT),
    "convolution": (lambda: [nn.Conv2d(4, 4, 3, padding=1), nn.Tanh()], IMAGE),
    "depthwise": (lambda: [nn.Conv2d(4, 4, 3, padding=1, groups=4), nn.Tanh()], IMAGE),
    "batch norm": (lambda: [nn.BatchNorm2d(4, track_running_stats=False), nn.Tanh()], IMAGE),
    "group norm": (lambda: [nn.GroupNorm(2, 4), nn.Tanh()], IMAGE),
}


@pytest.fixture(autouse=True)
def _full_precision():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def in_pytorch(model, x):
    with tilewise.disabled():
        return copy.deepcopy(model).to(x.dtype)(x)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.core] * (name == "layer norm")) for name in BRANCHES]
)
def test_pytorch_adds_nothing(name):
    layers, shape = BRANCHES[name]
    model = nn.Residual(*layers()).to(DEVICE)
    compare(model, lambda x: in_pytorch(model, x), randn(*shape))


def test_a_shortcut_takes_the_other_branch_s_gradient():
    model = block(lambda s, x: s.norm(x) + s.a(x), norm=torch.nn.LayerNorm(8), a=torch.nn.Linear(8, 8))
    compare(tilewise.convert(model), lambda x: in_pytorch(model, x), randn(*FLAT))


def second_derivative(f, x):
    (dx,) = torch.autograd.grad(f(x).square().sum(), x, create_graph=True)
    return dx.square()


def counted(f, x):
    y = f(x)
    with FlopCounterMode(display=False):
        return x * torch.autograd.grad(y.sum(), x)[0]


@pytest.mark.parametrize("name", ["mlp", "layer norm"])
@pytest.mark.parametrize(
    "use", [second_derivative, counted, lambda f, x: checkpoint(f, x, use_reentrant=False), lambda f, x: f(x).relu_()]
)
def test_autograd_s_other_ways(name, use):
    model, x = nn.Residual(*BRANCHES[name][0]()).to(DEVICE), randn(*FLAT, grad=True)
    found = torch.autograd.grad(use(model, x).sum(), x)
    with tilewise.disabled():
        torch.testing.assert_close(found, torch.autograd.grad(use(model, x).sum(), x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("branch", [lambda f, x: f(x).detach(), lambda f, x: f(x) * x.mul_(2).detach()])
def test_a_branch_may_drop_its_result_or_write_to_its_input(branch):
    layer, x = nn.Linear(8, 8).to(DEVICE).requires_grad_(False), randn(*FLAT, grad=True)
    model = nn.Residual(nn.Linear(8, 8), lambda x: branch(layer, x)).to(DEVICE)
    found, expected = (torch.autograd.grad(y.sum(), x) for y in (model(x.clone()), in_pytorch(model, x.clone())))
    torch.testing.assert_close(found, expected)


def hooked_branch():
    """Only the inner chain is replayed, and the skip connection lies outside it."""
    inner = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8))
    inner.register_forward_hook(lambda *_: None)
    return [inner]


@pytest.mark.parametrize(
    "layers",
    [BRANCHES["layer norm"][0], hooked_branch, lambda: [nn.LayerNorm(8), torch.nn.Softsign(), nn.Linear(8, 8)]],
)
def test_a_replay_adds_in_the_same_kernel(layers):
    model = nn.Sequential(nn.Linear(8, 8), nn.Residual(*layers())).to(DEVICE, torch.bfloat16)
    x = randn(*FLAT, dtype=torch.bfloat16, grad=True)
    first, *later = (torch.autograd.grad(model(x), [x, *model.parameters()], x.detach()) for _ in range(5))
    assert all(all(map(same_bits, grads, first)) for grads in later)
