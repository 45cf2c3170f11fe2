"""Zeros and ones that are neither stored nor computed with.

`rules` says what an operator makes of one. `tensor` applies that to eager code, and `cell` is the one place that
gives a constant memory. `transform` captures a function's graphs, where `simplify` applies the same rules and
`aliasing` removes the copies that this leaves.
"""
