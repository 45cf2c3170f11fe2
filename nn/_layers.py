"""Public names, gathered by the package."""

from tilewise.nn.dropout import Dropout
from tilewise.nn.normalization import BatchNorm1d, BatchNorm2d, BatchNorm3d, LayerNorm, RMSNorm
from tilewise.nn.pooling import AdaptiveAvgPool2d, AvgPool2d, MaxPool2d
from tilewise.nn.probability import CrossEntropyLoss, LogSoftmax, Softmax

__all__ = [
    "AdaptiveAvgPool2d",
    "AvgPool2d",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "CrossEntropyLoss",
    "Dropout",
    "LayerNorm",
    "LogSoftmax",
    "MaxPool2d",
    "RMSNorm",
    "Softmax",
]
