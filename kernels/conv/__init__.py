"""Convolution in one to three dimensions, as three operations: forward, input gradient and weight gradient.

Transposed convolution and the second derivatives are those three in other roles. Below `passes`, every
tensor is seen with its channels last, whatever its strides: activations [batch, *spatial, channels] and
weights [out, *kernel, in / groups].

    op, geometry  the Ops; their arguments, shapes and the result's memory format
    passes        forward and backward as sequences of launches
    algorithms    which of the following runs, and why one cannot
    implicit      implicit GEMM, by gathering or by TMA
    im2col        im2col, and the matrix products that need none
    direct        without tensor cores: `sliding` for depthwise filters, `tapwise` for the rest
    outside       PyTorch's convolution, or a user's
    window        the index arithmetic that the kernels share
"""
