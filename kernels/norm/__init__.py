"""What all the norms share: the base of their Ops, and their kernels."""
