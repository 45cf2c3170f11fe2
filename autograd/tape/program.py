"""From a tape to a program: a flat function that calls nodes, and PyTorch between them."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import wraps
from typing import Any, TypeVar

import torch
from torch import Tensor

from tilewise.autograd import autocast
from tilewise.autograd.fork import Skip, offered
from tilewise.autograd.op import Op
from tilewise.autograd.tape.calls import Call, OpCall, TorchCall, variable
from tilewise.autograd.tape.node import Node, attach
from tilewise.autograd.tape.watcher import Watcher
from tilewise.kernels.runtime import checkpoints, internals, policy, uses_kernels
from tilewise.kernels.runtime.guard import Guard
from tilewise.kernels.runtime.introspection import tensors_in
from tilewise.kernels.runtime.launch import local
from tilewise.kernels.runtime.memory import as_recorded
from tilewise.kernels.runtime.patching import assigned
from tilewise.kernels.runtime.replay import is_observed
from tilewise.kernels.runtime.settings import settings
from tilewise.kernels.runtime.source import Code, Source

R = TypeVar("R")

# A node ends where only one tensor is needed afterwards, once it has enough calls or bytes of weights. So it is about
# a block: DDP sends its gradients while earlier ones are computed, and its activations are freed as backward goes.
_ENOUGH_CALLS = 6
_ENOUGH_BYTES = 25 * 2**20  # DDP's default bucket
_MOST_CALLS = 32  # then it ends anywhere


class Programs(policy.Cache):
    """The programs of one function, which must be Tilewise's or PyTorch's own code, for the tensors that it has met.

    The function runs as written at its first call with a shape, and under a `Watcher` at its second. It always runs
    as written if it calls an Op that does not say `replays`.
    """

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        super().forget()
        self.shapes: Counter[Hashable] = Counter()  # how many have been seen of each rank and width

    def run(self, tensors: tuple[Any, ...], function: Callable[..., R], *arguments: object) -> R:
        """`function(*arguments)`, which uses no tensors but these, and decides by nothing else that may change."""
        if local.watcher is not None:
            return function(*arguments)
        checkpoints.notice()
        skip = offered.skip
        if skip is not None and skip.x is tensors[0] and function is not _forking:
            result, skip.passed = self.run(tensors, _forking, skip, function, *arguments)
            offered.skip = skip if skip.passed is None else None
            return result
        try:
            key = (shape := tensors[0].shape), torch.is_grad_enabled(), function is _forking
            programs = self.recordings.get(key, ())
        except (AttributeError, TypeError, RuntimeError):  # no tensor, or one with symbolic sizes or none
            return function(*arguments)
        for program in programs:
            if program.matches(tensors):
                result = program.run(*tensors)
                return function(*arguments) if result is NotImplemented else result

        history = self.history_of(key)
        if history.calls == 0:
            group = len(shape), shape[-1:], *key[1:]
            self.shapes[group] += 1
            if self.shapes[group] > policy.FIXED_SHAPES_OF_A_TAPE:
                history.wait = policy.FREQUENT_CALLS
        if not (history.is_due and _can_watch(tensors)):
            history.calls += 1
            return function(*arguments)

        guard = Guard(tensors, tensors[0].device)
        if internals.any_autocast():
            guard.require(torch.get_autocast_dtype, tensors[0].device.type)
        watcher = Watcher(tensors, guard)
        with assigned(local, "watcher", watcher), watcher:
            result = function(*arguments)
        returned = watcher.as_code(result)
        run = _Writer(watcher, len(tensors), result).finish(returned) if watcher.repeatable else _as_written
        self.add(key, policy.Recording(guard.finish(), run), history)
        return result


def taped(rule: Callable[..., R]) -> Callable[..., R]:
    """Decorate an Op's `autocast`, so that its casts and its kernels are one node and one replay."""

    @wraps(rule)
    def autocast(op: Op, dtype: torch.dtype, *inputs: Tensor | None) -> R:
        if torch.compiler.is_dynamo_compiling():
            return rule(op, dtype, *inputs)
        rules = op.launchers.autocast_rules
        programs = rules.get(dtype) or rules.setdefault(dtype, Programs())
        return programs.run(inputs, rule, op, dtype, *inputs)

    return autocast


def _forking(skip: Skip, function: Callable[..., R], *arguments: object) -> tuple[R, Tensor | None]:
    """For a program that starts a branch. What it passes on to the skip connection is one more result."""
    return function(*arguments), skip.passed


def _as_written(*_: Tensor) -> object:
    """The program for a tape that cannot be repeated."""
    return NotImplemented


def _can_watch(inputs: Sequence[Any]) -> bool:
    tensors = [x for x in inputs if x is not None and type(x) is not int]
    if is_observed() or settings.on_call or settings.offline:
        return False
    is_plain = all(type(x) in (Tensor, torch.nn.Parameter) for x in tensors)
    return is_plain and uses_kernels(*tensors, dtypes={x.dtype for x in tensors})


