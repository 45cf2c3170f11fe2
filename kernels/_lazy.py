"""Public names, gathered by the package."""

from tilewise.kernels.pointwise.arithmetic import ArithmeticGradients, add, add_backward, multiply, multiply_backward
from tilewise.kernels.pointwise.sum_to import sum_to

__all__ = ["ArithmeticGradients", "add", "add_backward", "multiply", "multiply_backward", "sum_to"]
