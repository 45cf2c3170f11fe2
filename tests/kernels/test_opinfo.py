"""PyTorch's own samples for linear and the activations, forward and backward."""

import pytest
import torch

from opinfo import check_errors, check_samples
from tilewise.nn import functional as F

IN_TORCH = {"sigmoid", "tanh"}
ACTIVATIONS = (
    "relu relu6 leaky_relu elu celu selu gelu silu mish sigmoid logsigmoid tanh tanhshrink hardtanh "
    "hardsigmoid hardswish hardshrink softshrink softplus softsign glu"
).split()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_linear(dtype):
    check_samples("nn.functional.linear", F.linear, dtype, reduction=True, allow=["select_backward"])


def test_linear_errors():
    check_errors("nn.functional.linear", F.linear)


def full_name(name):
    return name if name in IN_TORCH else f"nn.functional.{name}"


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation(name):
    for dtype in (torch.float32, torch.bfloat16):
        check_samples(full_name(name), getattr(F, name), dtype)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_errors(name):
    check_errors(full_name(name), getattr(F, name))
