"""The 8-bit product, alone and under a model's layers."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import tilewise
from helpers import DEVICE, names, randn
from tilewise.benchmarks import suites
from tilewise.kernels.runtime import pinned, recording
from tilewise.nn import functional as F


@pytest.fixture(scope="module")
def example():
    return suites.import_file(str(Path(__file__).parents[2] / "examples" / "int8.py"))


def test_it_keeps_the_promises(example, capsys):
    example.main()
    assert "off by 1." in capsys.readouterr().out


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(24, 40), nn.GELU(), nn.Linear(40, 24)

    def forward(self, x):
        return x + self.down(self.act(self.up(x)))


def test_it_keeps_a_converted_model_s_fusions_and_its_gradients_pass_straight_through(example):
    def round_forward(layer, inputs, y):
        rounded = example.rounded(inputs[0]) @ example.rounded(layer.weight).T + layer.bias
        return y + (rounded - y).detach()

    def step(model):
        y = model(x)
        return y, *torch.autograd.grad(y, [x, *model.parameters()], dy)

    original, x, dy = Block().to(DEVICE), randn(2, 5, 24, grad=True), randn(2, 5, 24)
    model = tilewise.convert(copy.deepcopy(original))
    for layer in (original.up, original.down):
        layer.register_forward_hook(round_forward)
    with recording() as usual:
        step(model)
    with pinned("matmul", algorithm="int8"):
        with recording() as launches:
            step(model)
        for _ in range(4):
            assert_close(step(model), step(original))
    assert names(launches) == ["quantise", "quantise", "int8_matmul"] * 2 + names(usual)[2:]


def test_a_row_that_int8_cannot_hold_is_nan_and_a_row_of_zeros_is_zero(example):
    x = randn(4, 8)
    x[0, 1], x[1, 2], x[2] = torch.nan, torch.inf, 0
    with pinned("matmul", algorithm="int8"):
        y = F.linear(x, randn(3, 8))
    assert y[:2].isnan().all() and not y[2].any() and y[3].isfinite().all()
