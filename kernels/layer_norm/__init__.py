"""LayerNorm and RMSNorm, on the kernels in `norm`."""
