"""Zeros and ones that are neither stored nor computed with.

`rules` says what their sums and products are. `tensor` applies that to eager code. `transform` captures a
function's graphs, where `simplify` applies it and `aliasing` removes the copies that this leaves.
"""
