"""Level 1: Triton kernels and their launchers, without autograd.

Every launcher takes `out=`, which it returns, and `workspace=` if it needs scratch memory. Given both, and a
`Workspace` that has seen the shapes, it allocates nothing. Launchers ignore autocast.
"""

from tilewise.kernels.convolution.folding import fold, unfold
from tilewise.kernels.convolution.functions import conv, conv_backward, conv_transpose, conv_transpose_backward
from tilewise.kernels.matmul.linear import Gradients, linear, linear_backward
from tilewise.kernels.normalization.definition import NormGradients
from tilewise.kernels.normalization.operators import (
    batch_norm,
    batch_norm_backward,
    layer_norm,
    layer_norm_backward,
    rms_norm,
    rms_norm_backward,
)
from tilewise.kernels.pointwise.activation import (
    GatedGradients,
    activate,
    activate_backward,
    gated,
    gated_backward,
)
from tilewise.kernels.pointwise.arithmetic import ArithmeticGradients, add, add_backward, multiply, multiply_backward
from tilewise.kernels.pointwise.dropout import dropout, dropout_backward
from tilewise.kernels.pointwise.sum_to import sum_to
from tilewise.kernels.pooling.launcher import (
    adaptive_avg_pool2d,
    adaptive_avg_pool2d_backward,
    avg_pool2d,
    avg_pool2d_backward,
    max_pool2d,
    max_pool2d_backward,
)
from tilewise.kernels.probability.cross_entropy import CrossEntropyGradients, cross_entropy, cross_entropy_backward
from tilewise.kernels.probability.softmax import log_softmax, log_softmax_backward, softmax, softmax_backward
from tilewise.kernels.runtime import Workspace

__all__ = [
    "ArithmeticGradients",
    "CrossEntropyGradients",
    "GatedGradients",
    "Gradients",
    "NormGradients",
    "Workspace",
    "activate",
    "activate_backward",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool2d_backward",
    "add",
    "add_backward",
    "avg_pool2d",
    "avg_pool2d_backward",
    "batch_norm",
    "batch_norm_backward",
    "conv",
    "conv_backward",
    "conv_transpose",
    "conv_transpose_backward",
    "cross_entropy",
    "cross_entropy_backward",
    "dropout",
    "dropout_backward",
    "fold",
    "gated",
    "gated_backward",
    "layer_norm",
    "layer_norm_backward",
    "linear",
    "linear_backward",
    "log_softmax",
    "log_softmax_backward",
    "max_pool2d",
    "max_pool2d_backward",
    "multiply",
    "multiply_backward",
    "rms_norm",
    "rms_norm_backward",
    "softmax",
    "softmax_backward",
    "sum_to",
    "unfold",
]
