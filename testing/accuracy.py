"""The accuracy that `check` asks for: an error against float64 of twice the reference's, plus some rounding units."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from tilewise.kernels.blocks.addressing import compute_dtype

Terms = Callable[[tuple[int, ...]], Sequence[Tensor]]  # gives the terms that the entry at an index is a sum of


def assert_accurate(what: str, ours: Tensor, theirs: Tensor, exact: Tensor, terms: Terms, units: float) -> None:
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        raise AssertionError(f"{what} is {_kind(ours)}, but the reference's is {_kind(theirs)}")
    dtype = ours.dtype
    ours, theirs, exact = (x.detach().double() for x in (ours, theirs, exact))
    # Finite floats may differ. Integers, inf and NaN must be the same.
    may_differ = theirs.isfinite() & ours.isfinite() & dtype.is_floating_point
    differs = ~(may_differ | (ours == theirs) | (ours.isnan() & theirs.isnan()))
    if differs.any():
        at = _argmax(differs)
        hint = ". Was it written, and does every load have a mask and other=?" if ours[at].isnan() else ""
        raise AssertionError(f"{what} is {ours[at]:g} at {list(at)}, where the reference's is {theirs[at]:g}{hint}")

    may_differ &= exact.isfinite()
    if not may_differ.any():
        return
    if dtype.itemsize == 1:  # four of float8's units are a quarter of the largest result, so count the entries too
        others = int((may_differ & (ours != theirs)).sum())
        if others > 1 + ours.numel() * units / 32:
            raise AssertionError(f"{what} differs from the reference's in {others} of {ours.numel()} entries")
    errors, their_errors = ((x - exact).abs().where(may_differ, 0) for x in (ours, theirs))
    at, unit = _argmax(errors), torch.finfo(dtype).eps / 2
    scale = float(exact[may_differ].abs().max()) + torch.finfo(dtype).tiny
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


def _argmax(x: Tensor) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(int(x.double().argmax()), x.shape)))


def _kind(x: Tensor) -> str:
    return f"{str(x.dtype).removeprefix('torch.')} {list(x.shape)}"
