"""Blocks that run as a chain, for as long as that is what their own `forward` would do."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tilewise.kernels.runtime import internals
from tilewise.kernels.runtime.source import Source
from tilewise.nn.convert.bytecode import UntraceableError, is_transparent
from tilewise.nn.convert.conditions import conditions_of
from tilewise.nn.convert.flow import Call, Maker, chain_of, make, real
from tilewise.nn.convert.readings import Reading, Reread, rereader
from tilewise.nn.convert.tail import Tail, tail_of
from tilewise.nn.convert.tracing import Pattern, Trace, UnquietError, pattern_of
from tilewise.nn.fusion import Chain, run
from tilewise.nn.replay import Conditional, as_in_forward, has_global_hooks, replayed

_KEPT = 32  # patterns for each class, and flows for each pattern


@dataclass(frozen=True, slots=True)
class Flow:
    """What one trace showed. It holds no layer, so it serves every block that gives the same readings."""

    readings: tuple[Reading, ...]
    refusal: str | None = None
    may_pass: bool = False  # the refusal ends when a hook is removed or a child converted
    makers: Sequence[Maker] = ()
    fuses: bool = False  # or else all its steps are calls that nothing can join
    tail: Tail | None = None
    others: tuple[object, ...] | None = None  # if it returns a tuple: what follows the chain's result
    assumptions: Sequence[Callable[[Tensor], bool]] = ()  # about the first input
    items: int = 0  # of unpacked results, which its steps hand to each other
    is_simple: bool = False  # each step takes one tensor and gives one, so it can be part of a chain, or be compiled
    is_repeatable: bool = False  # it is simple, and a replay would notice all that can change its calls
    reread: Reread = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "reread", rereader(self.readings))

    def slots(self, found: list[Any], inputs: Sequence[object]) -> list[Any]:
        """What its makers get."""
        return [*found, *[None] * self.items, *inputs[::-1]]


def _flow_of(trace: Trace, pattern: Pattern) -> Flow:
    result, others = trace.run(pattern)
    makers = chain_of(trace, result)
    tail = tail_of(trace, makers)
    is_decorated = is_transparent(trace.found[1])
    takes_one = all(node.items is None and node.operands == node.sources for node in trace.calls)
    is_simple = takes_one and others is None and not trace.assumptions and not is_decorated
    return Flow(
        tuple(trace.readings),
        makers=makers,
        fuses=not all(getattr(maker, "func", None) is Call for maker in makers),
        tail=tail,
        others=others,
        assumptions=trace.assumptions,
        items=trace.given - len(pattern.values),
        is_simple=is_simple,
        is_repeatable=is_simple and all(map(trace.is_repeatable, trace.calls)) and not trace.calls_unknown_functions(),
    )


class Flows:
    """All that was learnt about one class."""

    def __init__(self, original: type[torch.nn.Module]) -> None:
        self.original = original
        self.inputs = required_inputs(original.forward)
        self.usual = Pattern((...,) * max(len(self.inputs), 1))
        self.known: dict[Pattern, tuple[Flow, ...]] = {}
        self.calls_unknown_code = False  # in any trace so far, apart from that of its children

    def find(self, block: torch.nn.Module, pattern: Pattern | None = None) -> tuple[Flow, list[Any]]:
        """The flow that holds for the block as it is now, and what its readings found."""
        forward, pattern = self.original.forward, pattern or self.usual
        for flow in self.known.get(pattern, ()):
            if (found := flow.reread(block, forward)) is not None:
                return flow, found
        return self.learn(block, pattern)

    def learn(self, block: torch.nn.Module, pattern: Pattern) -> tuple[Flow, list[Any]]:
        trace = Trace(block, self.original.forward)
        try:
            flow = _flow_of(trace, pattern)
        except UntraceableError as error:
            flow = Flow(tuple(trace.readings), f"its forward {error}", may_pass=isinstance(error, UnquietError))
        except Exception as error:  # from the block's code, which asked more of a stand-in than it has
            flow = Flow(tuple(trace.readings), f"its forward cannot be traced ({type(error).__name__})")
        self.calls_unknown_code |= (flow.refusal is not None and not flow.may_pass) or trace.calls_unknown_functions()
        if pattern not in self.known and len(self.known) >= _KEPT:
            self.known.clear()
        self.known[pattern] = (flow, *self.known.get(pattern, ())[: _KEPT - 1])
        return flow, trace.found


_by_class: dict[type, Flows] = {}


def flows_of(original: type[torch.nn.Module]) -> Flows:
    if original not in _by_class:
        _by_class[original] = Flows(original)
    return _by_class[original]


class Block(Chain, Conditional):
    """The base of every block whose data flow is learnt."""

    _traced_flows: ClassVar[Flows]

    def data_flow(self) -> Iterable[object]:
        flow, found = _usual_flow(self)
        if found is not None and flow.is_simple and flow.tail is None and len(self._traced_flows.inputs) == 1:
            return make(flow.makers, found)  # no step refers to the first input
        return (lambda x: self.forward(x),)

    @classmethod
    def _calls_unknown_code(cls) -> bool:
        return cls._traced_flows.calls_unknown_code

    def _replay_conditions(self, source: Source, name: str) -> list[str] | None:
        flows = self._traced_flows
        flow, found = flows.find(self)
        if not flow.is_repeatable:
            return None
        return conditions_of(flow.readings, found, source, [name, f"{source.constant(flows.original)}.forward"])

    @internals.assume_constant_result
    def _publish_flow(self) -> str:
        """Find the flow outside the compiler, and make it an attribute, which the compiler can read and guard."""
        flow = self._traced_flows.find(self)[0]
        setattr(self._traced_flows, f"flow_{id(flow)}", flow)
        return f"flow_{id(flow)}"


def _usual_flow(block: Block) -> tuple[Flow, list[Any] | None]:
    flows = block._traced_flows
    if not is_dynamo_compiling():
        return as_in_forward((block, "flow"), flows.find(block))
    flow = getattr(flows, block._publish_flow())
    return flow, flow.reread(block, flows.original.forward) if flow.is_simple else None


def _as_planned(block: Block, inputs: Sequence[Any], pattern: Pattern | None = None) -> object:
    """The block's own forward runs unless a flow holds for these inputs."""
    flows = block._traced_flows
    flow, found = _usual_flow(block) if pattern is None else as_in_forward((block, "flow"), flows.find(block, pattern))
    x, names = inputs[0], () if pattern is None else pattern.names
    is_unexpected = flow.assumptions and not all(isinstance(x, Tensor) and holds(x) for holds in flow.assumptions)
    if found is None or not flow.fuses or is_unexpected:
        count = len(inputs) - len(names)
        return flows.original.forward(block, *inputs[:count], **dict(zip(names, inputs[count:], strict=True)))
    slots = flow.slots(found, inputs)
    y = run(make(flow.makers, slots), x) if flow.tail is None or is_dynamo_compiling() else flow.tail.run(slots, x)
    return y if flow.others is None else (y, *[real(other, slots) for other in flow.others])


