"""Every registered activation against PyTorch: alone, in place and gated."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tilewise
from helpers import (
    DEVICE,
    FLOATS,
    LAYOUTS,
    assert_accurate,
    compare,
    needs_interpreter,
    only_kernels,
    randn,
    saved_tensors,
)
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
# And far from 0, its float64 values of these cancel.
EXACT_IN_THE_TAILS = EXACT_IN_FLOAT64 | {
    "gelu": lambda x: x * torch.erfc(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x * torch.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
}


def with_gradient(function, x, dy=1.0):
    x = x.detach().requires_grad_()
    y = function(x)
    return torch.stack([y.detach(), *torch.autograd.grad(y, x, torch.full_like(y, dy))])


@pytest.mark.core(activation=activations.relu, dtype=torch.bfloat16)
@pytest.mark.core(activation=activations.gelu, dtype=torch.float32)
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
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_narrow_ranges(activation, dtype):
    """In a wide range, the largest result hides the errors of the others."""
    ranges = [(-104, -100), (-75, -74), (-47.7, -47.6), (-8.7, -8.6), (-6, -3), (-0.5, -0.35), (-0.25, -0.12)]
    ranges += [(0.9, 1.1), (5, 6), (19.9, 20), (76, 77), (89, 90), (-1.5e38, -1e38)]
    x = torch.stack([torch.linspace(low, high, 256, device=DEVICE) for low, high in ranges]).to(dtype)
    precise = EXACT_IN_THE_TAILS.get(activation.name, activation.definition.reference)
    with only_kernels(allow=["stack"]):
        ours = with_gradient(activation, x)
    theirs = with_gradient(activation.reference, x)
    exact = with_gradient(lambda x: precise(x, *activation.values), x.double())
    for i, where in enumerate(ranges):
        for j, what in enumerate(("value", "derivative")):
            if theirs[j, i].isfinite().all():
                assert_accurate(ours[j, i], theirs[j, i], exact[j, i], what=f"{what} on {where}")


@pytest.mark.parametrize("length", [8, 17000])
def test_small_probabilities(length):
    """They are all that a gradient holds, if only they reach the loss."""
    x, dy = randn(8, length), torch.zeros(8, length, device=DEVICE)
    x[:, 0], x[:, 1], dy[:, 1] = 0, torch.linspace(-47.7, -47.6, 8), 1
    compare(lambda x: F.softmax(x, 1), lambda x: x.softmax(1), x, grad_output=dy)
    found, exact = F.log_softmax(x, 1).double(), x.double().log_softmax(1)
    torch.testing.assert_close(found, exact, rtol=2**-22, atol=2**-22)


@every_varied
def test_inputs_that_are_not_finite(activation, runs_kernels):
    """PyTorch's scalar and vector code disagree on some of these, so either answer passes."""
    x = torch.tensor([math.inf, -math.inf, math.nan])  # CUDA's code has answers of its own
    ours = with_gradient(activation, x.to(DEVICE)).cpu()
    scalar = torch.stack([with_gradient(activation.reference, value) for value in x], 1)
    vector = with_gradient(activation.reference, x.repeat(64))[:, : len(x)]
    close = [torch.isclose(ours, theirs, rtol=1e-6, atol=0, equal_nan=True) for theirs in (scalar, vector)]
    assert (close[0] | close[1]).all(), (ours, scalar, vector)


@every_varied
def test_an_infinite_gradient_is_cut_where_pytorch_cuts_it(activation, runs_kernels):
    x = torch.tensor([-4.0, -0.2, 0.2, 4.0, 7.0])
    ours = with_gradient(activation, x.to(DEVICE), math.inf)[1].cpu()
    theirs = with_gradient(activation.reference, x, math.inf)[1]
    if activation.name in ("tanhshrink", "softsign"):  # PyTorch subtracts two infinite terms
        theirs = theirs.nan_to_num(math.inf)
    torch.testing.assert_close(ours, theirs, equal_nan=True)


@every
def test_relative_accuracy_near_zero(activation, runs_kernels):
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


@pytest.mark.core(activation=activations.silu)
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
def test_first_and_second_derivatives(activation, runs_kernels):
    x = torch.tensor([-3.5, -1.3, -0.2, 0.7, 2.2], dtype=torch.float64, device=DEVICE, requires_grad=True)
    assert torch.autograd.gradcheck(activation, x, fast_mode=True, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(activation, x, fast_mode=True)


@pytest.mark.parametrize("activation", ["relu", "silu", "tanh"])
def test_second_derivatives_gated_and_in_place(activation, runs_kernels):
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
def test_offsets_beyond_32_bits(runs_kernels):
    x = torch.empty(2**31 + 64, dtype=torch.bfloat16).as_strided((3, 8), (2**30, 1)).copy_(randn(3, 8))
    expected = x.relu()
    assert torch.equal(kernels.activate(x, "relu", out=x), expected)
