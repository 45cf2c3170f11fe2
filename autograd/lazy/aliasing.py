"""The second half of `lazy_init`'s pass: remove the copies that `simplify` made, where nobody could tell.

Nothing inside a functional graph is written to, so a copy matters only if its memory leaves the graph, or if a
later operator depends on its layout.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from tilewise.autograd.lazy.operators import is_view
from tilewise.autograd.lazy.simplify import added, copied, filled, maker, remove_unused, value_of

aten = torch.ops.aten

_ANY_STRIDES = {aten.mm, aten.addmm, aten.bmm, aten.sum, aten.mean, aten.cat}  # besides the pointwise operators


def remove_copies(graph: Graph, results: int | None = None, written: Sequence[int] = ()) -> None:
    """Replace each copy by its source, unless that would make two tensors outside the graph share memory.

    The first `results` outputs, by default all, reach the caller, and the rest are saved for the backward pass.
    The inputs numbered in `written` are overwritten after the graph has run, with its first outputs.
    """
    inputs, output = graph.find_nodes(op="placeholder"), graph.output_node()
    overwritten = [inputs[index] for index in written]
    # An operator that addresses storage itself also depends on where a tensor starts in it.
    offsets_matter = any("as_strided" in str(node.target) for node in graph.nodes)
    for copy in [node for node in graph.nodes if node.target is copied]:
        source = copy.args[-1]
        if not isinstance(source, Node) or not isinstance(value_of(source), Tensor):
            continue
        new, old = value_of(source), value_of(copy)
        if (new.dtype, new.device) != (old.dtype, old.device) or new.is_conj() or new.is_neg():
            continue
        root = _root(source)
        outputs = tree_leaves(output.args)
        roots = [_root(x) if isinstance(x, Node) else None for x in outputs]
        returned = roots[:results]
        saved = roots[len(returned) :]
        if copy in saved and (root in returned or root in overwritten):
            continue
        # After x += Zero, the write that follows the graph becomes x.copy_(x), which does nothing.
        goes_back = source in overwritten and outputs[overwritten.index(source)] is copy
        shared = root.op != "call_function" or root in roots
        if copy in returned and not goes_back and (shared or not _is_all_of(source, root)):
            continue

        fits = _same_layout(new, old) and (not offsets_matter or _surely_equal(new.storage_offset(), 0))
        if fits and (copy not in returned or source is root):
            copy.replace_all_uses_with(source)
        elif fits or (copy not in roots and all(_takes(user, copy, new.expand(old.shape)) for user in copy.users)):
            # Autograd forbids writing to a result that is a view, and does not know `_unsafe_view` for one.
            copy.target = aten._unsafe_view.default if fits else aten.expand.default
            copy.args = source, copy.args[0]
            copy.meta["val"] = new.expand(old.shape)
    remove_unused(graph)
    for node in [node for node in graph.nodes if node.target is filled]:
        min(node.users).prepend(node)  # memory is taken when it is first needed


def _root(node: Node) -> Node:
    """The node that owns the memory of this one."""
    while is_view(maker(node).target):
        node = maker(node).all_input_nodes[0]
    return node


def _is_all_of(view: Node, root: Node) -> bool:
    """A result that was a part of a larger tensor would keep the rest alive."""
    return _surely_equal(value_of(view).numel(), value_of(root).numel())


def _takes(user: Node, copy: Node, value: Tensor) -> bool:
    """Whether `user` could read `value`, which has other strides, for `copy`, and lay its results out as before."""
    target = user.target
    if target is copied or target is added:
        return True
    if not isinstance(target, torch._ops.OpOverload):
        return False
    takes_any = torch.Tag.pointwise in target.tags or target.overloadpacket in _ANY_STRIDES
    if not takes_any and target.namespace != "tilewise":
        return False
    args, kwargs = map_arg((user.args, user.kwargs), lambda node: value if node is copy else value_of(node))
    pairs = zip(tree_leaves(target(*args, **kwargs)), tree_leaves(value_of(user)), strict=True)
    return all(_same_layout(new, old) for new, old in pairs if isinstance(old, Tensor))


def _same_layout(a: Tensor, b: Tensor) -> bool:
    if not _surely_equal(tuple(a.shape), tuple(b.shape)):
        return False
    dims = zip(a.shape, a.stride(), b.stride(), strict=True)
    return all(_surely_equal(size, 1) or _surely_equal(first, second) for size, first, second in dims)


def _surely_equal(a: object, b: object) -> bool:
    """Whether sizes, or sequences of them, are equal for every input that the graph takes."""
    return statically_known_true(sym_eq(a, b))
