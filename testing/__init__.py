"""Holding an Op to the promises."""

from tilewise.testing.promises import check

__all__ = ["check"]
