"""Fusions, each a short function that looks at one node and at those that it reads, and may replace them.

A replacement changes nothing that can be seen: a value that anything else reads stays, no call moves past a write or a
change of mode, and `layouts` restores strides where they matter. docs/rules.md shows how to add one.
"""

from collections.abc import Callable, Iterable, Sequence

from torch.fx import Graph, Node

from tilewise.nn.graph import nodes, spelling
from tilewise.nn.graph.placing import Search
from tilewise.nn.graph.rules import attention, epilogues, formulas, gradients, layouts, loss

Rule = Callable[[Node], None]

# First each computation gets one spelling, as a step if we have a kernel for it.
_SPELLING: Sequence[Sequence[Rule]] = (
    (formulas.rms_norm, formulas.rotary),
    (formulas.activation,),
    (*spelling.FUNCTIONS, spelling.own_operator),
    (spelling.out_of_place, spelling.cast_before_product),
)
# Then neighbours join. A pass goes down the graph, so a node meets those before it as they have been fused.
_FUSIONS: Sequence[Sequence[Rule]] = (
    (epilogues.gate, epilogues.bias, loss.without_wide_copy),
    (epilogues.moments, epilogues.next_linear, epilogues.dropout, epilogues.residual, epilogues.activation),
    (epilogues.two_scales, epilogues.scaled_sum, gradients.side_by_side, gradients.longer_cat),
)


def rewrite(graph: Graph, spares_logits: bool | None = None, searches: Iterable[Search] = ()) -> list[str]:
    """Change the nodes whose `meta` says "is_ours". A rule that raises costs only its fusion, and is reported.

    The `searches` for a user's Ops go first. `spares_logits` is None if the graph's forward may run again in backward.
    """
    spelling.tidy(graph)
    failures = _apply(graph, [[attention.multi_head]])
    for search in searches:
        try:
            search(graph)
        except Exception as error:
            failures.append(f"the search for {search.op!r} failed: {error!r}")
    failures += _apply(graph, _SPELLING)
    nodes.label(graph)
    heads = [] if spares_logits is None else [loss.without_logits if spares_logits else loss.unread_logits]
    failures += _apply(graph, [*_FUSIONS, heads])
    layouts.restore(graph)
    gradients.spare_inputs(graph)
    return failures + _apply(graph, [[gradients.fork]])


def _apply(graph: Graph, passes: Sequence[Sequence[Rule]]) -> list[str]:
    failures = []
    for rules in passes:
        for node in [node for node in graph.nodes if node.meta.get("is_ours")]:
            for rule in rules:
                try:
                    if node.meta.get("is_ours"):
                        rule(node)
                except Exception as error:
                    failures.append(f"the rule {rule.__name__} failed on {node.meta['function']}: {error!r}")
    return failures
