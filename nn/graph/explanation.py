"""What a model runs on Tilewise's kernels, what fuses, and what is left to PyTorch."""

import inspect
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch.nn.parameter import is_lazy
from torch.nn.utils import parametrize

from tilewise.autograd.op import Op
from tilewise.kernels.runtime import FLOATS, H100, table, uses_kernels
from tilewise.kernels.runtime.settings import changed, settings
from tilewise.kernels.runtime.tuning import PYTORCH, Family, card_of, stored_winner
from tilewise.nn import fusion
from tilewise.nn.activation import ActivationLayer
from tilewise.nn.containers import Function
from tilewise.nn.conv import PlainConvolution
from tilewise.nn.convert import registry
from tilewise.nn.convert.attention import Attention, side_by_side
from tilewise.nn.convert.blocks import Block
from tilewise.nn.convert.flow import Gate, Parallel, Shortcut, make
from tilewise.nn.convert.lookalikes import BatchNormAct
from tilewise.nn.convert.loss import has_our_loss
from tilewise.nn.convert.rotary import RotaryAttention
from tilewise.nn.convert.scaling import DropsExamples
from tilewise.nn.convert.step import StepCount, count_step
from tilewise.nn.convert.swap import check_model, is_ours
from tilewise.nn.module import Module
from tilewise.nn.replay import has_global_hooks

_COMPUTE_NOTHING = (torch.nn.Identity, torch.nn.Flatten, torch.nn.Unflatten)
_STORES = (torch.nn.ModuleList, torch.nn.ModuleDict, torch.nn.ParameterList, torch.nn.ParameterDict)
_SHOWN = 5  # problems
_FAST_PATH = "in eval mode without gradients, PyTorch's fast path bypasses its layers"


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
    unfused: list[Entry]  # blocks that run their own forward, so that their layers run one by one
    idle_on: str = ""  # the model's device, if no kernel runs there
    step: StepCount | None = None  # if inputs were given
    # The products and convolutions that `tilewise tune` has left to PyTorch: the step's, or without inputs all.
    tuned_to_pytorch: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        sections = {"On Tilewise's kernels": self.ours, "Fused": self.fused, "Left to PyTorch": self.left}
        if self.unfused:
            sections["Blocks whose layers run one by one"] = self.unfused
        lines = []
        for title, entries in sections.items():
            lines += [f"{title}: {len(entries)}", *_summarise(entries)]
        if problems := self.tuned_to_pytorch:
            scope = "in any model" if self.step is None else "in this step"
            lines.append(
                f"Left to PyTorch {scope}, where `tilewise tune` found it faster on this card: {len(problems)}"
            )
            lines += [f"  {problem}" for problem in problems[:_SHOWN]] + ["  ..."] * (len(problems) > _SHOWN)
        if self.step is not None:
            lines.append(str(self.step))
        if self.idle_on:
            lines.append(f"This holds on a GPU. The model is on {self.idle_on}, where PyTorch runs every layer.")
        return "\n".join([*lines, "Functions that a forward calls directly, such as attention, stay PyTorch's."])


def explain(model: torch.nn.Module, /, *inputs: object, **named: object) -> Explanation:
    """List the model's layers as it stands now: hooks, dtypes and `train()` or `eval()` all count.

    Given the model's inputs, it also counts the launches and bytes of a forward and backward pass. That runs on a copy
    without data, so it needs no GPU and changes nothing.
    """
    check_model("explain", model)
    names = {layer: name or "(model)" for name, layer in model.named_modules()}
    never_called = {layer.out_proj for layer in names if isinstance(layer, torch.nn.MultiheadAttention)}
    report, probed = Explanation([], [], [], []), registry.Probed()
    for layer, name in names.items():
        if layer in never_called:
            continue
        entry = Entry(name, type(layer).__name__)
        if has_our_loss(layer):
            report.ours.append(entry._replace(note="its loss"))
        if isinstance(layer, RotaryAttention):
            report.ours.append(entry._replace(note="its rotary embedding"))
        elif ops := _ops_of(layer):
            report.ours.append(entry._replace(note=f"runs the Op {', '.join(ops)}"))
        elif reason := _why_left(layer, probed):
            (report.unfused if _is_block(layer) else report.left).append(entry._replace(note=reason))
        elif isinstance(layer, Module) and _computes(layer):
            note = "a hook or the like keeps it from fusing" if _is_kept_apart(layer) else ""
            report.ours.append(entry._replace(note=note))
    covered: set[torch.nn.Module] = set()  # an outer chain's plan includes those of the chains inside it
    for block, name in names.items():
        if isinstance(block, Attention):
            groups = [list(side_by_side(block, group).values()) for group in block._projection_groups]
            report.fused += [Entry(names[g[0]], " | ".join(type(x).__name__ for x in g)) for g in groups if g]
        for layers, kind in _fusions(_steps(block)):
            if covered.isdisjoint(layers):
                covered.update(names.keys() & layers)
                report.fused.append(Entry(names.get(layers[0], name), kind))
    idle = {x.device.type for x in model.parameters() if _is_served(x) and not is_lazy(x) and not uses_kernels(x)}
    report.idle_on = " and ".join(sorted(idle))
    card = settings.card or next(filter(None, map(card_of, model.parameters())), None)
    if inputs or named:
        with _following_table(card) as report.tuned_to_pytorch:
            report.step = count_step(model, inputs, named)
    elif card:
        entries = table.entries(card)
        report.tuned_to_pytorch = [key for key in entries if entries[key]["choice"] == PYTORCH._asdict()]
    return report


