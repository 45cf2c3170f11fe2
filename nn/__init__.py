"""Level 3: layers that subclass their torch.nn namesakes, with the same arguments and state_dict."""

from tilewise.nn import functional
from tilewise.nn.activation import (
    CELU,
    ELU,
    GELU,
    GLU,
    SELU,
    Activate,
    Hardshrink,
    Hardsigmoid,
    Hardswish,
    Hardtanh,
    LeakyReLU,
    LogSigmoid,
    Mish,
    ReLU,
    ReLU6,
    Sigmoid,
    SiLU,
    Softplus,
    Softshrink,
    Softsign,
    SquaredReLU,
    Tanh,
    Tanhshrink,
)
from tilewise.nn.linear import Linear
from tilewise.nn.module import Module

__all__ = [
    "CELU",
    "ELU",
    "GELU",
    "GLU",
    "SELU",
    "Activate",
    "Hardshrink",
    "Hardsigmoid",
    "Hardswish",
    "Hardtanh",
    "LeakyReLU",
    "Linear",
    "LogSigmoid",
    "Mish",
    "Module",
    "ReLU",
    "ReLU6",
    "SiLU",
    "Sigmoid",
    "Softplus",
    "Softshrink",
    "Softsign",
    "SquaredReLU",
    "Tanh",
    "Tanhshrink",
    "functional",
]

from tilewise.nn._conv import *  # noqa: F403
from tilewise.nn._layers import *  # noqa: F403
from tilewise.nn._modules import *  # noqa: F403
