"""The mean and the variance of each channel, from those of its parts. A convolution's tiles can be the parts.

Each part's squares are taken about its own mean, so a large mean cancels nothing.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewise.kernels.blocks.addressing import Hinted, Strided, hinted, opaque, pointers


class Parts(NamedTuple):
    """A kernel argument."""

    counts_ptr: Tensor  # [parts]: how many values a channel has in each
    means: Strided  # [channels, parts]
    squares: Strided  # the sums of squared deviations
    length: Hinted  # how many parts there are
    PIVOTED: tl.constexpr  # the means are less their channel's first value

    @staticmethod
    def empty(channels: int, parts: int, allocate: Callable[[Sequence[int]], Tensor], pivoted: bool = False) -> "Parts":
        counts, (means, squares) = allocate((parts,)), allocate((2, parts, channels)).mT
        strides = hinted(1), hinted(channels)
        return Parts(counts, Strided(means, strides), Strided(squares, strides), opaque(parts), tl.constexpr(pivoted))


class Moments:
    """Asks an epilogue for the moments of its result's columns. A kernel that cannot give them leaves `parts` None."""

    parts: Parts | None = None

    def offer(self, out: Tensor, tiles: int) -> Parts | None:
        """From a kernel that cuts the rows of `out` into `tiles`: where it is to put their moments.

        Only of a 16-bit result, whose rounding is much coarser than that of a tile's mean in float32.
        """
        if tiles and out.element_size() == 2:
            self.parts = Parts.empty(out.shape[-1], tiles, partial(out.new_empty, dtype=torch.float32))
        return self.parts


@triton.jit
def store_moments(
    values: tl.tensor, row_mask: tl.tensor, cols: tl.tensor, col_mask: tl.tensor, parts: Parts, part: tl.tensor
) -> None:
    """Of a tile's columns."""
    count = tl.sum(row_mask.to(tl.float32))
    total = tl.sum(tl.where(row_mask[:, None], values, 0.0), axis=0)
    mean = total * (1 / count)
    mean += tl.fma(-mean, count, total) * (1 / count)  # exact for equal values, so that their variance is 0
    deviations = tl.where(row_mask[:, None], values - mean[None, :], 0.0)
    tl.store(pointers(parts.means, (cols, part)), mean, mask=col_mask)
    tl.store(pointers(parts.squares, (cols, part)), tl.sum(deviations * deviations, axis=0), mask=col_mask)
    tl.store(parts.counts_ptr + part + 0 * cols, count, mask=cols == 0)
