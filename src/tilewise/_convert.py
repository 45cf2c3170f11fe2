"""Public names, gathered by the package."""

from tilewise.nn.convert import convert, explain, register_lookalike, revert

__all__ = ["convert", "explain", "register_lookalike", "revert"]
