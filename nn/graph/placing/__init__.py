"""Putting a user's Op wherever a graph computes its reference, as `convert(model, ops=[...])` asks.

It takes two steps. `outline` proposes places, by the names of the calls alone. `terms` then runs both the reference and
the model's calls on the tensors of such a place, and compares what they ask of PyTorch. Only that has to be exact.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from tilewise.autograd.op import Op
from tilewise.nn.graph import nodes, steps
from tilewise.nn.graph.nodes import example
from tilewise.nn.graph.placing import outline, terms
from tilewise.nn.graph.placing.outline import Miss, Place


def checked(caller: str, ops: object) -> tuple[Op, ...]:
    """The `ops` that a user has given. One that could never be placed raises now."""
    if not isinstance(ops, list | tuple) or not all(isinstance(op, Op) for op in ops):
        raise TypeError(f"{caller}(): ops must be a list of tilewise.Op instances, such as [Mine()], but got {ops!r}")
    for op in ops:
        try:
            outline.outlines(op)
        except Exception as error:
            raise ValueError(f"{caller}(): {op!r} cannot be placed in a model: {error}") from error
    return tuple(ops)


class Outcome(NamedTuple):
    """Of the search for one Op."""

    places: int = 0
    nearest: Miss = Miss(0, "", "")

    @staticmethod
    def of_all(outcomes: Iterable["Outcome"]) -> "Outcome":
        places, misses = zip(Outcome(), *outcomes, strict=True)
        return Outcome(sum(places), max(misses, key=lambda miss: miss.calls))

    def __str__(self) -> str:
        if self.places:
            return f"{self.places} place{'s' * (self.places > 1)}"
        if not self.nearest.calls:
            return "no place, and no near miss"
        return f"no place. The nearest miss is in {self.nearest.module}: {self.nearest.difference}"


class Search:
    """For one Op, in the nodes whose `meta["ops"]` has it."""

    def __init__(self, op: Op) -> None:
        self.op, self.outcome = op, Outcome()
        self.owners: set[int] = set()  # the ids of the modules whose calls it has taken over

    def __call__(self, graph: Graph) -> None:
        for node in list(graph.nodes):
            if self.op in node.meta.get("ops", ()):
                for found in outline.places(self.op, node):
                    miss = found if isinstance(found, Miss) else self._try(found)
                    self.outcome = Outcome.of_all([self.outcome, Outcome(1) if miss is None else Outcome(0, miss)])
                    if miss is None:
                        break

    def _try(self, place: Place) -> Miss | None:
        inside = place.inside()
        if difference := terms.difference(self.op, place, inside):
            return Miss.at(place.results[0], len(inside), difference)
        if obstacle := self._obstacle(place, inside):
            return Miss.at(place.results[0], len(inside) + 1, obstacle)
        self.owners |= {node.meta.get("module", 0) for node in inside}
        _replace(self.op, place, inside)
        return None

    def _obstacle(self, place: Place, inside: Sequence[Node]) -> str | None:
        """What keeps the Op from calls that do compute its reference."""
        for node in inside:
            if node not in place.results and (reader := next((x for x in node.users if x not in inside), None)):
                other = nodes.name(reader) or "other code"
                return f"the result of `{nodes.name(node)}` is also read by {other}, and the Op would not give it"
        if not nodes.can_join(*inside):
            return "between its calls, the model writes to a tensor or changes a mode"
        if any(x >= _position(place, inside) for x in place.inputs if x is not None):
            return "one result is read before the last input is ready"
        inputs = [example(x) for x in place.inputs]
        if not self.op.serves(*inputs):
            given = ", ".join("None" if x is None else f"{x.dtype} {list(x.shape)}" for x in inputs)
            return f"its `serves` or `dtypes` refuse {given}"
        return None


def _position(place: Place, inside: Sequence[Node]) -> Node:
    """The node before which the Op's call goes."""
    return min([inside[-1], *(reader for result in place.results for reader in result.users if reader not in inside)])


def _replace(op: Op, place: Place, inside: Sequence[Node]) -> None:
    first = place.results[0]
    call: Any = nodes.insert(_position(place, inside), steps.Call(function=op), *place.inputs)
    call.meta = first.meta | {"is_ours": True, "owner": first.meta["module"], "function": type(op).__name__}
    call.meta |= {"layer": None, "parts": (), "ops": ()}
    if len(place.results) == 1:
        first.replace_all_uses_with(call)
    else:
        call.meta["example_value"] = None
        for i, result in enumerate(place.results):
            result.replace_all_uses_with(nodes.pick(call, i, like=example(result)))
    nodes.erase(inside)
