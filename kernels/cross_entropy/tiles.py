"""The tile for rows of a few hundred or thousand classes."""

import torch

from tilewise.kernels.blocks.addressing import power_of_two
from tilewise.kernels.blocks.rows import RowTile
from tilewise.kernels.runtime import pins


def choose_tile(logits: torch.Tensor, compute: torch.dtype) -> RowTile | None:
    """None for the usual tile of rows.

    Each thread pays for a row's label, reductions and logarithm, as for twenty elements. So it takes 32 elements of
    one row, and up to 1024 classes no reduction leaves its warp.
    """
    if logits.dim() != 2 or logits.stride(1) != 1 or not 256 < logits.shape[1] <= 4096 or compute == torch.float64:
        return None
    block_n = power_of_two(logits.shape[1])
    return RowTile(1, block_n, max(block_n // 1024, 1), 1)._replace(**pins("rows"))
