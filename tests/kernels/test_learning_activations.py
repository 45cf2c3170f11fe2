"""Activations whose parameters are tensors that learn, alone and fused."""

import copy

import pytest
import torch
import torch.nn.functional as TF
from torch.testing import assert_close

import tilewise
from helpers import DEVICE, FLOATS, LAYOUTS, compare, names, randn
from tilewise import activations, nn
from tilewise.kernels.runtime import recording
from tilewise.nn import functional as F


def leaky(slope):
    return activations.leaky_relu.with_(negative_slope=slope)


def prelu(z, slope, dim=1):
    return TF.prelu(z.movedim(dim, 1), slope).movedim(1, dim)


@pytest.fixture(autouse=True)
def _no_tf32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.core(dtype=torch.bfloat16, count=6)
@pytest.mark.parametrize("count", [1, 6])
@pytest.mark.parametrize(("dtype", "layout"), list(zip(FLOATS, LAYOUTS, strict=True)))
def test_prelu(dtype, layout, count):
    x, slope = layout(randn(3, 6, 5, 7, dtype=dtype)), randn(count, dtype=dtype)
    terms = lambda x, slope: x * slope.view(-1, 1, 1)  # noqa: E731
    assert "learning_backward" in names(compare(F.prelu, TF.prelu, x, slope, terms=terms))


@pytest.mark.parametrize(
    ("name", "parameter"),
    [
        (name, key)
        for name, f in tilewise.registered_activations().items()
        for key in f.definition.parameter_derivatives
    ],
)
def test_each_built_in_derivative_by_a_parameter(name, parameter, runs_kernels):
    base = tilewise.registered_activations()[name]
    value = torch.tensor([base.parameters[parameter]], dtype=torch.float64, device=DEVICE, requires_grad=True)
    x = (2 * randn(40, dtype=torch.float64)).requires_grad_()
    assert torch.autograd.gradcheck(lambda x, p: base.with_(**{parameter: p})(x), (x, value), fast_mode=True)
    assert_close(base.with_(**{parameter: value})(x), base(x))


FUSED = {
    "linear": (lambda f, x, w, **k: f.linear(x, w, **k), [(2, 5, 7), (6, 7)], -1),
    "conv2d": (lambda f, x, w, **k: f.conv2d(x, w, padding=1, **k), [(2, 8, 5, 5), (6, 8, 3, 3)], 1),
    "depthwise": (lambda f, x, w, **k: f.conv2d(x, w, groups=6, **k), [(2, 6, 7, 7), (6, 1, 3, 3)], 1),
    "pointwise": (lambda f, x, w, **k: f.conv1d(x, w, **k), [(2, 8, 5), (6, 8, 1)], 1),
    "transposed": (lambda f, x, w, **k: f.conv_transpose2d(x, w, stride=2, **k), [(2, 4, 3, 3), (4, 6, 3, 3)], 1),
    "batch_norm": (lambda f, x, w, **k: f.batch_norm(x, None, None, w, training=True, **k), [(4, 6, 5), (6,)], 1),
    "group_norm": (lambda f, x, w, **k: f.group_norm(x, 2, w, **k), [(4, 6, 5), (6,)], 1),
    "layer_norm": (lambda f, x, w, **k: f.layer_norm(x, (6,), w, **k), [(4, 5, 6), (6,)], -1),
    "rms_norm": (lambda f, x, w, **k: f.rms_norm(x, (6,), w, **k), [(4, 5, 6), (6,)], -1),
}


@pytest.mark.parametrize("count", [1, 6])
@pytest.mark.parametrize("name", FUSED)
def test_fused(name, count):
    function, shapes, dim = FUSED[name]
    x, w, slope = inputs = [randn(*shape, grad=True) for shape in (*shapes, (count,))]
    z = function(TF, x, w)
    residual, dy = torch.randn_like(z).requires_grad_(), torch.randn_like(z)
    expected = prelu(z + residual, slope, dim)
    expected = expected, *torch.autograd.grad(expected, [*inputs, residual], dy)
    with recording() as launches:
        function(F, x, w, activation=leaky(slope), residual=residual)
    assert launches and "activate" not in names(launches)
    for _ in range(3):
        y = function(F, x, w, activation=leaky(slope), residual=residual)
        assert_close((y, *torch.autograd.grad(y, [*inputs, residual], dy)), expected, rtol=1e-4, atol=1e-4)


