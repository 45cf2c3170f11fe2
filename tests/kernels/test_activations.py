"""Every registered activation against PyTorch: alone, in place and gated."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tilewise
from helpers import DEVICE, FLOATS, LAYOUTS, compare, needs_interpreter, randn, saved_tensors
from tilewise import activations, kernels
from tilewise.kernels.runtime import pinned
from tilewise.nn import functional as F

DEFAULTS = list(tilewise.registered_activations().values())
VARIED = [
    activations.leaky_relu.with_(negative_slope=-0.3),
    activations.leaky_relu.with_(negative_slope=0),
    activations.elu.with_(alpha=-0.7),
    activations.celu.with_(alpha=0.3),
    activations.hardtanh.with_(min_val=-0.3, max_val=2.1),
    activations.hardshrink.with_(lambd=0.3),
    activations.softshrink.with_(lambd=0.3),
    activations.softplus.with_(beta=-3.3, threshold=2),
]
every = pytest.mark.parametrize("activation", DEFAULTS, ids=lambda a: a.name)
every_varied = pytest.mark.parametrize("activation", DEFAULTS + VARIED, ids=repr)
KINKS = [0.0, 1e-6, 0.3, 0.5, 1.0, 2.1, 3.0, 6.0, 20.0]
# PyTorch's own float64 gradients of these use a float32 constant, or cancel.
EXACT_IN_FLOAT64 = {
    "softsign": lambda x: torch.where(x < 0, 1 / (1 - x * (x < 0)) - 1, 1 - 1 / (1 + x * (x >= 0))),
    "hardsigmoid": lambda x: torch.nn.functional.relu6(x + 3) / 6,
    "celu": lambda x, alpha: torch.where(x > 0, x, alpha * torch.expm1(x / alpha)),
}


def with_gradient(function, x, dy=1.0):
    x = x.detach().requires_grad_()
    y = function(x)
    return torch.stack([y.detach(), *torch.autograd.grad(y, x, torch.full_like(y, dy))])


@every_varied
@pytest.mark.parametrize("dtype", FLOATS)
def test_values_and_kinks(activation, dtype):
    kinks = torch.tensor(KINKS, dtype=torch.float64, device=DEVICE)
    reference = activation.reference
    if dtype == torch.float64 and activation.name in EXACT_IN_FLOAT64:

        def reference(x):
            return EXACT_IN_FLOAT64[activation.name](x, *activation.values)

    compare(activation, reference, torch.cat([kinks, -kinks, 2 * randn(900).double()]).to(dtype))
    compare(activation, reference, torch.tensor([100, -100], dtype=dtype, device=DEVICE))


@every_varied
def test_inputs_that_are_not_finite(activation):
    """PyTorch's scalar and vector code disagree on some of these, so either answer passes."""
    x = torch.tensor([math.inf, -math.inf, math.nan], device=DEVICE)
    ours = with_gradient(activation, x)
    scalar = torch.stack([with_gradient(activation.reference, value) for value in x], 1)
    vector = with_gradient(activation.reference, x.repeat(64))[:, : len(x)]
    close = [torch.isclose(ours, theirs, rtol=1e-6, atol=0, equal_nan=True) for theirs in (scalar, vector)]
    assert (close[0] | close[1]).all(), (ours, scalar, vector)


@every_varied
def test_an_infinite_gradient_is_cut_where_pytorch_cuts_it(activation):
    x = torch.tensor([-4.0, -0.2, 0.2, 4.0, 7.0], device=DEVICE)
    ours, theirs = (with_gradient(function, x, math.inf)[1] for function in (activation, activation.reference))
    if activation.name in ("tanhshrink", "softsign"):  # PyTorch subtracts two infinite terms
        theirs = theirs.nan_to_num(math.inf)
    torch.testing.assert_close(ours, theirs, equal_nan=True)


@every
def test_relative_accuracy_near_zero(activation):
    x = torch.logspace(-10, -0.1, 200, device=DEVICE)
    x = torch.cat([x, -x])
    exact = activation.reference(x.double())
    if activation.name == "tanhshrink":  # float64 cancels too
        exact = torch.where(x.abs() < 1e-3, x.double() ** 3 / 3 * (1 - 0.4 * x.double() ** 2), exact)
    torch.testing.assert_close(activation(x).double(), exact, rtol=1e-6, atol=0)


