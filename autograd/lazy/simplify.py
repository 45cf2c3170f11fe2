"""The first half of `lazy_init`'s pass: apply the rules to a functional graph.

Every rewritten node still yields fresh memory with its old shape, strides and dtype, so x + Zero becomes a
copy of x, and the graph means what it did. `aliasing` then removes the copies that nobody could notice.
"""

import operator
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from tilewise.autograd.arithmetic import with_number
from tilewise.autograd.lazy import rules
from tilewise.autograd.lazy.rules import ONE, ZERO, Constant, Same

aten = torch.ops.aten

_FACTORIES = {
    getattr(aten, name.format(word)).default: constant
    for word, constant in (("zeros", ZERO), ("ones", ONE))
    for name in ("{}", "{}_like", "new_{}")
}
_PRODUCTS = {aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default}


# What the rewritten graph calls. Each takes the result's (size, stride, dtype, device) last.
def filled(value: int, *layout: Any) -> Tensor:
    return _empty(*layout).fill_(value)


def copied(x: Tensor, *layout: Any) -> Tensor:
    return _empty(*layout).copy_(x)


def computed(op: str, a: Any, b: Any, alpha: Any, *layout: Any) -> Tensor:
    out = _empty(*layout)
    rules.compute(op, a, b, alpha, out.dtype, out)
    return out


