"""The sum's tile."""

from typing import NamedTuple

from tilewise.kernels.blocks.addressing import cdiv, even_chunks, power_of_two
from tilewise.kernels.runtime import Target, pinnable


class SumTile(NamedTuple):
    summed: int  # elements a step, along each group of dimensions
    kept: int
    chunks: int  # programs that share one sum


pinnable("sum_to", **SumTile.__annotations__)


def choose_tile(summed: int, kept: int, sums_innermost: bool, elements: int, target: Target) -> SumTile:
    """A tile of `elements` that is long where memory is contiguous, and about eight programs an SM."""
    # 64 kept elements make a whole 128-byte line in the narrowest dtype. More would leave fewer programs.
    block_k = 1 if sums_innermost else power_of_two(kept, most=64)
    block_s = power_of_two(summed, most=elements // block_k)
    block_k = elements // block_s
    steps = cdiv(summed, block_s)
    if steps <= 4:  # a second launch, to add the chunks' sums, would cost more than it gains
        return SumTile(block_s, block_k, 1)
    chunks = cdiv(8 * target.sm_count, cdiv(kept, block_k))
    return SumTile(block_s, block_k, even_chunks(steps, chunks))
