"""Elementary functions that are accurate to a few rounding units, in float32 and float64.

libdevice has most of them, but does not run in the interpreter. With FAST they take fewer instructions, and are
accurate enough only for a result that will be rounded to 16 bits.
"""

import triton
import triton.language as tl


@triton.jit
def exp(x: tl.tensor, FAST: tl.constexpr = False) -> tl.tensor:
    """Compiled for float32, `tl.exp` rounds x log2(e) first, and so is off by up to |x| + 4 rounding units."""
    if FAST or x.dtype == tl.float64:
        return tl.exp(x)
    else:
        # exp(x) = 2^n exp(r). Adding 1.5 * 2^23 rounds to an integer, and leaves n + 2 * 127 in the lowest bits.
        ROUNDER: tl.constexpr = 1.5 * 2**23 + 2 * 127
        x = tl.clamp(x, -105.0, 89.0, propagate_nan=tl.PropagateNan.ALL)
        rounded = x * 1.4426950408889634 + ROUNDER
        n = rounded - ROUNDER
        r = x - n * 0.693145751953125 - n * 1.4286068203094173e-06  # log(2), with a first part that multiplies exactly
        # 2^n comes as two factors, which also reach the subnormal numbers and inf.
        exponents = rounded.to(tl.int32, bitcast=True)
        first, second = exponents >> 1, exponents - (exponents >> 1)
        scaled = (1 + _expm1_series(r)) * (first << 23).to(tl.float32, bitcast=True)
        return scaled * (second << 23).to(tl.float32, bitcast=True)


@triton.jit
def expm1(x: tl.tensor, FAST: tl.constexpr = False) -> tl.tensor:
    """exp(x) - 1. Near 0 the subtraction would cancel."""
    return tl.where(tl.abs(x) < 0.35, _expm1_series(x), exp(x, FAST) - 1)


@triton.jit
def _expm1_series(x: tl.tensor) -> tl.tensor:
    """Taylor's series, for |x| up to 0.35."""
    terms: tl.constexpr = 14 if x.dtype == tl.float64 else 7
    series = tl.zeros_like(x) + _inverse_factorial(terms)
    for n in tl.static_range(terms - 1, 0, -1):
        series = series * x + _inverse_factorial(n)
    return series * x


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
def sigmoid(x: tl.tensor, FAST: tl.constexpr = False) -> tl.tensor:
    return 1 / (1 + exp(-x, FAST))


@triton.jit
def tanh(x: tl.tensor, FAST: tl.constexpr = False) -> tl.tensor:
    if FAST:
        e = expm1(-2 * tl.abs(x), FAST)
        return tl.where(x < 0, e, -e) / (2 + e)
    else:
        # Both forms subtract a small term last, so that its error hardly shows. 1 - tanh^2 needs every bit.
        far = 1 - 2 / (exp(2 * tl.abs(x)) + 1)
        return tl.where(tl.abs(x) < 1, x - small_tanhshrink(x), tl.where(x < 0, -far, far))


@triton.jit
def small_tanhshrink(x: tl.tensor) -> tl.tensor:
    """x - tanh(x) for |x| up to 1, where the subtraction would cancel.

    Lambert's fraction tanh(x) = x / (1 + r), r = x^2 / (3 + x^2 / (5 + ...)), gives it as x r / (1 + r).
    r is kept as top / bottom, to divide only once.
    """
    depth: tl.constexpr = 10 if x.dtype == tl.float64 else 5
    top, bottom = tl.zeros_like(x), tl.zeros_like(x) + 1
    for level in tl.static_range(depth, 0, -1):
        top, bottom = x * x * bottom, (2 * level + 1) * bottom + top
    return x * (top / (top + bottom))


@triton.jit
def normal_cdf(x: tl.tensor, FAST: tl.constexpr = False) -> tl.tensor:
    """(1 + erf(x / sqrt(2))) / 2."""
    if x.dtype == tl.float64:
        return 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    else:
        # A minimax fit of the tail's log2, within 5e-8 of the tail, that falls all the way to -inf. It takes
        # half the instructions of erf, which counts in an epilogue, where the tensor cores wait.
        t = tl.abs(x)
        if FAST:  # within 1e-5 of the tail, and within a thousandth of its size up to 4
            p = -0.000417115173 * t + 0.00669441091
            p = p * t - 0.0509390559
            p = p * t - 0.460707301
            p = p * t - 1.15069249
        else:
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
