"""What `compare` prints: each way to run the whole step, each layer, and where converting gains and loses most."""

from collections.abc import Iterator, Sequence

from tilewise.benchmarks.report import tables, terminal, text
from tilewise.benchmarks.report.analysis import Section, sections
from tilewise.benchmarks.report.quantities import QUANTITIES, costs
from tilewise.benchmarks.report.results import Results
from tilewise.benchmarks.report.text import Table
from tilewise.kernels.runtime import INTERPRETING

WITHOUT_OPS = "without ops"  # the provider that is converted without the user's Ops
_NOISE = 1.02  # a ratio up to this is no gain or loss
_MOST_NAMED = 3  # layers in a sentence


def show(results: Results, notes: Sequence[str]) -> None:
    (section,) = sections(results)
    if len(section.groups) > 1:
        terminal.show_table(_layers(section))
        terminal.say("Pairs are converted / eager, for one call. A layer alone fuses with no other.\n")
    terminal.show_table(_whole_step(section))
    terminal.show_table(tables.failures(results))
    source = f"Timed on {results.environment.gpu}" if section.timed else f"{text.NOT_TIMED} Counted for an H100"
    ending = f"{source}, in {section.rows[0].dtype}. {_verdict(section)}"
    for sentence in (*notes, *_ratios(section), *_largest_changes(section), ending):
        terminal.say(text.printable(sentence))


def _whole_step(section: Section) -> Table:
    """A column for each way to run the step: converted, eager and so on."""
    ways = section.groups[section.last_passes[0]]
    names = {"tilewise": "converted", "compile": "torch.compile"}
    shown = [QUANTITIES[name] for name in costs(section)]
    rows = [[cost.label, *(cost.cell(section, row) for row in ways.values())] for cost in shown]
    return Table(["the whole step", *(names.get(way, way) for way in ways)], rows, 1)


def _layers(section: Section) -> Table:
    """A line for each layer, with the costs of one call."""
    rows = []
    for key, group in section.groups.items():
        pairs = {QUANTITIES[name]: section.pairs(name, [key]).get(key) for name in costs(section)}
        worse = [cost.title for cost, pair in pairs.items() if pair and pair[0] > _NOISE * pair[1]]
        figures = [" / ".join(map(cost.show, pair)) if pair else "-" for cost, pair in pairs.items()]
        layer = group["eager"].parameters
        rows.append([key[0], layer["input"], ", ".join(worse), str(layer["calls"]), *figures])
    return Table(["layer", "input", "loses in", "calls", *(QUANTITIES[name].label for name in costs(section))], rows, 3)


def _ratios(section: Section) -> Iterator[str]:
    """A sentence for each baseline of the whole step."""
    whole = section.last_passes[0]
    for provider, name in {"eager": "eager", "compile": "torch.compile", WITHOUT_OPS: "one without your Ops"}.items():
        found = {QUANTITIES[cost].title: section.ratio(whole, provider, cost) for cost in costs(section)}
        if ratios := [f"{text.times(1 / ratio.value)} the {title}" for title, ratio in found.items() if ratio]:
            yield f"Converted, a step takes {', '.join(ratios)} of {name}."
    if not section.timed:
        yield tables.WEAKER_BASELINE


def _largest_changes(section: Section) -> Iterator[str]:
    """The layers whose calls together gain or lose most device time, or without a GPU most bytes moved."""
    name, layers = costs(section)[0], section.last_passes[1:]
    changes = {
        key[0]: (ours - eager) * section.groups[key]["eager"].parameters["calls"]
        for key, (ours, eager) in section.pairs(name, layers).items()
        if max(ours, eager) > _NOISE * min(ours, eager)
    }
    for verb, sign in (("gains", -1), ("loses", 1)) if layers else ():
        largest = sorted(((sign * x, layer) for layer, x in changes.items() if sign * x > 0), reverse=True)
        own = [(change, layer) for change, layer in largest if not _lies_in_a_child(layer, change, largest)]
        named = "; ".join(f"{layer} ({QUANTITIES[name].with_unit(change)})" for change, layer in own[:_MOST_NAMED])
        yield f"In {QUANTITIES[name].title}, it {verb} {f'most in {named}' if named else 'in no layer'}."


def _lies_in_a_child(layer: str, change: float, changes: list[tuple[float, str]]) -> bool:
    """Whether a child accounts for most of the layer's change. If so, only the child is named."""
    path = layer.partition(":")[0]
    return any(other.startswith(f"{path}.") and amount > 2 / 3 * change for amount, other in changes)


def _verdict(section: Section) -> str:
    wrong = [row for row in section.rows if row.status == "wrong"]
    if names := [row.case + f" {WITHOUT_OPS}" * (row.provider == WITHOUT_OPS) for row in wrong]:
        return f"Converted, these are WRONG: {'; '.join(names)}."
    whole = section.last_passes[0]
    if not (errors := section.pairs("error", [whole])):
        return "The whole step was not checked against float64."
    ours, eager = map(text.error, errors[whole])
    where = "" if section.timed or INTERPRETING else " on the CPU, where no kernel runs,"
    return f"Checked{where} against float64: the largest error is {ours}, and eager's {eager}."
