"""Level 1: Triton kernels and their launchers, without autograd.

Every launcher takes `out=`, which it returns, and `workspace=` if it needs scratch memory. Given both, and a
`Workspace` that has seen the shapes, it allocates nothing. Launchers ignore autocast.
"""

from tilewise.kernels.matmul.linear import Gradients, linear, linear_backward
from tilewise.kernels.pointwise.activation import (
    GatedGradients,
    activate,
    activate_backward,
    gated,
    gated_backward,
)
from tilewise.kernels.runtime import Workspace

__all__ = [
    "GatedGradients",
    "Gradients",
    "Workspace",
    "activate",
    "activate_backward",
    "gated",
    "gated_backward",
    "linear",
    "linear_backward",
]

from tilewise.kernels._conv import *  # noqa: F403
from tilewise.kernels._layers import *  # noqa: F403
from tilewise.kernels._lazy import *  # noqa: F403
