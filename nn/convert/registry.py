"""Which class each layer becomes, and why some stay as they are.

Classes match exactly, because a subclass may compute something else.
"""

from functools import cache
from typing import Any

import torch
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize

from tilewise import nn
from tilewise.kernels.activation import Activation
from tilewise.kernels.activation.op import required
from tilewise.nn.activation import ActivationLayer
from tilewise.nn.module import Module

Behaviour = type[Module] | Activation

UNKNOWN = "Tilewise has no such layer"

_lookalikes: dict[type | str, Behaviour] = {}


def register_lookalike(original: type | str, behaviour: type[Module] | Activation | str) -> None:
    """Make `convert` run the layers of class `original` as `behaviour` says.

    Args:
        original: the class, or to spare the import its full name, "package.module.Class", where it is defined.
        behaviour: an activation or its name; or a subclass of `tilewise.nn.Module`, whose methods then come
            before the original's. Its `__init__` never runs, so it works from the original's attributes. A
            static method `refusal(layer)` may give a reason to leave a layer alone, or None.
    """
    if not (isinstance(original, str) and "." in original) and not _is_subclass(original, torch.nn.Module):
        raise TypeError(f"original must be a subclass of torch.nn.Module or its full name, but got {original!r}")
    if isinstance(behaviour, str):
        behaviour = required(behaviour)
    if not isinstance(behaviour, Activation) and not _is_subclass(behaviour, Module):
        raise TypeError(f"behaviour must be an activation or a subclass of tilewise.nn.Module, but got {behaviour!r}")
    _lookalikes[original] = behaviour


@cache
def namesakes() -> dict[type, type[Module]]:
    """Our subclass for each class of torch.nn whose `forward` we replace."""
    pairs: Any = [
        (getattr(torch.nn, name, None), ours) for name, ours in vars(nn).items() if _is_subclass(ours, Module)
    ]
    return {theirs: ours for theirs, ours in pairs if theirs in ours.__mro__ and ours._stock_forward}


def replacement(cls: type) -> type[Module] | None:
    behaviour: Any = _lookalikes.get(cls) or _lookalikes.get(f"{cls.__module__}.{cls.__qualname__}")
    return namesakes().get(cls) if behaviour is None else _subclass(cls, behaviour)


def original(cls: type) -> type | None:
    """The class that `cls` is the replacement of."""
    if "_lookalike" in vars(cls):
        return vars(cls)["_lookalike"][0]
    return next((theirs for theirs, ours in namesakes().items() if ours is cls), None)


def refusal(layer: torch.nn.Module) -> str | None:
    """Why `convert` leaves this layer alone, or None if it does not."""
    cls, ours = type(layer), replacement(type(layer))
    if ours is None:
        return _why_unknown(layer)
    if "forward" in vars(layer):
        return "its forward was replaced on the instance"
    if not _has_own_forward(cls):
        return "its class's forward was replaced by another package"
    # A class attribute would hide a child of that name, and our layers would apply an `activation`.
    own = [*layer._modules, *layer._parameters, *layer._buffers, *vars(layer).keys() & {"activation"}]
    if clashes := [name for name in own if hasattr(ours, name) and not hasattr(cls, name)]:
        return f"its attribute {clashes[0]!r} would mean something else to our class"
    return getattr(ours, "refusal", lambda _: None)(layer)


def _has_own_forward(cls: Any) -> bool:
    packages = {base.__module__.partition(".")[0] for base in cls.__mro__}
    return (getattr(cls.forward, "__module__", None) or "").partition(".")[0] in packages


def _why_unknown(layer: torch.nn.Module) -> str:
    if parametrize.is_parametrized(layer):
        return "it is parametrised"
    if isinstance(layer, LazyModuleMixin):
        return "it is lazy; convert again after the first batch"
    if known := next((base for base in type(layer).__mro__ if replacement(base)), None):
        return f"a subclass of {known.__name__}, which may compute something else; see register_lookalike"
    return UNKNOWN


@cache
def _subclass(cls: type, behaviour: Any) -> type[Module]:
    """It keeps the name, by which libraries such as transformers recognise their layers."""
    namespace: dict[str, Any] = {"__module__": __name__, "__reduce_ex__": _reduce, "_lookalike": (cls, behaviour)}
    if isinstance(behaviour, Activation):
        return type(cls.__name__, (ActivationLayer, cls), {**namespace, "activation": behaviour})
    return type(cls.__name__, (behaviour,) if issubclass(behaviour, cls) else (behaviour, cls), namespace)


def _reduce(layer: Any, protocol: int) -> Any:
    """Pickle cannot find a generated class by its name, so a fresh process generates it again."""
    if "_lookalike" not in vars(type(layer)):
        return object.__reduce_ex__(layer, protocol)
    return _empty_lookalike, layer._lookalike, layer.__getstate__()


def _empty_lookalike(cls: type, behaviour: Any) -> Module:
    return object.__new__(_subclass(cls, behaviour))


def _is_subclass(value: Any, base: type) -> bool:
    return isinstance(value, type) and issubclass(value, base)
