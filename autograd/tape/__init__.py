"""A chain of Ops as one call: watch it run once, and then repeat it as a few autograd nodes, each with one replay."""

from tilewise.autograd.tape.program import Programs, taped

__all__ = ["Programs", "taped"]
