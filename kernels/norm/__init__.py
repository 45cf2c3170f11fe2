"""BatchNorm, LayerNorm and RMSNorm. Each normalises the rows of a matrix, so they share their kernels."""
