"""Convolution on the matrix kernels."""
