"""The 16-bit product for Hopper and later."""
