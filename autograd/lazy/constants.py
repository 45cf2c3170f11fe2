"""Making and recognising lazy constants."""

from typing import Any

import torch
from torch import Tensor

from tilewise.autograd.lazy import layouts
from tilewise.autograd.lazy.cell import is_making_fx
from tilewise.autograd.lazy.tensor import LazyTensor, make
from tilewise.kernels.runtime.deferred import constant_of

Argument = Any  # whatever PyTorch's factory takes


def zeros(*size: Argument, **options: Argument) -> Tensor:
    """`torch.zeros`, as a lazy Zero: it holds no memory until an operation needs its elements."""
    return _sized(0, size, options)


def ones(*size: Argument, **options: Argument) -> Tensor:
    """`torch.ones`, as a lazy One: it holds no memory until an operation needs its elements."""
    return _sized(1, size, options)


def zeros_like(input: Tensor, **options: Argument) -> Tensor:
    """`torch.zeros_like`, as a lazy Zero."""
    return _like(0, input, options)


def ones_like(input: Tensor, **options: Argument) -> Tensor:
    """`torch.ones_like`, as a lazy One."""
    return _like(1, input, options)


def is_zero(value: object) -> bool:
    """Whether `value` is a lazy Zero that nothing can have written to. No element is looked at."""
    return constant_of(value) == 0


def is_one(value: object) -> bool:
    """Whether `value` is a lazy One that nothing can have written to. No element is looked at."""
    return constant_of(value) == 1


def _must_be_dense(options: dict[str, Argument]) -> bool:
    """A tracer must see the factory, or all calls of its graph would share one tensor. Some options ask for memory."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or is_making_fx():
        return True
    if torch._C._are_functorch_transforms_active() or options.get("out") is not None or options.get("pin_memory"):
        return True
    return options.get("layout") not in (None, torch.strided)


def _sized(value: int, size: tuple[Argument, ...], options: dict[str, Argument]) -> Tensor:
    meta = None if _must_be_dense(options) else torch.empty(*size, **{**options, "device": "meta"})
    if type(meta) is not Tensor:  # or else a fake tensor, or a proxy of torch.fx
        return (torch.ones if value else torch.zeros)(*size, **options)
    layout = layouts.Layout.of(meta, layouts.resolve(options.get("device")))
    return make(value, layout).requires_grad_(meta.requires_grad)


def _like(value: int, input: Tensor, options: dict[str, Argument]) -> Tensor:
    ordinary = type(input) in (Tensor, torch.nn.Parameter, LazyTensor)
    if _must_be_dense(options) or not ordinary or input.layout is not torch.strided or input.is_nested:
        return (torch.ones_like if value else torch.zeros_like)(input, **options)
    layout = layouts.like(input, **options)
    options |= {"dtype": layout.dtype, "device": "meta", "memory_format": None}
    checked = torch.empty(0, **options)
    return make(value, layout).requires_grad_(checked.requires_grad)
