"""Converting and reverting, by changing each layer's class.

The layer stays the same object with the same attributes, so its parameters, hooks and keys stay too.
"""

from collections.abc import Iterable
from typing import Any, TypeVar

import torch

from tilewise.nn.convert import registry

M = TypeVar("M", bound=torch.nn.Module)
Only = type | Iterable[type] | None

_MARK = "_tilewise_converted"  # an attribute of Module, which tells a converted layer from one built as ours


def convert(model: M, *, only: Only = None) -> M:
    """Put the model's layers on Tilewise's kernels, in place, and return it. `explain` lists the outcome.

    `only` limits it to layers of some classes, such as `torch.nn.Linear`.
    """
    kinds = _check("convert", model, only)
    chosen: list[tuple[Any, type]] = [
        (layer, ours)
        for layer in model.modules()
        if (ours := registry.replacement(type(layer))) and issubclass(ours, kinds) and registry.refusal(layer) is None
    ]
    for layer, ours in chosen:
        object.__setattr__(layer, "__class__", ours)
        vars(layer)[_MARK] = True
    return model


def revert(model: M, *, only: Only = None) -> M:
    """Undo `convert`, in place, and return the model. Layers that were built as Tilewise's stay."""
    kinds = _check("revert", model, only)
    for layer in list(model.modules()):
        if _MARK in vars(layer) and isinstance(layer, kinds) and (theirs := registry.original(type(layer))):
            object.__setattr__(layer, "__class__", theirs)
            del vars(layer)[_MARK]
    return model


def check_model(op: str, model: Any) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"{op}(): model must be a torch.nn.Module, but got {type(model).__name__}")


def _check(op: str, model: Any, only: Only) -> tuple[type, ...]:
    check_model(op, model)
    if only is None:
        return (torch.nn.Module,)
    kinds: Any = tuple(only) if isinstance(only, Iterable) and not isinstance(only, str | torch.nn.Module) else (only,)
    for kind in kinds:
        if not isinstance(kind, type) or not issubclass(kind, torch.nn.Module):
            raise TypeError(f"{op}(): only must hold layer classes, such as torch.nn.Linear, but got {kind!r}")
    return kinds
