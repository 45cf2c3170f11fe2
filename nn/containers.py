"""Containers: ModuleList and ModuleDict store layers, and the others run them in order."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Self

import torch

from tilewise.kernels.activation import Activation, as_activation
from tilewise.kernels.activation.definition import registered
from tilewise.nn import functional as F
from tilewise.nn.activated import Activated
from tilewise.nn.activation import Activate, ActivationLayer
from tilewise.nn.fusing import FusesActivation
from tilewise.nn.graph.stock import Container, is_watched
from tilewise.nn.module import Module, has_stock_forward

Layer = Callable[..., object]  # a module or a plain function

# These neither write to their input nor return it.
_OUT_OF_PLACE = (
    *(torch.nn.Linear, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d),
    *(torch.nn.BatchNorm1d, torch.nn.BatchNorm2d, torch.nn.BatchNorm3d),
    *(torch.nn.GroupNorm, torch.nn.LayerNorm, torch.nn.RMSNorm),
)


class ModuleList(Module, torch.nn.ModuleList):
    """Stores layers by position."""


class ModuleDict(Module, torch.nn.ModuleDict):
    """Stores layers by name."""


class Function(Module):
    """A plain function as a layer."""

    def __init__(self, function: Layer) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: object, **kwargs: object) -> object:
        return self.function(*args, **kwargs)

    def extra_repr(self) -> str:
        return getattr(self.function, "__name__", None) or repr(self.function)


def as_layer(item: object) -> torch.nn.Module:
    """A module as it is, and a function wrapped in one."""
    if isinstance(item, torch.nn.Module):
        return item
    if (activation := activation_behind(item)) is not None:
        return Activate(activation)  # so that F.gelu fuses as GELU() does
    if isinstance(item, type):
        raise TypeError(f"expected a layer, but got the class {item.__name__}; write {item.__name__}(...)")
    if not callable(item):
        hint = "; unpack it with *" if isinstance(item, list | tuple) else ""
        hint = "; use an OrderedDict" if type(item) is dict else hint
        raise TypeError(f"expected a layer or a function, but got {type(item).__name__}{hint}")
    return Function(item)


def activation_behind(item: object) -> Activation | None:
    """The item if it is an `Activation`, or the one that it applies if it is a function such as `F.gelu`."""
    if isinstance(item, Activation):
        return item
    name = getattr(item, "__name__", "")
    return as_activation(name) if name in registered() and item is getattr(F, name, None) else None


class Sequential(Container, torch.nn.Sequential):
    """Runs layers and plain functions in order, given as arguments or in an OrderedDict, and fuses neighbours."""

    def add_module(self, name: str, module: Layer | None) -> None:
        super().add_module(name, None if module is None else as_layer(module))

    def insert(self, index: int, module: Layer) -> Self:
        return super().insert(index, as_layer(module))

    def extend(self, sequential: "Iterable[Layer] | Residual") -> Self:
        """Append each of the layers, or a `Residual` as a whole."""
        return super().extend([sequential] if isinstance(sequential, Residual) else map(as_layer, list(sequential)))

    def __setitem__(self, index: int, module: Layer) -> None:
        super().__setitem__(index, as_layer(module))

    def __add__(self, other: "torch.nn.Sequential | Residual") -> "Sequential":
        return Sequential(*self).__iadd__(other)

    def __radd__(self, other: "torch.nn.Sequential | Residual") -> "Sequential":
        return Sequential() + other + self

    def __iadd__(self, other: "torch.nn.Sequential | Residual") -> Self:
        return self.extend(other) if isinstance(other, Residual) else super().__iadd__(other)

    def __mul__(self, times: int) -> "Sequential":
        return Sequential(*super().__mul__(times))


class Residual(Container):
    """Runs layers as a `Sequential` does, and adds the input to the output.

    It has no length and cannot be iterated over, since whatever took it apart would lose the sum. An index gives
    one of its layers, and a slice a `Sequential`.
    """

    __iter__ = None
    _adds_input = True

    def __init__(self, *layers: Layer | OrderedDict[str, Layer]) -> None:
        super().__init__()
        self._modules.update(Sequential(*layers)._modules)  # type: ignore[arg-type]

    def _in_order(self) -> Sequence[object]:
        layers = tuple(self._modules.values())
        return layers if _starts_out_of_place(layers) else (torch.clone, *layers)  # the sum needs the input intact

    def __getitem__(self, index: int | slice) -> torch.nn.Module:
        return Sequential(OrderedDict(self._modules))[index]  # type: ignore[arg-type]

    def __setitem__(self, index: int, layer: Layer) -> None:
        self.add_module(list(self._modules)[index], as_layer(layer))


def _starts_out_of_place(layers: Iterable[torch.nn.Module | None]) -> bool:
    """Whether the first layer is known to leave its input as it is, and to hand on another tensor."""
    first = next(iter(layers), None)
    if first is None or is_watched(first):
        return False
    if type(first) in (Sequential, torch.nn.Sequential, Activated):
        return _starts_out_of_place(first._modules.values())
    if not has_stock_forward(first):
        return type(first) in _OUT_OF_PLACE
    return isinstance(first, (FusesActivation, Residual)) or (isinstance(first, ActivationLayer) and not first.inplace)
