"""What kernels are built from: addressing, rows, the epilogue, copies, reductions and one step of a product."""
