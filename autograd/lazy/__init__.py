"""Zeros and ones that are neither stored nor computed with.

`rules` says what their sums and products are. `tensor` applies that to eager code, and `graph` to the graphs
that `transform` captures.
"""
