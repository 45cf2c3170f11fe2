"""Declare a benchmark, measure it against PyTorch, and draw the report."""

from tilewise.benchmarks.declare import Case, Goal, Provider, Suite, flag_gems
from tilewise.benchmarks.report.results import BenchmarkError, Results, load
from tilewise.benchmarks.run.runner import run
from tilewise.benchmarks.tuning import tune

__all__ = ["BenchmarkError", "Case", "Goal", "Provider", "Results", "Suite", "flag_gems", "load", "run", "tune"]
