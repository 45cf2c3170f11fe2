"""What a figure shows, before it is drawn: which rows, and the panel, line and place of each."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tilewise.benchmarks.declare import is_pin
from tilewise.benchmarks.report import quantities
from tilewise.benchmarks.report.analysis import Section
from tilewise.benchmarks.report.quantities import Quantity
from tilewise.benchmarks.report.results import BenchmarkError, Row
from tilewise.benchmarks.report.text import plural

_MOST_IN_GRID = 4  # values of a second numeric sweep that get a panel each. More make a heat map

Labels = dict[str, object]  # a row's names and parameters


class Mark(NamedTuple):
    """A bar, a point or a cell."""

    row: Row
    panel: str  # what sets its panel apart from the others
    series: str  # the provider, with its pins
    x: Any  # its place on the axis: a number, or a name
    by: object  # in a heat map, its place on the other axis


class Chart(NamedTuple):
    section: Section
    x: str
    by: str  # the other axis of a heat map, or empty
    ys: list[Quantity]
    marks: list[Mark]
    caption: str  # what the marks have in common
    is_scatter: bool  # the cases differ in more than x, so no line joins them

    @property
    def places(self) -> list[object]:
        return list(dict.fromkeys(mark.x for mark in self.marks))

    @property
    def is_bars(self) -> bool:
        return not self.by and not are_numbers(self.places)

    def series(self, y: Quantity) -> list[str]:
        """The names of the lines or bars, ours first. A ratio has none for eager, which is 1."""
        is_theirs = {mark.series: not self.section.is_ours(mark.row.provider) for mark in self.marks}
        return [name for name in sorted(is_theirs, key=is_theirs.__getitem__) if name != "eager" or not y.is_ratio]


def chart_of(
    section: Section,
    x: str | None = None,
    y: str | Sequence[str] | None = None,
    *,
    by: str | None = None,
    where: Mapping[str, object] | None = None,
    heat_map: bool | None = None,
) -> Chart:
    """The arguments are those of `Report.plot`."""
    suite, where = section.suite, where or {}
    if not isinstance(where, Mapping):
        raise BenchmarkError(f"where must be a dict, such as {{'pass': 'forward'}}, but got {where!r}")
    x = x or suite.sweep or "case"
    by = by or {suite.sweep: suite.second_sweep, suite.second_sweep: suite.sweep}.get(x, "")
    names = quantities.usual(section) if y is None else quantities.names_in(y)
    ys = [quantities.quantity(name, section.timed) for name in names]
    rows = _rows(section, [name for name in (x, by) if name], where, counts=names != ["error"])
    for name, its in zip(names, ys, strict=True):
        if not its.values(section, rows):
            others = ", ".join(quantities.available(section)) or "nothing"
            raise BenchmarkError(f"no row to plot of suite {suite.name!r} has {name!r}. The suite has: {others}")
    if not ys:
        raise BenchmarkError(f"suite {suite.name!r} has nothing to plot")

    labels = [labels_of(row) for row in rows]
    if heat_map and (not by or by == x or x == "case"):
        raise BenchmarkError("a heat map needs two parameters: give x and by")
    if not (_suits_a_heat_map(labels, x, by) if heat_map is None else heat_map):
        by = ""
    if x == "case":
        marks, common = _by_case(section, rows, "pass" in where)
    else:
        marks, common = _along_a_parameter(section, rows, labels, x, by)
    marks, is_scatter = (marks, False) if by else _lines_or_scatter(marks, is_declared=x == suite.sweep)
    caption = ", ".join([suite.name, *common])
    statuses = [mark.row.status.replace("reference", "run by the reference") for mark in marks]
    if missing := Counter(status for status in statuses if status != "ok"):
        caption += ". Missing: " + ", ".join(f"{plural(count, 'row')} {why}" for why, count in missing.items())
    return Chart(section, x, by, ys, marks, caption, is_scatter)


def labels_of(row: Row) -> Labels:
    """What can serve as an axis, or pick rows. A tuple is there whole, and element by element, as shape[0]."""
    labels: Labels = {"case": row.case, "dtype": row.dtype, "pass": row.pass_, "provider": row.provider}
    for name, value in row.parameters.items():
        labels[name] = _hashable(value)
        if isinstance(value, list):
            labels |= {f"{name}[{i}]": _hashable(element) for i, element in enumerate(value)}
    return labels


def are_numbers(values: Sequence[object]) -> bool:
    return all(type(value) in (int, float) for value in values)


def _hashable(value: object) -> object:
    return tuple(map(_hashable, value)) if isinstance(value, list) else str(value) if isinstance(value, dict) else value


def _rows(section: Section, axes: Sequence[str], where: Mapping[str, object], counts: bool) -> list[Row]:
    """By default, each case's last pass. Without a GPU, full-size cases have the counts, and small ones the errors."""
    keys = section.groups if "pass" in (*where, *axes) else section.last_passes
    found = [(row, labels_of(row)) for key in keys for row in section.groups[key].values()]
    known = dict.fromkeys(name for _, labels in found for name in labels)
    for name in (*axes, *where):
        if name not in known:
            raise BenchmarkError(f"suite {section.suite.name!r} has no {name!r}: choose among {', '.join(known)}")
    for name, wanted in where.items():
        values = dict.fromkeys(labels[name] for _, labels in found if name in labels)
        allowed = [wanted, *wanted] if isinstance(wanted, list | tuple | set | range) else [wanted]
        allowed = list(map(_hashable, allowed))  # a shape may be given as a list, as the result file has it
        found = [(row, labels) for row, labels in found if name in labels and labels[name] in allowed]
        if not found:
            raise BenchmarkError(f"no row has {name}={wanted!r}: choose among {', '.join(map(repr, values))}")
    rows = [row for row, labels in found if all(name in labels for name in axes)]
    is_kept = (lambda row: row.counted) if counts else (lambda row: row.error is not None or row.is_broken)
    return list(filter(is_kept, rows)) or rows


