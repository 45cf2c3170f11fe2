"""Tilewise: hand-written Triton kernels as PyTorch layers."""

from tilewise import kernels, nn
from tilewise.kernels.activation import Activation
from tilewise.kernels.activation import builtin as activations
from tilewise.kernels.activation import registered as registered_activations

__version__ = "0.1.0"

__all__ = ["Activation", "activations", "kernels", "nn", "registered_activations"]

from tilewise._convert import *  # noqa: F403
from tilewise._lazy import *  # noqa: F403
