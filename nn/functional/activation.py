"""The activations of `torch.nn.functional`, with its signatures."""

from torch import Tensor

from tilewise.autograd import autocast
from tilewise.autograd.activation import activate
from tilewise.kernels.activation import Activation, builtin
from tilewise.kernels.protocol import checks


def gelu_form(approximate: str) -> Activation:
    if approximate not in ("none", "tanh"):
        error = RuntimeError if isinstance(approximate, str) else TypeError
        raise error(f"gelu(): approximate argument must be either none or tanh, but got {approximate!r}")
    return builtin.gelu if approximate == "none" else builtin.gelu_tanh


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """x times the normal distribution function of x, or with "tanh" its usual approximation."""
    return activate(input, gelu_form(approximate))


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """max(x, 0). Backward keeps one bit an element."""
    return activate(input, builtin.relu, inplace)


def relu_(input: Tensor) -> Tensor:
    return relu(input, inplace=True)


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """x clamped to [0, 6]."""
    return activate(input, builtin.relu6, inplace)


def leaky_relu(input: Tensor, negative_slope: float | Tensor = 0.01, inplace: bool = False) -> Tensor:
    """x above 0, and negative_slope * x below."""
    return activate(input, builtin.leaky_relu.with_(negative_slope=negative_slope), inplace)


def leaky_relu_(input: Tensor, negative_slope: float | Tensor = 0.01) -> Tensor:
    return leaky_relu(input, negative_slope, inplace=True)


def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """`leaky_relu` whose slope learns. `weight` has one element, or one for each channel of dimension 1."""
    checks.check_tensors("prelu", input=input, weight=weight)
    if (dtype := autocast.dtype_for([input])) is not None:
        input, weight = autocast.cast(dtype, input, weight)
    checks.check_dtype("prelu", input.dtype, weight=weight)
    if weight.dim() > 1 or weight.numel() not in (1, input.shape[1] if input.dim() > 1 else 1):
        raise RuntimeError(
            f"prelu(): weight must have one element, or one for each channel of input {tuple(input.shape)}, but its "
            f"shape is {tuple(weight.shape)}"
        )
    return activate(input, Activation.named("leaky_relu", {"negative_slope": weight}))


def squared_relu(input: Tensor, inplace: bool = False) -> Tensor:
    """max(x, 0) ** 2."""
    return activate(input, builtin.squared_relu, inplace)


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """x above 0, and alpha * (exp(x) - 1) below."""
    return activate(input, builtin.elu.with_(alpha=alpha), inplace)


def elu_(input: Tensor, alpha: float = 1.0) -> Tensor:
    return elu(input, alpha, inplace=True)


def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """x above 0, and alpha * (exp(x / alpha) - 1) below."""
    return activate(input, builtin.celu.with_(alpha=alpha), inplace)


def celu_(input: Tensor, alpha: float = 1.0) -> Tensor:
    return celu(input, alpha, inplace=True)


def selu(input: Tensor, inplace: bool = False) -> Tensor:
    """1.0507 * elu(x, alpha=1.6733)."""
    return activate(input, builtin.selu, inplace)


def selu_(input: Tensor) -> Tensor:
    return selu(input, inplace=True)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """x * sigmoid(x)."""
    return activate(input, builtin.silu, inplace)


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """x * tanh(softplus(x))."""
    return activate(input, builtin.mish, inplace)


def sigmoid(input: Tensor) -> Tensor:
    """1 / (1 + exp(-x))."""
    return activate(input, builtin.sigmoid)


def logsigmoid(input: Tensor) -> Tensor:
    """log(sigmoid(x))."""
    return activate(input, builtin.logsigmoid)


def tanh(input: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return activate(input, builtin.tanh)


def tanhshrink(input: Tensor) -> Tensor:
    """x - tanh(x)."""
    return activate(input, builtin.tanhshrink)


def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    """x clamped to [min_val, max_val]."""
    return activate(input, builtin.hardtanh.with_(min_val=min_val, max_val=max_val), inplace)


def hardtanh_(input: Tensor, min_val: float = -1.0, max_val: float = 1.0) -> Tensor:
    return hardtanh(input, min_val, max_val, inplace=True)


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """x / 6 + 1 / 2, clamped to [0, 1]."""
    return activate(input, builtin.hardsigmoid, inplace)


def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """x * hardsigmoid(x)."""
    return activate(input, builtin.hardswish, inplace)


def hardshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """0 where |x| <= lambd, and x elsewhere."""
    return activate(input, builtin.hardshrink.with_(lambd=lambd))


def softshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """x moved toward 0 by lambd, and no further than 0."""
    return activate(input, builtin.softshrink.with_(lambd=lambd))


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """log(1 + exp(beta * x)) / beta, and x where beta * x > threshold."""
    return activate(input, builtin.softplus.with_(beta=beta, threshold=threshold))


def softsign(input: Tensor) -> Tensor:
    """x / (1 + |x|)."""
    return activate(input, builtin.softsign)