def test_a_replay_reads_the_parameter_anew(runs_kernels):
    x, slope = -torch.ones(4, device=DEVICE), nn.Parameter(torch.zeros((), device=DEVICE))
    with torch.no_grad():
        assert [float(F.leaky_relu(x, slope.add_(1))[0]) for _ in range(4)] == [-1, -2, -3, -4]


@pytest.mark.parametrize(
    ("layer", "shape", "count", "fuses"),
    [
        (lambda nn: nn.Linear(6, 6), (5, 6), 6, True),
        (lambda nn: nn.Linear(6, 6), (5, 6, 6), 1, True),
        (lambda nn: nn.Linear(6, 6), (5, 6, 6), 6, False),  # PReLU's channels are dimension 1
        (lambda nn: nn.Conv1d(6, 6, 1), (5, 6, 6), 6, True),
        (lambda nn: nn.Conv1d(6, 6, 1), (6, 6), 6, False),
        (lambda nn: nn.BatchNorm1d(6), (5, 6, 6), 6, True),
    ],
)
def test_prelu_fuses_where_the_channels_agree(layer, shape, count, fuses):
    ours, theirs = (m.Sequential(layer(m), m.PReLU(count), m.Linear(6, 3)).to(DEVICE) for m in (nn, torch.nn))
    torch.nn.init.normal_(theirs[1].weight)
    ours.load_state_dict(theirs.state_dict())
    x = randn(*shape)
    with recording() as launches:
        y = ours(x)
    assert ("activate" not in names(launches)) == fuses
    assert_close(y, theirs(x))
    found, expected = (torch.autograd.grad(m(x).square().sum(), list(m.parameters())) for m in (ours, theirs))
    assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_a_layer_owns_its_activation_s_tensors(runs_kernels):
    layer = nn.Linear(6, 6, activation=leaky(nn.Parameter(torch.randn(6)))).to(DEVICE, torch.float64)
    assert list(dict(layer.named_parameters())) == ["layer.weight", "layer.bias", "activate.negative_slope"]
    twin, x = copy.deepcopy(layer), randn(5, 6, 6, dtype=torch.float64)
    twin.activate.register_forward_hook(lambda *_: None)  # so that it runs apart
    for each in (layer, twin):
        y = each(x)
        assert_close(y, prelu(TF.linear(x, each.weight, each.bias), each.activate.negative_slope, -1))
        y.sum().backward()
    assert_close(layer.activate.negative_slope.grad, twin.activate.negative_slope.grad)


def test_compiled_and_under_autocast(runs_kernels):
    model, x = nn.Sequential(nn.Linear(6, 6), nn.PReLU(6)).to(DEVICE), randn(5, 6)
    with torch.autocast(DEVICE, torch.bfloat16):
        results = model(x), torch.compile(model, fullgraph=True, backend="aot_eager")(x)
        expected = TF.prelu(TF.linear(x, model[0].weight, model[0].bias), model[1].weight)
    (slope_gradient,) = torch.autograd.grad(expected.sum(), model[1].weight)
    for y in results:
        assert_close(y, expected)
        assert_close(torch.autograd.grad(y.sum(), model[1].weight)[0], slope_gradient, rtol=0.02, atol=0.02)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: F.prelu(x, randn(4)), RuntimeError, "one for each channel"),
        (lambda x: F.leaky_relu(x, randn(4)), RuntimeError, "channel"),
        (lambda x: F.linear(x, randn(7, 3), activation=leaky(randn(3))), RuntimeError, "channel"),
        (lambda x: F.hardshrink(x, randn(1, grad=True)), TypeError, "parameter_derivatives"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call(randn(2, 3))
