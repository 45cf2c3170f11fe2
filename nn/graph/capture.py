"""What a converted module has for its `forward`: it runs the class's own, with Dynamo capturing that for the rules.

Only the outermost call captures, since Dynamo follows the calls inside it. Where a graph breaks, plain Python runs on,
and the converted modules that it calls capture for themselves. So the worst case is layer by layer, on our kernels.
"""

import sys
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from types import CodeType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule

from tilewise.kernels.runtime import checkpoints, dynamo, hooks, internals
from tilewise.kernels.runtime.dispatch import has_kernels
from tilewise.kernels.runtime.settings import settings
from tilewise.nn.graph import nodes, replay, stock
from tilewise.nn.graph.tracing import ENTRY, Marks, mark, module_among, running
from tilewise.nn.module import has_stock_forward, home_of

MOST_COMPILATIONS = 8  # of one function for one module. Other calls of it then run as written


class Captured(NamedTuple):
    """For `explain`: what one graph does. Its parts' owners are names within the module that ran it."""

    calls: Sequence[nodes.Call]
    notes: Sequence[str]  # why it ends early, and which rules failed


class Entry:
    """It holds its module weakly, so that a model is freed as soon as its last reference goes."""

    def __init__(self, layer: torch.nn.Module, logits: bool = True) -> None:
        self.layer, self.logits = weakref.ref(layer), logits
        self.is_on = True  # until `revert`. A tool's wrapper may go on calling it
        self.captured: list[Captured] | None = None  # by its last call from plain Python
        self.compilations: Counter[CodeType] = Counter()
        self.troubles: dict[str, None] = {}

    @dynamo.untraced
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        layer: Any = self.layer()
        if torch.compiler.is_dynamo_compiling():
            if _is_called_by_a_copy():
                torch._dynamo.graph_break()
            if self.is_on:
                mark(not self.logits and layer.training)
            return stock.in_pytorch(layer, *args, **kwargs)

        compiler, outer = dynamo.set_frame_compiler(None), running.layer
        try:
            # A shallow copy, such as DataParallel's replica, shares this object, and runs as PyTorch would run it.
            caller = sys._getframe(1).f_locals.get("self")
            is_copy = caller is not layer and isinstance(caller, torch.nn.Module) and vars(caller).get(ENTRY) is self
            running.layer = layer = caller if is_copy else layer
            if layer is None:
                raise ReferenceError("this `forward` belongs to a converted model that has been deleted")
            forward = MethodType(type(layer).forward, layer)
            is_compiled = compiler not in (None, _COMPILER)  # by `torch.compile`, whose graphs get the rules too
            if self.is_on and not is_copy and (not is_compiled or type(layer) in stock.NAMESAKES):
                return self._run(layer, forward, args, kwargs)
            dynamo.set_frame_compiler(compiler if is_compiled else None)
            return forward(*args, **kwargs)
        finally:
            running.layer = outer
            dynamo.set_frame_compiler(compiler)

    def _run(self, layer: Any, forward: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if has_stock_forward(layer):
            return forward(*args, **kwargs)
        if len(args) == 1 and not kwargs and stock.is_sequential(layer):
            return stock.run(tuple(layer._modules.values()), *args)
        if (
            args
            and not kwargs
            and all(isinstance(x, Tensor) for x in args)
            and (found := stock.alone(layer, args)).count
        ):
            return found.function(args[0], *found.tensors, *args[1:])

        captures, only_ours = _can_capture(layer, args), nullcontext()
        if checkpoints.notice():  # the recomputation must save what forward did, whatever watches only one of them
            captures = checkpoints.as_in_forward(self, captures and not any(hooks.tables_inside(layer)))
            only_ours = hooks.without_watchers(layer) if captures else only_ours
        if not captures:
            return forward(*args, **kwargs)
        self.captured = []
        with only_ours:
            return _compiled(forward, args, kwargs, not home_of(type(layer).forward).startswith("torch."))

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """For `inspect.signature`."""
        layer = self.layer()
        return MethodType(type(layer).forward, layer)  # type: ignore[union-attr]

    @property
    def __code__(self) -> CodeType:
        """`torch.export` reads it."""
        return self.__wrapped__.__code__

    def __reduce__(self) -> tuple[object, ...]:
        return Entry, (self.layer(), self.logits), {"is_on": self.is_on}


@internals.assume_constant_result
def _is_called_by_a_copy() -> bool:
    caller, entry = dynamo.traced_variable("self", up=1), dynamo.traced_variable("self")
    return getattr(caller, "__dict__", {}).get(ENTRY) is entry and caller is not dynamo.traced_variable("layer")


@dynamo.untraced
def _compiled(forward: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], is_users: bool) -> Any:
    dynamo.set_frame_compiler(_COMPILER)
    try:
        return forward(*args, **kwargs) if is_users else _into_pytorch(forward.__self__, args, kwargs)  # type: ignore[attr-defined]
    finally:
        dynamo.set_frame_compiler(None)


def _into_pytorch(self: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Dynamo starts no graph in PyTorch's own code, such as that of `MultiheadAttention`, but follows a call of it."""
    return type(self).forward(self, *args, **kwargs)


def _can_capture(layer: torch.nn.Module, args: Sequence[object]) -> bool:
    """Whether kernels can run, and nothing expects to see PyTorch's calls."""
    if settings.disabled or internals.is_transforming() or internals.is_watched() or not stock.is_unwatched():
        return False
    if args and type(args[0]) is Tensor and has_kernels(args[0]):
        return True
    first = next(layer.parameters(), None)
    return first is not None and has_kernels(first)


class _Judge:
    def admits(self, code: CodeType, variables: Mapping[str, object]) -> bool:
        entry = getattr(module_among(variables), "__dict__", {}).get(ENTRY) or vars(running.layer)[ENTRY]
        entry.compilations[code] += 1
        if entry.compilations[code] > MOST_COMPILATIONS:
            entry.troubles[
                f"{code.co_name} was captured {MOST_COMPILATIONS} times, and what it reads keeps changing"
            ] = None
        return entry.compilations[code] <= MOST_COMPILATIONS

    def failed(self, code: CodeType, error: Exception) -> None:
        reason = str(error).strip().partition("\n")[0]
        vars(running.layer)[ENTRY].troubles[f"{code.co_name} could not be captured: {reason}"] = None


def _backend(module: GraphModule, inputs: Sequence[object]) -> Callable[..., Any]:
    marks = Marks.of_trace()
    marks.apply(module)
    names = {id(layer): name for name, layer in running.layer.named_modules()}
    notes = [*filter(None, [dynamo.graph_break_of(module)]), *(marks.failures or ())]
    graphs = [part.graph for part in module.modules() if isinstance(part, GraphModule)]
    captured = Captured([call for graph in graphs for call in nodes.calls(graph, names)], notes)
    function = replay.runner(module)

    def run(*tensors: object) -> Any:
        vars(running.layer)[ENTRY].captured.append(captured)
        return function(*tensors)

    return run


_COMPILER = dynamo.FrameCompiler(_backend, _Judge())
