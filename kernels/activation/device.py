"""Applying an activation, or its derivative, to a tile inside any kernel.

A kernel takes three arguments for it, which `bind` supplies: `act`, `FORWARD` and `DERIVATIVE`. The two
functions are arguments of their own because, inside a tuple, Triton's disk cache tells them apart by name only.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewise.kernels.activation.definition import Activation
from tilewise.kernels.blocks.addressing import scalar, unscalar, widen

MASK_BITS = 32  # a mask is int32 words; bit i of word w belongs to element 32 w + i


class Act(NamedTuple):
    parameters: tuple[Any, ...]
    slopes: tuple[Any, ...]  # for a clear and a set bit of the mask
    FROM_OUTPUT: Any  # the derivative takes the output
    CUTS: Any
    FAST: tl.constexpr  # the result has 16 bits, so a function that takes FAST may be less accurate


def bind(activation: Activation | None, dtype: torch.dtype) -> dict[str, Any]:
    """The kernel arguments for `activation` on a tensor of `dtype`."""
    if activation is None:
        return {"act": None, "FORWARD": None, "DERIVATIVE": None}
    definition, values = activation.definition, activation.values
    if definition.rounds_parameters:
        with torch._C._DisableTorchDispatch():  # not work to be recorded
            values = tuple(torch.tensor(values, dtype=dtype, device="cpu").tolist())
    act = Act(
        tuple(scalar(value, dtype) for value in values),
        tuple(scalar(slope, dtype) for slope in definition.slopes(*values) if definition.saves == "mask"),
        tl.constexpr(definition.saves == "output"),
        tl.constexpr(definition.cuts_gradient),
        tl.constexpr(dtype.itemsize == 2),
    )
    return {"act": act, "FORWARD": definition.forward, "DERIVATIVE": definition.derivative}


@triton.jit
def apply(FUNCTION: tl.constexpr, x: tl.tensor, act: Act) -> tl.tensor:
    """FUNCTION(x, *parameters), for a tile in its compute dtype."""
    parameters: tl.tuple = ()
    for i in tl.static_range(len(act.parameters)):
        parameters = parameters + (unscalar(act.parameters[i], x.dtype),)
    if _takes_fast(FUNCTION):
        return FUNCTION(x, *parameters, FAST=act.FAST)
    else:
        return FUNCTION(x, *parameters)


@triton.constexpr_function
def _takes_fast(function: triton.JITFunction) -> bool:
    return "FAST" in function.arg_names


@triton.jit
def mask_of(x: tl.tensor, act: Act, DERIVATIVE: tl.constexpr) -> tl.tensor:
    """True where the derivative at `x` is the second of the two slopes."""
    slope = apply(DERIVATIVE, x, act)
    if act.CUTS:
        return slope != 0
    else:
        clear, set_ = unscalar(act.slopes[0], x.dtype), unscalar(act.slopes[1], x.dtype)
        return tl.abs(slope - set_) <= tl.abs(slope - clear)


@triton.jit
def pack(mask: tl.tensor) -> tl.tensor:
    """Booleans [rows, 32 n] as words [rows, n]."""
    bits = mask.to(tl.int32) << (tl.arange(0, mask.shape[1]) % 32)[None, :]
    return tl.sum(tl.reshape(bits, (mask.shape[0], mask.shape[1] // 32, 32)), axis=2)


@triton.jit
def unpack(words: tl.tensor, index: tl.tensor) -> tl.tensor:
    """The bits of the elements `index`, given for each the word that holds it."""
    return ((words >> (index % 32).to(tl.int32)) & 1) != 0


@triton.jit
def backpropagate(dy: tl.tensor, saved: tl.tensor, act: Act, DERIVATIVE: tl.constexpr) -> tl.tensor:
    """The gradient before the activation. `saved` is what the activation saves; booleans for a mask."""
    if saved.dtype == tl.int1:
        slope = tl.where(saved, unscalar(act.slopes[1], dy.dtype), unscalar(act.slopes[0], dy.dtype))
        flat = ~saved
    else:
        slope = apply(DERIVATIVE, widen(saved), act)
        flat = slope == 0
    if act.CUTS:
        return tl.where(flat, 0.0, dy * slope)
    else:
        return dy * slope
