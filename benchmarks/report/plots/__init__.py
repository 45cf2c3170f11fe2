"""The report's pictures. Each says what it was measured on, since a picture travels without its page.

Importing matplotlib takes a second, so this package is imported only when something is drawn.
"""

from tilewise.benchmarks.report.plots.changes import changes
from tilewise.benchmarks.report.plots.figure import PaperFigure, draw
from tilewise.benchmarks.report.plots.roofline import roofline
from tilewise.benchmarks.report.plots.style import Plot
from tilewise.benchmarks.report.plots.suites import overview, passes, suite, sweep

__all__ = ["PaperFigure", "Plot", "changes", "draw", "overview", "passes", "roofline", "suite", "sweep"]
