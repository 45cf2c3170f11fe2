"""What a converted module has for its `forward`: it runs the class's own, with Dynamo capturing that for the rules.

Only the outermost call captures, since Dynamo follows the calls inside it. Where a graph breaks, plain Python runs on,
and the converted modules that it calls capture for themselves. So the worst case is layer by layer, on our kernels.
"""

import sys
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, cached_property, lru_cache, partial
from itertools import chain, islice
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule

from tilewise.autograd.op import Op
from tilewise.kernels.runtime import checkpoints, dynamo, hooks, internals
from tilewise.kernels.runtime.dispatch import has_kernels
from tilewise.kernels.runtime.settings import settings
from tilewise.nn.graph import nodes, replay, stock
from tilewise.nn.graph.placing import Outcome
from tilewise.nn.graph.tracing import ENTRY, Marks, mark, running
from tilewise.nn.module import has_stock_forward, home_of

MOST_COMPILATIONS = 8  # of one function for one module. Other calls of it then run as written
# They fail for some values, which callers catch, as when a Cholesky factorisation is tried again with more jitter.
_MAY_RAISE = {home + name for home in ("", "linalg_") for name in "cholesky inv inverse solve svd eig eigh".split()}


class Captured(NamedTuple):
    """For `explain`: what one graph does. Its parts' owners are names within the module that ran it."""

    calls: Sequence[nodes.Call]
    notes: Sequence[str]  # why it ends early, and which rules failed
    outcomes: Mapping[Op, Outcome]
    taken_over: Sequence[str]  # the modules with calls that a user's Op has replaced


