"""Which class each layer becomes, and why some stay as they are.

A layer of torch.nn is known by its exact class, a look-alike by a probe, and a block by a trace.
"""

from abc import ABCMeta
from functools import cache, partial
from types import FunctionType, MethodType
from typing import Generic, TypeGuard, TypeVar

import torch
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize

from tilewise import nn
from tilewise.kernels.activation import Activation, as_activation
from tilewise.nn.activation import ActivationLayer
from tilewise.nn.convert import attention, blocks, probe, rotary
from tilewise.nn.convert.multihead import MultiheadAttention
from tilewise.nn.module import Module, home_of
from tilewise.nn.registration import BOOKKEEPING

T = TypeVar("T")
Class = type[torch.nn.Module]
Behaviour = type[Module] | Activation
Probed = dict[object, str | None]  # the verdicts so far, by `probe.settings`

UNKNOWN = "Tilewise has no such layer"
_MARK = "_tilewise_converted"  # an attribute of Module, which tells a converted layer from one built as ours

# A class that defines one of these has plans of its own for its subclasses or its copies.
_SPECIAL = {"__new__", "__init_subclass__", "__reduce__", "__reduce_ex__", "__deepcopy__", "__getattribute__"}
# Apart from this one, which only wraps each subclass's `forward`, and so ours too.
_CHECKPOINTS = "transformers.modeling_layers.GradientCheckpointingLayer"

_lookalikes: dict[type | str, Behaviour] = {}
_subclasses: dict[tuple[Class, Behaviour], type[Module]] = {}


def register_lookalike(original: type | str, behaviour: type[Module] | Activation | str) -> None:
    """Make `convert` run the layers of class `original` as `behaviour` says, where a probe finds that the same.

    Args:
        original: the class, or to spare the import its full name, "package.module.Class", where it is defined.
        behaviour: an activation or its name; or a subclass of `tilewise.nn.Module`, whose methods then come
            before the original's. Its `__init__` never runs, so it works from the original's attributes. A
            static method `refusal(layer)` may give a reason to leave a layer alone, or None, and
            `example_inputs(layer)` the probe's inputs, if their shapes cannot be guessed.
    """
    if not (isinstance(original, str) and "." in original) and not _is_subclass(original, torch.nn.Module):
        raise TypeError(f"original must be a subclass of torch.nn.Module or its full name, but got {original!r}")
    if isinstance(behaviour, str):
        behaviour = as_activation(behaviour) or behaviour
    if not isinstance(behaviour, Activation) and not _is_subclass(behaviour, Module):
        raise TypeError(f"behaviour must be an activation or a subclass of tilewise.nn.Module, but got {behaviour!r}")
    _lookalikes[original] = behaviour


@cache
def namesakes() -> dict[Class, type[Module]]:
    """Our subclass for each class of torch.nn whose `forward` we replace."""
    layers = {name: ours for name, ours in vars(nn).items() if _is_subclass(ours, Module) and ours._stock_forward}
    pairs = [(getattr(torch.nn, name), ours) for name, ours in layers.items() if hasattr(torch.nn, name)]
    return {theirs: ours for theirs, ours in pairs if issubclass(ours, theirs)}


def original(cls: type) -> Class | None:
    """The class that `cls` is the replacement of."""
    if "_lookalike" in vars(cls):
        return vars(cls)["_lookalike"][0]
    return next((theirs for theirs, ours in namesakes().items() if ours is cls), None)


