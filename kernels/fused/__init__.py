"""Bases of the operators that end in a residual and an activation."""
