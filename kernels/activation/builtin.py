"""The built-in activations: each function beside its derivative.

Comparisons are written the way round that gives PyTorch's answer at a kink and for NaN. A function that takes
FAST gets True if the tensor has 16 bits: see maths.py. `_f_by_p` is the derivative of f by its parameter p.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from tilewise.kernels.activation import maths
from tilewise.kernels.activation.definition import Activation, seal_builtin


@triton.jit
def _relu(x: tl.tensor) -> tl.tensor:
    return tl.where(x <= 0, 0.0, x)


@triton.jit
def _relu_derivative(x: tl.tensor) -> tl.tensor:
    return tl.where(x <= 0, 0.0, 1.0)


relu = Activation("relu", _relu, _relu_derivative, F.relu, saves="mask")


@triton.jit
def _hardtanh_derivative(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.where((x <= low) | (x >= high), 0.0, 1.0)


@triton.jit
def _hardtanh_by_low(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.where(x <= low, 1.0, 0.0)


@triton.jit
def _hardtanh_by_high(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.where((x > low) & (x >= high), 1.0, 0.0)


def _check_hardtanh(min_val: float, max_val: float) -> None:
    if min_val > max_val:
        raise ValueError(f"hardtanh: min_val ({min_val}) cannot be greater than max_val ({max_val})")


hardtanh = Activation(
    "hardtanh",
    maths.clamp,
    _hardtanh_derivative,
    F.hardtanh,
    parameters={"min_val": -1.0, "max_val": 1.0},
    saves="mask",
    check=_check_hardtanh,
    parameter_derivatives={"min_val": _hardtanh_by_low, "max_val": _hardtanh_by_high},
    tensor_reference=lambda x, low, high: torch.where(x <= low, low, torch.where(x >= high, high, x)),
)


@triton.jit
def _relu6(x: tl.tensor) -> tl.tensor:
    return maths.clamp(x, 0.0, 6.0)


@triton.jit
def _relu6_derivative(x: tl.tensor) -> tl.tensor:
    return _hardtanh_derivative(x, 0.0, 6.0)


relu6 = Activation("relu6", _relu6, _relu6_derivative, F.relu6, saves="mask")


@triton.jit
def _leaky_relu(x: tl.tensor, slope: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, x, x * slope)


@triton.jit
def _leaky_relu_derivative(x: tl.tensor, slope: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, 1.0, slope)


@triton.jit
def _leaky_relu_by_slope(x: tl.tensor, slope: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, 0.0, x)


leaky_relu = Activation(
    "leaky_relu",
    _leaky_relu,
    _leaky_relu_derivative,
    F.leaky_relu,
    parameters={"negative_slope": 0.01},
    saves="mask",
    slopes=lambda slope: (slope, 1.0),
    parameter_derivatives={"negative_slope": _leaky_relu_by_slope},
    tensor_reference=lambda x, slope: torch.where(x > 0, x, x * slope),
)


@triton.jit
def _squared_relu(x: tl.tensor) -> tl.tensor:
    return _relu(x) * _relu(x)


@triton.jit
def _squared_relu_derivative(x: tl.tensor) -> tl.tensor:
    return 2 * _relu(x)


squared_relu = Activation(
    "squared_relu", _squared_relu, _squared_relu_derivative, lambda x: F.relu(x).square(), cuts_gradient=True
)


@triton.jit
def _elu(x: tl.tensor, alpha: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    return tl.where(x <= 0, alpha * maths.expm1(x, FAST), x)


@triton.jit
def _elu_derivative(x: tl.tensor, alpha: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    return tl.where(x <= 0, alpha * maths.exp(x, FAST), 1.0)


@triton.jit
def _elu_by_alpha(x: tl.tensor, alpha: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    return tl.where(x > 0, 0.0, maths.expm1(x, FAST))


elu = Activation(
    "elu",
    _elu,
    _elu_derivative,
    F.elu,
    parameters={"alpha": 1.0},
    parameter_derivatives={"alpha": _elu_by_alpha},
    tensor_reference=lambda x, alpha: torch.where(x > 0, x, alpha * x.clamp(max=0).expm1()),
)


@triton.jit
def _celu(x: tl.tensor, alpha: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    return tl.where(x <= 0, alpha * maths.expm1(x * (1 / alpha), FAST), x)


@triton.jit
def _celu_derivative(x: tl.tensor, alpha: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    return tl.where(x <= 0, maths.exp(x * (1 / alpha), FAST), 1.0)


@triton.jit
def _celu_by_alpha(x: tl.tensor, alpha: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    u = x / alpha
    return tl.where(x > 0, 0.0, maths.expm1(u, FAST) - u * maths.exp(u, FAST))


def _check_celu(alpha: float) -> None:
    if alpha == 0:
        raise RuntimeError("celu: alpha cannot be 0")


celu = Activation(
    "celu",
    _celu,
    _celu_derivative,
    F.celu,
    parameters={"alpha": 1.0},
    check=_check_celu,
    parameter_derivatives={"alpha": _celu_by_alpha},
    tensor_reference=lambda x, alpha: torch.where(x > 0, x, alpha * (x.clamp(max=0) / alpha).expm1()),
)


@triton.jit
def _selu(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    return 1.0507009873554805 * _elu(x, 1.6732632423543772, FAST)


@triton.jit
def _selu_derivative(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    return 1.0507009873554805 * _elu_derivative(x, 1.6732632423543772, FAST)


selu = Activation("selu", _selu, _selu_derivative, F.selu)


@triton.jit
def _gelu(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    return x * maths.normal_cdf(x, FAST)


@triton.jit
def _gelu_derivative(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    if FAST:  # the density's constants, folded into a power of two
        return maths.normal_cdf(x, FAST) + x * tl.exp2(x * x * -0.7213475204444817 - 1.3257480647361592)
    else:
        return maths.normal_cdf(x) + 0.3989422804014327 * x * tl.exp(-0.5 * x * x)


gelu = Activation("gelu", _gelu, _gelu_derivative, F.gelu)


@triton.jit
def _gelu_tanh_logit(x: tl.tensor) -> tl.tensor:
    # (1 + tanh(u)) / 2 is sigmoid(2u), where u = sqrt(2 / pi) * (x + 0.044715 x^3).
    return x * (1.5957691216057308 + 0.07135481627260025 * (x * x))


@triton.jit
def _gelu_tanh(x: tl.tensor) -> tl.tensor:
    # Always the fast exp: where its error is largest, PyTorch's 1 + tanh(u) cancels, and errs more.
    return x * maths.sigmoid(_gelu_tanh_logit(x), FAST=True)


@triton.jit
def _gelu_tanh_derivative(x: tl.tensor) -> tl.tensor:
    # The sigmoid is `larger` or `e * larger`, so that 1 - sigmoid needs no subtraction.
    e = tl.exp(-tl.abs(_gelu_tanh_logit(x)))
    larger = 1 / (1 + e)
    slope = 1.5957691216057308 + 0.21406444881780073 * (x * x)
    return larger * (tl.where(x < 0, e, 1.0) + x * (e * larger) * slope)


gelu_tanh = Activation("gelu_tanh", _gelu_tanh, _gelu_tanh_derivative, lambda x: F.gelu(x, approximate="tanh"))


@triton.jit
def _silu(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    return x / (1 + maths.exp(-x, FAST))


@triton.jit
def _silu_derivative(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    gate = maths.sigmoid(x, FAST)
    return gate * (1 + x * (1 - gate))


silu = Activation("silu", _silu, _silu_derivative, F.silu)


@triton.jit
def _mish(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    # tanh(log(1 + e)) is n / (n + 2), with n = e (e + 2). From x = 20 on it rounds to 1.
    e = maths.exp(x, FAST)
    n = e * (e + 2)
    return x * tl.where(x > 20, 1.0, n / (n + 2))


@triton.jit
def _mish_derivative(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    # sigmoid(x) (1 - tanh^2) is 4 e (e + 1) / (n + 2)^2, which does not cancel.
    e = maths.exp(x, FAST)
    n = e * (e + 2)
    slope = (n + x * (4 * e * (e + 1) / (n + 2))) / (n + 2)
    return tl.where(x > 21, 1 + 0 * x, slope)  # NaN at inf, as in PyTorch


mish = Activation("mish", _mish, _mish_derivative, F.mish)


@triton.jit
def _sigmoid_derivative(y: tl.tensor) -> tl.tensor:
    return y * (1 - y)


sigmoid = Activation(
    "sigmoid",
    maths.sigmoid,
    _sigmoid_derivative,
    torch.sigmoid,
    saves="output",
    output_derivative=lambda y: y * (1 - y),
)


@triton.jit
def _logsigmoid(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    return tl.where(x < 0, x, 0.0) - maths.log1p(maths.exp(-tl.abs(x), FAST))


@triton.jit
def _logsigmoid_derivative(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    if FAST:  # sigmoid(-x), with both terms scaled so that it reaches bfloat16's subnormal numbers
        return 2.0**-16 / (2.0**-16 + tl.exp2(x * 1.4426950408889634 - 16))
    else:
        e = maths.exp(-tl.abs(x))
        return tl.where(x < 0, 1.0, e) / (1 + e)


logsigmoid = Activation("logsigmoid", _logsigmoid, _logsigmoid_derivative, F.logsigmoid)


@triton.jit
def _tanh_derivative(y: tl.tensor) -> tl.tensor:
    return 1 - y * y


tanh = Activation(
    "tanh", maths.tanh, _tanh_derivative, torch.tanh, saves="output", output_derivative=lambda y: 1 - y * y
)


@triton.jit
def _tanhshrink(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    return tl.where(tl.abs(x) < 1, maths.small_tanhshrink(x), x - maths.tanh(x, FAST))


@triton.jit
def _tanhshrink_derivative(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    y = maths.tanh(x, FAST)
    return y * y


tanhshrink = Activation("tanhshrink", _tanhshrink, _tanhshrink_derivative, F.tanhshrink)


@triton.jit
def _hardsigmoid(x: tl.tensor) -> tl.tensor:
    return maths.clamp(x + 3, 0.0, 6.0) * (1 / 6)


@triton.jit
def _hardsigmoid_derivative(x: tl.tensor) -> tl.tensor:
    return (tl.abs(x) < 3).to(x.dtype) * (1 / 6)


hardsigmoid = Activation(
    "hardsigmoid",
    _hardsigmoid,
    _hardsigmoid_derivative,
    F.hardsigmoid,
    saves="mask",
    slopes=lambda: (0.0, 1 / 6),
    cuts_gradient=True,
)


@triton.jit
def _hardswish(x: tl.tensor) -> tl.tensor:
    return x * _hardsigmoid(x)


@triton.jit
def _hardswish_derivative(x: tl.tensor) -> tl.tensor:
    return tl.where(x <= -3, 0.0, tl.where(x < 3, x * (1 / 3) + 0.5, 1.0))


hardswish = Activation("hardswish", _hardswish, _hardswish_derivative, F.hardswish, cuts_gradient=True)


@triton.jit
def _hardshrink(x: tl.tensor, lambd: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(x) <= lambd, 0.0, x)


@triton.jit
def _softshrink(x: tl.tensor, lambd: tl.tensor) -> tl.tensor:
    return x - maths.clamp(x, -lambd, lambd)


@triton.jit
def _shrink_derivative(x: tl.tensor, lambd: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(x) <= lambd, 0.0, 1.0)


@triton.jit
def _softshrink_by_lambd(x: tl.tensor, lambd: tl.tensor) -> tl.tensor:
    return tl.where(x > lambd, -1.0, tl.where(x < -lambd, 1.0, 0.0))


def _check_softshrink(lambd: float) -> None:
    if not lambd >= 0:
        raise RuntimeError(f"softshrink: lambda must be greater or equal to 0, but found to be {lambd}")


hardshrink = Activation(
    "hardshrink",
    _hardshrink,
    _shrink_derivative,
    F.hardshrink,
    parameters={"lambd": 0.5},
    saves="mask",
    rounds_parameters=True,
)
softshrink = Activation(
    "softshrink",
    _softshrink,
    _shrink_derivative,
    F.softshrink,
    parameters={"lambd": 0.5},
    saves="mask",
    rounds_parameters=True,
    check=_check_softshrink,
    parameter_derivatives={"lambd": _softshrink_by_lambd},
    tensor_reference=lambda x, lambd: torch.where(x.abs() <= lambd, 0.0, x - x.sign() * lambd),
)


@triton.jit
def _softplus(x: tl.tensor, beta: tl.tensor, threshold: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    return tl.where(x * beta > threshold, x, maths.log1p(maths.exp(x * beta, FAST)) * (1 / beta))


@triton.jit
def _softplus_derivative(x: tl.tensor, beta: tl.tensor, threshold: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    e = maths.exp(x * beta, FAST)
    return tl.where(x * beta > threshold, 1.0, e / (e + 1))


@triton.jit
def _softplus_by_beta(x: tl.tensor, beta: tl.tensor, threshold: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    # (x sigmoid(beta x) - softplus(x)) / beta is even in x, and nothing cancels on the negative side.
    u = tl.abs(x * beta)
    e = maths.exp(-u, FAST)
    return tl.where(x * beta > threshold, 0.0, -(u * e / (1 + e) + maths.log1p(e)) / (beta * beta))


softplus = Activation(
    "softplus",
    _softplus,
    _softplus_derivative,
    F.softplus,
    parameters={"beta": 1.0, "threshold": 20.0},
    parameter_derivatives={"beta": _softplus_by_beta},
    tensor_reference=lambda x, beta, limit: torch.where(x * beta > limit, x, -F.logsigmoid(-x * beta) / beta),
)


@triton.jit
def _softsign(x: tl.tensor) -> tl.tensor:
    return x / (1 + tl.abs(x))


@triton.jit
def _softsign_derivative(x: tl.tensor) -> tl.tensor:
    inverse = 1 / (1 + tl.abs(x))
    return inverse * inverse + 0 * x  # NaN at inf, like the function itself


softsign = Activation("softsign", _softsign, _softsign_derivative, F.softsign)

seal_builtin()
