"""Finding where a graph may compute a reference. An outline is its calls on tensors, without their settings.

The reference runs on stand-ins that know no shapes. Where it branches on one, there is an outline for each way.
"""

import inspect
import itertools
import operator
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Graph, Node, Proxy, map_arg
from torch.fx.proxy import GraphAppendingTracer

from tilewise.autograd.op import Op
from tilewise.kernels.protocol.reference import as_tuple
from tilewise.nn.graph import nodes

_MOST_WAYS = 64  # through a reference's branches
_MOST_PLACES = 64  # that are proposed for one node
_MOST_PERMUTED = 4  # operands of one call
_MAY_DO_NOTHING = (*nodes.CASTS, "contiguous", "dropout")
_GIVE_NO_TENSOR = ("size", "dim", "numel", "stride", "is_contiguous", "is_floating_point", "element_size")
_ARITHMETIC = ("_operator", "builtins", "math")

Pairs = dict[Node, Node]  # the model's node for each of the outline's


class Place(NamedTuple):
    """The nodes for a reference's inputs and results, in a model's graph or in an outline."""

    inputs: Sequence[Node | None]
    results: Sequence[Node]

    def inside(self) -> list[Node]:
        """The calls that lead from the inputs to the results, in order."""
        found, waiting = set(), list(self.results)
        while waiting:
            if (node := waiting.pop()) not in found and node not in self.inputs:
                found.add(node)
                waiting += _operands(node)
        return sorted(found)


class Miss(NamedTuple):
    calls: int  # that agree
    module: str
    difference: str

    @staticmethod
    def at(node: Node, calls: int, difference: str) -> "Miss":
        classes = [cls for _, cls in node.meta.get("nn_module_stack", {}).values()]
        own = [cls.__name__ for cls in classes if not cls.__module__.startswith("torch.")]
        return Miss(calls, own[-1] if own else "its forward", difference)


def places(op: Op, node: Node) -> Iterator[Place | Miss]:
    """Those in which the node gives the reference's last result. A miss starts as the reference does."""
    for outline in outlines(op):
        last = max(outline.results)
        others = [result for result in outline.results if result is not last]
        complete = (all_pairs for pairs in _pair(last, node, {}) for all_pairs in _pair_anywhere(others, node, pairs))
        for pairs in itertools.islice(complete, _MOST_PLACES):
            yield Place([x and pairs[x] for x in outline.inputs], [pairs[x] for x in outline.results])
        for part in outline.inside():
            reader = next((reader for reader in part.users if _is_tensor(reader)), None)
            if reader and _name(part) == _name(node) and _name(part) not in _MAY_DO_NOTHING:
                if any(_pair(part, node, {})):
                    calls = len(Place(outline.inputs, [part]).inside())
                    found = ", ".join(f"`{nodes.name(x)}`" for x in node.users if nodes.name(x)) or "nothing"
                    why = f"after `{_name(part)}` the reference has `{_name(reader)}`, and the model has {found}"
                    yield Miss.at(node, calls, why + " on other operands" * (_name(reader) in map(_name, node.users)))


def _pair(part: Node, node: Node, pairs: Pairs) -> Iterator[Pairs]:
    """Each way in which the node may compute this part of an outline."""
    if pairs.get(part) is node:
        yield pairs
        return
    if part.op == "placeholder" and part not in pairs:
        yield from [pairs | {part: node}] if nodes.example(node) is not None else []
        return
    if part.op != "placeholder" and _name(part) == _name(node) and not nodes.step(node):
        parts, operands = _operands(part), _operands(node)
        orders = itertools.permutations(operands) if len(operands) <= _MOST_PERMUTED else [operands]
        for order in orders if len(parts) == len(operands) else ():
            yield from (found | {part: node} for found in _pair_each(parts, order, pairs))
    if _name(part) in _MAY_DO_NOTHING:
        yield from (found | {part: node} for found in _pair(_operands(part)[0], node, pairs))
    elif _name(node) in _MAY_DO_NOTHING:
        yield from _pair(part, _operands(node)[0], pairs)


def _pair_each(parts: Sequence[Node], operands: Sequence[Node], pairs: Pairs) -> Iterator[Pairs]:
    if not parts:
        yield pairs
        return
    for found in _pair(parts[0], operands[0], pairs):
        yield from _pair_each(parts[1:], operands[1:], found)


