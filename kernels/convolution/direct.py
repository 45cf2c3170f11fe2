"""Direct convolution, for groups too small to fill a tensor core."""

from tilewise.kernels.convolution.tapwise import convolve, weight_gradient

__all__ = ["convolve", "weight_gradient"]