def _empty(size: list[int], stride: list[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty_strided(size, stride, dtype=dtype, device=device)


def simplify(graph: Graph) -> None:
    """Rewrite a graph for inference, or the joint graph of a forward and a backward pass."""
    nodes = list(graph.nodes)
    last_forward = max((node for node in nodes if node.meta.get("partitioner_tag") == "is_forward"), default=nodes[-1])
    forward = {node for node in nodes if not node > last_forward}
    rewriter = _Rewriter(graph)
    for node in nodes:
        if node.op == "call_function" and node not in forward:
            rewriter.make_constants_again(node, forward)
        for made in rewriter.visit(node):
            if node in forward:
                forward.add(made)
    graph.eliminate_dead_code()


class _Rewriter:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.constants: dict[Node, Constant] = {}
        self.sizes: dict[Any, Node] = {}  # by symbolic expression
        self.remade: dict[Node, Node] = {}

    def visit(self, node: Node) -> list[Node]:
        """Rewrite one node, whose arguments have been. Returns what replaces it."""
        value = node.meta.get("val")
        if isinstance(value, torch.SymInt):
            if any(x in self.constants for x in node.all_input_nodes) and self._can_express(value):
                node.replace_all_uses_with(self._size(value, node))  # type: ignore[arg-type]
            else:
                self.sizes.setdefault(value.node.expr, node)
        if node.op != "call_function" or not _is_dense(value):
            return []
        assert isinstance(value, Tensor)
        source: Any = node.args[0] if node.target is operator.getitem else node  # of several results, or the only one
        first = self._constant(source.args[0]) if source.args else None
        if rules.is_view(source.target):
            if first is not None and rules.survives_view(first, value_of(source.args[0]), value):
                self.constants[node] = first
            return []
        call = self._simpler(source, first) if self._can_express(*value.shape, *value.stride()) else None
        if call is None:
            return []
        made = self._emit(call, node, like=node)
        node.replace_all_uses_with(made)
        return [made]

    def make_constants_again(self, node: Node, forward: set[Node]) -> None:
        """Give a node of the backward pass constants of its own, so that none is saved for it."""
        for x in node.all_input_nodes:
            if x in forward and x in self.constants and self._can_express(*value_of(x).shape, *value_of(x).stride()):
                if x not in self.remade:
                    self.remade[x] = self._emit(self.constants[x], node, like=x)
                node.replace_input_with(x, self.remade[x])

    def _simpler(self, node: Any, first: Constant | None) -> Constant | tuple[Any, ...] | None:
        """The constant that a node's results are, or a cheaper (function, *arguments), or None."""
        target = node.target
        if target in _FACTORIES:
            return None if node.kwargs.get("pin_memory") else _FACTORIES[target]
        if not any(x in self.constants for x in node.all_input_nodes):
            return None
        if target in rules.OPERATORS:
            alpha = node.args[2] if node.args[2:] else node.kwargs.get("alpha", 1)
            return self._arithmetic(rules.OPERATORS[target], node.args[0], node.args[1], alpha)
        if target is torch.ops.tilewise.arithmetic.default:
            return self._arithmetic(node.args[0], *with_number(*node.args[1:4]), node.args[4])
        if target in rules.COPIES:
            return first
        if target is aten.copy.default:  # z.copy_(x), or z[:] = x
            return self._constant(node.args[1]) or (copied, node.args[1])
        if target is torch.ops.tilewise.sum_to.default and self._constant(node.args[1]) is ONE:
            if keeps_layout(node, (node.args[0], None, *node.args[2:])):
                node.update_arg(1, None)
        if target in _PRODUCTS or target in rules.SUMS or target is torch.ops.tilewise.sum_to.default:
            return ZERO if any(self._constant(x) is ZERO for x in node.args[:2]) else None
        gradients = _incoming_gradients(node)
        return ZERO if gradients and all(self._constant(x) is ZERO for x in gradients) else None

    def _arithmetic(self, op: str, a: Any, b: Any, alpha: Any) -> Constant | tuple[Any, ...] | None:
        terms = [self._constant(x) or x for x in (a, b)]
        tensors = [isinstance(x, Node) and isinstance(value_of(x), Tensor) for x in terms]
        if any(is_tensor and not _is_dense(value_of(x)) for x, is_tensor in zip(terms, tensors, strict=True)):
            return None
        # A number that is known only at run time stays a Node, and equals neither 0 nor 1.
        values = [None if is_tensor else x for x, is_tensor in zip(terms, tensors, strict=True)]
        outcome = rules.RULES[op](values[0], values[1], alpha)
        if isinstance(outcome, Same):
            return copied, terms[outcome.operand]
        return outcome or (computed, op, *terms, alpha)

    def _constant(self, x: Any) -> Constant | None:
        return self.constants.get(x) if isinstance(x, Node) else None

    def _emit(self, call: Constant | tuple[Any, ...], before: Node, like: Node) -> Node:
        """Insert a call whose result is laid out as that of `like`."""
        function, *arguments = (filled, call.value) if isinstance(call, Constant) else call
        value = value_of(like)
        size, stride = ([self._size(n, before) for n in sizes] for sizes in (value.shape, value.stride()))
        made = self._insert(function, (*arguments, size, stride, value.dtype, value.device), value, before)
        if isinstance(call, Constant):
            self.constants[made] = call
        return made

    def _insert(self, function: Callable[..., Any], arguments: tuple[Any, ...], value: Any, before: Node) -> Node:
        with self.graph.inserting_before(before):
            made = self.graph.call_function(function, arguments)
        made.meta = {key: before.meta[key] for key in _INHERITED if key in before.meta} | {"val": value}
        return made

    def _can_express(self, *sizes: Any) -> bool:
        symbolic = [size.node.expr for size in sizes if isinstance(size, torch.SymInt)]
        return all(expr in self.sizes or expr.free_symbols <= self.sizes.keys() for expr in symbolic)

    def _size(self, size: Any, before: Node) -> int | Node:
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


# The partitioner reads from these which pass a node belongs to, and whether it is checkpointed.
_INHERITED = ("partitioner_tag", "recompute", "ac_graph_id")


def _incoming_gradients(node: Any) -> list[Any]:
    """The gradients that a backward operator, ours or PyTorch's, is linear in. Other operators have none."""
    schema = getattr(node.target, "_schema", None)
    if schema is None or not schema.name.endswith(("_backward", "_backward_data")):
        return []
    prefixes = {"aten": ("grad",), "tilewise": ("d",)}.get(node.target.namespace, ())
    pairs = zip(schema.arguments, node.args, strict=False)
    found = [x for argument, x in pairs if argument.name.startswith(prefixes) and "Tensor" in str(argument.type)]
    return [x for x in found if x is not None]


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.strided and not value.is_nested


def value_of(node: Any) -> Any:
    """What tracing found a node to be: a fake tensor, several, or a symbolic number."""
    return node.meta.get("val")


def surely_equal(a: Any, b: Any) -> bool:
    """Whether sizes, or sequences of them, are equal for every input that the graph takes."""
    return statically_known_true(sym_eq(a, b))


def same_layout(a: Tensor, b: Tensor) -> bool:
    if not surely_equal(tuple(a.shape), tuple(b.shape)):
        return False
    return all(
        surely_equal(n, 1) or surely_equal(s, t) for n, s, t in zip(a.shape, a.stride(), b.stride(), strict=True)
    )


def keeps_layout(node: Any, args: Any, values: Callable[[Node], Any] = value_of) -> bool:
    """Whether a node's results would be laid out as they are, if it had other arguments."""
    found = node.target(*map_arg(args, values), **map_arg(node.kwargs, values))
    pairs = zip(tree_leaves(found), tree_leaves(value_of(node)), strict=True)
    return all(same_layout(new, old) for new, old in pairs if isinstance(old, Tensor))
