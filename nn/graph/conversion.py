"""`convert` and `revert`. A converted module keeps its class, and gets an `Entry` for its `forward`."""

from collections.abc import Iterable, Sequence
from types import MethodType
from typing import TypeVar

import torch

from tilewise.autograd.op import Op
from tilewise.nn.graph import placing, stock
from tilewise.nn.graph.capture import Entry
from tilewise.nn.graph.tracing import ENTRY
from tilewise.nn.module import has_stock_forward, home_of

M = TypeVar("M", bound=torch.nn.Module)
Only = type | Iterable[type] | None

# PyTorch's own modules that call a function for which we have a kernel.
_WORTH_CAPTURING = (
    *stock.NAMESAKES,
    torch.nn.Sequential,
    torch.nn.MultiheadAttention,
    torch.nn.Transformer,
    *(torch.nn.TransformerEncoder, torch.nn.TransformerEncoderLayer),
    *(torch.nn.TransformerDecoder, torch.nn.TransformerDecoderLayer),
)


def convert(model: M, *, only: Only = None, logits: bool = True, ops: Sequence[Op] | None = None) -> M:
    """Run the model on Tilewise's kernels, in place, and return it. `explain` lists the outcome.

    `only` limits it to modules of some classes, such as `torch.nn.Linear`. With `logits=False`, a training call that
    computes a cross-entropy from a linear layer's logits never holds them all, and returns None in their place.
    Each of the `ops` runs wherever the model computes its reference. They replace those of an earlier call.
    """
    layers = _selected("convert", model, only)
    given = placing.checked("convert", getattr(vars(model).get(ENTRY), "ops", ()) if ops is None else ops)
    for layer in layers:
        entry = vars(layer).get(ENTRY)
        if entry is not None and entry.layer() is layer:
            entry.start_afresh(entry.logits and logits, entry.ops if ops is None else given)
        elif why_not(layer) is None:
            enter(layer, logits, given)
    return model


def revert(model: M, *, only: Only = None) -> M:
    """Undo `convert`, in place, and return the model. Layers that were built as Tilewise's stay."""
    for layer in _selected("revert", model, only):
        if (entry := vars(layer).pop(ENTRY, None)) is not None:
            entry.options = "" if entry.layer() is layer else entry.options
            holders = [name for name, value in vars(layer).items() if _is_entry(value)]
            vars(layer).update(dict.fromkeys(holders, MethodType(type(layer).forward, layer)))
            if "forward" in holders:
                del vars(layer)["forward"]
    return model


def enter(layer: torch.nn.Module, logits: bool = True, ops: tuple[Op, ...] = ()) -> None:
    """A tool that has wrapped `forward`, as accelerate does, keeps the original under another name."""
    own = vars(layer)
    names = _holders(layer) if "forward" in own else ["forward", *_holders(layer)]
    own[ENTRY] = Entry(layer, logits, ops)
    own.update(dict.fromkeys(names, own[ENTRY].forward))


def _holders(layer: torch.nn.Module) -> list[str]:
    forward = MethodType(type(layer).forward, layer)
    return [name for name, x in vars(layer).items() if _is_entry(x) or (type(x) is MethodType and x == forward)]


def _is_entry(value: object) -> bool:
    return type(value) is MethodType and getattr(value, "__code__", None) is Entry.run.__code__


def why_not(layer: torch.nn.Module) -> str | None:
    """Why `convert` leaves a module as it is."""
    if isinstance(layer, torch.jit.ScriptModule if hasattr(torch.jit, "ScriptModule") else ()):
        return "it is TorchScript"
    if home_of(type(layer).forward).startswith("torch.") and not isinstance(layer, _WORTH_CAPTURING):
        return "Tilewise has no such layer"
    if "forward" in vars(layer) and not _holders(layer):
        return "its forward was replaced on the instance"
    return None


def is_ours(layer: torch.nn.Module) -> bool:
    """Whether it is converted, or was built as Tilewise's."""
    return ENTRY in vars(layer) or has_stock_forward(layer)


def check_model(op: str, model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"{op}(): model must be a torch.nn.Module, but got {type(model).__name__}")


def _selected(op: str, model: torch.nn.Module, only: Only) -> list[torch.nn.Module]:
    check_model(op, model)
    is_several = isinstance(only, Iterable) and not isinstance(only, str | torch.nn.Module)
    kinds: tuple = tuple(only) if is_several else (torch.nn.Module if only is None else only,)  # type: ignore[arg-type]
    for kind in kinds:
        if not isinstance(kind, type) or not issubclass(kind, torch.nn.Module):
            raise TypeError(f"{op}(): only must hold layer classes, such as torch.nn.Linear, but got {kind!r}")
    # Our class also stands for its namesake.
    kinds += tuple(
        base
        for kind in kinds
        if home_of(kind.forward).startswith("tilewise.")
        for base in kind.__mro__
        if base in stock.NAMESAKES
    )
    return [layer for layer in model.modules() if isinstance(layer, kinds)]