@every
def test_in_place(activation):
    x = randn(6, 10)

    def through_a_view(function):
        def run(x):
            y = x.clone()
            function(y[:, 1:8].T)
            return y

        return run

    def theirs(view):
        view.copy_(activation.reference(view.clone()))

    allow = ["add", "slice_backward", "as_strided_backward"]
    compare(through_a_view(lambda view: activation(view, inplace=True)), through_a_view(theirs), x, allow=allow)
    expected, version = activation(x), x._version
    assert activation(x, inplace=True) is x
    assert torch.equal(x, expected)
    assert x._version > version


@every
def test_gated(activation):
    compare(lambda g, u: F.gated(g, u, activation), lambda g, u: activation.reference(g) * u, randn(9, 8), randn(9, 8))


@every
def test_backward_saves_the_least(activation):
    x = randn(32, 64, dtype=torch.bfloat16, grad=True)
    with saved_tensors() as saved:
        y = activation(x)
    (kept,) = saved
    if activation.saves == "mask":
        assert kept.nbytes * 8 == x.numel()
    else:
        assert kept.data_ptr() == (y if activation.saves == "output" else x).data_ptr()


@every
def test_first_and_second_derivatives(activation):
    x = torch.tensor([-3.5, -1.3, -0.2, 0.7, 2.2], dtype=torch.float64, device=DEVICE, requires_grad=True)
    assert torch.autograd.gradcheck(activation, x, fast_mode=True, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(activation, x, fast_mode=True)


@pytest.mark.parametrize("activation", ["relu", "silu", "tanh"])
def test_second_derivatives_gated_and_in_place(activation):
    x, up = (randn(3, 4, dtype=torch.float64, grad=True) for _ in range(2))
    assert torch.autograd.gradgradcheck(lambda g, u: F.gated(g, u, activation), (x, up), fast_mode=True)
    assert torch.autograd.gradgradcheck(lambda x: F.glu(x, activation=activation), x, fast_mode=True)
    assert torch.autograd.gradgradcheck(lambda x: F.activate(x.T * 2, activation, inplace=True), x, fast_mode=True)


@given(st.data())
def test_any_shape_and_layout(data):
    shape = data.draw(st.lists(st.sampled_from([0, 1, 2, 5, 24]), max_size=3))
    dtype = data.draw(st.sampled_from(FLOATS))
    activation = data.draw(st.sampled_from([activations.relu, activations.hardsigmoid, activations.gelu]))
    x, up, dy = (data.draw(st.sampled_from(LAYOUTS))(randn(*shape, dtype=dtype)) for _ in range(3))
    compare(activation, activation.reference, x, grad_output=dy)
    compare(lambda g, u: F.gated(g, u, activation), lambda g, u: activation.reference(g) * u, x, up, grad_output=dy)
    if x.numel() > 1 and min(shape) > 1:
        assert activation(x).stride() == activation.reference(x).stride()


def test_gated_broadcasts_and_promotes():
    def theirs(gate, up):
        return torch.nn.functional.silu(gate) * up

    compare(F.gated, theirs, randn(4, 1, 6), randn(5, 6))
    compare(F.gated, theirs, randn(4, 6, dtype=torch.bfloat16), randn(4, 6))
    compare(F.gated, theirs, randn(4, 6, dtype=torch.float64), randn(4, 6))
    compare(lambda x: F.gated(x, x), lambda x: theirs(x, x), randn(4, 6), allow=["add"])


def test_an_odd_end_gets_its_own_launch():
    with pinned("pointwise", block=32):
        launches = compare(F.relu, torch.relu, randn(4133))
    assert [launch.grid[0] for launch in launches] == [129, 1, 129, 1]


def test_channels_last_stays():
    x = randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    compare(F.relu, torch.relu, x, grad_output=randn(2, 3, 4, 5))
    assert F.relu(x).stride() == F.gated(randn(2, 3, 1, 1), x).stride() == x.stride()


@needs_interpreter
def test_offsets_beyond_32_bits():
    x = torch.empty(2**31 + 64, dtype=torch.bfloat16).as_strided((3, 8), (2**30, 1)).copy_(randn(3, 8))
    expected = x.relu()
    assert torch.equal(kernels.activate(x, "relu", out=x), expected)
