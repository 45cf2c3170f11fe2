"""From a trace to a chain: the layers, forks, sums and gates that `fusion.run` takes.

Every call keeps its turn. So where two branches meet in a sum, the earlier one is the shortcut, and the last
layer of the later one does the adding.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as torch_functional

from tilewise import nn
from tilewise.kernels.blocks.broadcast import result_order
from tilewise.kernels.spec import Spec
from tilewise.nn import functional as F
from tilewise.nn.activation import ActivationLayer
from tilewise.nn.convert.attention import Attention
from tilewise.nn.convert.bytecode import UntraceableError
from tilewise.nn.convert.readings import is_called_plainly
from tilewise.nn.convert.scaling import Scaling, is_layer_scale
from tilewise.nn.convert.tracing import Found, Node, Trace
from tilewise.nn.fusion import (
    FORK,
    Fork,
    FusesActivation,
    Gating,
    Join,
    Step,
    Stretch,
    can_bypass,
    has_shape,
    is_plain_affine,
    run,
)
from tilewise.nn.replay import as_in_forward, has_global_hooks

# Makes a step for one block, from what its readings found and then its items and inputs, the last one first.
Maker = Callable[[list[Any]], object]
Combine = Callable[[Any, Any], Any]

# Each of these layers takes the same settings as PyTorch's function or method of that name.
_LAYERS = {
    layer.__name__.lower().replace("leaky", "leaky_"): layer
    for layer in (nn.ELU, nn.GELU, nn.Hardswish, nn.LeakyReLU, nn.Mish, nn.ReLU, nn.ReLU6, nn.Sigmoid, nn.SiLU, nn.Tanh)
}


class Parallel:
    """Two chains from one input, and what combines their results."""

    def __init__(self, first: list[Any], second: list[Any], combine: Combine) -> None:
        self.first, self.second, self.combine = first, second, combine

    def __call__(self, x: object) -> object:
        return self.combine(_run(self.first, x), _run(self.second, x))


class Gate(Parallel, Gating):
    """A product whose first chain ends in a layer and then, perhaps, an activation."""

    def fused_activation(self) -> ActivationLayer | None:
        last = self.first[-1]
        return last if isinstance(last, ActivationLayer) and can_bypass(last) and not has_global_hooks() else None

    def as_step(self) -> Step | None:
        if len(self.first) != 2 or len(self.second) != 1 or (follower := self.fused_activation()) is None:
            return None
        gate, up = self.first[0], self.second[0]
        if follower.activation.learns or not all(is_plain_affine(layer) for layer in (gate, up)):
            return None
        weight, other = gate.operands()[0], up.operands()[0]
        if not (isinstance(weight, Tensor) and isinstance(other, Tensor) and weight.shape == other.shape):
            return None
        step = Step(gate, True)
        step.activation, step.follower, step.up = follower.activation, follower, up
        return step

    def __call__(self, x: object) -> object:
        layer = self.fused_activation()
        if layer is None:
            return super().__call__(x)
        gate, up = _run(self.first[:-1], x), _run(self.second, x)
        if has_shape(up) and _have_one_layout(gate, up):
            return F.gated(gate, up, layer.activation)
        return self.combine(layer(gate), up)


class Shortcut(Fork):
    """A fork whose shortcut is a chain."""

    def __init__(self, steps: list[Any]) -> None:
        self.steps, self.shortcut = steps, steps[0] if len(steps) == 1 else partial(run, steps)


class Sum(Join):
    """The block's own `+` or `+=`."""

    def __init__(self, combine: Combine, in_place: bool, kept_is_left: bool) -> None:
        self.combine, self.in_place, self.kept_is_left = combine, in_place, kept_is_left

    def add(self, x: Tensor, kept: Tensor) -> Tensor:
        return self.combine(kept, x)

    def lay_out(self, y: Tensor, kept: Tensor) -> Tensor:
        """PyTorch's sum follows its left side, and an epilogue its layer."""
        if not self.kept_is_left or y.stride() == kept.stride():
            return y
        return Spec(y.shape, y.dtype, result_order(y.shape, [kept, y])).lay_out(y)

    def fits(self, layer: FusesActivation, x: Tensor, kept: Tensor) -> bool:
        """An epilogue's result has the wider dtype, but `+=` keeps that of its left side."""
        if not super().fits(layer, x, kept):
            return False
        if not self.in_place:
            return True
        if isinstance(layer, Scaling):
            own = layer.result_dtype(x)
            return torch.promote_types(own, kept.dtype) == (kept.dtype if self.kept_is_left else own)
        device = "cuda" if x.is_cuda else "cpu"
        if not torch.is_autocast_enabled(device):
            return x.dtype == kept.dtype
        widens = isinstance(layer, torch.nn.LayerNorm | torch.nn.RMSNorm)
        return x.dtype == kept.dtype == torch.get_autocast_dtype(device) and not widens


