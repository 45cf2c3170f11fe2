"""Rows for other programs: pandas, a spreadsheet and a notebook. In each, a user's names stay text."""

import csv
import html
import io
from collections.abc import Iterable, Sequence
from dataclasses import fields

from tilewise.benchmarks.report.analysis import Section
from tilewise.benchmarks.report.charts import labels_of
from tilewise.benchmarks.report.quantities import QUANTITIES
from tilewise.benchmarks.report.results import IDENTITY, BenchmarkError, Row
from tilewise.benchmarks.report.text import printable

FORMATS = ("pdf", "svg", "png", "csv", "tex")

_NAMES = (*IDENTITY, "status")
_DERIVED = ("tflops", "bandwidth", "speedup")
_MEASURED = [item.name for item in fields(Row) if item.kw_only and item.name not in ("parameters", "message")]
_COLUMNS = (*_DERIVED, *_MEASURED, "message")
_SHOWN = 60  # rows, in a notebook


class Rows(list[dict[str, object]]):
    """Flat dicts with the same keys, which a notebook shows as a table."""

    def csv(self) -> str:
        file = io.StringIO()
        lines = [*self[:1], *(row.values() for row in self)]
        csv.writer(file, lineterminator="\n").writerows(map(_not_a_formula, line) for line in lines)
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
    """The formats in a text such as "pdf,csv", or in a list of such texts."""
    names = [name.strip().lower() for name in (given if isinstance(given, str) else ",".join(given)).split(",")]
    if unknown := [name for name in names if name not in FORMATS]:
        raise BenchmarkError(f"there is no format {unknown[0]!r}: choose among {', '.join(FORMATS)}")
    return names


def rows_of(found: Iterable[tuple[Section, Row]]) -> Rows:
    """Each row's names, parameters and measurements. A measurement that no row has is left out."""
    flat = []
    parameters: dict[str, None] = {}  # in the order in which they appear
    for section, row in found:
        values: dict[str, object] = dict(zip(_NAMES, (*row.identity, row.status), strict=True))
        for name, value in labels_of(row).items():
            if name.partition("[")[0] in row.parameters or name in row.parameters:
                column = f"parameter {name}" if name in (*_NAMES, *_COLUMNS) else name
                values[column] = str(value) if isinstance(value, tuple) else value
                parameters[column] = None
        values |= {name: reading.value for name in _DERIVED if (reading := QUANTITIES[name].read(section, row))}
        flat.append(values | {name: getattr(row, name) for name in _MEASURED} | {"message": row.message or None})
    measured = [name for name in _COLUMNS if any(row.get(name) is not None for row in flat)]
    return Rows({name: row.get(name) for name in (*_NAMES, *parameters, *measured)} for row in flat)


def _not_a_formula(value: object) -> object:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe leads it."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text


def _html(value: object) -> str:
    text = f"{value:.4g}" if isinstance(value, float) else "" if value is None else str(value)
    return html.escape(printable(text))
