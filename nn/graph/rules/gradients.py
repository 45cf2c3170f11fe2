"""Rules for backward. Most have a kernel, and not autograd, add up the gradients of a tensor's several readers."""

from dataclasses import replace as changed
from typing import Any

import torch
from torch.fx import Graph, Node

from tilewise.kernels.runtime import internals
from tilewise.nn.graph import nodes, steps
from tilewise.nn.graph.nodes import example, step


def side_by_side(node: Node) -> None:
    """Linear layers that read one tensor, as attention's do, share their backward pass."""
    if step(node) != steps.Dense() or node.kwargs:
        return
    x: Any = node.args[0]
    others = [other for other in sorted(x.users) if other > node and step(other) == steps.Dense() and not other.kwargs]
    group = [node, *(other for other in others if other.args[0] is x and _meet(node, other) and _hoist(other, node))]
    if len(group) > 1:
        together = nodes.insert(node, steps.Projections(), x, *[p for layer in group for p in layer.args[1:]])
        together.meta |= {"is_ours": True, "parts": tuple(part for layer in group for part in layer.meta["parts"])}
        for i, layer in enumerate(group):
            nodes.bypass(layer, nodes.pick(together, i, like=example(layer)))


def _meet(first: Node, second: Node) -> bool:
    """Whether one call reads what follows from both. Two heads that never meet may have a backward pass each."""
    sides, node = ({first}, {second}), first.next
    while node.op != "output":
        reads = [side for side in sides if not side.isdisjoint(node.all_input_nodes)]
        if len(reads) == 2:
            return True
        for side in reads:
            side.add(node)
        node = node.next
    return False


def _hoist(layer: Node, place: Node) -> bool:
    """Make the layer's operands ready before an earlier place, if it could run there."""
    late: list[Any] = [operand for operand in layer.all_input_nodes if operand > place]
    if len(late) == 1 and nodes.name(late[0]) == "t" and late[0].args[0] > place:  # x @ w.T has two transposes
        late.insert(0, late[0].args[0])
    are_views = all(nodes.name(x) == "t" for x in late) and all(x.args[0] < place for x in late[:1])
    if not are_views or any(map(nodes.is_barrier, nodes.between(place, layer))):
        return False
    for view in late:
        place.prepend(view)
    return True


def longer_cat(node: Node) -> None:
    """cat([a, b, c]) after cat([a, b]), as in DenseNet, reads that result. Its first reader can then `fork`."""
    given = nodes.arguments(node, lambda tensors, dim=0: None) if nodes.name(node) == "cat" else None
    if not given or not node.args or not isinstance(given["tensors"], list | tuple):
        return
    parts = list(given["tensors"])
    earlier, dim, its_parts = parts[0].meta.get("starts", (None, None, None))
    if dim == given["dim"] and its_parts == parts[: len(its_parts)] and example(earlier).dtype == example(node).dtype:
        if _is_only_read(earlier) and nodes.can_join(earlier, node):
            node.update_arg(0, [earlier, *parts[len(its_parts) :]])
    if len(parts) == 1 and _is_only_read(node) and all(nodes.can_join(node, reader) for reader in node.users):
        nodes.bypass(node, parts[0])
    else:
        parts[0].meta["starts"] = node, given["dim"], parts  # the last `cat` that starts with this tensor


def _is_only_read(node: Node) -> bool:
    return all(step(reader, steps.Layer) and not nodes.is_opaque(reader) for reader in node.users)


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


def spare_inputs(graph: Graph) -> None:
    """A step may save an input of which PyTorch saves a copy. So it gets a copy of one that is overwritten later."""
    written: set[torch.UntypedStorage] = set()
    for node in reversed(graph.nodes):
        tensors = [x for x in node.all_input_nodes if x in node.args and internals.is_fake(example(x))]
        if nodes.writes_first(node):
            written |= {example(x).untyped_storage() for x in tensors if x is node.args[0]}
        elif written and step(node) and any(example(x).requires_grad for x in tensors):
            for x in tensors:
                if example(x).untyped_storage() in written and not step(node, steps.Inline):
                    node.replace_input_with(x, nodes.insert(node, torch.clone, x, like=example(x).clone()))
