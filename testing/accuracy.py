"""Promise 2: a result or gradient may be as far from float64 as PyTorch's is, twice, and a few rounding units."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tilewise.kernels.blocks.addressing import compute_dtype

# For the index of an entry, its terms: each input's elements, times the entry's derivatives by them.
Terms = Callable[[tuple[int, ...]], Sequence[Tensor]]


def assert_accurate(what: str, ours: Tensor, theirs: Tensor, exact: Tensor, terms: Terms, units: float) -> None:
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        raise AssertionError(f"{what} is {_kind(ours)}, but the reference's is {_kind(theirs)}")
    dtype = ours.dtype
    ours, theirs, exact = (x.detach().double() for x in (ours, theirs, exact))
    is_close = theirs.isfinite() & ours.isfinite() & dtype.is_floating_point
    differs = ~(is_close | (ours == theirs) | (ours.isnan() & theirs.isnan()))
    if differs.any():
        at = _largest(differs)
        hint = ". Was it written, and does every load have a mask and other=?" if ours[at].isnan() else ""
        raise AssertionError(f"{what} is {ours[at]:g} at {list(at)}, where the reference's is {theirs[at]:g}{hint}")

    is_close &= exact.isfinite()
    if not is_close.any():
        return
    if dtype.itemsize == 1:  # four of float8's units are a quarter of the largest result, so count the entries too
        others = int((is_close & (ours != theirs)).sum())
        if others > 1 + ours.numel() * units / 32:
            raise AssertionError(f"{what} differs from the reference's in {others} of {ours.numel()} entries")
    errors, their_errors = ((x - exact).abs().where(is_close, 0) for x in (ours, theirs))
    at, unit = _largest(errors), torch.finfo(dtype).eps / 2
    scale = float(exact[is_close].abs().max()) + torch.finfo(dtype).tiny
    allowed = 2 * float(their_errors.max()) + units * unit * scale
    if errors[at] > allowed:
        # Each term may have been rounded to the dtype, and their sum is rounded in the compute dtype as it grows.
        sizes = torch.cat([term.flatten() for term in terms(at)]).nan_to_num(0, 0, 0)
        sum_unit = torch.finfo(compute_dtype(dtype)).eps / 2
        allowed += units * max(unit * float(sizes.norm()), sum_unit * float(sizes.abs().sum()))
    if errors[at] > allowed:
        raise AssertionError(
            f"{what} is {ours[at]:.9g} at {list(at)}, where float64 gives {exact[at]:.9g}. That is off by "
            f"{errors[at]:.2g}; the reference is off by {their_errors.max():.2g}, and {allowed:.2g} is allowed"
        )


def assert_identical(x: Tensor, y: Tensor, message: str) -> None:
    if not ((x == y) | ((x != x) & (y != y))).all():  # `assert_close` cannot report on float8
        raise AssertionError(message)


def _largest(x: Tensor) -> tuple[int, ...]:
    position = int(x.double().argmax())
    strides = x.new_empty(x.shape, device="meta").stride()
    return tuple(position // stride % size for size, stride in zip(x.shape, strides, strict=True))


def _kind(x: Tensor) -> str:
    return f"{str(x.dtype).removeprefix('torch.')} {list(x.shape)}"
