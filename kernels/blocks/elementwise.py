"""How an elementwise job is cut into programs."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewise.kernels.blocks.addressing import (
    Hinted,
    Strided,
    cdiv,
    collapse,
    hinted,
    index_type,
    strided,
    unhint,
    unravel,
)
from tilewise.kernels.runtime import launch, pinnable, pins

pinnable("pointwise", block=int)

BLOCK_BYTES = 4096  # of each operand, a program: two 16-byte loads in flight for each of 128 threads. Unmeasured


class Walk(NamedTuple):
    """Which elements a launch visits."""

    end: Hinted
    inner_sizes: tuple[Hinted, ...]
    first_block: int | None
    INDEX: tl.constexpr


class Elementwise:
    """Tensors of one shape, whose dimensions are visited in `order`, as kernel `operands`."""

    def __init__(self, tensors: Sequence[torch.Tensor | None], order: Sequence[int]) -> None:
        present = [tensor for tensor in tensors if tensor is not None]
        self.count, self.layout = present[0].numel(), collapse(tensors, order)
        self.operands = list(map(strided, tensors, self.layout.strides))
        self.block = pins("pointwise").get("block") or BLOCK_BYTES // max(x.element_size() for x in present)

    def launch(self, kernel: triton.JITFunction, *operands: Strided | None, **named: object) -> None:
        """Run `kernel(*operands, walk, ..., BLOCK)`."""
        count, block = self.count, self.block
        index = tl.constexpr(index_type(count, overhang=block))
        # A count that may end within 16 bytes makes every load narrow, so a large job leaves its end to another launch.
        bulk = count // block if count % 8 and count >= 128 * block else 0
        for first, end in ((0, bulk * block), (bulk, count)):
            walk = Walk(hinted(end), self.layout.inner_sizes, first or None, index)
            launch(kernel, (cdiv(end, block) - first,), *operands, walk, BLOCK=block, **named)


def launch_elementwise(
    kernel: triton.JITFunction, tensors: Sequence[torch.Tensor | None], order: Sequence[int], **named: object
) -> None:
    job = Elementwise(tensors, order)
    job.launch(kernel, *job.operands, **named)


@triton.jit
def block_number(walk: Walk) -> tl.tensor:
    number = tl.program_id(0).to(walk.INDEX)
    return number if walk.first_block is None else number + walk.first_block


@triton.jit
def block_coords(walk: Walk, BLOCK: tl.constexpr) -> tl.tuple:
    """This program's coordinates, and their mask."""
    index = block_number(walk) * BLOCK + tl.arange(0, BLOCK)
    return unravel(index, walk.inner_sizes), index < unhint(walk.end)
