"""What `Linear(..., activation="relu")` builds: an `Activated` with a plain `Linear` inside."""

from typing import Any

import torch
from torch import Tensor

from tilewise.autograd.arithmetic import add
from tilewise.kernels.activation import Activation, ActivationLike
from tilewise.kernels.runtime.checkpoints import as_in_forward
from tilewise.nn.activation import Activate, ActivationLayer
from tilewise.nn.fusing import FusesActivation
from tilewise.nn.graph.stock import Container, is_watched
from tilewise.nn.module import has_stock_forward
from tilewise.nn.plain import Plain
from tilewise.nn.stateless import Identity

# A layer's settings that neither its class nor its `__constants__` names.
_SETTINGS = ("transposed", "process_group", "_conv_forward", "_reversed_padding_repeated_twice")


class Activated(Container):
    """activation(layer(input) + residual), in the layer's own kernel unless a hook or a wrapper is in the way.

    The layer's weight, bias, settings and methods can be read here too. Its buffers cannot, and its tensors cannot
    be replaced here, since that is how tools fold a norm into a convolution, which is wrong across an activation.
    """

    layer: torch.nn.Module
    activate: torch.nn.Module
    _added: frozenset[str] = frozenset()  # the user's own attributes on a layer that version 0.1.0 pickled

    def __init__(self, layer: torch.nn.Module, activation: ActivationLike) -> None:
        super().__init__()
        self.add_module("layer", layer)
        self.activation = activation  # type: ignore[misc, assignment]

    @property
    def activation(self) -> Activation | None:
        return getattr(self.activate, "activation", None)

    def forward(self, input: Tensor, *args: object, residual: Tensor | None = None, **kwargs: object) -> Tensor:
        layer: Any = self._modules["layer"]
        activate: Any = self._modules["activate"]
        if as_in_forward(self, _can_fuse(layer, activate)):
            return layer.fused(input, activate.activation, residual, *args, **kwargs)
        output = self.layer(input, *args, **kwargs)
        return self.activate(output if residual is None else add(output, residual))

    def __getattr__(self, name: str) -> Any:
        if name in ("weight", "bias") or self._is_setting(name):
            return getattr(self._inside(), name)
        try:
            return super().__getattr__(name)
        except AttributeError as error:
            raise AttributeError(f"{error}. It ends in an activation: try the plain .layer inside") from None

    def __setattr__(self, name: str, value: Any) -> None:
        layer = self._inside()
        if name == "activation":
            self.activate = Identity() if value is None else Activate(value, dim=getattr(layer, "channel_dim", 1))
        elif self._is_setting(name):
            setattr(layer, name, value)
        elif self._is_tensor(name):
            if value is not getattr(layer, name):  # `weight *= 2` assigns the same tensor
                raise _misplaced(name)
        else:
            super().__setattr__(name, value)
            if name == "training" and layer is not None:
                layer.training = value

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        if self._is_tensor(name):
            raise _misplaced(name)
        super().register_buffer(name, tensor, persistent)

    def _inside(self) -> torch.nn.Module | None:
        return vars(self).get("_modules", {}).get("layer")

    def _is_tensor(self, name: str) -> bool:
        layer = self._inside()
        return layer is not None and name in ("weight", "bias", *layer._parameters, *layer._buffers)

    def _is_setting(self, name: str) -> bool:
        """Whether the attribute belongs to the inner layer. Not all do: a tool may set one name on every module."""
        kind = type(self._inside())
        if name in self._added or name in _SETTINGS or name in getattr(kind, "__constants__", ()):
            return hasattr(self._inside(), name)
        is_public = not name.startswith("_") and not self._is_tensor(name)
        return is_public and hasattr(kind, name) and not hasattr(type(self), name)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, metadata: dict, *rest: object) -> None:
        """It also takes a plain layer's keys, which is what version 0.1.0 wrote."""
        own = {*self._modules, *self._parameters, *self._buffers}
        for key in list(state):
            name = key.removeprefix(prefix)
            if key.startswith(prefix) and name.partition(".")[0] not in own and f"{prefix}layer.{name}" not in state:
                state[f"{prefix}layer.{name}"] = state.pop(key)
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def _can_fuse(layer: torch.nn.Module, activate: torch.nn.Module) -> bool:
    if not (isinstance(layer, FusesActivation) and isinstance(activate, ActivationLayer)):
        return False
    if not (_can_bypass(layer) and _can_bypass(activate)) or layer.activation is not None:
        return False
    return activate.dim == layer.channel_dim or not activate.activation.learns


def _can_bypass(layer: torch.nn.Module) -> bool:
    """Whether its work may be done without calling it. A parametrisation is a child, and prevents that."""
    return has_stock_forward(layer) and not is_watched(layer) and not layer._modules


def _misplaced(name: str) -> AttributeError:
    return AttributeError(f"this layer ends in an activation, so assign the {name} of the plain .layer inside")


class PlainLayer(Plain, FusesActivation):
    """The base of the linear layers, convolutions and norms."""

    def _with_activation(self, activation: ActivationLike) -> Activated:
        return Activated(self, activation)
