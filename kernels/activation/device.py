"""Applying an activation, or its derivative, to a tile inside any kernel.

A kernel takes three arguments for it, which `bind` supplies: `act`, `FORWARD` and `DERIVATIVE`. The two
functions are arguments of their own because, inside a tuple, Triton's disk cache tells them apart by name only.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewise.kernels.activation.definition import Activation
from tilewise.kernels.blocks.addressing import Strided, pointers, scalar, unscalar, widen
from tilewise.kernels.runtime import internals
from tilewise.kernels.runtime.replay import entering


class Act(NamedTuple):
    """An activation as a kernel argument."""

    parameters: tuple[float | Strided | None, ...]
    slopes: tuple[float, ...]  # for a clear and a set bit of the mask
    FROM_OUTPUT: tl.constexpr  # the derivative takes the output
    CUTS: tl.constexpr  # where the derivative is 0, so is the gradient, even for an inf or NaN dy
    FAST: tl.constexpr  # the result has 16 bits, so a function that takes FAST may be less accurate
    IN_MEMORY: tl.constexpr  # bit i says that parameter i is a tensor, addressed as the result is


def bind(activation: Activation | None, dtype: torch.dtype, tensors: Sequence[Strided | None] = ()) -> dict[str, Any]:
    """The kernel arguments for `activation` on a tensor of `dtype`. `tensors` are its parameters that learn."""
    if activation is None:
        return {"act": None, "FORWARD": None, "DERIVATIVE": None}
    definition, values, rest = activation.definition, activation.values, iter(tensors)
    if definition.rounds_parameters:
        with internals.unwatched():  # not work to be recorded
            values = tuple(x and torch.tensor(x, dtype=dtype, device="cpu").item() for x in values)
    # A user's `slopes` may read anything, so unless it says `replays=True`, this call is not recorded.
    entering(definition.slopes, f"the activation {activation.name!r}", definition.replays)
    slopes = definition.slopes(*values) if activation.saves == "mask" else ()
    act = Act(
        tuple(next(rest) if value is None else scalar(value, dtype) for value in values),
        tuple(scalar(slope, dtype) for slope in slopes),
        tl.constexpr(activation.saves == "output"),
        tl.constexpr(definition.cuts_gradient),
        tl.constexpr(dtype.itemsize == 2),
        tl.constexpr(sum(1 << i for i, value in enumerate(values) if value is None)),
    )
    return {"act": act, "FORWARD": definition.forward, "DERIVATIVE": definition.derivative}


@triton.jit
def apply(FUNCTION: tl.constexpr, x: tl.tensor, act: Act, at: tl.tuple = None) -> tl.tensor:
    """FUNCTION(x, *parameters), for a tile in its compute dtype. Tensors among those need their `Place`."""
    parameters: tl.tuple = ()
    for i in tl.static_range(len(act.parameters)):
        if (act.IN_MEMORY >> i) & 1:
            parameter = tl.load(pointers(act.parameters[i], at.coords), mask=at.mask, other=1.0).to(x.dtype)
            parameters = parameters + (parameter,)
        else:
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
