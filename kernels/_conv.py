"""Public names, gathered by the package."""

from tilewise.kernels.convolution.folding import fold, unfold
from tilewise.kernels.convolution.functions import conv, conv_backward, conv_transpose, conv_transpose_backward

__all__ = ["conv", "conv_backward", "conv_transpose", "conv_transpose_backward", "fold", "unfold"]
