"""The pooling kernels' tile."""

from tilewise.kernels.blocks.addressing import power_of_two
from tilewise.kernels.blocks.rows import RowTile


def choose_tile(channels: int, channels_last: bool) -> RowTile:
    """A thread takes one position, and channels that share its index arithmetic.

    Channels-last, eight channels are one load. Otherwise each needs an address of its own, so four must do.
    """
    block_m = power_of_two(channels, most=64 if channels_last else 4)
    return RowTile(block_m, (1024 if channels_last and channels % 4 == 0 else 512) // block_m, 4, 1)


def choose_unroll(taps: int, backward: bool) -> int:
    """A small window's loads are all in flight together. Backward has two loads a tap, so half the room."""
    return taps if taps <= (4 if backward else 9) else 2
