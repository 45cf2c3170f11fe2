"""Tilewise: hand-written Triton kernels as PyTorch layers."""

from tilewise import kernels, nn
from tilewise.autograd.arithmetic import add, multiply
from tilewise.autograd.lazy.constants import is_one, is_zero, ones, ones_like, zeros, zeros_like
from tilewise.autograd.lazy.tensor import materialize
from tilewise.autograd.lazy.transform import lazy_init
from tilewise.kernels.activation import Activation
from tilewise.kernels.activation import builtin as activations
from tilewise.kernels.activation import registered as registered_activations
from tilewise.nn.convert import convert, explain, register_lookalike, revert

__version__ = "0.1.0"

__all__ = [
    "Activation",
    "activations",
    "add",
    "convert",
    "explain",
    "is_one",
    "is_zero",
    "kernels",
    "lazy_init",
    "materialize",
    "multiply",
    "nn",
    "ones",
    "ones_like",
    "register_lookalike",
    "registered_activations",
    "revert",
    "zeros",
    "zeros_like",
]
