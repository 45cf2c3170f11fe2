"""Public names, gathered by the package."""

from tilewise.autograd.dropout import dropout
from tilewise.autograd.normalization import batch_norm, layer_norm, rms_norm
from tilewise.autograd.pooling import adaptive_avg_pool2d, avg_pool2d, max_pool2d
from tilewise.autograd.probability import cross_entropy, log_softmax, softmax

__all__ = [
    "adaptive_avg_pool2d",
    "avg_pool2d",
    "batch_norm",
    "cross_entropy",
    "dropout",
    "layer_norm",
    "log_softmax",
    "max_pool2d",
    "rms_norm",
    "softmax",
]
