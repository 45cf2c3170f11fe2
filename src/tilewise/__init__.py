"""Tilewise: hand-written Triton kernels as PyTorch layers."""

import importlib
from types import ModuleType

from tilewise import kernels, moved, nn, testing
from tilewise.autograd.activation import Activation
from tilewise.autograd.activation import builtin as activations
from tilewise.autograd.activation import registered as registered_activations
from tilewise.autograd.arithmetic import add, multiply
from tilewise.autograd.lazy.constants import is_one, is_zero, ones, ones_like, zeros, zeros_like
from tilewise.autograd.lazy.tensor import materialize
from tilewise.autograd.lazy.transform import lazy_init
from tilewise.autograd.op import Op
from tilewise.autograd.op import registered as registered_ops
from tilewise.kernels.protocol.spec import Spec
from tilewise.kernels.runtime import disabled
from tilewise.kernels.runtime.algorithms import register_algorithm
from tilewise.nn.graph.conversion import convert, revert
from tilewise.nn.graph.explanation import explain

moved.install()

__version__ = "0.1.0"

__all__ = [
    "Activation",
    "Op",
    "Spec",
    "activations",
    "add",
    "convert",
    "disabled",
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
    "register_algorithm",
    "registered_activations",
    "registered_ops",
    "revert",
    "testing",
    "zeros",
    "zeros_like",
]


def __getattr__(name: str) -> ModuleType:
    """`tilewise.benchmarks` is imported when it is first used, since training needs none of it."""
    if name != "benchmarks":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
