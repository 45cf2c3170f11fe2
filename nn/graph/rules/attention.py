"""`multi_head_attention_forward` is one node to Dynamo. This opens it, so that its projections become ours."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from tilewise.nn.graph import nodes, steps
from tilewise.nn.graph.nodes import example, insert, name, pick

_FUNCTION = torch.nn.functional.multi_head_attention_forward
_ATTENTION = torch.nn.functional.scaled_dot_product_attention
_UNUSUAL = ("bias_k", "bias_v", "add_zero_attn", "static_k", "static_v")


def multi_head(node: Node) -> None:
    given = nodes.arguments(node, _FUNCTION) if node.target is _FUNCTION else None
    if not given or any(given[option] for option in _UNUSUAL) or example(given["query"]).dim() != 3:
        return
    masks = given["attn_mask"], given["key_padding_mask"]
    if any(mask is not None and not example(mask).is_floating_point() for mask in masks):
        return
    results: dict[Any, Any] = {reader.args[1]: reader for reader in node.users if name(reader) == "getitem"}
    inputs, result = [given["query"], given["key"], given["value"]], results.get(0)
    if result is None or len(results) != len(node.users):
        return
    # With batch_first, the layer transposes the inputs and the result. The products are better off without that.
    is_batch_first = nodes.has_one_reader(result) and all(map(_swaps, [*inputs, *result.users]))
    if is_batch_first:
        inputs, result = [x.args[0] for x in inputs], next(iter(result.users))

    def linear(x: Node, weight: Node, bias: Node | None) -> Node:
        like = torch.nn.functional.linear(example(x), example(weight)).to(example(result).dtype)
        dense = insert(node, torch.nn.functional.linear, x, weight, bias)
        dense.meta = node.meta | {"example_value": like, "function": "linear"}
        return dense

    def thirds(packed: Node | None) -> list[Any]:
        if packed is None:
            return [None] * 3
        chunks = insert(node, torch.chunk, packed, 3)
        return [pick(chunks, i, like) for i, like in enumerate(example(packed).chunk(3))]

    weight, bias = given["in_proj_weight"], given["in_proj_bias"]
    if given["use_separate_proj_weight"]:
        projected = list(map(linear, inputs, [given[f"{part}_proj_weight"] for part in "qkv"], thirds(bias)))
    elif inputs[0] is inputs[1] is inputs[2]:
        projected = [linear(inputs[0], weight, bias)]
    else:
        projected = list(map(linear, inputs, thirds(weight), thirds(bias)))
    p, length = given["dropout_p"] if given["training"] else 0.0, int(is_batch_first)
    is_causal = given["is_causal"] and masks[1] is None and not given["need_weights"]  # a hint at what the mask holds
    split = partial(_split, length=length, count=given["num_heads"])
    operands: Any = (projected, None if is_causal else masks[0], masks[1])
    likes, parts = split(*map_arg(operands, example)), insert(node, steps.Inline(function=split), *operands)
    query, key, value, mask = (None if like is None else pick(parts, i, like) for i, like in enumerate(likes))
    if given["need_weights"]:
        attended = insert(node, _WITH_WEIGHTS, query, key, value, mask, p, given["average_attn_weights"])
        attended.meta = node.meta | {"example_value": None, "function": "attention"}
        heads = pick(attended, 0, like=likes[0])
    else:
        heads = attended = insert(node, _ATTENTION, query, key, value, mask, p, is_causal)
        attended.meta = node.meta | {"example_value": torch.empty_like(likes[0]), "function": "attention"}
    heads = insert(node, _JOINED, heads, length, like=_joined(likes[0], length))
    last = linear(heads, given["out_proj_weight"], given["out_proj_bias"])
    last.meta["example_value"] = example(result)
    if 1 in results:
        nodes.bypass(results[1], pick(attended, 1, like=example(results[1])) if given["need_weights"] else None)
    result.replace_all_uses_with(last)
    nodes.erase([*filter(_swaps, node.all_input_nodes), node, results[0], result])


def _swaps(node: Node) -> bool:
    return name(node) == "transpose" and node.args[1:] in ((0, 1), (1, 0))


def _split(projected: list[Tensor], mask: Tensor | None, padding: Tensor | None, length: int, count: int) -> list[Any]:
    """From the projections, whose dimension `length` counts the tokens, to `count` heads of each and one mask."""
    parts = projected[0].unflatten(-1, (3, -1)).unbind(-2) if len(projected) == 1 else projected
    if mask is not None and mask.dim() == 3:
        mask = mask.unflatten(0, (-1, count))
    if padding is not None:
        mask = padding[:, None, None] if mask is None else mask + padding[:, None, None]
    return [*(x.unflatten(-1, (count, -1)).movedim(length, 2) for x in parts), mask]


def _with_weights(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, p: float, averages: bool) -> list[Tensor]:
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    weights = torch.nn.functional.dropout((scores if mask is None else scores + mask.to(scores.dtype)).softmax(-1), p)
    return [weights @ v, weights.mean(1) if averages else weights]


def _joined(heads: Tensor, length: int) -> Tensor:
    return heads.movedim(2, length).flatten(-2)


_WITH_WEIGHTS, _JOINED = steps.Inline(function=_with_weights), steps.Inline(function=_joined)
