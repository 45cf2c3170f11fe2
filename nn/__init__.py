"""Level 3: layers that subclass their torch.nn namesakes, with the same arguments and state_dict.

Any other name of torch.nn, such as `Parameter`, `Embedding` or `init`, is PyTorch's own here.
"""

from typing import TYPE_CHECKING

import torch

from tilewise.nn import functional
from tilewise.nn.activated import Activated
from tilewise.nn.activation import (
    CELU,
    ELU,
    GELU,
    GLU,
    SELU,
    Activate,
    GatedUnit,
    Hardshrink,
    Hardsigmoid,
    Hardswish,
    Hardtanh,
    LeakyReLU,
    LogSigmoid,
    Mish,
    PReLU,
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
from tilewise.nn.assigned_order import sequential
from tilewise.nn.containers import ModuleDict, ModuleList, Residual, Sequential
from tilewise.nn.conv import (
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
    Fold,
    LazyConv1d,
    LazyConv2d,
    LazyConv3d,
    LazyConvTranspose1d,
    LazyConvTranspose2d,
    LazyConvTranspose3d,
    Unfold,
)
from tilewise.nn.dropout import Dropout
from tilewise.nn.linear import LazyLinear, Linear
from tilewise.nn.module import Module
from tilewise.nn.normalization import BatchNorm1d, BatchNorm2d, BatchNorm3d, GroupNorm, LayerNorm, RMSNorm
from tilewise.nn.pooling import AdaptiveAvgPool2d, AvgPool2d, MaxPool2d
from tilewise.nn.probability import CrossEntropyLoss, LogSoftmax, Softmax
from tilewise.nn.shapes import Flatten, Identity, Unflatten

__all__ = [
    "CELU",
    "ELU",
    "GELU",
    "GLU",
    "SELU",
    "Activate",
    "Activated",
    "AdaptiveAvgPool2d",
    "AvgPool2d",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "CrossEntropyLoss",
    "Dropout",
    "Flatten",
    "Fold",
    "GatedUnit",
    "GroupNorm",
    "Hardshrink",
    "Hardsigmoid",
    "Hardswish",
    "Hardtanh",
    "Identity",
    "LayerNorm",
    "LazyConv1d",
    "LazyConv2d",
    "LazyConv3d",
    "LazyConvTranspose1d",
    "LazyConvTranspose2d",
    "LazyConvTranspose3d",
    "LazyLinear",
    "LeakyReLU",
    "Linear",
    "LogSigmoid",
    "LogSoftmax",
    "MaxPool2d",
    "Mish",
    "Module",
    "ModuleDict",
    "ModuleList",
    "PReLU",
    "RMSNorm",
    "ReLU",
    "ReLU6",
    "Residual",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Softplus",
    "Softshrink",
    "Softsign",
    "SquaredReLU",
    "Tanh",
    "Tanhshrink",
    "Unflatten",
    "Unfold",
    "functional",
    "sequential",
]

if TYPE_CHECKING:
    from torch.nn import *  # type: ignore[assignment, no-redef]  # noqa: F403 - the first meaning of a name wins
    from torch.nn import attention, init, modules, parallel, parameter, utils  # noqa: F401
else:
    __all__ += [name for name in torch.nn.modules.__all__ + ["Parameter", "init", "utils"] if name not in __all__]

    def __getattr__(name: str) -> object:
        if name.startswith("_") or not hasattr(torch.nn, name):
            raise AttributeError(f"neither tilewise.nn nor torch.nn has {name!r}")
        return getattr(torch.nn, name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *(name for name in dir(torch.nn) if not name.startswith("_"))})