def _suits_a_heat_map(labels: Sequence[Labels], x: str, by: str) -> bool:
    if not by or by == x or not are_numbers([its[axis] for its in labels for axis in (x, by)]):
        return False
    return len({its[by] for its in labels}) > _MOST_IN_GRID or (is_pin(x) and is_pin(by))


def _by_case(section: Section, rows: Sequence[Row], by_pass: bool) -> tuple[list[Mark], list[str]]:
    """The marks, and the settings that all share."""
    marks = [Mark(row, row.pass_ if by_pass else "", row.provider, section.label(row.key), None) for row in rows]
    dtypes, passes = {row.dtype for row in rows}, dict.fromkeys(row.pass_ for row in rows)
    return marks, [*(dtypes if len(dtypes) == 1 else ()), " or ".join(passes)]


def _along_a_parameter(
    section: Section, rows: Sequence[Row], labels: Sequence[Labels], x: str, by: str
) -> tuple[list[Mark], list[str]]:
    """The marks, and the settings that all share. Other pins tell our lines apart, and other parameters the panels."""
    on_axes = {x, by}
    for axis in filter(None, (x, by)):  # parameters that were swept together
        if len({its[axis] for its in labels}) > 1:
            on_axes |= {name for name in labels[0] if all(its.get(name) == its[axis] for its in labels)}
    others = [_settings(row, its, on_axes) for row, its in zip(rows, labels, strict=True)]
    common = [text for name, text in others[0].items() if all(its.get(name) == text for its in others)]
    ours = len({row.provider for row in rows if section.is_ours(row.provider)})
    marks: dict[tuple[object, ...], Mark] = {}
    for row, its, settings in zip(rows, labels, others, strict=True):
        differing = {name: text for name, text in settings.items() if text not in common}
        pins = [text.partition(".")[2] for name, text in differing.items() if is_pin(name)]
        panel = ", ".join(text for name, text in differing.items() if not is_pin(name))
        is_ours = section.is_ours(row.provider)
        if is_ours or not (by and (is_pin(x) or is_pin(by))):  # pins do nothing to the others
            words = [row.provider] * (ours > 1) + pins if is_ours and pins else [row.provider]
            series = ", ".join(words)
            marks.setdefault((panel, series, its[x], its.get(by)), Mark(row, panel, series, its[x], its.get(by)))
    return list(marks.values()), common


def _settings(row: Row, labels: Labels, on_axes: set[str]) -> dict[str, str]:
    """The row's settings that are on no axis, as text. An element of a tuple that is on one shows as a star."""
    words: dict[str, str] = {"dtype": row.dtype, "pass": row.pass_}
    for name, value in row.parameters.items():
        if isinstance(value, list):
            elements = ("*" if f"{name}[{i}]" in on_axes else str(element) for i, element in enumerate(value))
            words[name] = f"{name}=({', '.join(elements)})"
        else:
            words[name] = f"{name}={labels[name]}"
    return {name: text for name, text in words.items() if name not in on_axes}


def _lines_or_scatter(marks: list[Mark], is_declared: bool) -> tuple[list[Mark], bool]:
    """The marks to draw, and whether they are a scatter.

    A case that differs from the others in more than x would be a panel of one point. Such cases are dropped if x is
    the suite's declared sweep and others form lines. Otherwise all cases share one panel, without lines.
    """
    places = Counter(panel for panel, _ in {(mark.panel, mark.x) for mark in marks})
    lines = [mark for mark in marks if places[mark.panel] > 1]
    if len(lines) == len(marks) or len(places) == 1 or not are_numbers([mark.x for mark in marks]):
        return marks, False
    return (lines, False) if lines and is_declared else ([mark._replace(panel="") for mark in marks], True)
