"""What an activation is (`definition`), the built-in ones (`builtin`), and how kernels apply one (`device`)."""

from tilewise.kernels.activation import builtin
from tilewise.kernels.activation.definition import (
    Activation,
    ActivationLike,
    apart,
    as_activation,
    channels_apart,
    registered,
    required,
)

__all__ = [
    "Activation",
    "ActivationLike",
    "apart",
    "as_activation",
    "builtin",
    "channels_apart",
    "registered",
    "required",
]
