"""What a model runs on Tilewise's kernels, what fuses, and what is left to PyTorch."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.nn.parameter import is_lazy

from tilewise.autograd.op import Op
from tilewise.kernels.runtime import FLOATS, H100, table, uses_kernels
from tilewise.kernels.runtime.settings import changed, settings
from tilewise.kernels.runtime.tuning import PYTORCH, Family, card_of, stored_winner
from tilewise.nn.graph import nodes, stock
from tilewise.nn.graph.capture import outcomes_in
from tilewise.nn.graph.conversion import check_model, why_not
from tilewise.nn.graph.counting import StepCount, count_step
from tilewise.nn.graph.placing import Outcome
from tilewise.nn.graph.tracing import ENTRY
from tilewise.nn.module import has_stock_forward

_COMPUTE_NOTHING = (torch.nn.Identity, torch.nn.Flatten, torch.nn.Unflatten, torch.nn.ModuleList, torch.nn.ModuleDict)
_SHOWN = 5  # problems


class Entry(NamedTuple):
    name: str  # as in named_modules(); for a fusion, that of its first layer
    kind: str  # the layer's class, or a function that the module calls; for a fusion, all of them in order
    note: str = ""


@dataclass(repr=False)
class Explanation:
    """Print it, or read its lists."""

    ours: list[Entry]
    fused: list[Entry]
    left: list[Entry]
    unfused: list[Entry]  # modules that are not one graph, and why
    ops: dict[Op, Outcome] = field(default_factory=dict)  # those given to `convert`, with their `places`
    idle_on: str = ""  # the model's device, if no kernel runs there
    step: StepCount | None = None  # if inputs were given
    # The products and convolutions that `tilewise tune` has left to PyTorch: the step's, or without inputs all.
    tuned_to_pytorch: list[str] = field(default_factory=list)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update({"ops": {}, "tuned_to_pytorch": []} | state)  # an older pickle lacks these

    def __repr__(self) -> str:
        sections = {"On Tilewise's kernels": self.ours, "Fused": self.fused, "Left to PyTorch": self.left}
        if self.unfused:
            sections["Not captured as one graph"] = self.unfused
        lines = []
        for title, entries in sections.items():
            lines += [f"{title}: {len(entries)}", *_summarise(entries)]
        lines += [f"{op!r} has {outcome}" for op, outcome in self.ops.items()]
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
        return "\n".join(lines)


def explain(model: torch.nn.Module, /, *inputs: object, **named: object) -> Explanation:
    """List what the model's layers and functions run on.

    Given the model's inputs, it captures a forward and backward pass, and counts its launches and bytes. That runs on a
    copy without data, so it needs no GPU and changes nothing. Without inputs, it describes the containers and stock
    layers as they stand, and what the model's last call captured.
    """
    check_model("explain", model)
    report = Explanation([], [], [], [])
    idle = {x.device.type for x in model.parameters() if _is_served(x) and not is_lazy(x) and not uses_kernels(x)}
    report.idle_on = " and ".join(sorted(idle))
    card = settings.card or next(filter(None, map(card_of, model.parameters())), None)
    if inputs or named:
        with _following_table(card) as report.tuned_to_pytorch:
            report.step = count_step(model, inputs, named)
        model = report.step.model
    elif card:
        entries = table.entries(card)
        report.tuned_to_pytorch = [key for key in entries if entries[key]["choice"] == PYTORCH._asdict()]
    report.ops = outcomes_in(model)
    _Reader(report, model).read(model, is_captured=False)
    places = {name: i for i, (name, _) in enumerate(model.named_modules())}
    for listed in (report.ours, report.left):
        listed.sort(key=lambda entry: places.get(entry.name, 0))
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


class _Reader:
    """Goes down a model, and fills the report's lists."""

    def __init__(self, report: Explanation, model: torch.nn.Module) -> None:
        self.report = report
        self.names: Mapping[int, str] = {id(layer): name for name, layer in model.named_modules()}
        self.listed: set[str] = set()  # the modules whose work is in the lists

    def read(self, layer: Any, is_captured: bool) -> None:
        """`is_captured` says that a graph of a module round it may have covered it."""
        name, entry = self.names[id(layer)], vars(layer).get(ENTRY)
        own = Entry(name or "(model)", type(layer).__name__)
        is_captured |= entry is not None and entry.captured is not None
        for graph in (entry and entry.captured) or ():
            for call in graph.calls:
                self.add(call._replace(parts=[part._replace(owner=_inside(name, part.owner)) for part in call.parts]))
            self.report.unfused += [own._replace(note=note) for note in graph.notes]
            self.listed |= {_inside(name, inner) for inner in graph.taken_over}
        self.report.unfused += [own._replace(note=note) for note in (entry.troubles.values() if entry else ())]
        if stock.is_container(layer) and not is_captured and all(map(_is_served, layer.parameters())):
            for call in stock.calls_of(layer, self.names):
                if any(part.owner not in self.listed for part in call.parts):
                    self.add(call)
        if name not in self.listed and not isinstance(layer, _COMPUTE_NOTHING):
            self.add_alone(layer, own, is_captured)
        for child in layer.children():
            self.read(child, is_captured)

    def add(self, call: nodes.Call) -> None:
        entries = [Entry(part.owner or "(model)", part.kind) for part in call.parts]
        self.listed |= {part.owner for part in call.parts}
        into = self.report.ours if call.is_ours else self.report.left
        into += [entry for entry in entries if entry not in into and entry.kind != "sum"]
        fusion = entries[0]._replace(kind=call.joint.join(entry.kind for entry in entries))
        if len(entries) > 1 and call.is_ours and fusion not in self.report.fused:
            self.report.fused.append(fusion)

    def add_alone(self, layer: Any, own: Entry, is_captured: bool) -> None:
        """A module that no graph has listed."""
        ops = [type(value).__name__ for value in vars(layer).values() if isinstance(value, Op)]
        called = self.report.step.ops.get(id(layer), set()) if self.report.step else set()
        ops += sorted(called - {type(op).__name__ for op in self.report.ops})  # a placed Op is listed at its places
        is_stock = has_stock_forward(layer) or (ENTRY in vars(layer) and type(layer) in stock.NAMESAKES)
        other = next((x for x in layer._parameters.values() if x is not None and not _is_served(x)), None)
        if ops:
            self.report.ours.append(own._replace(note=f"runs the Op {', '.join(dict.fromkeys(ops))}"))
        elif stock.is_container(layer) and (is_stock or ENTRY in vars(layer)):
            pass
        elif other is not None and is_stock:
            kind = f"{str(other.dtype).removeprefix('torch.')} {type(other).__name__}"
            self.report.left.append(own._replace(note=f"runs the PyTorch reference for a {kind}"))
        elif is_stock and not hasattr(layer, "function"):
            is_apart = not stock.describe([layer])[0]
            self.report.ours.append(own._replace(note="a hook or the like keeps it from fusing" * is_apart))
        elif ENTRY in vars(layer):
            if not is_captured and not vars(layer)[ENTRY].troubles:
                self.report.unfused.append(own._replace(note="it has not been called: give explain the model's inputs"))
        elif layer._parameters or not layer._modules or stock.is_container(layer):
            reason = "a plain function" if is_stock else why_not(layer) or "not converted"
            self.report.left.append(own._replace(note=reason))


def _inside(outer: str, inner: str) -> str:
    return ".".join(filter(None, (outer, inner)))


def _is_served(tensor: torch.Tensor) -> bool:
    """Whether the kernels take a parameter of this kind, on a GPU."""
    return is_lazy(tensor) or (type(tensor) is torch.nn.Parameter and tensor.dtype in FLOATS and not tensor.is_sparse)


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
