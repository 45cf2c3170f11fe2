"""Matrix products with a fused epilogue. `tiles` chooses among the kernels, and `launcher` runs the choice."""

from tilewise.kernels.matmul.launcher import Product, multiply_all
from tilewise.kernels.matmul.tiles import tf32_allowed

__all__ = ["Product", "multiply_all", "tf32_allowed"]
