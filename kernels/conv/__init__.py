"""Convolution in one to three dimensions, as three operations: forward, input gradient and weight gradient.

Transposed convolution and the second derivatives are those three in other roles. Below `launchers`, every
tensor is seen with its channels last, whatever its strides: activations [batch, *spatial, channels] and
weights [out, *kernel, in / groups].

    geometry      arguments, shapes and the result's memory format
    launchers     checks, results, and the sequence of passes
    algorithms    which of the four runs, and why one cannot
    implicit      implicit GEMM
    columns       im2col, and the matrix products that need none
    direct        without tensor cores: `sliding` for depthwise filters, `tapwise` for the rest
    window        the index arithmetic that the kernels share
"""
