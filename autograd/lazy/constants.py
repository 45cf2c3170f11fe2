"""Making and recognising lazy constants."""

from typing import Any

import torch
from torch import Tensor

from tilewise.autograd.lazy.tensor import LazyTensor, make, meta_like, resolve
from tilewise.kernels.runtime.deferred import constant_of


def zeros(*size: Any, **options: Any) -> Tensor:
    """`torch.zeros`, as a lazy Zero: it holds no memory until an operation needs its elements."""
    return _sized(0, size, options)


def ones(*size: Any, **options: Any) -> Tensor:
    """`torch.ones`, as a lazy One: it holds no memory until an operation needs its elements."""
    return _sized(1, size, options)


def zeros_like(input: Tensor, **options: Any) -> Tensor:
    """`torch.zeros_like`, as a lazy Zero."""
    return _like(0, input, options)


def ones_like(input: Tensor, **options: Any) -> Tensor:
    """`torch.ones_like`, as a lazy One."""
    return _like(1, input, options)


def is_zero(value: Any) -> bool:
    """Whether `value` is a lazy Zero that still has no memory. No element is looked at."""
    return constant_of(value) == 0


def is_one(value: Any) -> bool:
    """Whether `value` is a lazy One that still has no memory. No element is looked at."""
    return constant_of(value) == 1


def _must_be_dense(options: dict[str, Any]) -> bool:
    """A tracer or transform has its own way with constants, and some options ask for memory."""
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return True
    if options.get("out") is not None or options.get("pin_memory"):
        return True
    return options.get("layout") not in (None, torch.strided)


def _sized(value: int, size: tuple[Any, ...], options: dict[str, Any]) -> Tensor:
    if _must_be_dense(options):
        return (torch.ones if value else torch.zeros)(*size, **options)
    like = torch.empty(*size, **{**options, "device": "meta"})
    return make(value, like, resolve(options.get("device"))).requires_grad_(like.requires_grad)


def _like(value: int, input: Tensor, options: dict[str, Any]) -> Tensor:
    ordinary = type(input) in (Tensor, torch.nn.Parameter, LazyTensor)
    if _must_be_dense(options) or not ordinary or input.layout is not torch.strided or input.is_nested:
        return (torch.ones_like if value else torch.zeros_like)(input, **options)
    like = meta_like(input, options.get("dtype"), options.pop("memory_format", None))
    device = input.device if options.get("device") is None else resolve(options["device"])
    checked = torch.empty(0, **{**options, "dtype": like.dtype, "device": "meta"})
    return make(value, like, device).requires_grad_(checked.requires_grad)
