"""Convolution in one to three dimensions, as three operations: forward, input gradient and weight gradient.

Transposed convolution and the second derivatives are those three in other roles. Below `passes`, every
tensor is seen with its channels last, whatever its strides: activations [batch, *spatial, channels] and
weights [out, *kernel, in / groups].

An operation reads its *source* (x, or dy for the input gradient) and writes its *target*. A group's channels are
the *depth* in the source and the *width* in the target. A *tap* is one position of the filter.

    op, geometry  the Ops; their arguments, shapes and the result's memory format
    passes        forward and backward as sequences of launches
    algorithms    which of the following runs an `Operation`, and why one cannot
    implicit      "implicit": implicit GEMM, the usual algorithm
    im2col        "im2col" and "matrix": the matrix kernels, on the im2col matrix or on the input itself
    sliding       "direct", for depthwise filters that fit in registers
    tapwise       "direct", for all others; and the kernels for im2col and col2im
    outside       "pytorch", or a user's convolution
    window        the index arithmetic that the kernels share
"""
