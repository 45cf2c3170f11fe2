"""Level 1: Triton kernels and their launchers, without autograd.

Every launcher takes `out=`, which it returns, and `workspace=` if it needs scratch memory. Given both, and a
`Workspace` that has seen the shapes, it allocates nothing. Launchers ignore autocast.
"""

from tilewise.kernels.activation.op import GatedGradients, activate, activate_backward, gated, gated_backward
from tilewise.kernels.arithmetic.op import ArithmeticGradients, add, add_backward, multiply, multiply_backward
from tilewise.kernels.batch_norm.op import batch_norm, batch_norm_backward
from tilewise.kernels.blocks.epilogue import Epilogue, finish
from tilewise.kernels.conv.op import conv, conv_backward, conv_transpose, conv_transpose_backward
from tilewise.kernels.cross_entropy.op import CrossEntropyGradients, cross_entropy, cross_entropy_backward
from tilewise.kernels.dropout.op import dropout, dropout_backward
from tilewise.kernels.fold.op import fold, unfold
from tilewise.kernels.fused.op import AffineGradients
from tilewise.kernels.group_norm.op import group_norm, group_norm_backward
from tilewise.kernels.layer_norm.op import layer_norm, layer_norm_backward, rms_norm, rms_norm_backward
from tilewise.kernels.linear.op import linear, linear_backward
from tilewise.kernels.norm.op import NormGradients
from tilewise.kernels.pool.op import (
    adaptive_avg_pool2d,
    adaptive_avg_pool2d_backward,
    avg_pool2d,
    avg_pool2d_backward,
    max_pool2d,
    max_pool2d_backward,
)
from tilewise.kernels.runtime import Workspace
from tilewise.kernels.softmax.op import log_softmax, log_softmax_backward, softmax, softmax_backward
from tilewise.kernels.sum_to.op import sum_to

__all__ = [
    "AffineGradients",
    "ArithmeticGradients",
    "CrossEntropyGradients",
    "Epilogue",
    "GatedGradients",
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
    "finish",
    "fold",
    "gated",
    "gated_backward",
    "group_norm",
    "group_norm_backward",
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
