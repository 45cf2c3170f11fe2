"""Cross-entropy without a float32 copy of the logits, and as one operator with the linear layer that makes them."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from tilewise.autograd.loss import LinearCrossEntropy
from tilewise.autograd.ops import CrossEntropy
from tilewise.kernels.activation import builtin
from tilewise.kernels.runtime import internals
from tilewise.nn import functional as F
from tilewise.nn.graph import nodes, steps
from tilewise.nn.graph.nodes import CASTS, example, has_one_reader, name, same_shape, step

_SETTINGS = ("ignore_index", "reduction", "label_smoothing")
_VIEWS = ("view", "reshape", "flatten", "contiguous")
_TANH = steps.Activate(activation=builtin.tanh)
_LEAST_LOGITS = 2**24  # a pass over fewer takes no longer than the launches that fusing adds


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
    if not (chain := _way_from_head(node)):
        return
    is_read = chain[0].meta.get("is_hooked") or any(reader.op != "output" for reader in _other_readers(chain))
    if is_read or not _fuse(chain, whole=False):
        warnings.warn("logits=False has no effect: more than the loss reads or changes the logits", stacklevel=1)


def unread_logits(node: Node) -> None:
    """cross_entropy(linear(x)), where nothing else reads the logits: their gradient replaces them at once.

    That spares a pass over them. It costs the weight's gradient in float32, which takes longer with few rows.
    """
    if (chain := _way_from_head(node)) and not _other_readers(chain) and step(chain[0]) == steps.Dense():
        logits, weight = example(node.args[0]), example(chain[0].args[1])
        rows, classes, width = (internals.hint_of(n) or 0 for n in (logits.shape[0], *weight.shape))
        is_large = rows * classes >= _LEAST_LOGITS and (rows >= 4 * width or not weight.requires_grad)
        if is_large and step(node).function.can_run_ahead(example(chain[0]).dtype, example(node.args[1]), None):
            _fuse(chain, whole=True)


def _way_from_head(node: Node) -> list[Any]:
    """Of a loss that is to be differentiated: the calls that only view, widen, scale or cap its logits, and itself.

    Whatever made the logits comes first.
    """
    op = getattr(step(node), "function", None)
    if not isinstance(op, CrossEntropy) or not example(node).requires_grad or node.args[2] is not None:
        return []
    chain: list[Any] = [node.args[0], node]
    while source := _source(chain[0]):
        chain.insert(0, source)
    return chain


def _source(node: Node) -> Any:
    if name(node) in CASTS:
        x, y = example(node.args[0]), example(node)
        return node.args[0] if y.dtype == torch.float32 and x.itemsize == 2 and x.device == y.device else None
    return node.all_input_nodes[0] if name(node) in _VIEWS or step(node) == _TANH or _factor(node) != 1 else None


def _factor(node: Any) -> float:
    """By which it multiplies its one tensor, or else 1."""
    factors = [b for _, b in nodes.operands(node, "mul") if isinstance(b, int | float) and b]
    factors += [1 / b for _, b in nodes.operands(node, "div")[:1] if isinstance(b, int | float) and b]
    return factors[0] if factors and math.isfinite(factors[0]) else 1.0


def _other_readers(chain: list[Node]) -> set[Node]:
    return {reader for x in chain[:-1] for reader in x.users} - set(chain)


def _fuse(chain: list[Any], whole: bool) -> bool:
    head, node = chain[0], chain[-1]
    caps = [i for i, x in enumerate(chain) if step(x) == _TANH]
    is_head = step(head) == steps.Dense() and not head.kwargs and len(caps) <= 1
    if not (is_head and same_shape(example(node.args[0]).shape[1:], example(head).shape[-1:])):
        return False
    x, weight, bias = head.args
    is_broadcast = bias is not None and not same_shape(example(bias).shape, example(weight).shape[:1])
    if is_broadcast or not nodes.can_join(*chain):
        return False
    for output in _other_readers(chain):
        output.args = torch.fx.map_arg(output.args, lambda x: None if x in chain[:-1] else x)  # type: ignore[assignment]
    # b * tanh(a * x) is a scale of a * b, under a cap of |b|.
    scale = math.prod(map(_factor, chain))
    cap = abs(math.prod(map(_factor, chain[caps[0] :]))) if caps else None
    op = step(node).function
    fused = LinearCrossEntropy(op.ignore_index, op.reduction, op.label_smoothing, op.widens, scale, cap, whole=whole)
    nodes.replace(chain, steps.Call(function=fused), nodes.insert(node, _ROWS, x), weight, node.args[1], bias, None)
    return True


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


_ROWS = steps.Inline(function=_rows)
