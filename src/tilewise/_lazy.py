"""Public names, gathered by the package."""

from tilewise.autograd.arithmetic import add, multiply
from tilewise.autograd.lazy.constants import is_one, is_zero, ones, ones_like, zeros, zeros_like
from tilewise.autograd.lazy.tensor import materialize
from tilewise.autograd.lazy.transform import lazy_init

__all__ = [
    "add",
    "is_one",
    "is_zero",
    "lazy_init",
    "materialize",
    "multiply",
    "ones",
    "ones_like",
    "zeros",
    "zeros_like",
]