@contextmanager
def _following_table(card: str | None) -> Iterator[list[str]]:
    """Inside the block, PyTorch gets the problems that it gets on `card`. The list collects them."""
    keys: list[str] = []

    def answer(family: Family, problem: object, winner: object) -> object:
        if card is None or stored_winner(card, family, problem, H100) != PYTORCH:
            return None
        if family.key(problem) not in keys:
            keys.append(family.key(problem))
        return PYTORCH

    with changed(on_lookup=answer):
        yield keys


def _ops_of(layer: torch.nn.Module) -> list[str]:
    """The user's Ops that the layer holds, or that its `forward` names."""
    named = list(vars(layer).values())
    forward = layer.function if isinstance(layer, Function) else inspect.unwrap(type(layer).forward)
    if inspect.isfunction(forward):
        scopes = inspect.getclosurevars(forward)
        named += [*scopes.globals.values(), *scopes.nonlocals.values()]
        named += [inspect.getattr_static(type(layer), name, None) for name in forward.__code__.co_names]
    classes = [value if isinstance(value, type) else type(value) for value in named]
    return list(dict.fromkeys(cls.__name__ for cls in classes if issubclass(cls, Op) and cls is not Op))


def _is_served(tensor: torch.Tensor) -> bool:
    """Whether the kernels take a parameter of this kind, on a GPU."""
    return is_lazy(tensor) or (type(tensor) is torch.nn.Parameter and tensor.dtype in FLOATS and not tensor.is_sparse)


def _computes(layer: torch.nn.Module) -> bool:
    """Whether it does more than hold, call or reshape."""
    if isinstance(layer, fusion.Chain):
        return isinstance(layer, BatchNormAct | DropsExamples)
    if isinstance(layer, _STORES) or type(layer).forward in [cls.forward for cls in _COMPUTE_NOTHING]:
        return False
    return bool(layer._parameters) or not layer._modules or parametrize.is_parametrized(layer)


def _is_block(layer: torch.nn.Module) -> bool:
    is_listed_as_layer = type(layer) is torch.nn.Sequential or isinstance(layer, torch.nn.TransformerEncoderLayer)
    return bool(layer._modules) and not _computes(layer) and not is_listed_as_layer


def _is_kept_apart(layer: torch.nn.Module) -> bool:
    if not isinstance(layer, fusion.FusesActivation | ActivationLayer):
        return False
    replaced = isinstance(layer, PlainConvolution) and layer._replaces_conv_forward()
    return replaced or not fusion.can_bypass(layer) or has_global_hooks()


def _why_left(layer: torch.nn.Module, probed: registry.Probed) -> str | None:
    """None for a layer or a block of ours, and for one that only stores or reshapes."""
    if isinstance(layer, torch.nn.TransformerEncoderLayer):
        return _FAST_PATH
    if isinstance(layer, Function):
        return "a plain function"
    if isinstance(layer, Block):
        return layer._traced_flows.find(layer)[0].refusal
    if is_ours(layer):
        for tensor in layer._parameters.values():
            if tensor is not None and not _is_served(tensor):
                kind = f"{str(tensor.dtype).removeprefix('torch.')} {type(tensor).__name__}"
                return f"runs the PyTorch reference for a {kind}"
        return None
    if isinstance(layer, _STORES) or not (layer._modules or _computes(layer)):
        return None
    verdict = registry.verdict(layer, probed)
    if verdict == registry.UNKNOWN and not _computes(layer):
        return None
    if verdict == registry.UNKNOWN and isinstance(layer, Module):
        return "it has a forward of its own"
    return verdict if isinstance(verdict, str) else "not converted"


def _steps(block: torch.nn.Module) -> Iterable[object]:
    if has_global_hooks() or not isinstance(block, fusion.Chain):
        return ()
    if isinstance(block, Block):
        flow, found = block._traced_flows.find(block)
        return make(flow.makers, flow.slots(found, block._traced_flows.usual.values))
    return block.data_flow()


def _fusions(layers: Iterable[object]) -> Iterator[tuple[list[torch.nn.Module], str]]:
    """For each fusion, the layers whose kernels run, and the classes of all its members."""
    group: list[fusion.Step] = []
    for step in fusion.plan(layers):
        layer = step.layer
        if isinstance(layer, Shortcut):
            yield from _fusions(layer.steps)
        elif isinstance(layer, Parallel):
            gate = layer.fused_activation() if isinstance(layer, Gate) else None
            yield from _fusions(layer.first if gate is None else layer.first[:-1])
            yield from _fusions(layer.second)
            if gate is not None:
                yield [gate], f"{type(gate).__name__} + product"
        group.append(step)
        if not step.leads_on:
            parts = [part for member in group for part in _parts(member)]
            if len(parts) > 1 and not _is_kept_apart(group[0].layer):
                yield [_module_of(member) for member in group], " + ".join(parts)
            group = []


def _module_of(step: fusion.Step) -> torch.nn.Module:
    return step.layer.module if isinstance(step.layer, fusion.OwnWork) else step.layer


def _parts(step: fusion.Step) -> Iterator[str]:
    yield step.layer.name if isinstance(step.layer, fusion.OwnWork) else type(step.layer).__name__
    if step.dropout is not None:
        yield type(step.dropout).__name__
    if step.join is not None:
        yield "sum"
    if step.follower is not None:
        yield type(step.follower).__name__
    if step.up is not None:
        yield "product"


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
