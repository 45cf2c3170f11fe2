"""What follows a block's last attention: a projection, sums, norms and feed-forward layers, which can be replayed."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilewise.nn.convert.flow import AttentionCall, Maker, make
from tilewise.nn.convert.multihead import OwnProjection
from tilewise.nn.convert.tracing import Found, Node, Trace
from tilewise.nn.fusion import run, run_open
from tilewise.nn.replay import Part, replayed


@dataclass(frozen=True, eq=False)
class Tail:
    """A block's chain, cut at that attention."""

    before: Sequence[Maker]
    attention: Maker
    after: Sequence[Maker]
    layers: Sequence[int]  # the places, among what was found, of all that the steps after it call

    def run(self, found: list[Any], x: Tensor) -> object:
        call: Any = self.attention(found)
        body, *ending = call.data_flow() or [call]
        y, kept = run_open([*make(self.before, found), body], x)
        layers: list[Any] = [step.module.out_proj if isinstance(step, OwnProjection) else step for step in ending]
        part = Part(self, (*layers, *[found[index] for index in self.layers]))
        return replayed(part, (y, *kept), self._finish, found, ending, y, kept)

    def _finish(self, found: list[Any], ending: list[object], y: Tensor, kept: list[Tensor]) -> object:
        return run([*ending, *make(self.after, found)], y, kept)


def tail_of(trace: Trace, makers: Sequence[Maker]) -> Tail | None:
    """None unless the steps after the last attention use nothing but layers, known functions and constants."""
    places = [i for i, maker in enumerate(makers) if getattr(maker, "func", None) is AttentionCall]
    if not places:
        return None
    attention: Any = makers[places[-1]]
    layers = []
    for node in trace.calls[attention.args[0].turn + 1 :]:
        if not (_takes_only_results(node, trace.start) and trace.is_repeatable(node)):
            return None
        if not isinstance(node.function, Found):
            continue
        if isinstance(trace.callee(node), torch.nn.Module):
            layers.append(node.function.index)
        elif not trace.stores_nothing(node.function.index):
            return None
    return Tail(makers[: places[-1]], attention, makers[places[-1] + 1 :], layers) if layers else None


def _takes_only_results(node: Node, start: Node) -> bool:
    """A sum may also take the block's first input, which its fork has kept."""
    is_sum = node.function in (operator.add, operator.iadd)
    operands = (*node.args, *node.kwargs.values())
    others = [x for x in operands if isinstance(x, Found) or (isinstance(x, Node) and x.turn < 0)]
    return node.items is None and all(is_sum and x is start for x in others)
