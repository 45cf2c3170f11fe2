"""The pooling kernels' tiles."""

from tilewise.kernels.blocks.addressing import power_of_two
from tilewise.kernels.blocks.rows import RowTile


def choose_tile(channels: int, channels_last: bool, itemsize: int) -> tuple[int, int]:
    """(channels, positions). A thread takes one position, and eight channels that share its index arithmetic."""
    own = 4 if itemsize == 8 else 8
    block_m = power_of_two(channels, most=64 if channels_last else own)
    if channels_last and channels % 4:  # each element is a load of its own, with an address and a mask
        return block_m, 512 // block_m
    return block_m, 128 * own // max(block_m, own)


def choose_unroll(taps: int) -> int:
    """Along one axis. A small window's loads are all in flight together."""
    return taps if taps <= 4 else 1


def choose_mean_tile(area: int, channels_last: bool) -> RowTile | None:
    """None for the usual tile of rows.

    Planes such as 7 x 7 load an element at a time. With a thread for each, adding up across them would be most of
    the work, so eight threads walk along a plane.
    """
    return RowTile(64, 8, 4, 1) if not channels_last and area % 4 and 8 < area < 256 else None
