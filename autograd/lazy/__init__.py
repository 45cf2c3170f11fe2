"""Zeros and ones that are neither stored nor computed with.

`rules` says what an operator makes of one. `tensor` applies that to eager code, with `layouts` for the results and
`cell` as the one place that gives a constant memory. `transform` captures a function's graphs, where `simplify`
applies the same rules and `aliasing` removes the copies that this leaves.
"""
