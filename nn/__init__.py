"""Level 3: layers that subclass their torch.nn namesakes, with the same arguments and state_dict.

Any other name of torch.nn, such as `Parameter`, `Embedding` or `init`, is PyTorch's own here.
An import of the form `name as name` exports the name, for type checkers too.
"""

from typing import TYPE_CHECKING

import torch

from tilewise.nn import functional as functional
from tilewise.nn.activated import Activated as Activated
from tilewise.nn.activation import CELU as CELU
from tilewise.nn.activation import ELU as ELU
from tilewise.nn.activation import GELU as GELU
from tilewise.nn.activation import GLU as GLU
from tilewise.nn.activation import SELU as SELU
from tilewise.nn.activation import Activate as Activate
from tilewise.nn.activation import GatedUnit as GatedUnit
from tilewise.nn.activation import Hardshrink as Hardshrink
from tilewise.nn.activation import Hardsigmoid as Hardsigmoid
from tilewise.nn.activation import Hardswish as Hardswish
from tilewise.nn.activation import Hardtanh as Hardtanh
from tilewise.nn.activation import LeakyReLU as LeakyReLU
from tilewise.nn.activation import LogSigmoid as LogSigmoid
from tilewise.nn.activation import Mish as Mish
from tilewise.nn.activation import PReLU as PReLU
from tilewise.nn.activation import ReLU as ReLU
from tilewise.nn.activation import ReLU6 as ReLU6
from tilewise.nn.activation import Sigmoid as Sigmoid
from tilewise.nn.activation import SiLU as SiLU
from tilewise.nn.activation import Softplus as Softplus
from tilewise.nn.activation import Softshrink as Softshrink
from tilewise.nn.activation import Softsign as Softsign
from tilewise.nn.activation import SquaredReLU as SquaredReLU
from tilewise.nn.activation import Tanh as Tanh
from tilewise.nn.activation import Tanhshrink as Tanhshrink
from tilewise.nn.assigned_order import sequential as sequential
from tilewise.nn.containers import ModuleDict as ModuleDict
from tilewise.nn.containers import ModuleList as ModuleList
from tilewise.nn.containers import Residual as Residual
from tilewise.nn.containers import Sequential as Sequential
from tilewise.nn.conv import Conv1d as Conv1d
from tilewise.nn.conv import Conv2d as Conv2d
from tilewise.nn.conv import Conv3d as Conv3d
from tilewise.nn.conv import ConvTranspose1d as ConvTranspose1d
from tilewise.nn.conv import ConvTranspose2d as ConvTranspose2d
from tilewise.nn.conv import ConvTranspose3d as ConvTranspose3d
from tilewise.nn.conv import Fold as Fold
from tilewise.nn.conv import LazyConv1d as LazyConv1d
from tilewise.nn.conv import LazyConv2d as LazyConv2d
from tilewise.nn.conv import LazyConv3d as LazyConv3d
from tilewise.nn.conv import LazyConvTranspose1d as LazyConvTranspose1d
from tilewise.nn.conv import LazyConvTranspose2d as LazyConvTranspose2d
from tilewise.nn.conv import LazyConvTranspose3d as LazyConvTranspose3d
from tilewise.nn.conv import Unfold as Unfold
from tilewise.nn.linear import LazyLinear as LazyLinear
from tilewise.nn.linear import Linear as Linear
from tilewise.nn.module import Module as Module
from tilewise.nn.normalization import BatchNorm1d as BatchNorm1d
from tilewise.nn.normalization import BatchNorm2d as BatchNorm2d
from tilewise.nn.normalization import BatchNorm3d as BatchNorm3d
from tilewise.nn.normalization import GroupNorm as GroupNorm
from tilewise.nn.normalization import LayerNorm as LayerNorm
from tilewise.nn.normalization import RMSNorm as RMSNorm
from tilewise.nn.stateless import AdaptiveAvgPool2d as AdaptiveAvgPool2d
from tilewise.nn.stateless import AvgPool2d as AvgPool2d
from tilewise.nn.stateless import CrossEntropyLoss as CrossEntropyLoss
from tilewise.nn.stateless import Dropout as Dropout
from tilewise.nn.stateless import Flatten as Flatten
from tilewise.nn.stateless import Identity as Identity
from tilewise.nn.stateless import LogSoftmax as LogSoftmax
from tilewise.nn.stateless import MaxPool2d as MaxPool2d
from tilewise.nn.stateless import Softmax as Softmax
from tilewise.nn.stateless import Unflatten as Unflatten

if TYPE_CHECKING:
    from torch.nn import *  # type: ignore[assignment, no-redef]  # noqa: F403 - the first meaning of a name wins
    from torch.nn import attention, init, modules, parallel, parameter, utils  # noqa: F401
else:
    __all__ = [name for name, value in globals().items() if callable(value)]
    __all__ = sorted({*__all__, "functional", *torch.nn.modules.__all__, "Parameter", "init", "utils"})

    def __getattr__(name: str) -> object:
        if name.startswith("_") or not hasattr(torch.nn, name):
            raise AttributeError(f"neither tilewise.nn nor torch.nn has {name!r}")
        return getattr(torch.nn, name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *(name for name in dir(torch.nn) if not name.startswith("_"))})
