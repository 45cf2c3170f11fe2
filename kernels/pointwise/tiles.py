"""How an elementwise job is cut into programs."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from tilewise.kernels.addressing import Strided, cdiv, collapse, strided, unhint, unravel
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
    whole = (count, tl.constexpr(1)) if count >= 2**31 or count % 16 != 8 else (count // 8, tl.constexpr(8))
    walk = (whole, layout.inner_sizes, index_type)
    launch(kernel, (cdiv(count, block),), *operands, walk, BLOCK=block, **named)


@triton.jit
def locate(walk: tl.tuple, BLOCK: tl.constexpr) -> tl.tuple:
    """This program's flat indices, their coordinates, and which of them exist."""
    index = tl.program_id(0).to(walk[2]) * BLOCK + tl.arange(0, BLOCK)
    return index, unravel(index, walk[1]), index < unhint(walk[0])