def namespace_for(original: type[torch.nn.Module]) -> dict[str, object]:
    """What the subclass of `original` and `Block` defines."""
    flows = flows_of(original)

    @wraps(original.forward, updated=())  # libraries read its signature
    def forward(self: Block, *args: object, **kwargs: object) -> object:
        while kwargs and len(args) < len(flows.inputs) and flows.inputs[len(args)] in kwargs:
            args = (*args, kwargs.pop(flows.inputs[len(args)]))
        inputs = (*args, *kwargs.values())
        values = pattern_of(inputs)
        if args and values[0] is ... and not has_global_hooks():
            if not kwargs and values == flows.usual.values:
                return replayed(self, inputs, _as_planned, self, inputs)
            if not is_dynamo_compiling():
                return _as_planned(self, inputs, Pattern(values, tuple(kwargs)))
        return original.forward(self, *args, **kwargs)

    return {"forward": forward, "_traced_flows": flows}


def required_inputs(forward: Callable[..., object]) -> list[str]:
    _, *parameters = inspect.signature(forward).parameters.values()
    return [
        p.name for p in parameters if p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
    ]


# Version 0.1.0 had a class for each block that it knew, and its pickles name them.
BasicBlock = Bottleneck = ResNet = InvertedResidual = TimmBasicBlock = TimmBottleneck = TimmMlp = Block
Gpt2Mlp = BertIntermediate = BertOutput = GatedMlp = Block
