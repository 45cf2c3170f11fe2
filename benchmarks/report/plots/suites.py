"""The pictures of a suite that the report chooses by itself. Each is None where the rows have nothing to show."""

from tilewise.benchmarks.report.analysis import Section
from tilewise.benchmarks.report.charts import chart_of
from tilewise.benchmarks.report.plots.figure import draw
from tilewise.benchmarks.report.plots.style import SCREEN, Plot
from tilewise.benchmarks.report.quantities import available, costs, speed, usual
from tilewise.benchmarks.report.results import BenchmarkError, Results


def overview(results: Results, models: Section) -> Plot | None:
    """Whole models, beside eager and `torch.compile`."""
    counted = "counted for an H100, not timed. Eager is a weaker baseline than torch.compile"
    source = f"timed on {results.environment.gpu}" if models.timed else counted
    where = {"provider": [models.suite.subject, "eager", "compile"]}
    return _bars(results, models, costs(models), where, f"One training step, {source}")


def suite(results: Results, section: Section) -> Plot | None:
    """Each case's last pass. Counts are drawn over eager's, since the cases' sizes lie far apart."""
    names = [speed(section), "wall"] if section.timed else [f"{name}/eager" for name in costs(section)]
    return _bars(results, section, available(section, names) or ["error"], {})


def passes(results: Results, section: Section) -> Plot | None:
    """The speed of the passes before the last."""
    earlier = {key[2] for key in section.groups.keys() - section.last_passes}
    return _bars(results, section, [speed(section)], {"pass": earlier}) if earlier and section.timed else None


def sweep(results: Results, section: Section) -> Plot | None:
    """If two of its cases differ in the swept parameter alone."""
    first, last = ([], []) if section.suite.plotted else (["multiplies"], ["wall"])
    try:
        chart = chart_of(section, y=available(section, dict.fromkeys([*first, *usual(section), *last])))
    except BenchmarkError:
        return None
    is_swept = section.suite.sweep and not chart.is_scatter and len({(mark.x, mark.by) for mark in chart.marks}) > 1
    return draw(results, chart, SCREEN) if is_swept else None


def _bars(results: Results, section: Section, names: list[str], where: dict, title: str | None = None) -> Plot | None:
    try:
        return draw(results, chart_of(section, "case", available(section, names), where=where), SCREEN, title)
    except BenchmarkError:
        return None
