"""Cross-entropy without a float32 copy of the logits, and if asked without the logits."""

import warnings
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from tilewise.autograd.loss import LinearCrossEntropy
from tilewise.autograd.ops import CrossEntropy
from tilewise.nn import functional as F
from tilewise.nn.graph import nodes, steps
from tilewise.nn.graph.nodes import CASTS, example, has_one_reader, name, same_shape, step

_SETTINGS = ("ignore_index", "reduction", "label_smoothing")
_VIEWS = ("view", "reshape", "flatten", "contiguous")


def _is_loss(node: Node) -> bool:
    if step(node) != steps.Call(function=F.cross_entropy) or example(node) is None:
        return False
    is_usual = node.kwargs["size_average"] is node.kwargs["reduce"] is node.kwargs["weight"] is None
    return is_usual and not any(isinstance(node.kwargs[setting], Node) for setting in _SETTINGS)


def without_wide_copy(node: Node) -> None:
    """cross_entropy(logits.float()): the kernel widens as it loads."""
    if not _is_loss(node):
        return
    given: Any = node.kwargs
    cast: Any = node.args[0]
    while has_one_reader(cast) and name(cast) in (*_VIEWS, "getitem"):
        cast = cast.args[0]
    if name(cast) in CASTS and has_one_reader(cast) and example(cast).dtype == torch.float32:
        narrow = example(cast.args[0])
        is_exact = narrow.dtype in (torch.bfloat16, torch.float16) and narrow.device == example(cast).device
        is_alike = same_shape(narrow.stride(), example(cast).stride())
        if is_exact and is_alike and not example(given["target"]).is_floating_point() and nodes.can_join(cast, node):
            nodes.bypass(cast, cast.args[0])
    op = CrossEntropy(given["ignore_index"], given["reduction"], float(given["label_smoothing"]))
    op = op.with_(widens=example(node).dtype == torch.float32)
    nodes.replace([node], steps.Call(function=op), node.args[0], given["target"], None)


def without_logits(node: Node) -> None:
    """cross_entropy(linear(x)), a chunk of logits at a time. Where the graph returned them, it returns None."""
    op = getattr(step(node), "function", None)
    if not isinstance(op, CrossEntropy) or not example(node).requires_grad or node.args[2] is not None:
        return
    chain: list[Any] = [node.args[0]]
    while name(chain[0]) in _VIEWS:
        chain.insert(0, chain[0].args[0])
    head, rows = chain[0], example(chain[-1])
    others = {reader for x in chain for reader in x.users} - {*chain, node}
    is_head = step(head) == steps.Dense() and not head.kwargs and same_shape(rows.shape[1:], example(head).shape[-1:])
    if not (is_head and all(reader.op == "output" for reader in others) and nodes.can_join(*chain, node)):
        warnings.warn("logits=False has no effect: more than the loss reads or changes the logits", stacklevel=1)
        return
    for output in others:
        output.args = torch.fx.map_arg(output.args, lambda x: None if x in chain else x)  # type: ignore[assignment]
    fused = LinearCrossEntropy(op.ignore_index, op.reduction, op.label_smoothing, op.widens)
    x, weight, bias = head.args
    flat = nodes.insert(node, _ROWS, x)
    nodes.replace([*chain, node], steps.Call(function=fused), flat, weight, node.args[1], bias, None)


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


_ROWS = steps.Inline(function=_rows)
