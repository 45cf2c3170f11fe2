"""Inputs of other sizes, cut from the given ones.

An integer input may describe another input's size, as a grouped product's offsets describe its rows. It is then cut
to match, and the number of groups stays.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from tilewise.kernels.protocol.op import Tensors


def smaller(inputs: Tensors) -> Iterator[Tensors]:
    """Each size in turn is one less, which ends inside a tile, and the first is 0."""
    tensors = [x for x in inputs if x is not None]
    sizes = list(dict.fromkeys(size for x in tensors for size in x.shape))
    describing = [x for x in tensors if any(_ends_at(x, size) or _adds_up_to(x, size) for size in sizes)]
    # Offsets may have an entry more than there are groups.
    groups = {count for x in describing for length in x.shape for count in (length, length - 1)}
    sizes = [size for size in sizes if size not in groups]
    for old, new in [*((size, size - 1) for size in sizes if size > 2), *((size, 0) for size in sizes[:1])]:
        yield [None if x is None else _cut(x, old, new) for x in inputs]


def _cut(x: Tensor, old: int, new: int) -> Tensor:
    if _ends_at(x, old):
        return x.clamp(max=new)
    if _adds_up_to(x, old):
        ends = x.cumsum(0).clamp(max=new)
        return ends.diff(prepend=ends.new_zeros(1)).to(x.dtype)
    return x[tuple(slice(new if size == old else size) for size in x.shape)]


def _ends_at(x: Tensor, size: int) -> bool:
    """As offsets do, and the lengths of padded sequences."""
    return _may_be_sizes(x) and int(x.max()) == size


def _adds_up_to(x: Tensor, size: int) -> bool:
    """As the groups' sizes do."""
    return _may_be_sizes(x) and x.dim() == 1 and int(x.sum()) == size


def _may_be_sizes(x: Tensor) -> bool:
    return x.dtype in (torch.int32, torch.int64) and x.numel() > 0 and int(x.min()) >= 0
