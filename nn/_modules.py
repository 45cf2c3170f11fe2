"""Public names, gathered by the package."""

from tilewise.nn.containers import ModuleDict, ModuleList, Residual, Sequential, sequential
from tilewise.nn.linear import LazyLinear
from tilewise.nn.shapes import Flatten, Identity, Unflatten

__all__ = [
    "Flatten",
    "Identity",
    "LazyLinear",
    "ModuleDict",
    "ModuleList",
    "Residual",
    "Sequential",
    "Unflatten",
    "sequential",
]
