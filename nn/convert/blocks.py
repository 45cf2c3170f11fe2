"""Blocks that run as a chain, for as long as that is what their own `forward` would do."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any, ClassVar

import torch
from torch.compiler import is_dynamo_compiling

from tilewise.kernels.runtime import internals
from tilewise.kernels.runtime.hooks import has_global_hooks
from tilewise.kernels.runtime.source import Source
from tilewise.nn.convert.conditions import conditions_of
from tilewise.nn.convert.flow import Maker, chain_of, make
from tilewise.nn.convert.tracing import Reading, Trace, UnquietError, UntraceableError, reread
from tilewise.nn.fusion import Chain, run
from tilewise.nn.replay import Conditional, replayed

_KEPT = 32  # flows for each class


@dataclass(frozen=True, slots=True)
class Flow:
    """What one trace showed. It holds no layer, so it serves every block that gives the same readings."""

    readings: tuple[Reading, ...]
    makers: tuple[Maker, ...]
    refusal: str | None
    may_pass: bool  # the refusal ends when a hook is removed or a child converted


class Flows:
    """All that was learnt about one class."""

    def __init__(self, original: type[torch.nn.Module]) -> None:
        self.original = original
        self.inputs = required_inputs(original.forward)
        self.known: tuple[Flow, ...] = ()
        self.calls_unknown_code = False  # in any trace so far, apart from that of its children

    def find(self, block: torch.nn.Module) -> tuple[Flow, list[Any]]:
        """The flow that holds for the block as it is now, and what its readings found."""
        forward = self.original.forward
        for flow in self.known:
            if (found := reread(flow.readings, block, forward)) is not None:
                return flow, found
        return self.learn(block)

    def learn(self, block: torch.nn.Module) -> tuple[Flow, list[Any]]:
        trace, makers, refusal, may_pass = Trace(block, self.original.forward), [], None, False
        try:
            makers = chain_of(trace, len(self.inputs))
        except UntraceableError as error:
            refusal, may_pass = f"its forward {error}", isinstance(error, UnquietError)
        except Exception as error:  # from the block's code, which asked more of a stand-in than it has
            refusal = f"its forward cannot be traced ({type(error).__name__})"
        self.calls_unknown_code |= refusal is not None or trace.calls_unknown_functions()
        flow = Flow(tuple(trace.readings), tuple(makers), refusal, may_pass)
        self.known = (flow, *self.known[: _KEPT - 1])
        return flow, trace.found


_by_class: dict[type, Flows] = {}


def flows_of(original: type[torch.nn.Module]) -> Flows:
    if original not in _by_class:
        _by_class[original] = Flows(original)
    return _by_class[original]


class Block(Chain, Conditional):
    """The base of every block whose data flow is learnt."""

    _flows: ClassVar[Flows]

    def data_flow(self) -> Iterable[object]:
        flows = self._flows
        steps = steps_of(self, flows, ()) if len(flows.inputs) == 1 else None  # no step refers to the first input
        return (lambda x: flows.original.forward(self, x),) if steps is None else steps

    def _conditions(self, source: Source, name: str) -> list[str] | None:
        flow, found = self._flows.find(self)
        if flow.refusal or self._flows.calls_unknown_code:
            return None
        return conditions_of(flow.readings, found, source, [name, f"{source.constant(self._flows.original)}.forward"])

    @internals.assume_constant_result
    def _publish_flow(self) -> str:
        """Find the flow outside the compiler, and make it an attribute, which the compiler can read and guard."""
        flow = self._flows.find(self)[0]
        setattr(self._flows, f"flow_{id(flow)}", flow)
        return f"flow_{id(flow)}"


def steps_of(block: Block, flows: Flows, inputs: Sequence[object]) -> list[object] | None:
    """The chain for these inputs, or None if the block's own forward has to run."""
    if is_dynamo_compiling():
        flow = getattr(flows, block._publish_flow())
        found = reread(flow.readings, block, flows.original.forward)
    else:
        flow, found = flows.find(block)
    if flow.refusal or found is None:
        return None
    return make(flow.makers, [*found, *inputs[::-1]])


def namespace_for(original: type[torch.nn.Module]) -> dict[str, object]:
    """What the subclass of `original` and `Block` defines."""
    flows = flows_of(original)

    @wraps(original.forward, updated=())  # libraries read its signature
    def forward(self: Block, *args: object, **kwargs: object) -> object:
        inputs = (*args, *[kwargs.get(name) for name in flows.inputs[len(args) :]]) if kwargs else args
        is_usual = len(inputs) == len(flows.inputs) == len(args) + len(kwargs) > 0
        if not is_usual or any(x is None for x in inputs) or has_global_hooks():
            return original.forward(self, *args, **kwargs)
        return replayed(self, inputs, as_planned, self, inputs)

    def as_planned(self: Block, inputs: Sequence[object]) -> object:
        steps = steps_of(self, flows, inputs)
        return original.forward(self, *inputs) if steps is None else run(steps, inputs[0])

    return {"forward": forward, "_flows": flows}


def required_inputs(forward: Callable[..., object]) -> list[str]:
    _, *parameters = inspect.signature(forward).parameters.values()
    return [
        p.name for p in parameters if p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
    ]


# Version 0.1.0 had a class for each block that it knew, and its pickles name them.
BasicBlock = Bottleneck = ResNet = InvertedResidual = TimmBasicBlock = TimmBottleneck = TimmMlp = Block
Gpt2Mlp = BertIntermediate = BertOutput = GatedMlp = Block
