"""`unfold` (im2col) and `fold` (col2im), as PyTorch defines them. Each is the other's gradient."""
