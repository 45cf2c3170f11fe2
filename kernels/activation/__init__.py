"""What an activation is (`definition`), the built-in ones (`builtin`), and how kernels apply one (`device`)."""

from tilewise.kernels.activation import builtin
from tilewise.kernels.activation.definition import Activation, ActivationLike, as_activation, required, split_activation

__all__ = ["Activation", "ActivationLike", "as_activation", "builtin", "required", "split_activation"]
