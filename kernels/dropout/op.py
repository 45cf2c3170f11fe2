"""Dropout. The mask is a function of a seed and the element's index, so it is never stored."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewise.kernels import checks, reference
from tilewise.kernels.blocks.addressing import Strided, pointers, scalar, unscalar, widen
from tilewise.kernels.blocks.elementwise import block_number, launch_elementwise, locate
from tilewise.kernels.runtime import Workspace, replayed, uses_kernels

# Philox's authors found that seven rounds pass their statistical tests. The usual ten would take about as long
# as moving a 16-bit tensor through memory.
_ROUNDS = tl.constexpr(7)


def dropout(input: Tensor, p: float, seed: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Zero each element with probability `p`, and scale the others by 1 / (1 - p). `out` may be `input`.

    `seed` is one int64 on the input's device. The mask depends on it and on the shape, and not on the strides.
    """
    return _apply("dropout", "input", input, p, seed, out, False)


def dropout_backward(
    grad_output: Tensor, p: float, seed: Tensor, *, out: Tensor | None = None, accumulate: bool = False
) -> Tensor:
    """The gradient of `dropout`'s input, given the same seed. With `accumulate`, it is added to `out`."""
    return _apply("dropout_backward", "grad_output", grad_output, p, seed, out, accumulate)


def check_probability(p: float) -> None:
    if not 0.0 <= p <= 1.0:
        raise ValueError(f"dropout probability has to be between 0 and 1, but got {p}")


def _apply(op: str, name: str, x: Tensor, p: float, seed: Tensor, out: Tensor | None, accumulate: bool) -> Tensor:
    check_probability(p)
    checks.check_tensors(op, **{name: x}, seed=seed)
    checks.check_dtype(op, torch.int64, seed=seed)
    if seed.numel() != 1:
        raise RuntimeError(f"{op}(): seed must have one element, but its shape is {tuple(seed.shape)}")
    checks.check_accumulate(op, accumulate, out)
    checks.check_writable(op, {"out": out}, {name: x, "seed": seed}, in_place=(name,))
    if uses_kernels(x, out):
        y = forward(None, x, float(p), seed, tuple(range(x.dim())), out, accumulate)
        checks.mark_written(out)
        return y
    y = checks.result_like(op, "out", out, x, x.dtype)
    if x.is_meta:
        return y
    generator = torch.Generator(x.device).manual_seed(int(seed))
    with torch.no_grad():
        kept = torch.rand(x.shape, generator=generator, device=x.device) >= p
        return reference.deliver(x * kept * _scale(p), y, accumulate)


def _scale(p: float) -> float:
    return 0.0 if p == 1 else 1 / (1 - p)


@replayed
def forward(
    _: Workspace, x: Tensor, p: float, seed: Tensor, order: Sequence[int], out: Tensor | None, accumulate: bool
) -> Tensor:
    """Both directions. Elements are numbered by walking the dimensions in `order`, outermost first."""
    y = checks.result_like("dropout", "out", out, x, x.dtype)
    threshold = min(round(p * 2**31), 2**31 - 1)
    numbers = {"threshold": threshold, "scale": scalar(_scale(p), x.dtype)}
    launch_elementwise(dropout_kernel, (x, y), order, seed_ptr=seed, **numbers, ACCUMULATE=accumulate)
    return y


@triton.jit(do_not_specialize=["threshold", "scale"])
def dropout_kernel(
    x: Strided,
    y: Strided,
    walk: tl.tuple,
    seed_ptr: tl.tensor,
    threshold: int,  # p, in units of 2^-31
    scale: tl.tensor,
    ACCUMULATE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    _, coords, exists = locate(walk, BLOCK)
    value = widen(tl.load(pointers(x, coords), mask=exists))
    # One counter gives four numbers, for four neighbours.
    counters = block_number(walk) * (BLOCK // 4) + tl.arange(0, BLOCK // 4)
    a, b, c, d = tl.randint4x(tl.load(seed_ptr), counters, _ROUNDS)
    random = tl.reshape(tl.join(tl.join(a, b), tl.join(c, d)), (BLOCK,))
    # A product, so that a dropped inf or NaN gives NaN, as in PyTorch.
    value *= tl.where((random >> 1).to(tl.int32) >= threshold, unscalar(scale, value.dtype), 0.0)
    if ACCUMULATE:
        value += widen(tl.load(pointers(y, coords), mask=exists))
    tl.store(pointers(y, coords), value, mask=exists)