class _Writer:
    """Groups a tape's Op calls into nodes, and writes the program. A turn is a call's position on the tape."""

    def __init__(self, tape: Watcher, arity: int, result: object) -> None:
        self.tape, self.arity, self.source = tape, arity, Source()
        self.checks: list[str] = []  # lines that come first, and may leave the call to the function as written
        self.lines: list[str] = []
        self.last_use = {slot: i for i, call in enumerate(tape.calls) for slot in call.inputs}
        self.last_use |= dict.fromkeys(tape.slots(tensors_in(result)), len(tape.calls))
        # For each call, the results that depend on it. A node's calls must agree in those, since each result may have
        # a backward pass of its own, which frees all that a node has saved.
        feeds = {slot: {slot} for slot in tape.slots([y for y in tensors_in(result) if y.requires_grad])}
        self.dependents: list[set[int | None]] = []
        for call in reversed(tape.calls):
            self.dependents.insert(0, set().union(*[feeds.get(slot, ()) for slot in call.outputs]))
            feeds |= {slot: feeds.get(slot, set()) | self.dependents[0] for slot in call.inputs if slot is not None}
        self.alive: set[int] = set()  # variables that the program has assigned

    def finish(self, returned: object) -> Callable[..., Any]:
        waiting: list[OpCall] = []  # the calls of the next node
        last = 0  # the turn of the last of those
        for i, call in enumerate(self.tape.calls):
            if isinstance(call, OpCall):
                if waiting and self.dependents[i] != self.dependents[last]:
                    self._write_node(waiting, i - 1)
                    waiting = []
                waiting, last = [*waiting, call], i
                if not self._is_complete(waiting, i):
                    continue
            elif call.gives_views and not self._needed_after(i, call.outputs):
                continue  # such as a transposed weight, of which only the shape was read
            elif _can_overtake(call, waiting, self.tape.values):
                self._write_call(call)
                continue
            self._write_node(waiting, i - isinstance(call, TorchCall))
            waiting = []
            if isinstance(call, TorchCall):
                self._write_call(call)
            self._free(i)
        self._write_node(waiting, len(self.tape.calls) - 1)
        parameters = ", ".join(map(variable, range(self.arity)))
        lines = [*self.checks, *self.lines, f"return {self.source.expression(returned)}"]
        return self.source.define("program", parameters, lines)

    def _is_complete(self, calls: list[OpCall], turn: int) -> bool:
        if len(self._needed_after(turn, [*self.alive, *[slot for call in calls for slot in call.outputs]])) > 1:
            return len(calls) >= _MOST_CALLS
        weights = {slot for call in calls for slot in call.inputs if slot is not None and 0 < slot < self.arity}
        size = sum(self.tape.values[slot].nbytes for slot in weights)
        return not _is_weight_cast(calls[-1], self.arity) and (len(calls) >= _ENOUGH_CALLS or size >= _ENOUGH_BYTES)

    def _needed_after(self, turn: int, slots: Sequence[int | None]) -> set[int]:
        made = {slot for slot in slots if slot is not None and slot >= self.arity}
        return {slot for slot in made if self.last_use.get(slot, -1) > turn}

    def _write_call(self, call: TorchCall) -> None:
        step = self.source.call(call.function, *call.args, **call.kwargs)
        targets = self._targets(call.outputs) if call.gives_tuple else self._target(*call.outputs)
        self.lines.append(f"{targets} = {step}")
        for slot in filter(None, call.allocates):
            x, name = self.tape.values[slot], variable(slot)
            self.lines.append(f"{name} = {self.source.call(as_recorded, name, x.shape, x.stride(), x.dtype)}")

    def _write_node(self, calls: list[OpCall], turn: int) -> None:
        if not calls:
            return
        needed = self._needed_after(turn, [slot for call in calls for slot in call.outputs])
        node = Node(calls, self.tape.values, needed)
        step = self.source.call(node.forward, None, *map(variable, node.inputs))
        self.lines.append(f"results, {self._targets(node.constants)}, kept = {step}")
        if node.results:
            step = self.source.call(attach, node, Code("results"), Code("kept"), *map(variable, node.uses))
            self.lines.append(f"{self._targets(node.results)} = {step}")
        for weight, copy in self.tape.cached_casts.items():
            if copy in node.results and weight < self.arity:  # the node's first such weight stands for all
                needs_cache = self.source.call(autocast.needs_cache, variable(weight))
                self.checks.append(f"if {needs_cache}: return NotImplemented")
                self.lines.append(self.source.call(autocast.note_copy, variable(weight), variable(copy)))
                break
        self.lines.append("del results, kept")

    def _free(self, turn: int) -> None:
        needed = self._needed_after(turn, list(self.alive))
        self.lines += [f"del {variable(slot)}" for slot in self.alive - needed]
        self.alive = needed

    def _target(self, slot: int | None) -> str:
        if slot is None or slot < self.arity:
            return "_"
        self.alive.add(slot)
        return variable(slot)

    def _targets(self, slots: Sequence[int | None]) -> str:
        return f"[{', '.join(map(self._target, slots))}]"


def _is_weight_cast(call: OpCall, arity: int) -> bool:
    return all(slot is not None and slot < arity for slot in call.inputs) and 0 not in call.inputs


def _can_overtake(call: TorchCall, waiting: Sequence[Call], values: Sequence[Tensor]) -> bool:
    """Whether a PyTorch call may run before the waiting Ops, as drawing a seed or transposing a weight may.

    One that saves tensors may not, since checkpointing tells saved tensors apart by their order.
    """
    touched = {slot for other in waiting for slot in (*other.inputs, *other.outputs)}
    may_save = not call.gives_views and any(slot is not None and values[slot].requires_grad for slot in call.outputs)
    return not may_save and touched.isdisjoint(call.inputs) and set(call.outputs).isdisjoint(call.inputs)
