"""Public names, gathered by the package."""

from tilewise.autograd.mlp import mlp

__all__ = ["mlp"]
