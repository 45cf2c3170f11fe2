"""Telling with one AND whether a load falls into the padding. Comparing would take eight instructions in 2d.

A word is a bit mask with a field for each dimension, and in it a bit for each step from the window's corner. A corner's
word sets the steps that leave the source, and a load's word sets its own step. They share a bit if the load is outside.
One of the two does not change in the kernel's loop. The highest bit is for pixels and taps that do not exist.
"""

from collections.abc import Sequence

import triton
import triton.language as tl


def word_type(fields: Sequence[int]) -> tl.dtype | None:
    """The type that holds fields of so many bits, and the highest bit. None if there are no fields, or too many."""
    bits = sum(fields)
    return None if not 0 < bits < 63 else tl.int32 if bits < 31 else tl.int64


@triton.jit
def with_outside(
    word: tl.tensor, corner: tl.tensor, size: tl.tensor, COUNT: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    """`word` with one more field, whose bit i says that corner + i * STEP lies outside [0, size)."""
    first = tl.minimum(tl.maximum(-corner + STEP - 1, 0) // STEP, COUNT).to(word.dtype)
    end = tl.minimum(tl.maximum(size - corner + STEP - 1, 0) // STEP, COUNT).to(word.dtype)
    one = tl.full((), 1, word.dtype)
    return (word << COUNT) | (((one << first) - 1) | ((one << COUNT) - (one << end)))


@triton.jit
def with_step(word: tl.tensor, step: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """`word` with one more field, which has the bit `step`."""
    return (word << COUNT) | (tl.full((), 1, word.dtype) << tl.minimum(step, COUNT - 1).to(word.dtype))