def verdict(layer: torch.nn.Module, probed: Probed) -> type[Module] | str:
    """The class that `convert` gives this layer, or why it leaves it alone."""
    cls = type(layer)
    if _may_hold_old_forward(layer):
        return "its forward was replaced on the instance"
    if behaviour := _registered(cls):
        ours = _subclass(cls, behaviour)
        if reason := _clash(layer, ours) or getattr(ours, "refusal", lambda _: None)(layer):
            return reason
        if (key := probe.settings(layer)) not in probed:
            probed[key] = probe.refusal(layer, ours)
        return probed[key] or ours
    if cls in namesakes():
        return _patch_in(cls) or _clash(layer, namesakes()[cls]) or namesakes()[cls]
    if cls is torch.nn.MultiheadAttention:
        ours = _subclass(cls, MultiheadAttention)
        return _patch_in(cls) or _clash(layer, ours) or ours
    if reason := _why_no_block(layer):
        return reason
    is_sequential = cls.forward is torch.nn.Sequential.forward and cls.__iter__ is torch.nn.Sequential.__iter__  # type: ignore[attr-defined]
    if is_sequential and not _patch_in(torch.nn.Sequential):
        ours = _subclass(cls, nn.Sequential)
        return _clash(layer, ours) or ours
    if rotary.fits(cls):
        ours = _subclass(cls, rotary.RotaryAttention)
        return _clash(layer, ours) or ours
    flow = blocks.flows_of(cls).find(layer)[0]
    if flow.refusal and not flow.may_pass:
        if not attention.fits(layer):
            return flow.refusal
        return _clash(layer, _subclass(cls, attention.Attention)) or _subclass(cls, attention.Attention)
    return _clash(layer, _subclass(cls, blocks.Block)) or _subclass(cls, blocks.Block)


def convert_layer(layer: torch.nn.Module, ours: type[Module]) -> None:
    vars(layer)[_MARK] = not isinstance(layer, Module)  # one that registered its lists goes on doing so
    _change_class(layer, ours)


def revert_layer(layer: torch.nn.Module) -> bool:
    """False if the layer has to stay converted, because a wrapper may go on calling our class's `forward`."""
    if _MARK in vars(layer) and (theirs := original(type(layer))):
        if _may_hold_old_forward(layer):
            return False
        _change_class(layer, theirs)
        del vars(layer)[_MARK]
    return True


def _change_class(layer: torch.nn.Module, cls: Class) -> None:
    """The bound forward that a tool keeps on the layer changes too."""
    holders = [name for name, value in vars(layer).items() if _is_own_forward(value, layer)]
    object.__setattr__(layer, "__class__", cls)
    vars(layer).update(dict.fromkeys(holders, MethodType(cls.forward, layer)))
    if "forward" in holders:  # what a tool leaves when it takes its wrapper away
        del vars(layer)["forward"]


def _is_own_forward(value: object, layer: torch.nn.Module) -> bool:
    return isinstance(value, MethodType) and value.__self__ is layer and value.__func__ is type(layer).forward


def _may_hold_old_forward(layer: torch.nn.Module) -> bool:
    """Whether it has a wrapper for a forward. One that gets nothing but the layer, as accelerate's, holds nothing."""
    wrapper = vars(layer).get("forward")
    if isinstance(wrapper, partial) and isinstance(wrapper.func, FunctionType) and wrapper.args == (layer,):
        return bool(wrapper.keywords or wrapper.func.__closure__ or wrapper.func.__defaults__)
    return wrapper is not None and not _is_own_forward(wrapper, layer)


def _registered(cls: type) -> Behaviour | None:
    return _lookalikes.get(cls) or _lookalikes.get(_name(cls))


def _name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _patch_in(cls: Class) -> str | None:
    """A method of a class of torch.nn that ours would hide, and that is no longer PyTorch's."""
    for name in ("forward", "_conv_forward"):
        # Not `__module__`, which a decorator copies to its wrapper.
        owner = home_of(getattr(cls, name, cls.forward))
        if not owner.startswith("torch.nn.modules."):
            return f"its class's {name} was replaced by another package"
    return None


def _clash(layer: torch.nn.Module, ours: type[Module]) -> str | None:
    """A class attribute would hide a child of that name, and an attribute would hide what our class relies on."""
    cls = type(layer)
    hidden = [name for name in (*layer._modules, *layer._parameters, *layer._buffers) if not hasattr(cls, name)]
    hiding = vars(layer).keys() & {"activation", "data_flow"}
    if clashes := [name for name in (*hidden, *hiding) if hasattr(ours, name)]:
        return f"its attribute {clashes[0]!r} would mean something else to our class"
    return None


