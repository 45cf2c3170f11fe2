"""What an H100 would launch, move, multiply and hold, counted on meta tensors. None of it is a time.

A launch counts as moving each of its operands once, whether it is ours or PyTorch's.
"""

from tilewise.kernels.costs.cost import Cost
from tilewise.kernels.costs.launches import Tiling, tiling_of
from tilewise.kernels.costs.tally import Tally, as_on_h100

__all__ = ["Cost", "Tally", "Tiling", "as_on_h100", "tiling_of"]
