"""What a model runs on Tilewise's kernels, what fuses, and what is left to PyTorch."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.nn.parameter import is_lazy
from torch.nn.utils import parametrize

from tilewise.kernels.runtime import FLOATS, uses_kernels
from tilewise.nn import fusion
from tilewise.nn.activation import ActivationLayer
from tilewise.nn.containers import Function
from tilewise.nn.convert import registry
from tilewise.nn.convert.blocks import GatedMlp
from tilewise.nn.convert.swap import check_model
from tilewise.nn.linear import FusesActivation
from tilewise.nn.module import Module, has_stock_forward

Names = dict[torch.nn.Module, str]

_COMPUTE_NOTHING = (torch.nn.Identity, torch.nn.Flatten, torch.nn.Unflatten)
_STORES = (torch.nn.ModuleList, torch.nn.ModuleDict, torch.nn.ParameterList, torch.nn.ParameterDict)
# These hand their children's weights to PyTorch's own functions.
_BYPASSING = {
    torch.nn.MultiheadAttention: "attention stays PyTorch's, and bypasses its Linear",
    torch.nn.TransformerEncoderLayer: "in eval mode without gradients, PyTorch's fast path bypasses its layers",
}


class Entry(NamedTuple):
    name: str  # as in named_modules(); for a fusion, that of its first layer
    kind: str  # the layer's class; for a fusion, the classes in order
    note: str = ""


@dataclass(repr=False)
class Explanation:
    """Print it, or read its lists."""

    ours: list[Entry]
    fused: list[Entry]
    left: list[Entry]
    idle_on: str = ""  # the model's device, if no kernel runs there

    def __repr__(self) -> str:
        sections = {"On Tilewise's kernels": self.ours, "Fused": self.fused, "Left to PyTorch": self.left}
        lines = []
        for title, entries in sections.items():
            lines += [f"{title}: {len(entries)}", *_summarise(entries)]
        if self.idle_on:
            lines.append(f"This holds on a GPU. The model is on {self.idle_on}, where PyTorch runs every layer.")
        return "\n".join([*lines, "Functions that a forward calls directly, such as attention, stay PyTorch's."])


def explain(model: torch.nn.Module) -> Explanation:
    """List the model's layers as it stands now: hooks, dtypes and `train()` or `eval()` all count. Nothing runs."""
    check_model("explain", model)
    names = {layer: name or "(model)" for name, layer in model.named_modules()}
    bypassed = {layer.out_proj for layer in names if isinstance(layer, torch.nn.MultiheadAttention)}
    ours, left = [], []
    for layer, name in names.items():
        kind = type(layer).__name__
        if reason := "MultiheadAttention reads its weights directly" if layer in bypassed else _why_left(layer):
            left.append(Entry(name, kind, reason))
        elif isinstance(layer, Module) and _computes(layer):
            fuses = isinstance(layer, FusesActivation | ActivationLayer)
            kept_apart = fuses and (not fusion.can_bypass(layer) or fusion.has_global_hooks())
            ours.append(Entry(name, kind, "a hook or the like keeps it from fusing" if kept_apart else ""))
    idle = {x.device.type for x in model.parameters() if _is_served(x) and not is_lazy(x) and not uses_kernels(x)}
    return Explanation(ours, list(_fusions(names)), left, " and ".join(sorted(idle)))


def _is_served(tensor: torch.Tensor) -> bool:
    """Whether the kernels take a parameter of this kind, on a GPU."""
    return is_lazy(tensor) or (type(tensor) is torch.nn.Parameter and tensor.dtype in FLOATS and not tensor.is_sparse)


def _computes(layer: torch.nn.Module) -> bool:
    """Whether it does more than hold, call or reshape."""
    if isinstance(layer, (*_STORES, fusion.Chain)) or type(layer).forward in [cls.forward for cls in _COMPUTE_NOTHING]:
        return False
    return bool(layer._parameters) or not layer._modules or parametrize.is_parametrized(layer)


def _why_left(layer: torch.nn.Module) -> str | None:
    """None for a layer of ours, and for one that only arranges its children."""
    if reason := next((reason for cls, reason in _BYPASSING.items() if isinstance(layer, cls)), None):
        return reason
    if isinstance(layer, Function):
        return "a plain function"
    if has_stock_forward(layer) or hasattr(layer, "_lookalike"):
        for tensor in layer._parameters.values():
            if tensor is not None and not _is_served(tensor):
                kind = f"{str(tensor.dtype).removeprefix('torch.')} {type(tensor).__name__}"
                return f"runs the PyTorch reference for a {kind}"
        return None
    if registry.replacement(type(layer)):
        return registry.refusal(layer) or "not converted"
    if not _computes(layer):
        return None
    reason = registry.refusal(layer)
    if reason == registry.UNKNOWN and (isinstance(layer, Module) or layer._modules):
        return "it has a forward of its own"
    return reason


def _fusions(names: Names) -> Iterator[Entry]:
    covered = set()  # an outer chain's plan includes those of the chains inside it
    for block in names:
        if isinstance(block, GatedMlp) and block.fuses_gate():
            yield Entry(names[block.act_fn], f"{type(block.act_fn).__name__} + product")
        if not isinstance(block, fusion.Chain):
            continue
        group: list[fusion.Step] = []
        for step in fusion.plan(block.data_flow()):
            group.append(step)
            if step.leads_on:
                continue
            parts = [part for member in group for part in _parts(member)]
            if len(parts) > 1 and step.layer not in covered:
                covered.add(step.layer)
                yield Entry(names.get(group[0].layer, "?"), " + ".join(parts))
            group = []


def _parts(step: fusion.Step) -> list[str]:
    follower = [] if step.follower is None else [type(step.follower).__name__]
    return [type(step.layer).__name__, *["sum"] * step.adds, *follower]


def _summarise(entries: list[Entry]) -> Iterator[str]:
    """A line for each kind and note, with the names that differ only in their numbers as one."""
    groups: dict[tuple[str, str], list[str]] = {}
    for entry in entries:
        groups.setdefault((entry.kind, entry.note), []).append(entry.name)
    for (kind, note), names in groups.items():
        alike: dict[str, list[str]] = {}
        for name in names:
            alike.setdefault(re.sub(r"\d+", "*", name), []).append(name)
        shown = [pattern if len(found) > 1 else found[0] for pattern, found in alike.items()]
        where = ", ".join(shown[:3]) + (", ..." if len(shown) > 3 else "")
        yield f"  {len(names):3} x {kind} ({where})" + (f": {note}" if note else "")
