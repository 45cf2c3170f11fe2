"""What one of PyTorch's operators costs on CUDA, given its call on meta tensors.

It is one launch that moves each operand once, unless `_passes` knows better. So where this is wrong, it favours
PyTorch: memsets, scratch memory and the padding of cuBLAS's and cuDNN's tiles are all free.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from tilewise.kernels.costs.cost import Cost, bytes_of
from tilewise.kernels.runtime import internals
from tilewise.kernels.runtime.introspection import OperatorCall, tensors_in

# Besides views and allocations, these start no kernel.
_FREE = {"set_", "resize_", "_unsafe_view", "_local_scalar_dense", "scalar_tensor", "lift_fresh"}
_FILLS = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "fill_", "zero_"}
_ATTENTION = internals.efficient_attention.__name__
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def operator_cost(call: OperatorCall, result: object) -> Cost:
    written = [y for y in tensors_in(result) if y.is_meta and y.numel()]
    is_view = call.operator.is_view or torch.Tag.inplace_view in call.operator.tags
    if is_view or call.name in _FREE or "empty" in call.name or not written:
        return Cost()
    passes = _passes(call.name, call.arguments, written)
    return Cost(len(passes), sum(passes), _multiplies(call.name, call.arguments, written[0]))


def is_product(call: OperatorCall) -> bool:
    """Whether it is a matrix product, a convolution or attention: what is left if all else is fused into those."""
    return call.name in ("mm", "bmm", "addmm", "baddbmm") or call.name.startswith(("convolution", _ATTENTION))


def _passes(name: str, given: dict[str, Any], written: Sequence[Tensor]) -> list[int]:
    """The bytes that each of its launches moves. One that only combines a few sums counts as 0."""
    everything = bytes_of([x for x in tensors_in(given) if x.is_meta], written)
    result, x = bytes_of(written[0]), given.get("input")
    match name:  # each comment lists the operator's launches in order
        case _ if name in _FILLS:
            return [result]
        case "copy_" | "embedding" | "index" | "index_select" | "gather":  # of the first operand, only these elements
            first = bytes_of(next(iter(given.values())))
            return [everything - first + (0 if name == "copy_" else min(result, first))]
        case "index_copy_":
            return [2 * bytes_of(given["source"])]
        case "nll_loss_forward":
            return [everything - bytes_of(given["self"])]
        case "nll_loss_backward":  # a fill, and then one element a row
            return [result, bytes_of(given["target"])]
        case "max_pool2d_with_indices_backward":  # a fill, and then the indices in the place of the input
            return [result, everything - bytes_of(given["self"])]
        case "avg_pool2d_backward":
            return [everything - bytes_of(given["self"])]
        case "_softmax_backward_data":  # first the product of its operands
            return [everything, everything]
        case "convolution":
            bias = [2 * result] if given["bias"] is not None and not _is_native_depthwise(given) else []
            return [everything, *_transposes(given, written[0]), *bias]
        case "convolution_backward":  # each gradient apart
            dy, (*wanted, wants_bias) = given["grad_output"], given["output_mask"]
            gradient = [bytes_of(dy, x, given["weight"]), *_transposes(given, dy)]
            return gradient * sum(wanted) + ([bytes_of(dy)] if wants_bias else [])
        case "native_batch_norm" if given["training"] and not _has_cudnn_norm(x):  # statistics, running ones, result
            return [bytes_of(x), 0, everything]
        case "native_batch_norm_backward" if _is_channels_last(x) and not _has_cudnn_norm(x):  # sums, dx
            return [bytes_of(given["grad_out"], x), everything]
        case "native_layer_norm_backward" if any(given["output_mask"][1:]):  # dx, the parameters' gradients
            return [everything, bytes_of(given["grad_out"], x)]
        case "native_group_norm":  # statistics, scale and shift, result
            return [bytes_of(x), 0, everything]
        case "native_group_norm_backward":  # sums, two for the factors, dx, the parameters' gradients
            return [bytes_of(given["grad_out"], x), 0, 0, everything, 0]
        case _ if name == f"{_ATTENTION}_backward":  # the rows' sums of dout * out, the gradients, a cast of dq
            return [bytes_of(given["grad_out_"], given["out"]), everything - bytes_of(given["out"]), 0]
    return [everything]


def _multiplies(name: str, given: dict[str, Any], result: Tensor) -> int:
    """PyTorch's own counter takes a grouped weight gradient for a dense one, and ignores that attention is causal."""
    if name in ("mm", "bmm", "addmm", "baddbmm"):
        return result.numel() * given["batch2" if name == "baddbmm" else "mat2"].shape[-2]
    if name in ("convolution", "convolution_backward") and not _is_depthwise(given):
        positions = given["input"] if given["transposed"] else given.get("grad_output", result)
        products = sum(given["output_mask"][:2]) if "output_mask" in given else 1
        return positions.numel() * math.prod(given["weight"].shape[1:]) * products
    if name.startswith(_ATTENTION):
        query, value = given["query"], given["value"]
        scores = attention_scores(query, given["key"], bool(given.get("is_causal")))
        with_keys, with_values = (3, 2) if name.endswith("backward") else (1, 1)  # products. Backward has scores again
        return scores * (with_keys * query.shape[-1] + with_values * value.shape[-1])
    return 0


