"""Activation layers. Each subclasses its torch.nn namesake, whose constructor and attributes it keeps."""

from typing import ClassVar

import torch
from torch import Tensor

from tilewise.autograd.activation import activate, glu
from tilewise.kernels.activation import Activation, builtin
from tilewise.kernels.activation.op import required
from tilewise.nn.functional.activation import gelu_form
from tilewise.nn.module import Module


class ActivationLayer(Module):
    """A layer that applies one `Activation`, with the parameters held in its attributes of the same names."""

    base: ClassVar[Activation]
    inplace = False

    @property
    def activation(self) -> Activation:
        """What this layer computes, as other layers take it for fusing."""
        names = self.base.definition.defaults
        return self.base.with_(**{name: getattr(self, name) for name in names}) if names else self.base

    def forward(self, input: Tensor) -> Tensor:
        return activate(input, self.activation, self.inplace)


class Activate(ActivationLayer):
    """Any activation as a layer, such as one's own: `nn.Activate("squareplus")`."""

    def __init__(self, activation: Activation | str, inplace: bool = False) -> None:
        super().__init__()
        self._activation, self.inplace = required(activation), inplace

    @property
    def activation(self) -> Activation:
        return self._activation

    def extra_repr(self) -> str:
        return repr(self._activation) + (", inplace=True" if self.inplace else "")


class SquaredReLU(Activate):
    """relu(x) ** 2."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__(builtin.squared_relu, inplace)


class GELU(ActivationLayer, torch.nn.GELU):
    @property
    def activation(self) -> Activation:
        return gelu_form(self.approximate)


class GLU(Module, torch.nn.GLU):
    """The first half of `dim` times the activation of the second half."""

    activation: Activation = builtin.sigmoid

    def __init__(self, dim: int = -1, *, activation: Activation | str = "sigmoid") -> None:
        super().__init__(dim)
        self.activation = required(activation)

    def forward(self, input: Tensor) -> Tensor:
        return glu(input, self.dim, activation=self.activation)


class ReLU(ActivationLayer, torch.nn.ReLU):
    base = builtin.relu


class ReLU6(ActivationLayer, torch.nn.ReLU6):
    base = builtin.hardtanh

    @property
    def activation(self) -> Activation:
        """PyTorch's is a Hardtanh, and follows a change of its bounds."""
        return builtin.relu6 if (self.min_val, self.max_val) == (0, 6) else super().activation


class LeakyReLU(ActivationLayer, torch.nn.LeakyReLU):
    base = builtin.leaky_relu


class ELU(ActivationLayer, torch.nn.ELU):
    base = builtin.elu


class CELU(ActivationLayer, torch.nn.CELU):
    base = builtin.celu


class SELU(ActivationLayer, torch.nn.SELU):
    base = builtin.selu


class SiLU(ActivationLayer, torch.nn.SiLU):
    base = builtin.silu


class Mish(ActivationLayer, torch.nn.Mish):
    base = builtin.mish


class Sigmoid(ActivationLayer, torch.nn.Sigmoid):
    base = builtin.sigmoid


class LogSigmoid(ActivationLayer, torch.nn.LogSigmoid):
    base = builtin.logsigmoid


class Tanh(ActivationLayer, torch.nn.Tanh):
    base = builtin.tanh


class Tanhshrink(ActivationLayer, torch.nn.Tanhshrink):
    base = builtin.tanhshrink


class Hardtanh(ActivationLayer, torch.nn.Hardtanh):
    base = builtin.hardtanh


class Hardsigmoid(ActivationLayer, torch.nn.Hardsigmoid):
    base = builtin.hardsigmoid


class Hardswish(ActivationLayer, torch.nn.Hardswish):
    base = builtin.hardswish


class Hardshrink(ActivationLayer, torch.nn.Hardshrink):
    base = builtin.hardshrink


class Softshrink(ActivationLayer, torch.nn.Softshrink):
    base = builtin.softshrink


class Softplus(ActivationLayer, torch.nn.Softplus):
    base = builtin.softplus


class Softsign(ActivationLayer, torch.nn.Softsign):
    base = builtin.softsign
