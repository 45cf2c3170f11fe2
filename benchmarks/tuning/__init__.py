"""Searching for the fastest tiles: watch which launchers run, then race their alternatives on tensors of our own."""

from tilewise.benchmarks.tuning.tuner import BUDGET, Tuning, tune

__all__ = ["BUDGET", "Tuning", "tune"]