class Entry:
    """A converted module's `forward` and options. It holds the module weakly, so that no cycle keeps a model alive."""

    def __init__(self, layer: torch.nn.Module, logits: bool = True, ops: tuple[Op, ...] = ()) -> None:
        self.layer = weakref.ref(layer)
        self.start_afresh(logits, ops)

    def start_afresh(self, logits: bool, ops: tuple[Op, ...]) -> None:
        self.logits, self.ops, self.compiler = logits, ops, _compiler_for(ops)
        # One value for Dynamo to guard. `revert` empties it, since a tool's wrapper may go on calling this object.
        self.options = f"{'with' if logits else 'without'} logits, by {id(self.compiler)}"
        self.owes_report = bool(ops)  # on the Ops that find no place
        self.captured: list[Captured] | None = None  # by its last call from plain Python
        self.compilations: Counter[tuple[CodeType, ...]] = Counter()
        self.given_up: set[CodeType] = set()  # for all the modules that it calls
        self.troubles: dict[CodeType, str] = {}

    @property
    def forward(self) -> MethodType:
        """Any other kind of callable would tie Dynamo's graph to one instance."""
        return MethodType(_run_as(type(self.layer()).forward), self)  # type: ignore[union-attr]

    @dynamo.untraced
    def run(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(self, Entry):  # accelerate binds this function to the module itself
            entry = self.__dict__.get(ENTRY)
            return entry.run(*args, **kwargs) if entry else type(self).forward(self, *args, **kwargs)
        layer: Any = self.layer()
        if torch.compiler.is_dynamo_compiling():
            if _is_called_by_a_copy():
                torch._dynamo.graph_break()
            if self.options:
                mark(self.options, self.options.startswith("without") and layer.training)
            return stock.in_pytorch(layer, *args, **kwargs)

        compiler, outer = dynamo.set_frame_compiler(None), running.layer
        if outer is None:
            running.outermost = self
        try:
            # A shallow copy, such as DataParallel's replica, shares this object, and runs as PyTorch would run it.
            caller = sys._getframe(1).f_locals.get("self")
            is_copy = caller is not layer and isinstance(caller, torch.nn.Module) and vars(caller).get(ENTRY) is self
            running.layer = layer = caller if is_copy else layer
            if layer is None:
                raise ReferenceError("this `forward` belongs to a converted model that has been deleted")
            forward = MethodType(type(layer).forward, layer)
            # Under `torch.compile`, its own graphs get the rules.
            is_compiled = compiler is not None and not isinstance(compiler, dynamo.FrameCompiler)
            if self.options and not is_copy and (not is_compiled or type(layer) in stock.NAMESAKES):
                result = self._run(layer, forward, args, kwargs, has_broken=outer is layer)
                if self.owes_report and outer is None and self.captured is not None:
                    self._report(layer)
                return result
            dynamo.set_frame_compiler(compiler if is_compiled else None)
            return forward(*args, **kwargs)
        except BaseException:
            while self.given_up:  # Dynamo gives up on code that raises, but the next call may be sound
                self.troubles.pop(self.given_up.pop(), None)
            raise
        finally:
            running.layer = outer
            dynamo.set_frame_compiler(compiler)

    def _run(self, layer: Any, forward: Any, args: Sequence[Any], kwargs: Mapping[str, Any], has_broken: bool) -> Any:
        """`has_broken` says that the graph of `_call_entry` broke at this call."""
        # Stock layers need no Dynamo, except to find an Op's places, which depend on the tensors' shapes.
        is_plain = not self.ops and not kwargs and all(isinstance(x, Tensor) for x in args)
        if has_stock_forward(layer) and not self.ops:
            return forward(*args, **kwargs)
        if is_plain and args and (whole := stock.alone(layer, args)).length:
            return whole.function(args[0], *whole.tensors, *args[1:])
        if len(args) == 1 and not kwargs and not self.ops and stock.is_sequential(layer):
            forward = partial(stock.run, tuple(layer._modules.values()))
            has_broken = has_broken or not stock.holds_users_code(layer)

        captures = not has_broken and _can_capture(layer, (*args, *kwargs.values()))
        only_ours: AbstractContextManager[None] = nullcontext()
        if checkpoints.notice():  # the recomputation must save what forward did, whatever watches only one of them
            captures = checkpoints.as_in_forward(self, captures and not any(hooks.tables_inside(layer)))
            only_ours = hooks.without_watchers(layer) if captures else only_ours
        if not captures:
            return forward(*args, **kwargs)
        self.captured = []
        if home_of(type(layer).forward).startswith("torch.") or has_stock_forward(layer):
            forward = MethodType(self._into_pytorch, layer)
        with only_ours:
            return _compiled(self.compiler, forward, args, kwargs)

    def _report(self, layer: torch.nn.Module) -> None:
        self.owes_report = False
        for op, outcome in outcomes_in(layer).items():
            if not outcome.places:
                warnings.warn(f"In {type(layer).__name__}, {op!r} has {outcome}", stacklevel=5)

    @cached_property
    def _into_pytorch(self) -> Callable[..., Any]:
        """Dynamo keeps its graphs by the code, so each module gets a copy of that."""
        return FunctionType(_call_entry.__code__.replace(co_qualname="forward"), globals())

    def __reduce__(self) -> tuple[object, ...]:
        return Entry, (self.layer(), self.logits, self.ops), None if self.options else {"options": ""}


def _entries_in(model: torch.nn.Module) -> list[Entry]:
    return [vars(layer)[ENTRY] for layer in model.modules() if ENTRY in vars(layer)]


def ops_in(model: torch.nn.Module) -> list[Op]:
    """Those that `convert` has given to any of its modules."""
    return list(dict.fromkeys(op for entry in _entries_in(model) for op in entry.ops))


def outcomes_in(model: torch.nn.Module) -> dict[Op, Outcome]:
    """Of each of the model's Ops, in the last calls of its modules. Empty if nothing has been captured."""
    outcomes = [graph.outcomes for entry in _entries_in(model) for graph in entry.captured or ()]
    return {op: Outcome.of_all(found[op] for found in outcomes if op in found) for op in ops_in(model) if outcomes}


@lru_cache(1024)
def _run_as(forward: Callable[..., Any]) -> Callable[..., Any]:
    """`Entry.run`, with the signature of a class's `forward`. A pickle finds it by its name."""
    function = FunctionType(Entry.run.__code__, globals(), "forward")
    function.__wrapped__ = forward  # type: ignore[attr-defined]
    return function


@internals.assume_constant_result
def _is_called_by_a_copy() -> bool:
    caller, entry = dynamo.traced_variable("self", up=1), dynamo.traced_variable("self")
    return getattr(caller, "__dict__", {}).get(ENTRY) is entry and caller is not dynamo.traced_variable("layer")


@dynamo.untraced
def _compiled(compiler: object, forward: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    dynamo.set_frame_compiler(compiler)
    try:
        return forward(*args, **kwargs)
    finally:
        dynamo.set_frame_compiler(None)


def _call_entry(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Dynamo starts no graph in PyTorch's own code, such as that of `MultiheadAttention`, but follows a call of it."""
    return self.__dict__[ENTRY].run(*args, **kwargs)


def _can_capture(layer: torch.nn.Module, args: Sequence[object]) -> bool:
    """Whether kernels can run, and nothing expects to see PyTorch's calls."""
    if settings.disabled or internals.is_transforming() or internals.is_watched() or not stock.is_unwatched():
        return False
    tensors = [x for x in args if isinstance(x, Tensor)]
    if any(x.is_nested for x in tensors):  # Dynamo's guards abort the process on one
        return False
    return any(map(has_kernels, chain(tensors, islice(layer.parameters(), 1))))


class _CaptureLimit:
    """Decides whether Dynamo may capture a function again, and notes for `explain` why it did not."""

    def admits(self, code: CodeType, module: torch.nn.Module | None, wrapped: Sequence[CodeType]) -> bool:
        entry = getattr(module, "__dict__", {}).get(ENTRY) or vars(running.layer)[ENTRY]
        if code in running.outermost.given_up:
            return False
        entry.compilations[code, *wrapped] += 1
        if entry.compilations[code, *wrapped] <= MOST_COMPILATIONS:
            return True
        entry.troubles[code] = f"{code.co_name} was captured {MOST_COMPILATIONS} times: what it reads keeps changing"
        return False

    def failed(self, code: CodeType, reason: str) -> None:
        running.outermost.given_up.add(code)
        running.outermost.troubles[code] = f"{code.co_qualname} could not be captured: {reason}"


def _backend(module: GraphModule, inputs: Sequence[object]) -> Callable[..., Any]:
    if risky := next((name for name in map(nodes.name, module.graph.nodes) if name in _MAY_RAISE), None):
        raise NotImplementedError(f"a graph would raise the errors of {risky} past any `try`")
    marks = Marks.of_trace()
    marks.apply_once(module)
    names = {id(layer): name for name, layer in running.layer.named_modules()}
    notes = [*filter(None, [dynamo.graph_break_of(module)]), *marks.failures]
    graphs = [part.graph for part in module.modules() if isinstance(part, GraphModule)]
    calls = [call for graph in graphs for call in nodes.calls(graph, names)]
    outcomes = {op: search.outcome for op, search in marks.searches.items()}
    taken_over = [names.get(owner, "") for search in marks.searches.values() for owner in search.owners]
    captured = Captured(calls, notes, outcomes, taken_over)
    function = replay.runner(module)

    def run(*tensors: object) -> Any:
        vars(running.layer)[ENTRY].captured.append(captured)
        return function(*tensors)

    return run


@cache
def _compiler_for(ops: tuple[Op, ...]) -> dynamo.FrameCompiler:
    """Dynamo keeps each compiler's graphs apart, so that modules of one class may have different Ops."""
    return dynamo.FrameCompiler(partial(_backend), _CaptureLimit())
