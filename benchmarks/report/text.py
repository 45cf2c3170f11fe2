"""Numbers and tables as plain text. The terminal, Markdown and LaTeX each escape it in their own way."""

from typing import NamedTuple

NOT_TIMED = "Speed was not measured: no GPU was used."


class Table(NamedTuple):
    headings: list[str]
    rows: list[list[str]]
    text_columns: int  # these come first and align left, and the numbers after them align right


def printable(text: str) -> str:
    """One line, without control characters."""
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def number(value: float | None) -> str:
    """Three digits, without an exponent."""
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 999.5 else f"{value:.3g}" if value >= 1e-4 or not value else f"{value:.6f}"


def prefix_of(value: float) -> tuple[str, int]:
    """The metric prefix that leaves at most three digits before the point, and its factor."""
    power = sum(value >= 999.5 * 1000**i for i in range(4))
    return " kMGT"[power].strip(), 1000**power


def scaled(value: float, unit: str = "") -> str:
    prefix, factor = prefix_of(value)
    return f"{number(value / factor)} {prefix}{unit}".strip()


def size(value: float) -> str:
    return scaled(value, "B")


def error(value: float) -> str:
    return f"{value:.1e}" if value else "0"


def times(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x"
