"""What adding or multiplying by a lazy constant comes to. Eager tensors and the graph pass both ask here.

The rules see values only. Whoever applies them broadcasts and promotes the outcome, or has `compute` do so.
"""

from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewise.kernels.arithmetic import op as arithmetic

aten = torch.ops.aten


class Constant(Enum):
    ZERO = 0
    ONE = 1


class Same(NamedTuple):
    """The result has the values of one operand, 0 or 1."""

    operand: int


ZERO, ONE = Constant
# An operand is a Constant, a Python number, or None for an ordinary tensor.
Value = Constant | complex | None
# None: there is arithmetic left for `compute`.
Outcome = Constant | Same | None


def add(a: Value, b: Value, alpha: Any = 1) -> Outcome:
    """a + alpha * b, where at least one is a Constant."""
    if b is ZERO or (isinstance(a, Constant) and b == 0):
        return _itself(0, a)
    return _itself(1, b) if a is ZERO and alpha == 1 else None


def multiply(a: Value, b: Value, alpha: Any = 1) -> Outcome:
    """a * b, where at least one is a Constant. Zero is structural: its product with inf or NaN is Zero."""
    if a is ZERO or b is ZERO:
        return ZERO
    return _itself(1, b) if a is ONE else _itself(0, a)


def _itself(index: int, value: Value) -> Outcome:
    if isinstance(value, Constant):
        return value
    # The number 0 does not become a Zero, since it follows IEEE where a Zero does not.
    return Same(index) if value is None else ONE if value == 1 else None


def compute(op: str, a: Any, b: Any, alpha: Any, dtype: torch.dtype, out: Tensor) -> None:
    """Write to `out` a result of `dtype` that the rules do not settle. A Constant takes part as a number."""
    terms: list[Any] = [bool(x.value) if isinstance(x, Constant) else x for x in (a, b)]  # bool promotes nothing
    # The kernel needs one tensor: the ordinary operand, or else a single element.
    read = 0 if isinstance(a, Tensor) or (isinstance(a, Constant) and not isinstance(b, Tensor)) else 1
    x = terms[read]
    x = x.to(out.device, dtype) if isinstance(x, Tensor) else out.new_full((), x, dtype=dtype)
    terms[read] = x.expand(out.shape)
    arithmetic.apply(op, terms[0], terms[1], alpha, out)


RULES = {"add": add, "multiply": multiply}
# PyTorch's operators, by the name of their rule.
OPERATORS = {aten.add.Tensor: "add", aten.add.Scalar: "add", aten.mul.Tensor: "multiply", aten.mul.Scalar: "multiply"}
# The result of these is the constant that their first argument is, in new memory.
COPIES = {aten.clone.default, aten._to_copy.default}
# The result of these is Zero if their first argument is. Autograd applies them to the gradient of a broadcast.
SUMS = {aten.sum.default, aten.sum.dim_IntList}
_UNDECLARED_VIEWS = {aten._unsafe_view.default, aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default}


def is_view(operator: Any) -> bool:
    """Whether the result shares its first argument's memory."""
    return getattr(operator, "is_view", False) or operator in _UNDECLARED_VIEWS


def survives_view(constant: Constant, base: Tensor, view: Tensor) -> bool:
    """Whether a view of a constant is that constant. The bits of a 1 mean something else in another dtype."""
    return not view.is_neg() and not view.is_conj() and (constant is ZERO or view.dtype == base.dtype)
