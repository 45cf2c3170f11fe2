"""Where the slices of a split reduction leave their sums.

Whether a reduction is split depends on the batch. So a kernel holds both endings, the store of a slice and that of the
result, and chooses at run time: a shorter last batch then compiles no other.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tilewise.kernels.blocks.addressing import Hinted, batched, unhint


class Partials(NamedTuple):
    """A kernel argument."""

    ptr: Tensor  # typed as an operand, so that the operand can stand in where there are no sums
    slice_size: Hinted

    @staticmethod
    def of(sums: Tensor | None, result: Tensor, operand: Tensor) -> "Partials":
        """`sums` is contiguous, and each of its slices has the elements of `result`."""
        memory = operand if sums is None else sums.view(operand.dtype)
        return Partials(memory, batched(math.prod(result.shape), result.shape[-1]))


@triton.jit
def store_slice(partials: Partials, split: tl.tensor, offsets: tl.tensor, sums: tl.tensor, mask: tl.tensor) -> None:
    start = partials.ptr.to(tl.pointer_type(sums.dtype)) + split.to(tl.int64) * unhint(partials.slice_size)
    tl.store(start + offsets, sums, mask=mask)
