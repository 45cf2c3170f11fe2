"""What `compare` prints: each layer beside eager, and where converting gains and loses most."""

from collections.abc import Sequence
from typing import NamedTuple

from tilewise.benchmarks.report import tables, terminal
from tilewise.benchmarks.report.analysis import Section, sections
from tilewise.benchmarks.report.readings import PLOTTABLE, Plottable
from tilewise.benchmarks.report.results import Key, Results, Row
from tilewise.kernels.runtime import INTERPRETING

_LEVEL = 1.02  # a ratio up to this is no gain or loss
_NAMED = 3  # layers in a sentence
WITHOUT_OPS = "without ops"
_WAYS = {"tilewise": "converted, with your Ops", WITHOUT_OPS: "converted", "eager": "eager", "compile": "torch.compile"}


class _Pair(NamedTuple):
    ours: float
    eager: float


def is_idle(row: Row) -> bool:
    """Such as a dropout of rate 0."""
    return row.launches == 0 or row.timing == "empty"


def show(results: Results) -> None:
    (part,) = sections(results)
    terminal.show_table(table(part))
    terminal.console().print(
        "Pairs are converted / eager, for one call. A layer alone fuses with no other.", end="\n\n"
    )
    _conclude(results, summary(part))


def show_ops(results: Results, places: Sequence[str]) -> None:
    """A line for each way to run the whole step."""
    (part,) = sections(results)
    costs, (group,) = _costs(part), part.groups.values()
    readings = {name: [cost.read(part, row) for cost in costs] for name, row in group.items()}
    rows = [
        [_WAYS[name], *(cost.show(x.value) if x else "-" for cost, x in zip(costs, readings[name], strict=True))]
        for name in group
    ]
    terminal.show_table(tables.Table(["the step", *(cost.label for cost in costs)], rows, 1))
    pairs = zip(costs, readings["tilewise"], readings[WITHOUT_OPS], strict=True)
    ratios = [
        f"{tables.times(ours.value, plain.value)} the {cost.title}" for cost, ours, plain in pairs if ours and plain
    ]
    sentences = [f"With them, a converted step takes {', '.join(ratios)}."] if ratios else []
    _conclude(results, [*places, *sentences, *["torch.compile is measured only on a GPU."] * (not part.timed)])


def _conclude(results: Results, sentences: Sequence[str]) -> None:
    (part,) = sections(results)
    if (failures := tables.failures(results)).rows:
        terminal.show_table(failures)
    for sentence in sentences:
        terminal.console().print(tables.printable(sentence), soft_wrap=True)
    source = f"Timed on {results.environment.gpu}" if part.timed else f"{tables.NOT_TIMED} Counted for an H100"
    terminal.console().print(f"{source}, in {part.rows[0].dtype}. {_verdict(part)}", soft_wrap=True)


def table(part: Section) -> tables.Table:
    """A line a layer, with the figures of one call."""
    costs, rows = _costs(part), []
    for key, group in part.groups.items():
        facts, pairs = group["eager"].parameters, [_pair(part, key, cost) for cost in costs]
        worse = [
            cost.title for cost, pair in zip(costs, pairs, strict=True) if pair and pair.ours > _LEVEL * pair.eager
        ]
        figures = [
            f"{cost.show(pair.ours)} / {cost.show(pair.eager)}" if pair else "-"
            for cost, pair in zip(costs, pairs, strict=True)
        ]
        rows.append([key[0], facts["input"], ", ".join(worse), str(facts["calls"]), *figures])
    headings = [cost.label for cost in costs]
    return tables.Table(["layer", "input", "loses in", "calls", *headings], rows, 3)


def summary(part: Section) -> list[str]:
    """The whole step, and then the layers by what all their calls gain or lose of the first cost."""
    costs, (whole, *layers) = _costs(part), part.groups
    ratios = [f"{tables.times(*pair)} eager's {cost.title}" for cost in costs if (pair := _pair(part, whole, cost))]
    sentences = [f"Converted, a step takes {', '.join(ratios)}." if ratios else "The whole step has no figures."]
    changes = {}
    for key in layers:
        if (pair := _pair(part, key, costs[0])) and max(pair) > _LEVEL * min(pair):
            changes[key[0]] = (pair.ours - pair.eager) * part.groups[key]["eager"].parameters["calls"]
    for verb, sign in (("gains", -1), ("loses", 1)):
        largest = sorted(((sign * change, name) for name, change in changes.items() if sign * change > 0), reverse=True)
        own = [(change, name) for change, name in largest if not _lies_in_a_child(name, change, largest)]
        named = "; ".join(f"{name} ({_amount(costs[0], change)})" for change, name in own[:_NAMED])
        if layers:
            sentences.append(f"In {costs[0].title}, it {verb} {f'most in {named}' if named else 'in no layer'}.")
    return sentences


def _verdict(part: Section) -> str:
    if wrong := [
        row.case + f" {WITHOUT_OPS}" * (row.provider == WITHOUT_OPS) for row in part.rows if row.status == "wrong"
    ]:
        return tables.printable(f"Converted, these are WRONG: {'; '.join(wrong)}.")
    whole = next(iter(part.groups.values()))
    ours, eager = whole[part.suite.subject].error, whole["eager"].error
    if ours is None or eager is None:
        return "The whole step was not checked against float64."
    by = "" if part.timed or INTERPRETING else " on the CPU, where no kernel runs,"
    return f"Checked{by} against float64: the largest error is {tables.error(ours)}, and eager's {tables.error(eager)}."


def _costs(part: Section) -> list[Plottable]:
    return [PLOTTABLE[name] for name in (("time", "wall", "peak") if part.timed else ("moved", "launches", "peak"))]


def _lies_in_a_child(name: str, change: float, changes: list[tuple[float, str]]) -> bool:
    """Or else one gain would be named again for each block round it."""
    path = name.partition(":")[0]
    return any(other.startswith(f"{path}.") and amount > 2 / 3 * change for amount, other in changes)


def _amount(cost: Plottable, value: float) -> str:
    return f"{cost.show(value)} {cost.unit}".strip()


def _pair(part: Section, key: Key, cost: Plottable) -> _Pair | None:
    ours, eager = (cost.read(part, part.groups[key][name]) for name in (part.suite.subject, "eager"))
    return _Pair(ours.value, eager.value) if ours and eager else None
