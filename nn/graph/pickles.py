"""Opening models that `convert` gave other classes, as it did in formats 1 and 2. `moved.py` sends old names here."""

from functools import partial
from importlib import import_module
from typing import Any

import torch

from tilewise.nn.graph import conversion, stock

_LOSSES = {"causal_lm_loss": "ForCausalLMLoss", "masked_lm_loss": "ForMaskedLMLoss"}


def restore(layer: Any, state: dict[str, Any]) -> None:
    """Give a layer its state, its original class if it has our namesake's, and an entry."""
    del state["_tilewise_converted"]
    vars(layer).pop("__setstate__", None)
    namesake = getattr(torch.nn, type(layer).__name__, None)
    if type(layer).__module__.startswith("tilewise.") and namesake is not None:
        object.__setattr__(layer, "__class__", namesake)
    layer.__setstate__(state)
    if conversion.why_not(layer) is None or type(layer) in stock.NAMESAKES:
        conversion.enter(layer)


def _empty_lookalike(cls: type, behaviour: object) -> object:
    layer: Any = object.__new__(cls)
    vars(layer)["__setstate__"] = partial(restore, layer)
    return layer


def _before_forward(model: torch.nn.Module, args: object, kwargs: object) -> None:
    """This hook and the next stood for `logits=False`."""
    conversion.convert(model, logits=False)
    for hooks in (model._forward_pre_hooks, model._forward_hooks):
        for key in [key for key, hook in hooks.items() if hook in (_before_forward, _after_forward)]:
            del hooks[key]


def _after_forward(*_: object) -> None:
    pass


def __getattr__(name: str) -> object:
    if name in _LOSSES:
        return getattr(import_module("transformers.loss.loss_utils"), _LOSSES[name])
    if not name[0].isupper():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return object  # the behaviour of a look-alike or a block, which the rules now find for themselves
