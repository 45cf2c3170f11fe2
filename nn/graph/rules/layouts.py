"""Our kernels may lay a result out otherwise than PyTorch's. This puts PyTorch's strides back where they can be seen:
in what the graph returns, in what it takes a `view` of, and in what it hands to other code."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Graph, Node

from tilewise.kernels.runtime import internals
from tilewise.nn.graph import nodes, steps
from tilewise.nn.graph.nodes import example

_NEED_STRIDES = ("view", "view_as", "as_strided", "view_as_complex", "stride", "is_contiguous")
_MAY_COPY = ("contiguous", "reshape", "flatten")


def restore(graph: Graph) -> None:
    makers: dict[torch.UntypedStorage, Node] = {}  # views and in-place results share their maker's storage
    touched: set[Node] = set()  # by a step, however indirectly
    seen: set[Node] = set()
    exposed: set[Node] = set()  # to writes
    for node in graph.nodes:
        if nodes.step(node) or not touched.isdisjoint(node.all_input_nodes):
            touched.add(node)
        if _is_dense(node):
            makers.setdefault(example(node).untyped_storage(), node)
        if node.op == "output" or nodes.name(node) in _NEED_STRIDES or nodes.is_barrier(node):
            reads = {makers[example(x).untyped_storage()] for x in node.all_input_nodes if _is_dense(x)}
            seen |= reads
            exposed |= set() if nodes.name(node) in _NEED_STRIDES else reads
    # These copy or not, by the strides of what they read. A write to their result can tell which.
    sources = [node.args[0] for node in seen if nodes.name(node) in _MAY_COPY and node in exposed]
    seen |= {makers[example(x).untyped_storage()] for x in sources}
    for node in sorted(seen & touched):
        strides = [internals.hint_of(stride) for stride in example(node).stride()]
        order = tuple(sorted(range(len(strides)), key=lambda dim: -strides[dim]))
        if len(order) > 1 and not _is_contiguous(node, order):
            readers = list(node.users)
            restored = nodes.insert(node.next, _LAID_OUT, node, order, like=example(node))
            for reader in readers:
                reader.replace_input_with(node, restored)


def _is_dense(node: Node) -> bool:
    return internals.is_fake(example(node)) and example(node).layout is torch.strided


def _is_contiguous(node: Node, order: Sequence[int]) -> bool:
    """Whether both PyTorch's result and ours are known to be."""
    source = node.args[0] if nodes.name(node) == "getitem" else node
    is_known = nodes.step(source, steps.Dense | steps.Projections) or nodes.name(node) == "contiguous"
    return bool(is_known) and list(order) == sorted(order)


def _laid_out(x: Tensor, order: tuple[int, ...]) -> Tensor:
    """x, or a copy whose dimensions lie in memory in this order."""
    if x.permute(order).is_contiguous():
        return x
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)


_LAID_OUT = steps.Inline(function=_laid_out)
