"""BatchNorm, on the kernels in `norm`."""
