"""Level 2: differentiable functions with the names and signatures of `torch.nn.functional`.

The keyword-only extras always mean activation(op(x) + residual). Any name that is not here is PyTorch's own.
"""

from typing import Any

from torch.nn import functional as _pytorch

from tilewise.autograd.activation import activate, gated, glu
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
    prelu,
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
from tilewise.nn.functional.conv import conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d
from tilewise.nn.functional.linear import linear, mlp
from tilewise.nn.functional.loss import linear_cross_entropy
from tilewise.nn.functional.norm import batch_norm, group_norm, layer_norm, rms_norm
from tilewise.nn.functional.probability import cross_entropy, dropout, log_softmax, softmax
from tilewise.nn.functional.windows import adaptive_avg_pool2d, avg_pool2d, fold, max_pool2d, unfold

__all__ = [
    "activate",
    "adaptive_avg_pool2d",
    "avg_pool2d",
    "batch_norm",
    "celu",
    "celu_",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "cross_entropy",
    "dropout",
    "elu",
    "elu_",
    "fold",
    "gated",
    "gelu",
    "glu",
    "group_norm",
    "hardshrink",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "hardtanh_",
    "layer_norm",
    "leaky_relu",
    "leaky_relu_",
    "linear",
    "linear_cross_entropy",
    "log_softmax",
    "logsigmoid",
    "max_pool2d",
    "mish",
    "mlp",
    "prelu",
    "relu",
    "relu6",
    "relu_",
    "rms_norm",
    "selu",
    "selu_",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "softshrink",
    "softsign",
    "squared_relu",
    "tanh",
    "tanhshrink",
    "unfold",
]


def __getattr__(name: str) -> Any:
    if name.startswith("_") or not hasattr(_pytorch, name):
        raise AttributeError(f"neither {__name__} nor torch.nn.functional has {name!r}")
    return getattr(_pytorch, name)


def __dir__() -> list[str]:
    return sorted({*__all__, *(name for name in dir(_pytorch) if not name.startswith("_"))})
