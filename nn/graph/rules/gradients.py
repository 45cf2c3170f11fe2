"""A tensor that has several readers gets several gradients. These rules have a kernel add them up, and not autograd."""

from dataclasses import replace as changed
from typing import Any

from torch.fx import Node

from tilewise.nn.graph import nodes, steps
from tilewise.nn.graph.nodes import example, step


def side_by_side(node: Node) -> None:
    """Linear layers that read one tensor, as attention's do, share their backward pass."""
    if step(node) != steps.Dense() or node.kwargs:
        return
    x: Any = node.args[0]
    group = [node]
    for other in sorted(x.users):
        if other > node and step(other) == steps.Dense() and not other.kwargs and other.args[0] is x:
            is_ready = all(operand < node for operand in other.all_input_nodes)
            group += [other] if is_ready and not any(map(nodes.is_barrier, nodes.between(node, other))) else []
    if len(group) > 1:
        together = nodes.insert(node, steps.Projections(), x, *[p for layer in group for p in layer.args[1:]])
        together.meta |= {"is_ours": True, "parts": tuple(part for layer in group for part in layer.meta["parts"])}
        for i, layer in enumerate(group):
            nodes.bypass(layer, nodes.pick(together, i, like=example(layer)))


def fork(node: Node) -> None:
    """A step also returns its input, for a skip connection. Its backward then gets that one's gradient, and adds it."""
    x: Any = node.args[0] if step(node, steps.Layer | steps.Projections | steps.Call) else None
    if not isinstance(x, Node) or step(node, steps.Inline):
        return
    later = []
    for reader in sorted(x.users):
        is_copying = nodes.is_fresh(reader) and not nodes.is_barrier(reader) and not nodes.name(reader).endswith("_")
        if reader > node and is_copying and not any(map(nodes.is_barrier, nodes.between(node, reader))):
            later.append(reader)
    if later and not nodes.is_opaque(node):
        readers, node.target = list(node.users), changed(step(node), forks=True)
        result, passed = nodes.pick(node, 0, like=example(node)), nodes.pick(node, 1, like=example(x))
        node.meta["example_value"] = None
        for reader in readers:
            reader.replace_input_with(node, result)
        for reader in later:
            reader.replace_input_with(x, passed)
