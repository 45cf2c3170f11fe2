"""Level 2: differentiable functions with the names and signatures of `torch.nn.functional`.

The keyword-only extras always mean activation(op(x) + residual).
"""

from tilewise.autograd.activation import activate, gated, glu
from tilewise.autograd.conv_folding import fold, unfold
from tilewise.autograd.dropout import dropout
from tilewise.autograd.linear import linear
from tilewise.autograd.mlp import mlp
from tilewise.autograd.normalization import batch_norm, layer_norm, rms_norm
from tilewise.autograd.pooling import adaptive_avg_pool2d, avg_pool2d, max_pool2d
from tilewise.autograd.probability import cross_entropy, log_softmax, softmax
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
from tilewise.nn.functional.conv import conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d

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
    "hardshrink",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "hardtanh_",
    "layer_norm",
    "leaky_relu",
    "leaky_relu_",
    "linear",
    "log_softmax",
    "logsigmoid",
    "max_pool2d",
    "mish",
    "mlp",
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
