"""Copying rows of a width such as 50257 to 16-byte boundaries, 16 bytes at a time.

Each row starts at another offset from a boundary. So a thread reads the two aligned vectors that hold its 16 bytes,
and shifts those into place.
"""

import triton
import triton.language as tl
from torch import Tensor

from tilewise.kernels.blocks.addressing import Strided, cdiv, pointers, power_of_two, strided, unhint
from tilewise.kernels.blocks.copy import padded_like, repack
from tilewise.kernels.linear.operands import Bounded, as_stored, bounded, is_aligned, is_transposed, load_at
from tilewise.kernels.linear.schedule import Kept, KeptRows, kept_count, kept_index
from tilewise.kernels.runtime import Workspace, launch, target_of

_VECTORS = 512  # of 16 bytes, in a tile: 4 a thread


class AlignedCopies:
    """The operands of several products. One that they share, even as its transpose, is copied only once."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        # Sources and their copies, by whether those hold all rows: a gradient may be the weight too.
        self.made: dict[bool, list[tuple[Tensor, Tensor]]] = {False: [], True: []}

    def of(self, x: Tensor, kept: KeptRows | None) -> Tensor:
        """x itself if it is aligned. With `kept`, only those of its stored rows are sure to be copied."""
        if is_aligned(x):
            return x
        source, made = as_stored(x), self.made[kept is None]
        copy = next((copy for other, copy in made if _is_same(other, source)), None)
        if copy is None:
            copy = realign(source, kept and kept.argument(), self.workspace)
            made.append((source, copy))
        return copy.T if is_transposed(x) else copy


def _is_same(a: Tensor, b: Tensor) -> bool:
    if a.untyped_storage() is not b.untyped_storage():  # meta tensors differ in nothing else
        return False
    return (a.data_ptr(), a.shape, a.stride()) == (b.data_ptr(), b.shape, b.stride())


def realign(x: Tensor, kept: Kept | None, workspace: Workspace) -> Tensor:
    """As `repack`, for a matrix. With `kept`, the other rows may be left unwritten."""
    vectors = x.shape[1] * x.element_size() // 16
    if x.stride(1) != 1 or vectors < 32 or max(x.shape) >= 2**30:
        return repack(x, workspace)
    out = padded_like(x, x.dtype, workspace)
    block_v = power_of_two(vectors // 4, 32, _VECTORS)
    block_m = _VECTORS // block_v
    programs = min(cdiv(x.shape[0], block_m) * cdiv(vectors, block_v), 8 * target_of(x).sm_count)
    launch(realign_kernel, (programs,), bounded(x), strided(out, out.stride()), kept, BLOCK_M=block_m, BLOCK_V=block_v)
    return out


@triton.jit
def realign_kernel(x: Bounded, out: Strided, kept: Kept, BLOCK_M: tl.constexpr, BLOCK_V: tl.constexpr) -> None:
    VECTOR: tl.constexpr = 128 // x.ptr.dtype.element_ty.primitive_bitwidth
    height = unhint(x.sizes[0]) if kept is None else kept_count(kept)
    last = unhint(x.sizes[1]) // VECTOR - 1  # the last whole vector of a row
    across = tl.cdiv(last, BLOCK_V)
    for tile in range(tl.program_id(0), tl.cdiv(height, BLOCK_M) * across, tl.num_programs(0)):
        positions = tile // across * BLOCK_M + tl.arange(0, BLOCK_M)
        rows, in_rows = kept_index(kept, positions, height, False), positions < height
        vectors = (tile % across * BLOCK_V + tl.arange(0, BLOCK_V))[None, :, None]
        mask = in_rows[:, None, None] & (vectors > 0) & (vectors < last)
        halves = 2 * vectors + tl.arange(0, 2)[None, None, :]

        starts = pointers(x, (rows,)).to(tl.int64)
        source = tl.multiple_of((starts & -16).to(tl.pointer_type(tl.uint64)), 16)[:, None, None] + halves
        a, b = tl.split(tl.load(source, mask=mask, other=0))
        c, d = tl.split(tl.load(source + 2, mask=mask, other=0))
        skips_half, bits = (starts & 8 != 0)[:, None], (8 * (starts & 7)).to(tl.uint64)[:, None]
        a, b, c = tl.where(skips_half, b, a), tl.where(skips_half, c, b), tl.where(skips_half, d, c)
        shifted = tl.join(_funnel(a, b, bits), _funnel(b, c, bits))
        to = tl.multiple_of(pointers(out, (rows,)).to(tl.pointer_type(tl.uint64)), 16)
        tl.store(to[:, None, None] + halves, shifted, mask=mask)

        if tile % across == 0:  # at a row's two ends, whole vectors would reach beyond it
            ends = tl.arange(0, 4 * VECTOR)
            cols = tl.where(ends < 2 * VECTOR, ends + last * VECTOR, ends - 2 * VECTOR)
            in_ends = (ends < 3 * VECTOR) & (cols < unhint(out.strides[0]))
            ptrs = pointers(out, (rows[:, None], cols[None, :]))
            tl.store(ptrs, load_at(x, rows, cols), mask=in_rows[:, None] & in_ends[None, :])


@triton.jit
def _funnel(low: tl.tensor, high: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """64 bits of the pair, from `bits` on. A shift by 64 is undefined, so `high` moves in two."""
    return (low >> bits) | (high << 1 << (63 - bits))
