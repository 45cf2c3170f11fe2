"""Level 2: differentiable functions with the names and signatures of `torch.nn.functional`.

The keyword-only extras always mean activation(op(x) + residual).
"""

from tilewise.autograd.activation import activate, gated, glu
from tilewise.autograd.linear import linear
from tilewise.nn.functional.activation import (
    celu,
    celu_,
    elu,
    elu_,
    gelu,
    hardshrink,
    hardsigmoid,
    hardswish,
    hardtanh,
    hardtanh_,
    leaky_relu,
    leaky_relu_,
    logsigmoid,
    mish,
    relu,
    relu6,
    relu_,
    selu,
    selu_,
    sigmoid,
    silu,
    softplus,
    softshrink,
    softsign,
    squared_relu,
    tanh,
    tanhshrink,
)

__all__ = [
    "activate",
    "celu",
    "celu_",
    "elu",
    "elu_",
    "gated",
    "gelu",
    "glu",
    "hardshrink",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "hardtanh_",
    "leaky_relu",
    "leaky_relu_",
    "linear",
    "logsigmoid",
    "mish",
    "relu",
    "relu6",
    "relu_",
    "selu",
    "selu_",
    "sigmoid",
    "silu",
    "softplus",
    "softshrink",
    "softsign",
    "squared_relu",
    "tanh",
    "tanhshrink",
]

from tilewise.nn.functional._conv import *  # noqa: F403
from tilewise.nn.functional._layers import *  # noqa: F403
from tilewise.nn.functional._lazy import *  # noqa: F403
from tilewise.nn.functional._modules import *  # noqa: F403