def _pair_anywhere(parts: Sequence[Node], near: Node, pairs: Pairs) -> Iterator[Pairs]:
    """For a reference's other results, which the model may compute anywhere."""
    if not parts:
        yield pairs
        return
    for node in [pairs[parts[0]]] if parts[0] in pairs else near.graph.nodes:
        for found in _pair(parts[0], node, pairs):
            yield from _pair_anywhere(parts[1:], near, found)


def _name(node: Node) -> str:
    name = nodes.name(node).removesuffix("_")
    return "to" if name in nodes.CASTS else {"view": "reshape", "relu6": "hardtanh"}.get(name, name)


def _operands(node: Node) -> list[Node]:
    """The tensors whose values it reads."""
    found: list[Any] = []
    map_arg((node.args, node.kwargs), found.append)
    tensors = list(filter(_is_tensor, found))
    return tensors[:1] if _name(node) == "to" else tensors


def _is_tensor(node: Node) -> bool:
    """Whether it gives a tensor or a tuple of them, and not a size or a dtype."""
    value = node.meta.get("example_value")
    first = value[0] if isinstance(value, tuple | list) and value else value
    return node.meta.get("is_tensor", isinstance(first, Tensor))


@lru_cache(256)
def outlines(op: Op) -> list[Place]:
    """One for each way through the reference, with and without each input that may be None."""
    signature, parameters = op.signature, inspect.signature(op.reference).parameters
    if any(op.overwrites):
        raise ValueError("it overwrites an input")
    if missing := [name for name in signature.numbers if name not in signature.defaults]:
        raise ValueError(f"its number {missing[0]} has no default. Make it a setting")
    optional = [x for x in signature.inputs if parameters[x].default is None or "None" in str(parameters[x].annotation)]
    found, errors = [], []
    for absent in (names for n in range(len(optional) + 1) for names in itertools.combinations(optional, n)):
        ways: list[list[bool]] = [[]]
        for answers in itertools.islice(ways, _MOST_WAYS):
            tracer = _Tracer(answers)
            try:
                found.append(tracer.outline(op, absent))
            except Exception as error:  # such as an assertion, on the way that the model never takes
                errors.append(error)
            ways += [[*tracer.given[:i], False] for i in range(len(answers), len(tracer.given))]
    if not found:
        raise errors[0]
    return found


class _StandIn(Proxy):
    """As a size, it may be given to `math`. No outline depends on the value."""

    def __float__(self) -> float:
        return 1.0

    def __len__(self) -> int:
        return 1


class _Tracer(GraphAppendingTracer):
    """At the first branches it gives the `answers`, and at later ones True."""

    def __init__(self, answers: Sequence[bool]) -> None:
        super().__init__(Graph())
        self.answers = answers
        self.given: list[bool] = []

    def outline(self, op: Op, absent: Sequence[str]) -> Place:
        inputs = [
            None if name in absent else self.create_proxy("placeholder", name, (), {}) for name in op.signature.inputs
        ]
        place = Place([x if x is None else x.node for x in inputs], [y.node for y in as_tuple(op.reference(*inputs))])
        read = {x for node in place.inside() for x in _operands(node)}
        if unread := [x.name for x in place.inputs if x is not None and x not in read]:
            raise ValueError(
                f"its reference computes nothing from {unread[0]}, so no tensor of a model stands for that"
            )
        return place

    def proxy(self, node: Node) -> Proxy:
        if node.target is getattr and node.args[0].op == "placeholder" and not hasattr(Tensor, node.args[1]):  # type: ignore[union-attr, arg-type]
            raise ValueError(
                f"its reference reads the attribute {node.args[1]} of a tensor, which a graph does not carry"
            )
        if node.target is getattr:
            is_tensor = node.args[1] in ("T", "mT", "data")
        elif getattr(node.target, "__module__", None) in _ARITHMETIC:
            operands = node.args[:1] if node.target is operator.getitem else node.all_input_nodes
            is_tensor = any(map(_is_tensor, operands))  # type: ignore[arg-type]
        else:
            is_tensor = node.target not in _GIVE_NO_TENSOR
        node.meta["is_tensor"] = is_tensor
        return _StandIn(node, self)

    def to_bool(self, obj: Proxy) -> bool:
        if _is_tensor(obj.node):
            raise ValueError("its reference branches on a tensor's values")
        self.given.append(self.answers[len(self.given)] if len(self.given) < len(self.answers) else True)
        return self.given[-1]
