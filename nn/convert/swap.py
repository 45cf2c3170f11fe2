"""Converting and reverting, by changing each layer's class.

The layer stays the same object with the same attributes, so its parameters, hooks and keys stay too.
"""

import warnings
from collections.abc import Iterable
from typing import TypeVar

import torch

from tilewise.nn.convert import loss, registry
from tilewise.nn.module import has_stock_forward

M = TypeVar("M", bound=torch.nn.Module)
Only = type | Iterable[type] | None


def convert(model: M, *, only: Only = None, logits: bool = True) -> M:
    """Put the model's layers on Tilewise's kernels, in place, and return it. `explain` lists the outcome.

    `only` limits it to layers of some classes, such as `torch.nn.Linear`. With `logits=False`, a language model of
    transformers returns no logits from a training call with labels, and never holds them all.
    """
    kinds = _check("convert", model, only)
    probed: registry.Probed = {}
    for layer in reversed(list(model.modules())):  # children first, since a block's flow depends on their classes
        ours = None if is_ours(layer) else registry.verdict(layer, probed)
        if isinstance(ours, type) and issubclass(ours, kinds):
            registry.convert_layer(layer, ours)
    if issubclass(torch.nn.CrossEntropyLoss, kinds):
        loss.convert_losses(model)
    if not logits:
        loss.spare_logits(model)
    return model


def revert(model: M, *, only: Only = None) -> M:
    """Undo `convert`, in place, and return the model. Layers that were built as Tilewise's stay."""
    kinds = _check("revert", model, only)
    if issubclass(torch.nn.CrossEntropyLoss, kinds):
        loss.revert_losses(model)
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, kinds)}
    if stuck := [name or "(model)" for name, layer in layers.items() if not registry.revert_layer(layer)]:
        warnings.warn(
            f"revert() left {len(stuck)} layers converted, such as {stuck[0]}: a wrapper of their forward may hold "
            "Tilewise's. Remove the wrappers, and revert again",
            stacklevel=2,
        )
    return model


def is_ours(layer: torch.nn.Module) -> bool:
    return has_stock_forward(layer) or hasattr(type(layer), "_lookalike")


def check_model(op: str, model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"{op}(): model must be a torch.nn.Module, but got {type(model).__name__}")


def _check(op: str, model: object, only: Only) -> tuple[type[torch.nn.Module], ...]:
    check_model(op, model)
    if only is None:
        return (torch.nn.Module,)
    kinds: tuple = (
        tuple(only) if isinstance(only, Iterable) and not isinstance(only, str | torch.nn.Module) else (only,)
    )
    for kind in kinds:
        if not isinstance(kind, type) or not issubclass(kind, torch.nn.Module):
            raise TypeError(f"{op}(): only must hold layer classes, such as torch.nn.Linear, but got {kind!r}")
    return kinds
