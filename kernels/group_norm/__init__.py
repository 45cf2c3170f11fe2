"""GroupNorm, on the kernels of the other norms and three of its own."""