def _why_no_block(layer: torch.nn.Module) -> str | None:
    cls = type(layer)
    if parametrize.is_parametrized(layer):
        return "it is parametrised"
    if isinstance(layer, LazyModuleMixin):
        return "it is lazy; convert again after the first batch"
    layers = {*namesakes(), torch.nn.MultiheadAttention}
    known = next((base for base in cls.__mro__ if base in layers or _registered(base)), None)
    if known is not None and known is not torch.nn.Sequential:
        return f"a subclass of {known.__name__}, which may compute something else; see register_lookalike"
    if not layer._modules or not isinstance(cls.forward, FunctionType) or cls.forward is torch.nn.Module.forward:
        return UNKNOWN
    bases = [base for base in cls.__mro__ if base not in (*Module.__mro__, Generic) and _name(base) != _CHECKPOINTS]
    own = {name for base in bases for name in vars(base)}
    if type(cls) not in (type, ABCMeta) or own & {*_SPECIAL, "data_flow"}:
        return "its class has rules of its own for subclasses or copies"
    return None


def _subclass(cls: Class, behaviour: Behaviour) -> type[Module]:
    if (cls, behaviour) not in _subclasses:
        _subclasses[cls, behaviour] = _generate(cls, behaviour)
    return _subclasses[cls, behaviour]


def _generate(cls: Class, behaviour: Behaviour) -> type[Module]:
    """It keeps the name, by which libraries such as transformers recognise their layers."""
    namespace = {"__module__": __name__, "__reduce_ex__": _reduce, "_lookalike": (cls, behaviour)}
    bases: tuple[type, ...]
    if isinstance(behaviour, Activation):
        bases, namespace = (ActivationLayer, cls), {**namespace, "activation": behaviour, "__setattr__": _set_and_probe}
    elif issubclass(behaviour, cls):
        bases = (behaviour,)
    elif behaviour is blocks.Block:  # in these four cases, the original's other methods keep their place
        bases, namespace = (cls, behaviour), {**namespace, **blocks.namespace_for(cls)}
    elif behaviour is attention.Attention:
        bases, namespace = (cls, behaviour), {**namespace, **attention.namespace_for(cls)}
    elif behaviour is rotary.RotaryAttention:
        bases, namespace = (cls, behaviour), {**namespace, **rotary.namespace_for(cls)}
    elif behaviour is nn.Sequential and issubclass(cls, torch.nn.Sequential):
        bases = (cls, behaviour)
    else:
        bases = (behaviour, cls)
    return type(cls.__name__, bases, namespace)


def _set_and_probe(layer: Module, name: str, value: object) -> None:
    """An activation stands for its layer's settings at the time. If they change, the layer has to be probed anew."""
    ours = type(layer)
    is_setting = name not in BOOKKEEPING and not hasattr(torch.nn.Module, name) and hasattr(layer, name)
    ActivationLayer.__setattr__(layer, name, value)
    if is_setting and _MARK in vars(layer) and revert_layer(layer) and verdict(layer, {}) is ours:
        convert_layer(layer, ours)


def _reduce(layer: Module, protocol: int) -> object:
    """Pickle cannot find a generated class by its name, so a fresh process generates it again."""
    if "_lookalike" not in vars(type(layer)):
        return object.__reduce_ex__(layer, protocol)
    return _empty_lookalike, layer._lookalike, layer.__getstate__()


def _empty_lookalike(cls: Class, behaviour: Behaviour) -> Module:
    return object.__new__(_subclass(cls, behaviour))


def _is_subclass(value: object, base: type[T]) -> TypeGuard[type[T]]:
    return isinstance(value, type) and issubclass(value, base)
