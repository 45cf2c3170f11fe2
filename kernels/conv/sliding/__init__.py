"""Depthwise convolution, with a filter that fits in registers."""