def attention_scores(query: Tensor, key: Tensor, is_causal: bool) -> int:
    """How many scores attention needs. By custom, a causal square counts as half of a full one."""
    queries, keys = query.shape[-2], key.shape[-2]
    side = min(queries, keys)
    twice = side**2 + 2 * (queries - side) * keys if is_causal else 2 * queries * keys
    return math.prod(query.shape[:-2]) * twice // 2


def _transposes(given: dict[str, Any], y: Tensor) -> list[int]:
    """cuDNN's tensor-core kernels are channels-last, so it transposes other operands on the way in and out."""
    x, weight = given["input"], given["weight"]
    if _gives_channels_last(given) or _is_depthwise(given) or math.prod(weight.shape[2:]) == 1:
        return []
    return [2 * bytes_of(operand) for operand in (x, weight, y)]


def _is_depthwise(given: dict[str, Any]) -> bool:
    return given["groups"] > 1 and given["groups"] == given["input"].shape[1]


def _is_native_depthwise(given: dict[str, Any]) -> bool:
    """PyTorch's own kernel adds the bias itself. After cuDNN's, that is another pass."""
    return _is_depthwise(given) and not given["transposed"] and not _gives_channels_last(given)


def _has_cudnn_norm(x: Any) -> bool:
    return x.dtype != torch.bfloat16 and x.dim() > 2


def _is_channels_last(x: Any) -> bool:
    return x.dim() in _CHANNELS_LAST and x.stride(1) == 1 and not x.is_contiguous()


def _gives_channels_last(given: dict[str, Any]) -> bool:
    return _is_channels_last(given["input"]) or _is_channels_last(given["weight"])


def in_cuda_layout(call: OperatorCall, result: Any) -> object:
    """cuDNN's convolution keeps channels-last, and 16-bit attention its query's layout. The meta ones do not."""
    if call.name == _ATTENTION and result[0].is_meta and result[0].element_size() == 2:
        query = call.arguments["query"]
        return (torch.empty_like(query), *result[1:]) if query.shape == result[0].shape else result
    if call.name == "convolution" and result.is_meta and _gives_channels_last(call.arguments):
        return torch.empty_like(result, memory_format=_CHANNELS_LAST[result.dim()])
    return result


@contextmanager
def fused_as_on_cuda() -> Iterator[None]:
    """On meta tensors, these are CUDA's one operator each, and do not fall apart into many."""
    library = torch.library.Library("aten", "IMPL")
    fused: dict[str, Callable[..., Tensor]] = {
        "scaled_dot_product_attention": _attention,
        "dropout": _dropout,
        "rms_norm": _rms_norm,
    }
    try:
        for name, function in fused.items():
            library.impl(name, function, "AutogradMeta")
        yield
    finally:
        internals.unregister(library)


def _attention(
    query: Tensor, key: Tensor, value: Tensor, mask: object = None, p: float = 0.0, causal: bool = False, **_: object
) -> Tensor:
    """The mask is left out, since it is small beside the operands."""
    operands = [x[(None,) * (4 - x.dim())].flatten(0, -4) for x in (query, key, value)]
    result = internals.efficient_attention(*operands, None, True, 0.0, causal)[0]
    return result if query.dim() == 4 else result.reshape(*query.shape[:-1], value.shape[-1])


def _dropout(input: Tensor, p: float, train: bool) -> Tensor:
    return torch.native_dropout(input, p, True)[0] if train and p else input


def _rms_norm(input: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: object = None) -> Tensor:
    """On CUDA, RMSNorm runs LayerNorm's kernels."""
    return torch.native_layer_norm(input, shape, weight, None, 0.0)[0]
