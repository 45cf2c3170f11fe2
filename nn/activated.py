"""What `Linear(..., activation="relu")` builds: an `Activated` with a plain `Linear` inside."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from tilewise.autograd.arithmetic import add
from tilewise.kernels.activation import Activation, ActivationLike
from tilewise.kernels.runtime.hooks import has_global_hooks
from tilewise.nn.activation import Activate, ActivationLayer
from tilewise.nn.fusion import Chain, FusesActivation, can_bypass
from tilewise.nn.plain import Plain
from tilewise.nn.shapes import Identity


class Activated(Chain):
    """activation(layer(input) + residual), in the layer's own kernel unless a hook or a wrapper is in the way.

    The layer's weight, bias and settings can be read here too. Its buffers cannot, and its tensors cannot be
    replaced here, since that is how tools fold a norm into a convolution, which is wrong across an activation.
    """

    layer: torch.nn.Module
    activate: torch.nn.Module

    def __init__(self, layer: torch.nn.Module, activation: ActivationLike) -> None:
        super().__init__()
        self.add_module("layer", layer)
        self.activation = activation  # type: ignore[misc, assignment]

    @property
    def activation(self) -> Activation | None:
        return getattr(self.activate, "activation", None)

    def data_flow(self) -> Iterable[object]:
        return self._modules["layer"], self._modules["activate"]

    def forward(self, input: Tensor, *args: object, residual: Tensor | None = None, **kwargs: object) -> Tensor:
        layer, activate = self.data_flow()
        if (
            isinstance(layer, FusesActivation)
            and isinstance(activate, ActivationLayer)
            and layer.activation is None
            and can_bypass(layer)
            and can_bypass(activate)
            and not has_global_hooks()
            and (activate.dim == layer.channel_dim or not activate.activation.learns)
        ):
            return layer.fused(input, activate.activation, residual, *args, **kwargs)
        output = self.layer(input, *args, **kwargs)
        return self.activate(output if residual is None else add(output, residual))

    def __getattr__(self, name: str) -> Any:
        layer = vars(self).get("_modules", {}).get("layer")
        if name in ("weight", "bias") or _is_setting(layer, name):
            return getattr(layer, name)
        try:
            return super().__getattr__(name)
        except AttributeError as error:
            raise AttributeError(f"{error}. It ends in an activation: try the plain .layer inside") from None

    def __setattr__(self, name: str, value: Any) -> None:
        layer = vars(self).get("_modules", {}).get("layer")
        if name == "activation":
            self.activate = Identity() if value is None else Activate(value, dim=getattr(layer, "channel_dim", 1))
        elif _is_setting(layer, name):
            setattr(layer, name, value)
        elif layer is None or not (name in ("weight", "bias") or name in layer._buffers):
            super().__setattr__(name, value)
        elif value is not getattr(layer, name):  # `weight *= 2` assigns the same tensor
            raise AttributeError(f"this layer ends in an activation, so assign the {name} of the plain .layer inside")

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, metadata: dict, *rest: object) -> None:
        """It also takes a plain layer's keys, which is what version 0.1.0 wrote."""
        own = {*self._modules, *self._parameters, *self._buffers}
        for key in list(state):
            name = key.removeprefix(prefix)
            if key.startswith(prefix) and name.partition(".")[0] not in own and f"{prefix}layer.{name}" not in state:
                state[f"{prefix}layer.{name}"] = state.pop(key)
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def _is_setting(layer: torch.nn.Module | None, name: str) -> bool:
    return name in getattr(type(layer), "__constants__", ()) or (name == "algorithm" and hasattr(layer, name))


class PlainLayer(Plain, FusesActivation):
    """The base of the linear layers, convolutions and norms."""

    def _with_activation(self, activation: ActivationLike) -> Activated:
        return Activated(self, activation)
