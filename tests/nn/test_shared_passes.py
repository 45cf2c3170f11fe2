"""Dropout and gates in a product's epilogue, and layers that share their input."""

import pytest
import torch

from blocks import block
from helpers import DEVICE, compare, names, randn, saved_tensors
from tilewise import activations, convert, nn
from tilewise.autograd.linear_groups import Mlp, Projections
from tilewise.kernels.dropout.op import Dropout
from tilewise.kernels.linear.shared import launcher
from tilewise.kernels.runtime import pinned, recording
from tilewise.kernels.runtime.settings import invalidate

linear = torch.nn.functional.linear


@pytest.mark.parametrize(
    ("dtype", "scan"),
    [pytest.param(torch.bfloat16, True, marks=pytest.mark.core), (torch.float32, False), (torch.float64, False)],
)
def test_dropout_in_the_epilogue_has_the_operator_s_mask(dtype, scan):
    inputs = [randn(*shape, dtype=dtype) for shape in [(2, 35, 24), (2, 35, 136), (136, 24), (136,)]]
    seed, op = torch.tensor([2**40 + 5], device=DEVICE), Mlp((None,), dropout=0.3)

    def theirs(x, residual, weight, bias):
        return Dropout().reference(linear(x, weight, bias), seed, p=0.3) + residual

    with pinned("zero_rows", scan=scan):
        launches = compare(lambda x, residual, *rest: op(x, residual, seed, *rest), theirs, *inputs, terms=theirs)
    assert "dropout" not in names(launches)


@pytest.mark.parametrize(("width", "launches"), [(8, 2), (6, 4)])
def test_a_container_drops_as_its_separate_layers_do(width, launches):
    model = nn.Residual(nn.Linear(width, 12), nn.GELU(), nn.Linear(12, width), nn.Dropout(0.5)).to(DEVICE)
    x = randn(5, width, grad=True)

    def step():
        torch.manual_seed(0)
        with recording() as launched:
            y = model(x)
        return len(launched), y, torch.autograd.grad(y.sin().sum(), [x, *model.parameters()])

    count, *fused = step()
    model[3].register_forward_hook(lambda *_: None)
    torch.testing.assert_close(fused, list(step()[1:]))
    assert count == launches


@pytest.fixture(params=[True, False], ids=["joined", "in turns"])
def joins(request, monkeypatch):
    """Backward joins layers into one, unless their weights are large."""
    if not request.param:
        monkeypatch.setattr(launcher, "_LAUNCHES", -(2**20))
    invalidate()
    yield request.param
    invalidate()


@pytest.mark.parametrize("dtype", [pytest.param(torch.bfloat16, marks=pytest.mark.core), torch.float32])
def test_projections(joins, dtype):
    shapes = [(2, 21, 24), (16, 24), (16,), (5, 24), (8, 24), (8,)]

    def by(function):
        def joined(x, q, q_bias, k, v, v_bias):
            return torch.cat(function(x, q, q_bias, k, None, v, v_bias), -1)

        return joined

    theirs = by(Projections().reference)
    inputs = [randn(*shape, dtype=dtype) for shape in shapes]
    launches = compare(by(Projections()), theirs, *inputs, terms=theirs, allow=["cat"])
    assert ("copy_each" in names(launches)) == joins


def test_a_projection_that_is_not_used_gets_no_gradient():
    x, a, b = randn(3, 4, grad=True), randn(2, 4, grad=True), randn(2, 4, grad=True)
    Projections()(x, a, None, b, None)[0].sum().backward()
    torch.testing.assert_close(x.grad, a.sum(0).expand(3, 4))
    assert a.grad is not None and b.grad is None


@pytest.mark.core
def test_a_gated_mlp(joins):
    dtype = torch.bfloat16
    op, dy = Mlp((activations.silu, None), gated=True), randn(40, 16, dtype=dtype)
    dy[::2] = 0

    def theirs(x, up, gate, bias, down):
        return x + linear(torch.nn.functional.silu(linear(x, gate, bias)) * linear(x, up), down)

    def ours(x, up, gate, bias, down):
        return op(x, x, None, up, None, gate, bias, down, None)

    inputs = [randn(*shape, dtype=dtype) for shape in [(40, 16), (24, 16), (24, 16), (24,), (16, 24)]]
    with pinned("zero_rows", scan=True):
        launches = compare(ours, theirs, *inputs, grad_output=dy)
    assert ("copy_each" in names(launches)) == joins


@pytest.mark.parametrize(("activation", "hidden"), [(nn.SiLU, 2), (nn.Sigmoid, 3)])
def test_a_gate_saves_only_what_it_cannot_compute_again(activation, hidden):
    gate, up, down = (nn.Linear(*sizes).to(DEVICE) for sizes in [(4, 7), (4, 7), (7, 4)])
    x = randn(5, 4, grad=True)
    model = block(lambda s, x: s.down(s.act(s.gate(x)) * s.up(x)), gate=gate, up=up, down=down, act=activation())
    with saved_tensors() as saved:
        y = convert(model)(x)
    torch.testing.assert_close(y, down(activation()(gate(x)) * up(x)))
    assert sum(x.shape == (5, 7) for x in saved) == hidden
