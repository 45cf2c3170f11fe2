"""What the commands print. Names come from users, so nothing here is read as markup."""

import io
import shlex
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from tilewise.benchmarks.report import comparison, tables, text
from tilewise.benchmarks.report.analysis import sections
from tilewise.benchmarks.report.results import Results

T = TypeVar("T")

# In a narrow terminal, columns whose headings hold these words are dropped, in this order. The report has them all.
_LEAST_NEEDED = ("20th", "multiplies over", "busy", "over least", "saved", "multiplies", "peak")
_EXTREMES = 15  # how many of the worst changes between two runs are printed, and how many of the best


def _console() -> Console:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="replace")  # a case's name may not exist in the terminal's encoding
    plain = Console(markup=False, emoji=False, highlight=False)
    if not plain.is_terminal:
        plain.width = 200  # a log has no edge to wrap at
    return plain


def say(line: str, style: str | None = None) -> None:
    _console().print(line, style=style, soft_wrap=True)


def progress_bar() -> Progress:
    """It redraws only when told to: a drawing thread would disturb host timings, and forking."""
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    shown = Console(stderr=True, markup=False, emoji=False, highlight=False)
    return Progress(*columns, console=shown, transient=True, auto_refresh=False, disable=not shown.is_terminal)


def track(items: Iterable[T], count: int, description: str) -> Iterator[T]:
    with progress_bar() as bar:
        yield from bar.track(items, count, description=description)


def show_table(table: text.Table) -> None:
    """Prints nothing if the table has no rows."""
    if not table.rows:
        return
    shown = _console()
    columns = {heading: [text.printable(row[i]) for row in table.rows] for i, heading in enumerate(table.headings)}
    widths = {heading: max(map(len, [*heading.split(), *cells])) for heading, cells in columns.items()}
    for word in _LEAST_NEEDED:
        if sum(widths[heading] + 2 for heading in columns) > shown.width:
            columns = {heading: cells for heading, cells in columns.items() if word not in heading}
    drawn = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for i, heading in enumerate(columns):
        if i < table.text_columns:
            drawn.add_column(heading, overflow="fold")
        else:  # a number is never wrapped, but its heading may be
            drawn.add_column(heading, justify="right", width=widths[heading])
    for row in zip(*columns.values(), strict=True):
        drawn.add_row(*map(Text, row))
    shown.print(drawn, "")


def show_results(results: Results, path: Path) -> None:
    """The closing table: every row of a single suite, or a line for each of several."""
    parts = sections(results)
    show_table(tables.details(parts[0]) if len(parts) == 1 else tables.summary(results))
    if len(parts) > 1:
        say(f"{tables.summary_note(results)}\n")
    if results.environment.gpu is not None:
        show_table(tables.goals(results))
    show_table(tables.failures(results))
    say(tables.claim(results), "bold")
    if any(row.status == "not run" for row in results.rows):
        say(f"To continue, repeat the command with --out {shlex.quote(str(path.parent))} --resume")
    say(f"Results: {path}")


def show_comparison(compared: comparison.Comparison) -> None:
    changes = comparison.changes(compared)
    hidden = len(changes.rows) - 2 * _EXTREMES
    extremes = changes.rows[:_EXTREMES] + changes.rows[-_EXTREMES:] if hidden > 0 else changes.rows
    for table in (comparison.setups(compared), changes._replace(rows=extremes), comparison.goals(compared)):
        show_table(table)
    show_table(comparison.summary(compared))
    notes = ["Ratios are after over before, so less is better."]
    notes += [f"The page has {hidden} more changes."] * (hidden > 0)
    notes += [f"Rows that could not be matched: {len(compared.unmatched)}."] * bool(compared.unmatched)
    say(" ".join(notes))
    say(comparison.claim(compared), "bold")
