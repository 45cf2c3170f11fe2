"""Declare a benchmark, measure it against PyTorch, and draw the report."""

from tilewise.benchmarks.comparing import compare
from tilewise.benchmarks.declare import Case, Goal, Provider, Suite, flag_gems
from tilewise.benchmarks.report.report import Report, load
from tilewise.benchmarks.report.results import BenchmarkError, Results
from tilewise.benchmarks.run.ahead import precompile
from tilewise.benchmarks.run.runner import run
from tilewise.benchmarks.tuning.tuner import tune

__all__ = [
    "BenchmarkError",
    "Case",
    "Goal",
    "Provider",
    "Report",
    "Results",
    "Suite",
    "compare",
    "flag_gems",
    "load",
    "precompile",
    "run",
    "tune",
]
