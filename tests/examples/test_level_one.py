"""Level 1 is regular, and enough to train with."""

import inspect
import runpy
from pathlib import Path

import torch

from helpers import DEVICE, Operators, only_kernels
from tilewise import kernels


def test_every_launcher_takes_out_and_every_backward_accumulates():
    launchers = {name: value for name, value in vars(kernels).items() if inspect.isfunction(value)}
    assert {"linear", "linear_backward", "activate"} <= launchers.keys()
    for name, launcher in launchers.items():
        parameters = inspect.signature(launcher).parameters
        for keyword in ("out", "accumulate") if name.endswith("_backward") else ("out",):
            assert keyword in parameters and parameters[keyword].kind is inspect.Parameter.KEYWORD_ONLY, name


def test_the_recurrent_example_has_autograds_gradients_and_allocates_nothing():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "recurrent_by_hand.py"))
    x, target = example["waves"](4, 5, DEVICE)
    network = example["Recurrent"](*x.shape, 12, DEVICE)

    p = {name: value.clone().requires_grad_() for name, value in network.parameters.items()}
    h, loss = x.new_zeros(5, 12), 0
    for now, wanted in zip(x, target, strict=True):
        h = torch.tanh(now @ p["w_in"].T + h @ p["w_hidden"].T + p["b_hidden"])
        loss = loss + (h @ p["w_out"].T + p["b_out"] - wanted).square().sum() / 2
    loss.backward()
    with only_kernels():
        network.forward(x, target)
        network.backward(x)
    torch.testing.assert_close(network.gradients, {name: value.grad for name, value in p.items()})

    network.step(x, target, 0.2)
    with Operators() as operators:
        network.step(x, target, 0.2)
    assert operators.allocated == [] and operators.computing == []
    assert network.error.square().sum() / 2 < loss
