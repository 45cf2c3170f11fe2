"""Applying the rules to a graph that Dynamo has traced, for `convert` or for any backend of `torch.compile`.

A converted module or a container calls `mark` as it is traced. The rules change only what such modules compute.
"""

import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from tilewise.autograd.op import Op
from tilewise.kernels.runtime import FLOATS, dynamo, internals
from tilewise.kernels.runtime.dispatch import has_kernels
from tilewise.nn.graph import nodes, placing, replay, rules

ENTRY = "_tilewise_entry"  # the attribute of a converted module
_VIEWS = ("getitem", "size", "view", "reshape", "flatten", "t", "transpose", "permute")


class _Running(threading.local):
    layer: Any = None  # the innermost converted module that was entered from plain Python
    outermost: Any = None  # the entry of the first


running = _Running()


def inductor(
    module: GraphModule, inputs: Sequence[Any], mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """`torch.compile(model, backend="tilewise")`: the rules for the whole graph, and Inductor for what they leave."""
    marks, options = Marks.of_trace(), dict(options or {})
    ops = placing.checked("compile", options.pop("ops", ()))
    if not marks.is_applied:
        marks.apply(module, takes_all=True, ops=ops)
    for op in ops if dynamo.is_whole_function(module) else ():
        if op in marks.searches and not (outcome := marks.searches[op].outcome).places:
            warnings.warn(f"In {dynamo.tracer().f_code.co_qualname}, {op!r} has {outcome}", stacklevel=2)
    is_default = mode in (None, "default") and not options
    return (is_default and _replay_if_all_ours(module)) or dynamo.inductor(module, inputs, mode, options)


def _replay_if_all_ours(module: GraphModule) -> Any:
    """Where the rules leave Inductor nothing to fuse, as in a ResNet, a replay costs the host half as much."""
    calls = [node for node in module.graph.nodes if node.op not in ("placeholder", "output")]
    left = [node for node in calls if not nodes.step(node) and nodes.name(node) not in _VIEWS]
    return replay.runner(module) if calls and not left else None


@internals.assume_constant_result
def mark(options: str = "", spares_logits: bool = False) -> bool:
    """Runs once, while its caller is traced, whose variable `layer` is the module. Dynamo guards the arguments."""
    marks = Marks.of_trace()
    layer = dynamo.traced_variable("layer")
    marks.layers[id(layer)] = layer
    marks.spares_logits |= spares_logits
    return True


class Marks:
    """What is known of the graph that is being traced."""

    def __init__(self) -> None:
        self.own = dynamo.module_among(dynamo.tracer().f_locals, running.layer)
        self.layers: dict[int, Any] = {id(self.own): self.own} if ENTRY in getattr(self.own, "__dict__", ()) else {}
        self.spares_logits = False
        self.is_applied = False  # to the whole graph, which DDP may then cut into several for the backend
        self.failures: list[str] = []  # of rules
        self.searches: dict[Op, placing.Search] = {}

    @staticmethod
    def of_trace() -> "Marks":
        notes = vars(dynamo.tracer())
        if "_tilewise_marks" not in notes:
            notes["_tilewise_marks"] = Marks()
            if dynamo.backend() is not inductor:
                dynamo.before_backend(notes["_tilewise_marks"].apply_once, _replay_if_all_ours)
        return notes["_tilewise_marks"]

    @staticmethod
    def claim(node: Node, owner: int, layer: str | None) -> None:
        """Let the rules change the node. `layer` is its owner's class, if that has no children."""
        function = nodes.name(node) or getattr(node.target, "__name__", "").partition(".")[0]
        node.meta |= {"is_ours": True, "owner": owner, "layer": layer, "function": function, "parts": ()}
        node.meta.setdefault("example_value", None)

    def apply_once(self, module: GraphModule) -> None:
        if not self.is_applied:
            self.apply(module)
        self.is_applied = True

    def apply(self, module: GraphModule, takes_all: bool = False, ops: Sequence[Op] = ()) -> None:
        """With `takes_all`, modules that are not converted get the rules too. `ops` are for every module."""
        # After a graph break, the rest of the function may still read the logits.
        spares_logits = self.spares_logits and dynamo.graph_break_of(module) is None
        # A module that is no member of the model, such as a global one, counts as a function.
        members = {id(member) for layer in self.layers.values() for member in layer.modules()}
        for part in module.modules():  # a checkpointed block is a graph of its own
            if not isinstance(part, GraphModule):
                continue
            if reshaping := next(filter(_changes_shape, part.graph.nodes), None):
                self.failures.append(f"`{nodes.name(reshaping)}` changes a shape in place, so PyTorch runs this graph")
            else:
                for node in filter(_is_call, part.graph.nodes):
                    owners = [*(i for i in dynamo.module_ids(node) if i in members), id(self.own)]
                    layer = self.layers.get(owners[0])
                    if _is_served(node) and (layer is not None or takes_all):
                        self.claim(node, owners[0], None if layer is None or layer._modules else type(layer).__name__)
                        node.meta["is_hooked"] = bool(layer is not None and layer._forward_hooks)
                        node.meta["call"] = tuple(node.meta.get("nn_module_stack", ()))
                    self._offer(node, owners, ops)
                spares = spares_logits if part is module else None
                self.failures += rules.rewrite(part.graph, spares, self.searches.values())
                part.recompile()

    def _offer(self, node: Node, owners: Sequence[int], ops: Sequence[Op]) -> None:
        """Let it be replaced by these Ops, and by those of the innermost converted module round it."""
        entries = (vars(self.layers[i]).get(ENTRY) for i in owners if i in self.layers)
        node.meta["ops"] = (*ops, *next((entry.ops for entry in entries if entry), ()))
        node.meta["module"] = owners[0]
        for op in node.meta["ops"]:
            if op not in self.searches:
                self.searches[op] = placing.Search(op)


def _is_call(node: Node) -> bool:
    return node.op in ("call_function", "call_method") and "example_value" in node.meta


def _is_served(node: Node) -> bool:
    """Whether it is a call on plain tensors, some of them floating-point, where kernels run."""
    tensors = [x for x in map(nodes.example, node.all_input_nodes) if x is not None]
    is_plain = all(internals.is_fake(x) and x.layout is torch.strided and not x.is_nested for x in tensors)
    return is_plain and any(x.dtype in FLOATS and has_kernels(x) for x in tensors)


def _changes_shape(node: Node) -> bool:
    """Such a call has changed the example of an earlier node too, so that no rule can trust the examples."""
    overloads = getattr(torch.ops.aten, nodes.name(node), None) if nodes.name(node).endswith("_") else None
    return overloads is not None and torch.Tag.inplace_view in getattr(overloads, overloads.overloads()[0]).tags