class Call:
    """A call as the block makes it, with the chain's tensor for its source."""

    def __init__(self, node: Node, source: Node, found: list[Any], body: Callable[..., Any] | None = None) -> None:
        """A `body` is called in the place of the node's function."""
        self.node, self.source, self.found, self.body = node, source, found, body

    def __call__(self, x: Any) -> object:
        node, source, found = self.node, self.source, self.found
        args = [x if arg is source else real(arg, found) for arg in node.args]
        kwargs = {name: x if arg is source else real(arg, found) for name, arg in node.kwargs.items()}
        if isinstance(node.function, str):
            result = getattr(args[0], node.function)(*args[1:], **kwargs)
        else:
            result = (self.body or real(node.function, self.found))(*args, **kwargs)
        if node.items is None:
            return result
        first, *others = result
        for turn, item in zip(node.items, others, strict=True):
            self.found[turn] = item
        return first


class AttentionCall(Call, Stretch):
    """The layers at the end of an attention layer join the chain, so that they can add its skip connection."""

    def data_flow(self) -> Sequence[object] | None:
        node, layer = self.node, real(self.node.function, self.found)
        if torch.compiler.is_compiling() or not as_in_forward(layer, is_called_plainly(layer, None)):
            return None
        split = layer._body_and_ending(node.args, node.kwargs, 0 if node.items is None else 1 + len(node.items))
        return None if split is None else [Call(node, self.source, self.found, split.body), *split.ending]


def chain_of(trace: Trace, result: Node) -> list[Maker]:
    """Arrange a trace's calls."""
    arranger = _Arranger(trace)
    makers = arranger.between(trace.start, result)
    if next(arranger.turns) != len(trace.calls):
        raise UntraceableError("makes a call whose result it does not use")
    return makers


def make(makers: Sequence[Maker], found: list[Any]) -> list[object]:
    return [maker(found) for maker in makers]


