"""Direct convolution of any geometry, im2col and col2im."""
