"""Elementary functions that keep their relative accuracy near 0, in float32 and float64.

libdevice has most of them, but does not run in the interpreter.
"""

import triton
import triton.language as tl


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    """exp(x) - 1. Below 0.35 the subtraction would cancel, so Taylor's series serves there."""
    terms: tl.constexpr = 14 if x.dtype == tl.float64 else 7
    series = tl.zeros_like(x)
    for n in tl.static_range(terms, 0, -1):
        series = series * x + _inverse_factorial(n)
    return tl.where(tl.abs(x) < 0.35, series * x, tl.exp(x) - 1)


@triton.constexpr_function
def _inverse_factorial(n: int) -> float:
    value = 1.0
    for factor in range(2, n + 1):
        value /= factor
    return value


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """log(1 + x) for x >= 0. The second term puts back what rounding 1 + x lost."""
    rounded = 1 + x
    return tl.log(rounded) + tl.where(x < 1, (x - (rounded - 1)) / rounded, 0.0)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    e = expm1(-2 * tl.abs(x))
    return tl.where(x < 0, e, -e) / (2 + e)


@triton.jit
def normal_cdf(x: tl.tensor) -> tl.tensor:
    """(1 + erf(x / sqrt(2))) / 2."""
    if x.dtype == tl.float64:
        return 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    else:
        # A minimax fit of the tail's log2, within 5e-8 of the tail, that falls all the way to -inf. It takes
        # half the instructions of erf, which counts in an epilogue, where the tensor cores wait.
        t = tl.abs(x)
        p = -2.08549181e-06 * t + 3.09348252e-05
        p = p * t - 0.000148944411
        p = p * t - 0.000219010632
        p = p * t + 0.00715904543
        p = p * t - 0.0525533222
        p = p * t - 0.459192723
        p = p * t - 1.1511066
        tail = tl.exp2(p * t - 1)
        return tl.where(x < 0, tail, 1 - tail)


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Keeps NaN, as torch.clamp does."""
    return tl.where(x < low, low, tl.where(x > high, high, x))
