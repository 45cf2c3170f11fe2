"""Which tile a work item stands for. A work item is one tile of the result and one slice of the reduction."""

import triton
import triton.language as tl


@triton.jit
def find_tile(work: tl.tensor, tiles_m: tl.tensor, tiles_n: tl.tensor) -> tl.tuple:
    """(pid_m, pid_n, split). Neighbours run down a band of 8 tile rows, and so share operands in L2."""
    split = work // (tiles_m * tiles_n)
    tile = work % (tiles_m * tiles_n)
    first_m = tile // (8 * tiles_n) * 8
    height = tl.minimum(tiles_m - first_m, 8)
    in_band = tile % (8 * tiles_n)
    return first_m + in_band % height, in_band // height, split
