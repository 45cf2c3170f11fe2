"""Autocast's rules, for operators that PyTorch's dispatcher does not see."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from tilewise.kernels.activation import Activation
from tilewise.kernels.op import Op, Tensors
from tilewise.kernels.reference import as_tuple
from tilewise.kernels.runtime import internals


def dtype_for(inputs: Sequence[object]) -> torch.dtype | None:
    """The dtype that autocast gives products on the inputs' device, or None while it is off there."""
    for x in inputs:
        if isinstance(x, Tensor):
            is_on = not x.is_meta and torch.is_autocast_enabled(x.device.type)
            return torch.get_autocast_dtype(x.device.type) if is_on else None
    return None


def cast(dtype: torch.dtype, *tensors: Tensor | None) -> list[Any]:
    """The tensors as autocast casts an operator's inputs: float64 and integers stay."""
    return [
        x if x is None or x.dtype in (dtype, torch.float64) or not x.is_floating_point() else _through_cache(x, dtype)
        for x in tensors
    ]


def _through_cache(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Autocast casts a weight once a region, so that a recurrent layer does not save a copy at each step.

    It has no call for that, but on CUDA it casts einsum's operands, and this einsum is only a view.
    """
    cached = x.is_cuda and x.requires_grad and dtype.itemsize == 2 and not torch.compiler.is_compiling() and x.is_leaf
    return (torch.einsum("...", x) if cached else x).to(dtype)


def activation_dtype(activation: Activation | None, dtype: torch.dtype, like: Tensor) -> torch.dtype:
    """What `activation` returns for `dtype` while autocast is on: on CUDA, softplus and squares give float32."""
    if activation is None or activation.learns:
        return dtype
    if torch.compiler.is_compiling():
        return activation.reference(like.new_empty(0, dtype=dtype)).dtype
    return _activation_dtype(activation.definition.reference, activation.values, dtype, like.device)


@lru_cache(1024)
def _activation_dtype(
    reference: Callable[..., Tensor], values: tuple[float, ...], dtype: torch.dtype, device: torch.device
) -> torch.dtype:
    with internals.unwatched():
        return reference(torch.empty(0, dtype=dtype, device=device), *values).dtype


def rule_of(op: Op, lower: torch.dtype, inputs: Tensors, numbers: dict[str, Any]) -> torch.dtype | None:
    """The dtype that autocast computes the Op's reference in, or None if it leaves that to the inputs."""
    if torch.compiler.is_compiling():
        return _probe(op, lower, inputs, numbers)
    key = lower, *((x.device.type, x.dtype, x.dim()) for x in inputs if x is not None)
    rules = op.launchers.autocast_rules
    if key not in rules:
        with internals.unwatched_by_modes(), internals.FakeTensorMode():
            fakes = [None if x is None else torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in inputs]
            rules[key] = _probe(op, lower, fakes, numbers)
    return rules[key]


def _probe(op: Op, lower: torch.dtype, inputs: Tensors, numbers: dict[str, Any]) -> torch.dtype | None:
    device = next(x for x in inputs if x is not None).device.type

    def result(dtype: torch.dtype, enabled: bool) -> torch.dtype:
        tensors = [x.detach().to(dtype) if x is not None and x.is_floating_point() else x for x in inputs]
        with torch.autocast(device, lower, enabled=enabled):
            return as_tuple(op.reference(*tensors, **numbers))[0].dtype

    if result(torch.float32, True) == lower != result(torch.float32, False):
        return lower
    return torch.float32 if result(lower, True) == torch.float32 != result(lower, False) else None
