"""The pooling kernels' tiles. They come from reading machine code, and none has been measured."""

from tilewise.kernels.blocks.addressing import power_of_two
from tilewise.kernels.blocks.rows import RowTile

_THREADS = 128  # a program
_UNROLLED_TAPS = 4  # along one axis
_SMALL_PLANE = 256  # elements
_WALKERS = 8  # threads that share a small plane


def choose_tile(channels: int, channels_last: bool, itemsize: int) -> tuple[int, int]:
    """(channels, positions). A thread takes one position, and eight channels that share its index arithmetic."""
    own = 4 if itemsize == 8 else 8
    block_m = power_of_two(channels, most=64 if channels_last else own)
    if channels_last and channels % 4:  # each element is a load of its own, with an address and a mask
        return block_m, 512 // block_m
    return block_m, _THREADS * own // max(block_m, own)


def choose_unroll(taps: int) -> int:
    """Along one axis. A small window's loads are all in flight together."""
    return taps if taps <= _UNROLLED_TAPS else 1


def choose_mean_tile(area: int, channels_last: bool) -> RowTile | None:
    """None for the usual tile of rows.

    Planes such as 7 x 7 load an element at a time. With a thread for each, adding up across them would be most of
    the work, so a few threads walk along a plane.
    """
    return RowTile(64, _WALKERS, 4, 1) if not channels_last and area % 4 and _WALKERS < area < _SMALL_PLANE else None
