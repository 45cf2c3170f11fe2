"""Rows for other programs: pandas, a spreadsheet, a notebook and LaTeX. In each, a user's names stay text."""

import csv
import html
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import fields

from tilewise.benchmarks.report import tables
from tilewise.benchmarks.report.analysis import Section
from tilewise.benchmarks.report.charts import Chart, Mark, facts_of
from tilewise.benchmarks.report.readings import PLOTTABLE, Plottable
from tilewise.benchmarks.report.results import BenchmarkError, Row

FORMATS = ("pdf", "svg", "png", "csv", "tex")

_NAMES = ("suite", "case", "dtype", "pass", "provider", "status")
_DERIVED = ("tflops", "bandwidth", "speedup")
_FIGURES = [item.name for item in fields(Row) if item.kw_only and item.name not in ("parameters", "message")]
_COLUMNS = (*_DERIVED, *_FIGURES, "message")
_SHOWN = 60  # rows, in a notebook
_LATEX = str.maketrans(
    {
        **{sign: f"\\{sign}" for sign in "#$%&_{}"},
        **{sign: f"{{{sign}}}" for sign in "[]*"},  # or they would belong to the line break before them
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "`": r"\textasciigrave{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': r"\texttt{\char34}",
    }
)


class Rows(list[dict[str, object]]):
    """Flat dicts with the same keys, which a notebook shows as a table."""

    def csv(self) -> str:
        file = io.StringIO()
        lines = [*self[:1], *(row.values() for row in self)]
        csv.writer(file, lineterminator="\n").writerows(map(_inert, line) for line in lines)
        return file.getvalue()

    def _repr_html_(self) -> str:
        def line(tag: str, values: Iterable[object]) -> str:
            return f"<tr>{''.join(f'<{tag}>{_html(value)}</{tag}>' for value in values)}</tr>"

        head = "".join(line("th", row) for row in self[:1])
        body = "\n".join(line("td", row.values()) for row in self[:_SHOWN])
        more = f"<p>The first {_SHOWN} of {len(self)} rows.</p>" if len(self) > _SHOWN else ""
        # The classes keep MathJax from reading what lies between two dollar signs.
        return f'<table class="tex2jax_ignore mathjax_ignore"><thead>{head}</thead><tbody>{body}</tbody></table>{more}'


def formats_of(given: str | Sequence[str]) -> list[str]:
    """From "pdf,csv", or a list."""
    names = [name.strip().lower() for name in (given if isinstance(given, str) else ",".join(given)).split(",")]
    if unknown := [name for name in names if name not in FORMATS]:
        raise BenchmarkError(f"there is no format {unknown[0]!r}: choose among {', '.join(FORMATS)}")
    return names


def rows_of(found: Iterable[tuple[Section, Row]]) -> Rows:
    """Names, parameters, and then figures. A figure that no row has is left out."""
    flat = []
    parameters: dict[str, None] = {}  # in the order in which they appear
    for part, row in found:
        values: dict[str, object] = dict(zip(_NAMES, (*row.identity, row.status), strict=True))
        for name, value in facts_of(row).items():
            if name.partition("[")[0] in row.parameters or name in row.parameters:
                column = f"parameter {name}" if name in (*_NAMES, *_COLUMNS) else name
                values[column] = str(value) if isinstance(value, tuple) else value
                parameters[column] = None
        values |= {name: reading.value for name in _DERIVED if (reading := PLOTTABLE[name].read(part, row))}
        flat.append(values | {name: getattr(row, name) for name in _FIGURES} | {"message": row.message or None})
    figures = [name for name in _COLUMNS if any(row.get(name) is not None for row in flat)]
    return Rows({name: row.get(name) for name in (*_NAMES, *parameters, *figures)} for row in flat)


def latex(chart: Chart, source: str) -> str:
    """A `tabular` with a line for each place on the axes, and a column for each quantity of each series."""
    axes = {"panel": "", "by": chart.by, "x": chart.x}
    shown = [name for name in axes if len({getattr(mark, name) for mark in chart.marks}) > 1 or name == "x"]
    lines: dict[tuple[object, ...], dict[str, Mark]] = {}
    for mark in chart.marks:
        place = *[mark.row.case] * chart.is_scatter, *(getattr(mark, name) for name in shown)
        lines.setdefault(place, {})[mark.series] = mark
    names = [*["case"] * chart.is_scatter, *(axes[name] for name in shown)]
    groups = [(y, chart.series(y)) for y in chart.ys]

    def cell(mark: Mark | None, y: Plottable) -> str:
        if mark is not None and (reading := y.read(chart.part, mark.row)):
            return y.show(reading.value)
        return "" if mark is None or mark.row.status == "ok" else mark.row.status

    titles = [rf"\multicolumn{{{len(series)}}}{{c}}{{{_latex(y.label)}}}" for y, series in groups if series]
    headings = [*names, *(name for _, series in groups for name in series)]
    body = [[*place, *(cell(its.get(s), y) for y, series in groups for s in series)] for place, its in lines.items()]
    return "\n".join(
        [
            f"% {tables.printable(f'{chart.caption}. {source}')}",
            r"% Needs \usepackage{booktabs}.",
            rf"\begin{{tabular}}{{{'l' * len(names)}{'r' * (len(headings) - len(names))}}}",
            r"\toprule",
            " & ".join([""] * len(names) + titles) + r" \\",
            " & ".join(map(_latex, headings)) + r" \\",
            r"\midrule",
            *(" & ".join(map(_latex, line)) + r" \\" for line in body),
            r"\bottomrule",
            "\\end{tabular}\n",
        ]
    )


def _inert(value: object) -> object:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe leads it."""
    if not isinstance(value, str):
        return value
    text = tables.printable(value)
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text


def _html(value: object) -> str:
    text = f"{value:.4g}" if isinstance(value, float) else "" if value is None else str(value)
    return html.escape(tables.printable(text))


def _latex(value: object) -> str:
    text = tables.printable(str(value)).translate(_LATEX)
    return re.sub(r"([-',])(?=\1)", r"\1{}", text)  # two would become a dash or a quotation mark
