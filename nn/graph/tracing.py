"""Applying the rules to a graph that Dynamo has traced, for `convert` or for any backend of `torch.compile`.

A converted module or a container calls `mark` as it is traced. The rules change only what such modules compute.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from tilewise.kernels.runtime import FLOATS, dynamo, internals
from tilewise.kernels.runtime.dispatch import has_kernels
from tilewise.nn.graph import nodes, rules

ENTRY = "_tilewise_entry"  # the attribute of a converted module


class _Running(threading.local):
    layer: Any = None  # the innermost converted module that was entered from plain Python
    outermost: Any = None  # the entry of the first


running = _Running()


def inductor(
    module: GraphModule, inputs: Sequence[Any], mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """`torch.compile(model, backend="tilewise")`: the rules for the whole graph, and Inductor for what they leave."""
    Marks.of_trace().apply(module)
    return dynamo.inductor(module, inputs, mode, options or {})


@internals.assume_constant_result
def mark(spares_logits: bool) -> bool:
    """Runs once, while its caller is traced, whose variable `layer` is the module."""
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
        self.failures: list[str] | None = None  # of rules, once they have been applied

    @staticmethod
    def of_trace() -> "Marks":
        notes = vars(dynamo.tracer())
        if "_tilewise_marks" not in notes:
            notes["_tilewise_marks"] = Marks()
            dynamo.before_backend(notes["_tilewise_marks"].apply)
        return notes["_tilewise_marks"]

    @staticmethod
    def claim(node: Node, owner: int, layer: str | None) -> None:
        """Let the rules change the node. `layer` is its owner's class, if that has no children."""
        function = nodes.name(node) or getattr(node.target, "__name__", "").partition(".")[0]
        node.meta |= {"is_ours": True, "owner": owner, "layer": layer, "function": function, "parts": ()}
        node.meta.setdefault("example_value", None)

    def apply(self, module: GraphModule) -> None:
        if self.failures is not None:
            return
        self.failures, takes_all = [], dynamo.backend() is inductor
        # After a graph break, the rest of the function may still read the logits.
        spares_logits = self.spares_logits and dynamo.graph_break_of(module) is None
        # A module that is no member of the model, such as a global one, counts as a function.
        members = {id(member) for layer in self.layers.values() for member in layer.modules()}
        for part in module.modules():  # a checkpointed block is a graph of its own
            if isinstance(part, GraphModule) and not any(map(_changes_shape, part.graph.nodes)):
                for node in filter(_is_served, part.graph.nodes):
                    owner = next((i for i in dynamo.module_ids(node) if i in members), id(self.own))
                    if (layer := self.layers.get(owner)) is not None or takes_all:
                        self.claim(node, owner, None if layer is None or layer._modules else type(layer).__name__)
                        node.meta["call"] = tuple(node.meta.get("nn_module_stack", ()))
                self.failures += rules.rewrite(part.graph, spares_logits and part is module)
                part.recompile()


def _is_served(node: Node) -> bool:
    """Whether it is a call on plain tensors, some of them floating-point, where kernels run."""
    tensors = [x for x in map(nodes.example, node.all_input_nodes) if x is not None]
    if node.op not in ("call_function", "call_method") or "example_value" not in node.meta:
        return False
    is_plain = all(internals.is_fake(x) and x.layout is torch.strided and not x.is_nested for x in tensors)
    return is_plain and any(x.dtype in FLOATS and has_kernels(x) for x in tensors)


def _changes_shape(node: Node) -> bool:
    """Such a call has changed the example of an earlier node too, so that no rule can trust the examples."""
    overloads = getattr(torch.ops.aten, nodes.name(node), None) if nodes.name(node).endswith("_") else None
    return overloads is not None and torch.Tag.inplace_view in getattr(overloads, overloads.overloads()[0]).tags
