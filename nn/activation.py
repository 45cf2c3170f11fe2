"""Activation layers. Each subclasses its torch.nn namesake, whose constructor and attributes it keeps."""

from functools import lru_cache
from typing import ClassVar

import torch
from torch import Tensor

from tilewise.kernels.activation import Activation, ActivationLike, builtin, required
from tilewise.nn import functional as F
from tilewise.nn.functional.activation import gelu_form
from tilewise.nn.module import Module
from tilewise.nn.plain import Plain


class ActivationLayer(Module):
    """A layer that applies `base`, whose parameters, such as `negative_slope`, are the layer's attributes."""

    base: ClassVar[Activation]
    inplace = False
    dim = 1  # of the channels

    @property
    def activation(self) -> Activation:
        """What this layer computes, as other layers take it for fusing."""
        names = self.base.definition.defaults
        if not names:
            return self.base
        values = [getattr(self, name) for name in names]
        if torch.compiler.is_compiling() or not {int, float}.issuperset(map(type, values)):
            return _with_values(self.base, *values)
        return _with_numbers(self.base, *values)

    def forward(self, input: Tensor) -> Tensor:
        return F.activate(input, self.activation, self.inplace, dim=self.dim)


def _with_values(base: Activation, *values: float) -> Activation:
    return base.with_(**dict(zip(base.definition.defaults, values, strict=True)))


_with_numbers = lru_cache(_with_values)  # the cache would keep a tensor alive


class HoldsActivation(Module):
    """A layer that is given its activation. Tensors among its parameters become the layer's own, by their names."""

    def _hold(self, activation: ActivationLike) -> None:
        given = required(activation)
        self._activation, _ = given.split(0)
        for name, value in given.parameters.items():
            if isinstance(value, torch.nn.Parameter):
                self.register_parameter(name, value)
            elif isinstance(value, Tensor):
                self.register_buffer(name, value)

    @property
    def activation(self) -> Activation:
        """With the layer's present tensors, since `to()` or a checkpoint may have replaced those that it was given."""
        held = self._activation
        if not held.learns:
            return held
        values = {name: getattr(self, name) if value is None else value for name, value in held.parameters.items()}
        return Activation.named(held.name, values)


class Activate(HoldsActivation, ActivationLayer):
    """Any activation as a layer, such as one's own: `nn.Activate("squareplus")`.

    A parameter that has one element a channel runs along `dim`. A layer that was built with `activation=` keeps it in
    one of these.
    """

    def __init__(self, activation: Activation | str, inplace: bool = False, *, dim: int = 1) -> None:
        super().__init__()
        self._hold(activation)
        self.inplace, self.dim = inplace, dim

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__({"inplace": False, "dim": 1} | state)  # an older pickle may lack them

    def extra_repr(self) -> str:
        return repr(self.activation) + (", inplace=True" if self.inplace else "")


class SquaredReLU(Activate):
    """relu(x) ** 2."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__(builtin.squared_relu, inplace)


class GELU(ActivationLayer, torch.nn.GELU):
    @property
    def activation(self) -> Activation:
        return gelu_form(self.approximate)


class GatedUnit(HoldsActivation):
    """The first half of `dim` times any activation of the second half."""

    def __init__(self, dim: int = -1, *, activation: ActivationLike) -> None:
        super().__init__()
        self.dim = dim
        self._hold(activation)

    def forward(self, input: Tensor) -> Tensor:
        return F.glu(input, self.dim, activation=self.activation)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, activation={self.activation!r}"


class GLU(Plain, torch.nn.GLU):
    """`torch.nn.GLU`. With an `activation=` other than the sigmoid, it is a `GatedUnit`."""

    activation: Activation = builtin.sigmoid
    _keywords: ClassVar[dict[str, object]] = {"activation": "sigmoid"}

    def _with_activation(self, activation: ActivationLike) -> Module:
        return GatedUnit(self.dim, activation=activation)

    def forward(self, input: Tensor) -> Tensor:
        return F.glu(input, self.dim, activation=self.activation)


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


class PReLU(ActivationLayer, torch.nn.PReLU):
    @property
    def activation(self) -> Activation:
        return Activation.named("leaky_relu", {"negative_slope": self.weight})

    def forward(self, input: Tensor) -> Tensor:
        return F.prelu(input, self.weight)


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
