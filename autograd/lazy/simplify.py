"""The first half of `lazy_init`'s pass: apply the rules to a functional graph.

A constant becomes a call of `filled`, and the work that a rule leaves one of `copied` or `added`.
Every rewritten node still yields fresh memory with its old shape, strides and dtype, so x + Zero becomes a
copy of x, and the graph means what it did. `aliasing` then removes the copies that nobody could notice.
"""

import operator
from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from tilewise.autograd.lazy import rules
from tilewise.autograd.lazy.layouts import Layout
from tilewise.autograd.lazy.operators import is_view
from tilewise.autograd.lazy.rules import ONE, ZERO, Constant, Outcome, Write

aten = torch.ops.aten

_FACTORIES = {
    getattr(aten, name.format(word)).default: constant
    for word, constant in (("zeros", ZERO), ("ones", ONE))
    for name in ("{}", "{}_like", "new_{}")
}
# These draw the same random numbers whatever their first argument holds.
_BLIND_DRAWS = {aten.native_dropout.default, aten.bernoulli.p, aten.rand_like.default, aten.randn_like.default}
# The partitioner reads from these keys of `Node.meta` which pass a node belongs to, and whether it is checkpointed.
_INHERITED = ("partitioner_tag", "recompute", "ac_graph_id")


def _allocating(write: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`write` as the rewritten graph calls it: with the four fields of the result's Layout first, in place of `out`."""
    return wraps(write)(lambda *arguments: write(Layout(*arguments[:4]).empty(), *arguments[4:]))


def _fill(out: Tensor, value: int) -> Tensor:
    return out.fill_(value)


_CALLS = {write: _allocating(write) for write in (_fill, rules.copy, rules.copy_channels, rules.add)}
filled, copied, added = _CALLS[_fill], _CALLS[rules.copy], _CALLS[rules.add]


def simplify(graph: Graph) -> None:
    """Rewrite a graph for inference, or the joint graph of a forward and a backward pass."""
    nodes = list(graph.nodes)
    last_forward = max((node for node in nodes if node.meta.get("partitioner_tag") == "is_forward"), default=nodes[-1])
    forward = {node for node in nodes if not node > last_forward}
    rewriter = _Rewriter(graph)
    for node in nodes:
        if node.op == "call_function" and node not in forward:
            rewriter.make_constants_again(node, forward)
        made = rewriter.visit(node)
        if made is not None and node in forward:
            forward.add(made)
    remove_unused(graph)
    for node in reversed(list(graph.nodes)):  # a draw that nobody uses need not keep its branch alive
        if node.target in _BLIND_DRAWS and not node.users:
            _Rewriter(graph).replace_input(node, node.all_input_nodes[0], ZERO)
            remove_unused(graph)


def draws(node: Node) -> bool:
    """Whether a node moves the random stream on. Attention has the tag even without dropout."""
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    given = node.normalized_arguments(node.graph.owning_module, normalize_to_only_use_kwargs=True)  # type: ignore[arg-type]
    return given is None or given.kwargs.get("dropout_p") != 0


def remove_unused(graph: Graph) -> None:
    """Remove the nodes whose results nobody uses. A draw stays, so that later ones give the same numbers."""
    graph.eliminate_dead_code(lambda node: node.is_impure(impure_random=False) or draws(node))


class _Rewriter:
    """Goes through a graph in order, and follows which of its nodes are constants."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.constants: dict[Node, Constant] = {}
        self.gradients: set[Node] = set()  # the incoming ones, and all that is computed from them
        sizes = [node for node in graph.find_nodes(op="placeholder") if isinstance(value_of(node), torch.SymInt)]
        self.sizes = {value_of(node).node.expr: node for node in sizes}  # by symbolic expression
        self.remade: dict[Node, Node] = {}  # the backward pass's own constant for each of the forward pass's

    def visit(self, node: Node) -> Node | None:
        """Rewrite one node, whose arguments have been. Returns what replaces it."""
        value = value_of(node)
        if isinstance(value, torch.SymInt):
            if any(x in self.constants for x in node.all_input_nodes) and self._can_express(value):
                node.replace_all_uses_with(self._size(value, node))  # type: ignore[arg-type]
            else:
                self.sizes.setdefault(value.node.expr, node)
            return None
        is_incoming = node.op == "placeholder" and str(node.target).startswith("tangents")
        if is_incoming or not self.gradients.isdisjoint(node.all_input_nodes):
            self.gradients.add(node)
        if node.op != "call_function" or not _is_dense(value):
            return None
        source = maker(node)
        if is_view(source.target):
            base = source.all_input_nodes[0]
            if base in self.constants and rules.survives_view(self.constants[base], value_of(base), value):
                self.constants[node] = self.constants[base]
            return None
        outcome = self._outcome(source) if self._can_express(*value.shape, *value.stride()) else None
        if outcome is None:
            return None
        made = self._emit(outcome, node, like=node)
        node.replace_all_uses_with(made)
        if node in self.gradients:
            self.gradients.add(made)
        return made

    def make_constants_again(self, node: Node, forward: set[Node]) -> None:
        """Give a node of the backward pass constants of its own, so that none is saved for it."""
        for x in node.all_input_nodes:
            if x in self.remade:
                node.replace_input_with(x, self.remade[x])
            elif x in forward and x in self.constants:
                self.remade[x] = self.replace_input(node, x, self.constants[x])

    def replace_input(self, node: Node, x: Node, constant: Constant) -> Node:
        """Give a node a new constant in the place of `x`, if its sizes are known there. Returns what it has now."""
        if not self._can_express(*value_of(x).shape, *value_of(x).stride()):
            return x
        made = self._emit(constant, node, like=x)
        node.replace_input_with(x, made)
        return made

    def _outcome(self, node: Node) -> Outcome:
        """What the rules make of a call."""
        if node.target in _FACTORIES:
            return None if node.kwargs.get("pin_memory") else _FACTORIES[node.target]
        inputs = node.all_input_nodes
        if not any(x in self.constants for x in inputs):
            return None
        if any(isinstance(value_of(x), Tensor) and not _is_dense(value_of(x)) for x in inputs):
            return None
        target, args = _as_aten(node, [self.constants.get(x, x) if isinstance(x, Node) else x for x in node.args])
        if target in rules.RULES and any(isinstance(x, Constant) for x in args):
            return rules.RULES[target](*args, **node.kwargs)
        if target is aten.copy.default:  # z.copy_(x), or z[:] = x
            return args[1] if isinstance(args[1], Constant) else Write(rules.copy, (args[1],))
        # A backward operator, ours or PyTorch's, is linear in the gradients that it is given.
        is_backward = getattr(target, "__name__", "").partition(".")[0].endswith(("_backward", "_backward_data"))
        given = {self.constants.get(x) for x in inputs if x in self.gradients}
        return ZERO if is_backward and given == {ZERO} else None

    def _emit(self, outcome: Constant | Write, before: Node, like: Node) -> Node:
        """Insert a call whose result is laid out as that of `like`."""
        write = Write(_fill, (outcome.value,)) if isinstance(outcome, Constant) else outcome
        value = value_of(like)
        size, stride = ([self._size(n, before) for n in sizes] for sizes in (value.shape, value.stride()))
        arguments = (size, stride, value.dtype, value.device, *write.arguments)
        made = self._insert(_CALLS[write.function], arguments, value, before)
        if isinstance(outcome, Constant):
            self.constants[made] = outcome
        return made

    def _insert(self, function: Callable[..., object], arguments: tuple[Any, ...], value: object, before: Node) -> Node:
        with self.graph.inserting_before(before):
            made = self.graph.call_function(function, arguments)
        made.meta = {key: before.meta[key] for key in _INHERITED if key in before.meta} | {"val": value}
        return made

    def _can_express(self, *sizes: int | torch.SymInt) -> bool:
        """Whether `_size` can work these out from the sizes that the graph has so far."""
        symbolic = [size.node.expr for size in sizes if isinstance(size, torch.SymInt)]
        return all(expr in self.sizes or expr.free_symbols <= self.sizes.keys() for expr in symbolic)

    def _size(self, size: int | torch.SymInt, before: Node) -> int | Node:
        """A size as an argument. A symbolic one is worked out from the graph's own, and needs no tensor."""
        if not isinstance(size, torch.SymInt) or size.node.expr.is_number:
            return int(size)
        expr = size.node.expr
        if expr not in self.sizes:
            symbols = list(expr.free_symbols)

            @lru_cache(maxsize=64)
            def evaluate(*values: int) -> int:
                return int(sympy_interp(PythonReferenceAnalysis, dict(zip(symbols, values, strict=True)), expr))

            self.sizes[expr] = self._insert(evaluate, tuple(self.sizes[s] for s in symbols), size, before)
        return self.sizes[expr]


def _as_aten(node: Node, args: list[object]) -> tuple[object, list[object]]:
    """For one of our own operators, the PyTorch operator whose rule it follows, with that one's arguments."""
    name = str(node.target)
    if name in ("tilewise.add.default", "tilewise.multiply.default"):
        a, b, number, alpha, *_ = args
        a, b = (number if x is None else x for x in (a, b))
        return (aten.add.Tensor, [a, b, alpha]) if name == "tilewise.add.default" else (aten.mul.Tensor, [a, b])
    if name == "tilewise.sum_to.default":
        return aten.sum.default, args[:1]
    return node.target, args


def _is_dense(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.strided and not value.is_nested


def maker(node: Node) -> Node:
    """The call that gives this result, alone or among several."""
    return node.all_input_nodes[0] if node.target is operator.getitem else node


def value_of(node: Node) -> Any:
    """What tracing found a node to be: a fake tensor, several, or a symbolic number."""
    return node.meta.get("val")