class _Arranger:
    def __init__(self, trace: Trace) -> None:
        self.trace, self.turns = trace, count()
        # For each node, the latest one that all its inputs come through.
        self.before: dict[Node, Node] = {}
        for node in trace.calls:
            if len(node.sources) > 2:
                raise UntraceableError("combines more than two tensors in one call")
            first, last = self._way_back(node.sources[0]), self._way_back(node.sources[-1])
            self.before[node] = next(fork for fork in first if fork in last)

    def _way_back(self, node: Node) -> list[Node]:
        way = [node]
        while way[-1].sources:
            way.append(self.before.get(way[-1]) or way[-1].sources[0])
        return way

    def between(self, start: Node, end: Node) -> list[Maker]:
        way = self._way_back(end)
        makers: list[Maker] = []
        for node in reversed(way[: way.index(start)]):
            if node.turn < 0:
                makers.append(partial(_input, node.turn))
                continue
            makers += [self._step(node)] if len(node.sources) == 1 else self._meeting(node)
            if node.turn != next(self.turns):
                raise UntraceableError("has crossing branches, or makes a call whose result it does not use")
        return makers

    def _step(self, node: Node) -> Maker:
        (source,) = node.sources
        if isinstance(self.trace.callee(node), Attention):
            return partial(AttentionCall, node, source)
        if node.items is None and (layer := self._as_activation(node) or self._as_dropout(node)) is not None:
            return lambda _: layer
        if isinstance(node.function, Found) and len(node.args) == 1 and not node.kwargs and node.items is None:
            index = node.function.index
            return lambda found: found[index]
        operands = [arg for arg in node.args if isinstance(arg, Found)]
        if node.function in (operator.mul, "mul") and operands and node.items is None:
            return partial(_scaling, node, source, operands[0].index)
        return partial(Call, node, source)

    def _as_activation(self, node: Node) -> ActivationLayer | None:
        """The layer for a call such as `F.gelu(x)`, `torch.relu(x)` or `x.tanh()`."""
        if "out" in node.kwargs or not _has_plain_settings(node):
            return None
        callee = self.trace.callee(node)
        for name, layer in _LAYERS.items():
            if any(callee is getattr(library, name, layer) for library in (torch, torch_functional, F)):
                self.trace.rely_on(node.function.index)
            elif node.function != name:
                continue
            return layer(*node.args[1:], **node.kwargs)  # type: ignore[arg-type]
        return None

    def _as_dropout(self, node: Node) -> nn.Dropout | None:
        if self.trace.callee(node) not in (torch_functional.dropout, F.dropout) or not _has_plain_settings(node):
            return None
        self.trace.rely_on(node.function.index)
        return _dropout_layer(*node.args[1:], **node.kwargs)  # type: ignore[arg-type]

    def _meeting(self, node: Node) -> list[Maker]:
        function = node.function
        if isinstance(function, Found | str):
            raise UntraceableError("passes two tensors to one call")
        early, late = sorted(node.sources, key=lambda source: (source.turn >= 0, abs(source.turn)))
        first, second = self.between(self.before[node], early), self.between(self.before[node], late)
        early_is_left = node.args[0] is early
        combine = function if early_is_left else lambda a, b: function(b, a)
        # Only the result of one of our layers is known to be no alias, so that nobody misses a write to it.
        writes_alias = early_is_left and not (first and isinstance(self.trace.callee(early), FusesActivation))
        if function is operator.add or (function is operator.iadd and not writes_alias):
            join = Sum(combine, in_place=function is operator.iadd, kept_is_left=early_is_left)
            fork: Maker = (lambda found: Shortcut(make(first, found))) if first else (lambda _: FORK)
            return [fork, *second, lambda _: join]
        # A gate's activation runs late, so no other step may be able to reach its input.
        is_gate = function is operator.mul and len(first) > 1 and len(early.sources) == 1
        kind = Gate if is_gate and isinstance(self.trace.callee(early.sources[0]), FusesActivation) else Parallel
        return [lambda found: kind(make(first, found), make(second, found), combine)]


def _has_plain_settings(node: Node) -> bool:
    return not any(isinstance(setting, Node | Found) for setting in (*node.args[1:], *node.kwargs.values()))


def _dropout_layer(p: float = 0.5, training: bool = True, inplace: bool = False) -> nn.Dropout:
    return nn.Dropout(p, inplace).train(training)


def _have_one_layout(x: Tensor, y: Tensor) -> bool:
    """Then their product's does not depend on which is on the left."""
    return x.stride() == y.stride() or (x.is_contiguous() and y.is_contiguous())


def _input(place: int, found: list[Any]) -> Callable[[object], object]:
    return lambda _: found[place]


def _scaling(node: Node, source: Node, index: int, found: list[Any]) -> object:
    """For a product with one of the block's own values."""
    return Scaling(found[0], found[index]) if is_layer_scale(found[index]) else Call(node, source, found)


def _run(steps: list[Any], x: object) -> Tensor:
    return steps[0](x) if len(steps) == 1 else run(steps, x)


def real(operand: object, found: list[Any]) -> Any:
    """What an operand stands for in one call. A node here is an input or an item."""
    if isinstance(operand, Node):
        return found[operand.turn]
    return found[operand.index] if isinstance(operand, Found) else operand
