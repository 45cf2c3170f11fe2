"""Each activation layer is a drop-in for its torch.nn namesake."""

import inspect

import pytest
import torch

import tilewise
from helpers import compare, randn
from tilewise import nn
from tilewise.nn import functional as F
from tilewise.nn.activation import ActivationLayer

LAYERS = [
    layer
    for name, layer in vars(nn).items()
    if isinstance(layer, type) and issubclass(layer, ActivationLayer) and hasattr(torch.nn, name)
    if layer is not nn.PReLU  # it has a parameter, and tests of its own
]
ARGUMENTS = {"negative_slope": 0.3, "alpha": 0.6, "lambd": 0.2, "beta": 2.0, "max_val": 0.4, "approximate": "tanh"}


@pytest.mark.parametrize("layer", [*LAYERS, nn.GLU])
def test_same_arguments_and_results(layer):
    namesake = getattr(torch.nn, layer.__name__)
    arguments = {name: value for name, value in ARGUMENTS.items() if name in inspect.signature(namesake).parameters}
    ours, theirs = layer(**arguments), namesake(**arguments)
    assert isinstance(ours, namesake)
    assert repr(ours) == repr(theirs)
    compare(ours, theirs, randn(8, 10))


def test_every_activation_has_a_function_and_a_layer():
    layers = [*(layer() for layer in LAYERS), nn.SquaredReLU(), nn.GELU("tanh")]
    assert {layer.activation.name for layer in layers} == set(tilewise.registered_activations())
    assert set(tilewise.registered_activations()) - set(F.__all__) == {"gelu_tanh"}


def test_linear_is_initialised_as_pytorchs():
    layers = []
    for kind in (nn.Linear, torch.nn.Linear):
        torch.manual_seed(1)
        layers.append(kind(5, 3))
    torch.testing.assert_close(*(layer.state_dict() for layer in layers), rtol=0, atol=0)


def test_a_layer_follows_a_change_of_its_parameter():
    layer, x = nn.LeakyReLU(0.3), randn(8)
    assert layer.activation is layer.activation
    layer.negative_slope = 0.5
    torch.testing.assert_close(layer(x), torch.nn.functional.leaky_relu(x, 0.5))
