"""`multi_head_attention_forward` is one node to Dynamo. This opens it, so that its projections become ours."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from tilewise.nn.graph import nodes, steps
from tilewise.nn.graph.nodes import example, insert, name, pick

_FUNCTION = torch.nn.functional.multi_head_attention_forward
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
        dense = insert(node, steps.Dense(), x, weight, bias)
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
    options = {option: given[option] for option in ("num_heads", "is_causal", "need_weights", "average_attn_weights")}
    p = given["dropout_p"] if given["training"] else 0.0
    attended = insert(node, _ATTEND, projected, *masks, length=int(is_batch_first), p=p, **options)
    attended.meta = node.meta | {"example_value": None, "function": "attention"}
    heads = pick(attended, 0, like=example(inputs[0]).to(example(result).dtype))
    last = linear(heads, given["out_proj_weight"], given["out_proj_bias"])
    last.meta["example_value"] = example(result)
    if 1 in results:
        nodes.bypass(results[1], pick(attended, 1, like=example(results[1])))
    result.replace_all_uses_with(last)
    nodes.erase([*filter(_swaps, node.all_input_nodes), node, results[0], result])


def _swaps(node: Node) -> bool:
    return name(node) == "transpose" and node.args[1:] in ((0, 1), (1, 0))


def _attend(
    projected: list[Tensor],
    mask: Tensor | None,
    padding: Tensor | None,
    *,
    length: int,
    p: float,
    num_heads: int,
    is_causal: bool,
    need_weights: bool,
    average_attn_weights: bool,
) -> tuple[Tensor, Tensor | None]:
    """From the projections, whose dimension `length` counts the tokens, to the joined heads and the weights."""
    parts = projected[0].unflatten(-1, (3, -1)).unbind(-2) if len(projected) == 1 else projected
    query, key, value = (x.unflatten(-1, (num_heads, -1)).movedim(length, 2) for x in parts)
    is_causal = is_causal and padding is None and not need_weights  # it is only a hint at what the mask holds
    mask = None if is_causal or mask is None else mask if mask.dim() == 2 else mask.unflatten(0, (-1, num_heads))
    if padding is not None:
        mask = padding[:, None, None] if mask is None else mask + padding[:, None, None]
    if not need_weights:
        heads = torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, p, is_causal)
        return heads.movedim(2, length).flatten(-2), None
    scores = (query * query.shape[-1] ** -0.5) @ key.mT
    weights = torch.nn.functional.dropout((scores if mask is None else scores + mask.to(scores.dtype)).softmax(-1), p)
    return (weights @ value).movedim(2, length).flatten(-2), weights.mean(1) if average_attn_weights else weights


_ATTEND = steps.Inline(function=_attend)
