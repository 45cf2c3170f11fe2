"""How an elementwise job is cut into programs."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from tilewise.kernels.blocks.addressing import Strided, cdiv, collapse, hinted, strided, unhint, unravel
from tilewise.kernels.runtime import launch, pins


def choose_block(element_size: int) -> int:
    """Elements a program: two 16-byte loads in flight for each of 128 threads and each operand."""
    return 4096 // element_size


def launch_elementwise(kernel: Any, tensors: Sequence[torch.Tensor | None], order: Sequence[int], **named: Any) -> None:
    """Run `kernel(*tensors as Strided, walk, ..., BLOCK)` over tensors of one shape, visiting dimensions in `order`."""
    present = [tensor for tensor in tensors if tensor is not None]
    count = present[0].numel()
    layout = collapse(tensors, order)
    operands: list[Strided | None] = list(map(strided, tensors, layout.strides))
    block = pins("pointwise").get("block") or choose_block(max(tensor.element_size() for tensor in present))
    # The last program's indices pass the count, and must not wrap either.
    index_type = tl.constexpr(tl.int64 if count + block >= 2**31 else tl.int32)
    # A count that may end within 16 bytes makes every load narrow, so a large job leaves its odd end to another launch.
    bulk = count // block if count % 8 and count >= 128 * block else 0
    for first, end in ((0, bulk * block), (bulk, count)):
        walk = (hinted(end), layout.inner_sizes, first or None, index_type)
        launch(kernel, (cdiv(end, block) - first,), *operands, walk, BLOCK=block, **named)


@triton.jit
def block_number(walk: tl.tuple) -> tl.tensor:
    number = tl.program_id(0).to(walk[3])
    return number if walk[2] is None else number + walk[2]


@triton.jit
def locate(walk: tl.tuple, BLOCK: tl.constexpr) -> tl.tuple:
    """This program's flat indices, their coordinates, and which of them exist."""
    index = block_number(walk) * BLOCK + tl.arange(0, BLOCK)
    return index, unravel(index, walk[1]), index < unhint(walk[0])
