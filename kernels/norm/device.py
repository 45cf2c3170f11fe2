"""What the norms' forward and backward kernels share."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewise.kernels.activation.device import Act
from tilewise.kernels.blocks.addressing import Place, Strided, pointers, unhint, unscalar
from tilewise.kernels.blocks.bits import pack, unpack
from tilewise.kernels.blocks.rows import View, load, locate, per_row, tile_count


class Operands(NamedTuple):
    """The terms of activation((x - mean) / sqrt(variance + eps) * weight + bias + residual), as a kernel argument."""

    x: Strided | None
    weight: Strided | None
    bias: Strided | None
    residual: Strided | None
    # The activation's mask, packed along memory: words [M / 32, N] if PACK_ROWS, and otherwise [M, N / 32].
    mask: Strided | None
    eps: float
    act: Act
    CENTER: tl.constexpr  # false for RMSNorm, whose mean is 0
    PER_ROW: tl.constexpr  # weight and bias are vectors [M], as for BatchNorm, and not matrices whose rows are alike
    PACK_ROWS: tl.constexpr


class ScaleShift(NamedTuple):
    """A tile's weight and bias, which broadcast to it."""

    weight: tl.tensor
    bias: tl.tensor


@triton.jit
def inverse_deviation(variance: tl.tensor, norm: Operands) -> tl.tensor:
    """1 / sqrt(variance + eps), in correctly rounded steps: there is one a row, and its error reaches all of it."""
    total = variance + unscalar(norm.eps, variance.dtype)
    if variance.dtype == tl.float64:
        return 1 / tl.sqrt(total)
    else:
        return tl.div_rn(tl.full(total.shape, 1.0, tl.float32), tl.sqrt_rn(total))


@triton.jit
def load_pair(vectors: tl.tuple, view: View, rows: tl.tensor) -> tl.tuple:
    """From two vectors [M], such as the means and the variances."""
    return load(vectors[0], per_row(view, rows), view), load(vectors[1], per_row(view, rows), view)


@triton.jit
def load_affine(norm: Operands, view: View, rows: tl.tensor, cols: tl.tensor) -> ScaleShift:
    at = per_row(view, rows) if norm.PER_ROW else locate(view, tl.zeros_like(rows), cols)
    weight = tl.full((1, 1), 1.0, view.COMPUTE) if norm.weight is None else load(norm.weight, at, view)
    bias = tl.full((1, 1), 0.0, view.COMPUTE) if norm.bias is None else load(norm.bias, at, view)
    return ScaleShift(weight, bias)


@triton.jit
def preactivation(xhat: tl.tensor, affine: ScaleShift, norm: Operands, view: View, at: Place) -> tl.tensor:
    """The activation's input, from the normalised x."""
    z = xhat * affine.weight + affine.bias
    if norm.residual is not None:
        z += load(norm.residual, at, view)
    return z


@triton.jit
def chunk_steps(view: View, steps: int, BLOCK_N: tl.constexpr) -> tl.tuple:
    """This program's tiles of columns, as (first, count). Grid axis 1 cuts the rows into chunks of `steps` tiles."""
    first = tl.program_id(1) * steps
    return first, tl.minimum(steps, tile_count(view.N, BLOCK_N) - first)


@triton.jit
def store_mask(flags: tl.tensor, norm: Operands, view: View, rows: tl.tensor, step: tl.tensor) -> None:
    ptrs, mask = _mask_words(norm, view, rows, step, flags.shape[1])
    tl.store(ptrs, pack(tl.trans(flags) if norm.PACK_ROWS else flags), mask=mask)


@triton.jit
def load_mask(norm: Operands, view: View, rows: tl.tensor, step: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tensor:
    ptrs, mask = _mask_words(norm, view, rows, step, BLOCK_N)
    flags = unpack(tl.load(ptrs, mask=mask, other=0))
    return tl.trans(flags) if norm.PACK_ROWS else flags


@triton.jit
def _mask_words(norm: Operands, view: View, rows: tl.tensor, step: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tuple:
    """The addresses of a tile's words, with the packed side last, and their mask."""
    BLOCK_M: tl.constexpr = rows.shape[0]
    step = tl.cast(step, view.INDEX)
    if norm.PACK_ROWS:
        words = (tl.program_id(0) * (BLOCK_M // 32) + tl.arange(0, BLOCK_M // 32))[None, :]
        cols = (step * BLOCK_N + tl.arange(0, BLOCK_N))[:, None]
        return pointers(norm.mask, (words, cols)), (words * 32 < unhint(view.M)) & (cols < unhint(view.N))
    else:
        words = (step * (BLOCK_N // 32) + tl.arange(0, BLOCK_N // 32))[None, :]
        return pointers(norm.mask, (rows, words)), (rows < unhint(view.M)) & (words * 32 < unhint(view.N))
