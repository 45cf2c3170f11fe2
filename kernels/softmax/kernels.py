"""Softmax and log-softmax of rows that fit in one tile. This is the usual case; `long_rows.py` has the other.

As five PyTorch operators (max, subtract, exp, sum, divide), softmax would read its matrix five times and write it
three times. Here a program holds BLOCK_M whole rows in registers, so it reads them once and writes them once.

The kernels take any strides. A `Strided` is a pointer with its strides, and the `View` has the sizes and says how a
(row, column) becomes a tensor's coordinates. `blocks/rows.py` makes both.
"""

import triton
import triton.language as tl

from tilewise.kernels.activation import maths
from tilewise.kernels.blocks.addressing import Strided, pointers, widen
from tilewise.kernels.blocks.rows import View, load, locate, store, tile_cols, tile_rows


@triton.jit
def softmax_kernel(
    x: Strided, y: Strided, view: View, LOG: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> None:
    """y = exp(x) / sum(exp(x)), or with LOG its logarithm."""
    FAST: tl.constexpr = y.ptr.dtype.element_ty.primitive_bitwidth == 16  # then a cheaper exp is accurate enough
    rows = tile_rows(tl.program_id(0), view, BLOCK_M)  # [BLOCK_M, 1]
    cols = tile_cols(0, view, BLOCK_N)  # [1, BLOCK_N]
    coords, mask = locate(view, rows, cols)

    # Beyond a row's end, -inf changes neither its maximum nor its sum. Arithmetic is float32, or float64.
    logits = widen(tl.load(pointers(x, coords), mask=mask, other=float("-inf"))).to(view.COMPUTE)
    shifted = logits - tl.max(logits, axis=1, keep_dims=True)  # so that exp cannot overflow
    # The cheaper exp errs most on small terms, which hardly count in a sum. That is all that LOG needs it for.
    terms = maths.exp(shifted, FAST or LOG)
    total = tl.sum(terms, axis=1, keep_dims=True)
    result = shifted - tl.log(total) if LOG else terms * (1 / total)
    tl.store(pointers(y, coords), result, mask=mask)


@triton.jit
def softmax_backward_kernel(
    y: Strided,
    dy: Strided,
    dx: Strided,
    view: View,
    LOG: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """`load` and `store` are short for the masked accesses that `softmax_kernel` writes out."""
    FAST: tl.constexpr = y.ptr.dtype.element_ty.primitive_bitwidth == 16
    at = locate(view, tile_rows(tl.program_id(0), view, BLOCK_M), tile_cols(0, view, BLOCK_N))
    output, grad = load(y, at, view), load(dy, at, view)
    total = tl.sum(grad if LOG else grad * output, axis=1, keep_dims=True)
    store(dx, at, input_gradient(output, grad, total, LOG, FAST), ACCUMULATE)


@triton.jit
def input_gradient(y: tl.tensor, dy: tl.tensor, total: tl.tensor, LOG: tl.constexpr, FAST: tl.constexpr) -> tl.tensor:
    """dx = y * (dy - sum(dy * y)), or with LOG, dy - exp(y) * sum(dy). `total` is that sum."""
    return dy - maths.exp(y, FAST) * total if LOG else y * (dy - total)
