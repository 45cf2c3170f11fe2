"""Differentiable activations: alone, in place and gated."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from tilewise.autograd import autocast
from tilewise.autograd.arithmetic import multiply
from tilewise.autograd.op import Op
from tilewise.kernels.activation import ActivationLike, definition, required, split_activation
from tilewise.kernels.activation import op as level_1
from tilewise.kernels.protocol import checks


class Activation(definition.Activation):
    __doc__ = definition.Activation.__doc__

    def __call__(self, x: Tensor, inplace: bool = False) -> Tensor:
        return activate(x, self, inplace)


def registered() -> dict[str, Activation]:
    """Every activation by name, the built-in ones first."""
    return {name: Activation.named(name, {}) for name in definition.registered()}


builtin = SimpleNamespace(**registered())
_restore = partial(definition.restore, cls=Activation)  # pickles of version 0.1.0 name it, and hold callable ones


class Activate(Op, level_1.Activate):
    def autocast(self, dtype: torch.dtype, input: Tensor, *others: Any) -> Tensor:
        if not self.inplace:
            input = input.to(autocast.activation_dtype(self.activation, input.dtype, input))
        return self.apply(input, *others)


class Gated(Op, level_1.Gated):
    def autocast(self, dtype: torch.dtype, gate: Tensor, up: Tensor) -> Tensor:
        return self.apply(gate.to(autocast.activation_dtype(self.activation, gate.dtype, gate)), up)

    def shortcut(self, gate: Tensor, up: Tensor) -> Tensor | None:
        """The kernel computes in the gate's precision, so float64 beside another dtype is promoted first."""
        if gate.dtype == up.dtype or torch.float64 not in (gate.dtype, up.dtype):
            return None
        dtype = torch.float64
        if (gate.dim() == 0) != (up.dim() == 0):  # as in PyTorch, a scalar does not widen a tensor
            dtype = gate.dtype if gate.dim() else up.dtype
        return self.apply(gate.to(dtype), up.to(dtype))


class Glu(Op, level_1.Glu):
    def autocast(self, dtype: torch.dtype, input: Tensor) -> Tensor:
        return self.apply(input.to(autocast.activation_dtype(self.activation, input.dtype, input)))


def activate(input: Tensor, activation: ActivationLike, inplace: bool = False, *, dim: int = 1) -> Tensor:
    """activation(input), by name or as an `Activation`. None returns `input` itself.

    A parameter that has one element a channel runs along `dim`.
    """
    setting, parameters = split_activation(activation, dim, input)
    if setting is None:
        return input
    copy = None
    if inplace and setting.saves == "input" and torch.is_grad_enabled():
        checks.check_tensors(setting.name, input=input)
        copy = input.clone() if any(x.requires_grad for x in (input, *parameters)) else None
    return Activate.of(setting, bool(inplace))(input, copy, *parameters)


def gated(gate: Tensor, up: Tensor, activation: definition.Activation | str = "silu") -> Tensor:
    """activation(gate) * up, in one pass each way. Only the two inputs are saved."""
    activation = required(activation)
    return multiply(activate(gate, activation), up) if activation.learns else Gated.of(activation)(gate, up)


def glu(input: Tensor, dim: int = -1, *, activation: definition.Activation | str = "sigmoid") -> Tensor:
    """The first half of `dim` times the activation of the second half."""
    activation = required(activation)
    if activation.learns:
        return gated(*level_1.halves(input, dim), activation)
    return Glu.of(activation, checks.integer("glu", "dim", dim))(input)
