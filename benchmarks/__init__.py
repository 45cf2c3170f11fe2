"""Declare a benchmark, measure it against PyTorch, and draw the report."""

from tilewise.benchmarks.declare import Case, Goal, Provider, Suite, flag_gems

__all__ = ["Case", "Goal", "Provider", "Suite", "flag_gems"]
