"""What an operator makes of a lazy constant. Eager tensors and the graph pass both ask here.

A rule sees the operator's arguments, with a `Constant` for each lazy one. It knows values only: whoever applies it
works out the result's shape, strides and dtype.
"""

from collections.abc import Callable
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor

from tilewise import kernels

aten = torch.ops.aten


class Constant(Enum):
    ZERO = 0
    ONE = 1


class Write(NamedTuple):
    """The work that is left: `function(out, *arguments)` writes the result, and returns `out`."""

    function: Callable[..., Tensor]
    arguments: tuple[object, ...]


ZERO, ONE = Constant
Outcome = Constant | Write | None  # None: the operator runs as it is
Operand = Constant | Tensor | float


def _sum(a: object, b: object, alpha: object = 1) -> Outcome:
    if b is ZERO or (isinstance(a, Constant) and _is_number(b, 0)):
        return _itself(a)
    return _itself(b) if a is ZERO and alpha == 1 else Write(add, (a, b, alpha))


def _product(a: object, b: object) -> Outcome:
    """Zero is structural: its product with inf or NaN is Zero."""
    if a is ZERO or b is ZERO:
        return ZERO
    return _itself(b if a is ONE else a)


def _matrix_product(a: object, b: object) -> Outcome:
    return ZERO if a is ZERO or b is ZERO else None


def _biased_product(bias: object, a: object, b: object, beta: object = 1, alpha: object = 1) -> Outcome:
    return _itself(bias) if (a is ZERO or b is ZERO) and beta == 1 else None


def _convolution(x: object, weight: object, bias: object, *geometry: object) -> Outcome:
    if x is not ZERO and weight is not ZERO:
        return None
    return ZERO if bias is None else bias if isinstance(bias, Constant) else Write(copy_channels, (bias,))


def _reduction(x: object, *dims: object, **options: object) -> Outcome:
    return ZERO if x is ZERO else None


def _conversion(x: Constant, pin_memory: bool = False, layout: object = None, **options: object) -> Outcome:
    return None if pin_memory or layout not in (None, torch.strided) else x


def _itself(x: object) -> Outcome:
    if isinstance(x, Constant):
        return x
    # The number 0 does not become a Zero, since it follows IEEE where a Zero does not.
    return ONE if _is_number(x, 1) else Write(copy, (x,))


def _is_number(x: object, value: int) -> bool:
    return isinstance(x, int | float | complex) and x == value


# By operator. At least one argument is a Constant.
RULES: dict[object, Callable[..., Outcome]] = {
    aten.add.Tensor: _sum,
    aten.add.Scalar: _sum,
    aten.mul.Tensor: _product,
    aten.mul.Scalar: _product,
    aten.mm.default: _matrix_product,
    aten.bmm.default: _matrix_product,
    aten.mv.default: _matrix_product,
    aten.dot.default: _matrix_product,
    aten.addmm.default: _biased_product,
    aten.baddbmm.default: _biased_product,
    aten.addmv.default: _biased_product,
    aten.convolution.default: _convolution,
    aten.sum.default: _reduction,  # autograd applies these to the gradient of a broadcast
    aten.sum.dim_IntList: _reduction,
    aten.clone.default: _conversion,
    aten._to_copy.default: _conversion,
}


def copy(out: Tensor, x: Tensor | float) -> Tensor:
    return out.copy_(x) if isinstance(x, Tensor) else add(out, ZERO, x, 1)


def copy_channels(out: Tensor, bias: Tensor) -> Tensor:
    return out.copy_(bias.view(-1, *[1] * (out.dim() - 2)))


def add(out: Tensor, a: Operand, b: Operand, alpha: float) -> Tensor:
    """a + alpha * b, in which a Constant takes part as a number. A bool promotes nothing."""
    terms = [bool(x.value) if isinstance(x, Constant) else x for x in (a, b)]
    # The kernel needs one tensor: the ordinary operand, or else a single element.
    read = 0 if isinstance(a, Tensor) or (isinstance(a, Constant) and not isinstance(b, Tensor)) else 1
    x = terms[read]
    x = x.to(out.device, out.dtype) if isinstance(x, Tensor) else out.new_full((), x)
    terms[read] = x.expand(out.shape)
    return kernels.add(terms[0], terms[1], alpha=alpha, out=out)


def survives_view(constant: Constant, base: Tensor, view: Tensor) -> bool:
    """Whether a view of a constant is that constant. The bits of a 1 mean something else in another dtype."""
    return not view.is_neg() and not view.is_conj() and (constant is ZERO or view.dtype == base.dtype)
