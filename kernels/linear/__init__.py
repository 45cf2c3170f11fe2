"""Bounded products with a fused epilogue. `tiles` chooses among the algorithms, and `product` runs the choice."""
