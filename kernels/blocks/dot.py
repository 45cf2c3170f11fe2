"""One step of a tiled product at each precision, and on the host, which to use and what it needs.

"native"  the operands' own arithmetic: tensor cores for 16-bit types, FMA for float32
"tf32"    float32 operands rounded to 11 bits
"bf16x6"  float32 accuracy from six bfloat16 products
"fp16x3"  the same from three float16 products, of operands that were split beforehand: see linear/halves/
"""

import torch
import triton
import triton.language as tl

from tilewise.kernels.runtime import Target

PRECISIONS = ("native", "tf32", "bf16x6")  # those of `accumulate`


def choose_precision(dtype: torch.dtype, tf32: bool, multiplies: int, target: Target) -> str:
    """For a kernel that calls `accumulate`."""
    if dtype != torch.float32:
        return "native"
    if tf32 and target.capability >= 80:
        return "tf32"
    return "bf16x6" if target.has_fast_tensor_cores and multiplies >= 2**21 else "native"


def pipeline_bytes(block_m: int, block_n: int, block_k: int, stages: int, itemsize: int, precision: str) -> int:
    """An upper bound on a loop's shared memory: its stages, the operands again if it converts them, and barriers."""
    converted = {"bf16x6": 6, "tf32": 4}.get(precision, 0)
    return (block_m + block_n) * block_k * (itemsize * stages + converted) + 1024


@triton.jit
def zeros_for(ptr: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr) -> tl.tensor:
    """An accumulator for products of the tensor at `ptr`."""
    return tl.zeros((ROWS, COLS), tl.float64 if ptr.dtype.element_ty == tl.float64 else tl.float32)


@triton.jit
def accumulate(acc: tl.tensor, a: tl.tensor, b: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """acc + a @ b.

    What "bf16x6" cannot hold (operands above 1e31, sums above 1e24) becomes inf or NaN. So after its loop, a tile
    that `is_finite` is accurate, and any other must be summed again.
    """
    if PRECISION == "bf16x6":
        a_high, a_middle, a_low = _split_in_three(a)
        b_high, b_middle, b_low = _split_in_three(b)
        step = tl.dot(a_low, b_high)  # smallest first
        step = tl.dot(a_high, b_low, step)
        step = tl.dot(a_middle, b_middle, step)
        step = tl.dot(a_middle, b_high, step)
        step = tl.dot(a_high, b_middle, step)
        step = tl.dot(a_high, b_high, step)
        # Tensor cores truncate their accumulator. Adding each step outside them keeps that from piling up.
        return acc + step * 2.0**-46
    elif PRECISION == "tf32":
        return tl.dot(round_to_tf32(a), round_to_tf32(b), acc, input_precision="tf32")
    else:
        return tl.dot(a, b, acc, input_precision="ieee", out_dtype=acc.dtype)


@triton.jit
def is_finite(tile: tl.tensor) -> tl.tensor:
    """Whether the tile's sum is finite, which it is not if the tile holds inf or NaN."""
    return tl.abs(tl.sum(tile)) < float("inf")


@triton.jit
def round_to_tf32(x: tl.tensor) -> tl.tensor:
    """To nearest. Left alone, tensor cores truncate, which has 2.6 times the error."""
    rounded = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return tl.where(tl.abs(x) < 3.4e38, rounded, x)  # the carry would turn NaN into 0, and the largest into inf


@triton.jit
def _split_in_three(x: tl.tensor) -> tl.tuple:
    """bfloat16 parts, 8 bits each, whose sum is exactly x * 2^23.

    The factor lifts the last bit of the smallest subnormal into bfloat16's normal range. inf, and values
    that it takes there, leave NaN in a part.
    """
    x *= 2.0**23
    high = x.to(tl.bfloat16)
    rest = x - high.to(tl.float32)
    middle = rest.to(tl.bfloat16)
    return high, middle, (rest - middle.to(tl.float32)).to(tl.bfloat16)
