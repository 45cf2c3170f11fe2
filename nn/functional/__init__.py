"""Level 2: differentiable functions with the names and signatures of `torch.nn.functional`.

The keyword-only extras always mean activation(op(x) + residual). Any name that is not here is PyTorch's own.
An import of the form `name as name` exports the name, for type checkers too.
"""

import inspect
from typing import TYPE_CHECKING, Any

from torch.nn import functional as _pytorch

from tilewise.autograd.activation import activate as activate
from tilewise.autograd.activation import gated as gated
from tilewise.autograd.activation import glu as glu
from tilewise.nn.functional.activation import celu as celu
from tilewise.nn.functional.activation import celu_ as celu_
from tilewise.nn.functional.activation import elu as elu
from tilewise.nn.functional.activation import elu_ as elu_
from tilewise.nn.functional.activation import gelu as gelu
from tilewise.nn.functional.activation import hardshrink as hardshrink
from tilewise.nn.functional.activation import hardsigmoid as hardsigmoid
from tilewise.nn.functional.activation import hardswish as hardswish
from tilewise.nn.functional.activation import hardtanh as hardtanh
from tilewise.nn.functional.activation import hardtanh_ as hardtanh_
from tilewise.nn.functional.activation import leaky_relu as leaky_relu
from tilewise.nn.functional.activation import leaky_relu_ as leaky_relu_
from tilewise.nn.functional.activation import logsigmoid as logsigmoid
from tilewise.nn.functional.activation import mish as mish
from tilewise.nn.functional.activation import prelu as prelu
from tilewise.nn.functional.activation import relu as relu
from tilewise.nn.functional.activation import relu6 as relu6
from tilewise.nn.functional.activation import relu_ as relu_
from tilewise.nn.functional.activation import selu as selu
from tilewise.nn.functional.activation import selu_ as selu_
from tilewise.nn.functional.activation import sigmoid as sigmoid
from tilewise.nn.functional.activation import silu as silu
from tilewise.nn.functional.activation import softplus as softplus
from tilewise.nn.functional.activation import softshrink as softshrink
from tilewise.nn.functional.activation import softsign as softsign
from tilewise.nn.functional.activation import squared_relu as squared_relu
from tilewise.nn.functional.activation import tanh as tanh
from tilewise.nn.functional.activation import tanhshrink as tanhshrink
from tilewise.nn.functional.conv import conv1d as conv1d
from tilewise.nn.functional.conv import conv2d as conv2d
from tilewise.nn.functional.conv import conv3d as conv3d
from tilewise.nn.functional.conv import conv_transpose1d as conv_transpose1d
from tilewise.nn.functional.conv import conv_transpose2d as conv_transpose2d
from tilewise.nn.functional.conv import conv_transpose3d as conv_transpose3d
from tilewise.nn.functional.linear import linear as linear
from tilewise.nn.functional.linear import mlp as mlp
from tilewise.nn.functional.loss import linear_cross_entropy as linear_cross_entropy
from tilewise.nn.functional.norm import batch_norm as batch_norm
from tilewise.nn.functional.norm import group_norm as group_norm
from tilewise.nn.functional.norm import layer_norm as layer_norm
from tilewise.nn.functional.norm import rms_norm as rms_norm
from tilewise.nn.functional.probability import cross_entropy as cross_entropy
from tilewise.nn.functional.probability import dropout as dropout
from tilewise.nn.functional.probability import log_softmax as log_softmax
from tilewise.nn.functional.probability import softmax as softmax
from tilewise.nn.functional.windows import adaptive_avg_pool2d as adaptive_avg_pool2d
from tilewise.nn.functional.windows import avg_pool2d as avg_pool2d
from tilewise.nn.functional.windows import fold as fold
from tilewise.nn.functional.windows import max_pool2d as max_pool2d
from tilewise.nn.functional.windows import unfold as unfold

if not TYPE_CHECKING:
    __all__ = [name for name, value in globals().items() if inspect.isfunction(value)]

    def __dir__() -> list[str]:
        return sorted({*__all__, *(name for name in dir(_pytorch) if not name.startswith("_"))})


def __getattr__(name: str) -> Any:
    if name.startswith("_") or not hasattr(_pytorch, name):
        raise AttributeError(f"neither {__name__} nor torch.nn.functional has {name!r}")
    return getattr(_pytorch, name)
