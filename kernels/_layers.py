"""Public names, gathered by the package."""

from tilewise.kernels.normalization.definition import NormGradients
from tilewise.kernels.normalization.operators import (
    batch_norm,
    batch_norm_backward,
    layer_norm,
    layer_norm_backward,
    rms_norm,
    rms_norm_backward,
)
from tilewise.kernels.pointwise.dropout import dropout, dropout_backward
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

__all__ = [
    "CrossEntropyGradients",
    "NormGradients",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool2d_backward",
    "avg_pool2d",
    "avg_pool2d_backward",
    "batch_norm",
    "batch_norm_backward",
    "cross_entropy",
    "cross_entropy_backward",
    "dropout",
    "dropout_backward",
    "layer_norm",
    "layer_norm_backward",
    "log_softmax",
    "log_softmax_backward",
    "max_pool2d",
    "max_pool2d_backward",
    "rms_norm",
    "rms_norm_backward",
    "softmax",
    "softmax_backward",
]
