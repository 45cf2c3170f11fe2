"""`torch.nn.MultiheadAttention`, with its projections on our kernels."""

from collections.abc import Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as torch_functional

from tilewise.kernels.runtime import uses_kernels
from tilewise.nn import functional as F
from tilewise.nn.convert.attention import Attention, Split
from tilewise.nn.convert.redirect import Scope, redirected
from tilewise.nn.fusion import Affine, OwnWork
from tilewise.nn.module import home_of


class OwnProjection(OwnWork):
    """`out_proj`, which PyTorch's layer reads and never calls."""

    channel_dim = -1
    fused, result_shape = Affine.fused, Affine.result_shape  # type: ignore[assignment]

    def operands(self) -> tuple[Tensor, Tensor | None]:
        layer: Any = self.module.out_proj
        return layer.weight, layer.bias


class MultiheadAttention(Attention, torch.nn.MultiheadAttention):
    """Self-attention without masks runs on views of one product. Any other call runs PyTorch's own `forward`."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        forward: Any = torch.nn.MultiheadAttention.forward
        # A tensor subclass may look for the original's very functions.
        if not uses_kernels(query, key, value, self.out_proj.weight):
            return forward(self, query, key, value, *args, **kwargs)
        if self._is_plain((query, key, value, *args), kwargs):
            return OwnProjection(self)(self._attend(query)[0]), None
        return redirected(forward, _with_our_linear)(self, query, key, value, *args, **kwargs)

    def _body_and_ending(self, args: Sequence[object], kwargs: dict[str, object], count: int) -> Split | None:
        return Split(self._attend, [OwnProjection(self)]) if count == 2 and self._is_plain(args, kwargs) else None

    def _is_plain(self, args: Sequence[object], kwargs: dict[str, object]) -> bool:
        if torch.compiler.is_compiling() or len(args) != 3 or not args[0] is args[1] is args[2]:
            return False
        if "need_weights" not in kwargs or any(value is not _PLAIN.get(name, ...) for name, value in kwargs.items()):
            return False
        weight = self.in_proj_weight
        if weight is None or self.bias_k is not None or self.add_zero_attn or not uses_kernels(weight):
            return False
        replaced = torch.nn.MultiheadAttention.forward, torch_functional.multi_head_attention_forward
        if not all(home_of(function).startswith("torch.nn.") for function in replaced):  # a tool has patched one
            return False
        return self.training or (weight.requires_grad and torch.is_grad_enabled())  # or PyTorch has a fast path

    def _attend(self, x: Tensor, *_: object, **__: object) -> tuple[Tensor, None]:
        """All but the last projection. PyTorch's own code copies the queries, keys and values, and their gradients."""
        if x.dim() not in (2, 3) or x.is_nested or x.shape[-1] != self.embed_dim:
            torch.nn.MultiheadAttention.forward(self, x, x, x)  # it has the better message
        length = x.dim() - 2 if self.batch_first else 0
        packed = F.linear(x, self.in_proj_weight, self.in_proj_bias).unflatten(-1, (3, self.num_heads, self.head_dim))
        query, key, value = (part.movedim(length, -2) for part in packed.unbind(-3))
        y = torch_functional.scaled_dot_product_attention(
            query, key, value, None, self.dropout if self.training else 0.0
        )
        return y.movedim(-2, length).flatten(-2), None


_PLAIN: dict[str, object] = {"need_weights": False, "attn_mask": None, "key_padding_mask": None, "is_causal": False}


def _with_our_linear(value: object) -> object:
    if value is torch_functional.linear:
        return F.linear
    if value is torch_functional:
        return Scope(vars(value), _with_our_linear)
    if isinstance(value, FunctionType) and "linear" in value.__code__.co_names:
        return redirected(value, _with_our_linear)
    return value
