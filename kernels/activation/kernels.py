"""An activation on its own, or as a gate: y = f(x), or y = f(x) * up.

One kernel serves forward. Backward has three: for f(x), for the gate, and for an f whose parameters learn.
"""

import triton
import triton.language as tl

from tilewise.kernels.activation.device import Act, apply, backpropagate, mask_of
from tilewise.kernels.blocks import rows
from tilewise.kernels.blocks.addressing import Place, Strided, pointers, store_or_add, unhint, widen
from tilewise.kernels.blocks.bits import pack, unpack
from tilewise.kernels.blocks.elementwise import block_coords, block_number


@triton.jit
def activate_kernel(
    x: Strided,
    up: Strided,
    y: Strided,
    walk: tl.tuple,
    bits_ptr: tl.tensor,
    act: Act,
    FORWARD: tl.constexpr,
    DERIVATIVE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    coords, mask = block_coords(walk, BLOCK)
    value = widen(tl.load(pointers(x, coords), mask=mask, other=0.0))
    result = apply(FORWARD, value, act, Place(coords, mask))
    if up is not None:
        result *= widen(tl.load(pointers(up, coords), mask=mask))
    tl.store(pointers(y, coords), result, mask=mask)
    if bits_ptr is not None:
        packed = pack(mask_of(value, act, DERIVATIVE), 8)
        ptrs, in_bits = _mask_bytes(bits_ptr, walk, BLOCK)
        tl.store(ptrs, packed.to(tl.uint8), mask=in_bits)


@triton.jit
def activate_backward_kernel(
    dy: Strided,
    saved: Strided,
    dx: Strided,
    walk: tl.tuple,
    bits_ptr: tl.tensor,
    act: Act,
    FORWARD: tl.constexpr,
    DERIVATIVE: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    coords, mask = block_coords(walk, BLOCK)
    grad = widen(tl.load(pointers(dy, coords), mask=mask))
    if bits_ptr is not None:
        ptrs, in_bits = _mask_bytes(bits_ptr, walk, BLOCK)
        kept = unpack(tl.load(ptrs, mask=in_bits), 8)
    else:
        kept = tl.load(pointers(saved, coords), mask=mask)
    store_or_add(dx, coords, backpropagate(grad, kept, act, DERIVATIVE), mask, ACCUMULATE)


@triton.jit
def gated_backward_kernel(
    dy: Strided,
    gate: Strided,
    up: Strided,
    dgate: Strided,
    dup: Strided,
    walk: tl.tuple,
    act: Act,
    FORWARD: tl.constexpr,
    DERIVATIVE: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    coords, mask = block_coords(walk, BLOCK)
    grad = widen(tl.load(pointers(dy, coords), mask=mask))
    x = widen(tl.load(pointers(gate, coords), mask=mask))
    activated = apply(FORWARD, x, act)  # cheaper to compute again than to have saved
    if dgate is not None:
        scaled = grad * widen(tl.load(pointers(up, coords), mask=mask))
        result = backpropagate(scaled, activated if act.FROM_OUTPUT else x, act, DERIVATIVE)
        store_or_add(dgate, coords, result, mask, ACCUMULATE)
    if dup is not None:
        store_or_add(dup, coords, grad * activated, mask, ACCUMULATE)


@triton.jit
def learning_backward_kernel(
    dy: Strided,
    x: Strided,
    dx: Strided,
    sums: Strided,  # [M, chunks]
    act: Act,
    view: rows.View,
    FORWARD: tl.constexpr,
    DERIVATIVE: tl.constexpr,
    BY_PARAMETER: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """dx, and partial sums for a parameter's gradient. Row i holds the elements that its element i applies to."""
    row = rows.tile_rows(tl.program_id(0), view, BLOCK_M)
    acc = tl.zeros((BLOCK_M, BLOCK_N), view.COMPUTE)
    for step in range(tl.program_id(1), rows.tile_count(view.N, BLOCK_N), tl.num_programs(1)):
        at = rows.locate(view, row, rows.tile_cols(step, view, BLOCK_N))
        grad, value = rows.load(dy, at, view), rows.load(x, at, view)
        if dx is not None:
            slope = apply(DERIVATIVE, value, act, at)
            rows.store(dx, at, tl.where((slope == 0) & act.CUTS, 0.0, grad * slope))
        if sums is not None:
            acc += tl.where(at.mask, grad * apply(BY_PARAMETER, value, act, at), 0.0)
    rows.store(sums, rows.per_chunk(view, row), rows.row_sum(acc))


@triton.jit
def _mask_bytes(bits_ptr: tl.tensor, walk: tl.tuple, BLOCK: tl.constexpr) -> tl.tuple:
    """This program's bytes of the mask, and which of them lie in a word that exists.

    A thread that moves 16 bytes of a 16-bit tensor owns exactly one byte.
    """
    offs = block_number(walk).to(tl.int64) * (BLOCK // 8) + tl.arange(0, BLOCK // 8)
    return bits_ptr.to(tl.pointer_type(tl.uint8)) + offs, offs // 4 * 32 < unhint(walk.end)
