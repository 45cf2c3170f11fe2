"""A figure's numbers as a LaTeX table, under the figure's labels. A user's names stay text."""

import re
from collections.abc import Callable, Mapping
from statistics import median
from typing import Literal

from tilewise.benchmarks.report.charts import Chart, Mark
from tilewise.benchmarks.report.quantities import Quantity
from tilewise.benchmarks.report.text import number, prefix_of, printable, scaled, size

ChartPart = tuple[Literal["axis", "quantity", "series", "panel"], str]  # its kind, and its name in the chart

_ESCAPES = str.maketrans(
    {
        **{sign: f"\\{sign}" for sign in "#$%&_{}"},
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


def table(chart: Chart, source: str, labels: Mapping[ChartPart, str]) -> str:
    """A `tabular` with a line for each place on the axes, and a column for each quantity of each series.

    `labels` are in LaTeX already, and take the place of the chart's own names.
    """

    def label(part: ChartPart) -> str:
        return labels.get(part) or escaped(part[1])

    axes = {"panel": "", "by": chart.by, "x": chart.x}
    shown = [name for name in axes if len({getattr(mark, name) for mark in chart.marks}) > 1 or name == "x"]
    lines: dict[tuple[object, ...], dict[str, Mark]] = {}
    panels = list(dict.fromkeys(mark.panel for mark in chart.marks))
    for mark in sorted(chart.marks, key=lambda mark: panels.index(mark.panel)):
        place = *[mark.row.case] * chart.is_scatter, *(getattr(mark, name) for name in shown)
        lines.setdefault(place, {})[mark.series] = mark

    headings = ["case"] * chart.is_scatter + [label(("axis", axes[name])) for name in shown]
    titles, rules, count = [""] * len(headings), [], len(headings)
    body = [[label(("panel", str(value))) for value in place] for place in lines]
    for y in filter(chart.series, chart.ys):
        series, (unit, show) = chart.series(y), _one_unit(chart, y)
        titles.append(rf"\multicolumn{{{len(series)}}}{{c}}{{{label(('quantity', y.title))}}}")
        rules.append(rf"\cmidrule(lr){{{len(headings) + 1}-{len(headings) + len(series)}}}")
        headings += [label(("series", name)) + (f" ({unit})" if unit else "") for name in series]
        for cells, marks in zip(body, lines.values(), strict=True):
            cells += [escaped(_cell(chart, marks.get(name), y, show)) for name in series]
    return "\n".join(
        [
            f"% {printable(f'{chart.caption}. {source}')}",
            r"% Needs \usepackage{booktabs}.",
            rf"\begin{{tabular}}{{{'l' * count}{'r' * (len(headings) - count)}}}",
            r"\toprule",
            _line(titles),
            " ".join(rules),
            _line(headings),
            r"\midrule",
            *map(_line, body),
            r"\bottomrule",
            "\\end{tabular}\n",
        ]
    )


def escaped(text: str) -> str:
    return _escaped_words(printable(text))


def with_mathematics(label: str) -> str:
    """As matplotlib reads a label: dollar signs enclose mathematics if they pair up, and a backslash escapes one."""
    text = printable(label)
    pieces = re.split(r"(?<!\\)\$", text)
    pieces = pieces if len(pieces) % 2 else [text]
    return "$".join(piece if i % 2 else _escaped_words(piece.replace(r"\$", "$")) for i, piece in enumerate(pieces))


def _escaped_words(text: str) -> str:
    return re.sub(r"([-',])(?=\1)", r"\1{}", text.translate(_ESCAPES))  # two would become a dash or a quotation mark


def _one_unit(chart: Chart, y: Quantity) -> tuple[str, Callable[[float], str]]:
    """A unit for all of a quantity's columns, and how to write a value in it."""
    if y.show not in (size, scaled):
        return y.unit, y.show
    values = y.values(chart.section, [mark.row for mark in chart.marks])
    sizes = sorted(filter(None, values)) or [0]
    prefix, factor = prefix_of(min(median(sizes), 1000 * sizes[0]))  # the smallest stays at 0.001 or more
    return prefix + ("B" if y.show is size else ""), lambda value: number(value / factor)


def _cell(chart: Chart, mark: Mark | None, y: Quantity, show: Callable[[float], str]) -> str:
    if mark is not None and (reading := y.read(chart.section, mark.row)):
        return show(reading.value)
    return "" if mark is None or mark.row.status == "ok" else mark.row.status


def _line(cells: list[str]) -> str:
    """A leading bracket, parenthesis or star gets {}, or LaTeX would read it as an option of the line before."""
    text = " & ".join(cells) + r" \\"
    return "{}" + text if text.startswith(("[", "(", "*")) else text
