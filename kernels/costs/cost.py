"""The work of some launches, and the bytes of their operands."""

import math
from dataclasses import dataclass

from tilewise.kernels.runtime.introspection import is_plain, tensors_in


@dataclass(frozen=True)
class Cost:
    launches: int = 0
    bytes: int = 0
    multiplies: int = 0  # of matrix products, which a depthwise convolution is not

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.launches + other.launches, self.bytes + other.bytes, self.multiplies + other.multiplies)

    def fits(self, limit: "Cost") -> bool:
        """Whether its bytes and multiplies are within the limit's."""
        return self.bytes <= limit.bytes and self.multiplies <= limit.multiplies


def bytes_of(*operands: object) -> int:
    """The size of all tensors in the operands, however nested. An element that a view repeats counts once."""
    total = 0
    for x in filter(is_plain, tensors_in(operands)):
        count = math.prod(size for size, stride in zip(x.shape, x.stride(), strict=True) if stride or not size)
        total += min(count * x.element_size(), x.untyped_storage().nbytes())
    return total
