"""Running an Op: check, allocate, launch. Each of these sequences is recorded once, and then replayed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from tilewise.kernels.protocol import attributes, checks, reference
from tilewise.kernels.protocol.backward import Backward, call
from tilewise.kernels.protocol.reference import as_tuple
from tilewise.kernels.protocol.spec import Spec
from tilewise.kernels.runtime import Replayed, Workspace, fallbacks, internals, uses_kernels
from tilewise.kernels.runtime.deferred import Deferred
from tilewise.kernels.runtime.guard import is_builtin
from tilewise.kernels.runtime.replay import entering, mark_written

if TYPE_CHECKING:
    from tilewise.kernels.protocol.op import Op, Specs, Tensors

_CAPACITY = 1024  # settings that never repeat must not leak memory
_launchers: dict[tuple[object, ...], Launchers] = {}


def launchers_of(op: Op) -> Launchers:
    """Ops with equal settings share their recordings."""
    settings = tuple(vars(op).values())
    key = (type(op), settings, tuple(map(type, settings)))
    try:
        found = _launchers.get(key)
    except TypeError:
        if any(isinstance(value, list | dict | set) for value in settings):
            raise TypeError(f"{op!r} has a setting that can change, such as a list: give a tuple") from None
        return Launchers(op)  # a tracer's symbolic size, with which nothing is launched
    if found is None:
        if any(isinstance(value, Tensor) for value in settings):
            raise TypeError(f"{type(op).__name__} got a tensor as a setting: make it an input of reference()")
        if len(_launchers) >= _CAPACITY:
            _launchers.clear()
        found = _launchers[key] = Launchers(op)
    return found


class Buffers(NamedTuple):
    """How many buffers a level 1 call has put before its arguments."""

    results: int
    saved: int
    douts: int = 0
    grads: int = 0
    accumulate: bool = False


class Launchers:
    """One Op's launch sequences. Their `arguments` are its inputs and then its numbers."""

    def __init__(self, op: Op) -> None:
        self.op = op
        self.is_deterministic = False  # its reference has been seen to draw no random numbers
        self.autocast_rules: dict[object, Any] = {}
        name, numbers = f"tilewise::{op.name}", len(op.signature.numbers)
        self.inputs = slice(-numbers or None)  # among the arguments
        self.in_place, self.updated = op.overwrites_first, [op.signature.inputs.index(name) for name in op.updated]
        # A replay asks neither `serves` nor `shortcut`, and a user's may decide by sizes.
        generalises = op.replays and is_builtin(op.serves) and is_builtin(getattr(op, "shortcut", op.serves))
        self.infer = Replayed(self._infer, name, numbers, generalises)
        self.train = Replayed(self._train, name, numbers, generalises)
        self.backward = Replayed(self._backward, f"{name}_backward", numbers, generalises)
        self.functional = Replayed(self._functional, name, numbers, generalises)
        self.into = Replayed(self._into, name, numbers)
        self.backward_into = Replayed(self._backward_into, f"{name}_backward", numbers)

    # For level 2, which has chosen the kernels.

    def _infer(self, workspace: Workspace, *arguments: Any) -> Tensor | Tensors:
        return _results(self.op, self.forward(arguments, workspace, save=False))

    def _train(self, workspace: Workspace, *arguments: Any) -> tuple[Tensors, Tensors, Backward]:
        """The outputs, the tensors to keep, and the plan for backward."""
        inputs, _ = self.op.signature.split(arguments)
        outputs = self.forward(arguments, workspace, save=True)
        plan, kept = Backward.plan(self.op, inputs, outputs, [x is not None and x.requires_grad for x in inputs])
        return outputs, kept, plan

    def _backward(self, workspace: Workspace, *arguments: Any) -> Tensors:
        """Given the results' gradients, the kept tensors, `skip`, the plan and the numbers."""
        count = len(arguments) - len(self.op.signature.numbers)
        *tensors, skip, plan = arguments[:count]
        return plan.by_kernels(workspace, (*tensors, *arguments[count:]), skip)

    def _functional(self, workspace: Workspace, first: Tensor | None, save: bool, *rest: Any) -> Tensors:
        """All outputs as new tensors, since a graph's operators change nothing."""
        inputs, numbers = self.op.signature.split((first, *rest))
        outputs = allocate(self.op, inputs, numbers, save)
        self._fill(inputs, outputs, numbers, workspace)
        return outputs

    def forward(self, arguments: Sequence[Any], workspace: Workspace, save: bool) -> Tensors:
        """All outputs, inside a launcher."""
        inputs, numbers = self.op.signature.split(arguments)
        outputs, written = self._destinations(inputs, numbers, (), (), save)
        self._fill(inputs, outputs, numbers, workspace)
        mark_written(written)
        return outputs

    def _fill(self, inputs: Tensors, outputs: Tensors, numbers: dict[str, Any], workspace: Workspace) -> None:
        op = self.op
        op.signature.check_count(op, "forward", {"inputs": len(inputs), "to fill": len(outputs)})
        if any(x is not None and x.numel() for x in outputs[: len(outputs) - op.saves]):
            with reference.staged(outputs, op.strided) as targets:
                tensors = [*(inputs if op.strided else reference.contiguous(inputs)), *targets]
                call(op, "forward", tensors, {**numbers, "workspace": workspace})
        else:  # what is saved may have elements all the same, such as the statistics of an empty batch
            for x in outputs:
                if x is not None and x.numel():
                    x.zero_()

    def _destinations(
        self, inputs: Tensors, numbers: dict[str, Any], out: Tensors, saved: Tensors, save: bool = False
    ) -> tuple[Tensors, Tensors]:
        """The outputs, and those among them that are the caller's: `out`, `saved` and the overwritten inputs."""
        op, named = self.op, self.op.signature.named(inputs)
        specs = specs_of(op, inputs, numbers)
        count = len(specs) - op.saves
        if len(out) > count or len(saved) > op.saves:
            raise TypeError(f"{op.label}() has {count} results and saves {op.saves}, but out= or saved= holds more")
        names = [*_names("out", count), *_names("saved", op.saves)]
        given = dict(zip(names, out, strict=False)) | dict(zip(names[count:], saved, strict=False))
        for i, name in enumerate(op.overwrites):
            if name is not None:
                names[i], given[name] = name, named.pop(name)
        checks.check_writable(op.label, given, named, op.may_overwrite + op.overwrites[:1])
        device = _device_of(inputs)
        outputs = [
            checks.buffer(op.label, name, given.get(name), spec, device, allocate=save or i < count)
            for i, (name, spec) in enumerate(zip(names, specs, strict=True))
        ]
        return outputs, list(given.values())

    # Level 1.

    def run(self, arguments: tuple[Any, ...], out: Any, saved: Any, workspace: Workspace | None) -> Tensor | Tensors:
        op = self.op
        out, saved = as_tuple(out), as_tuple(saved)
        flat = (arguments[0], Buffers(len(out), len(saved)), *out, *saved, *arguments[1:])
        if recording := self.into.find(flat):
            return recording.run(workspace, flat)

        inputs, numbers = op.signature.split(arguments)
        op.signature.check(op.label, inputs)
        op.signature.check_numbers(op.label, numbers)
        checks.check_buffers(op.label, out=out, saved=saved)
        if _can_launch(op, inputs, [*out, *saved]):
            first, *rest = readable(op, inputs)
            results = self.into(workspace, first, flat[1], *writable([*out, *saved]), *rest, *numbers.values())
            return out[0] if len(out) == 1 and isinstance(results, Tensor) else results  # a lazy `out` itself
        with reference.as_launcher():
            values = as_tuple(fallbacks.reference(op, *inputs, **numbers))
            if not (out or saved or op.overwrites) and not any(reference.aliases(y, inputs) for y in values):
                return values[0] if len(values) == 1 else values
            outputs, _ = self._destinations(inputs, numbers, out, saved)
            values += tuple(op.reference_saved(*inputs)) if saved else (None,) * op.saves
            reference.deliver(values, outputs)
        return _results(op, outputs)

    def _into(self, workspace: Workspace, first: Tensor | None, counts: Buffers, *rest: Any) -> Tensor | Tensors:
        out, saved, rest = _cut(rest, counts.results, counts.saved)
        inputs, numbers = self.op.signature.split((first, *rest))
        outputs, written = self._destinations(inputs, numbers, out, saved)
        self._fill(inputs, outputs, numbers, workspace)
        mark_written(written)
        return _results(self.op, outputs)

    def run_backward(
        self,
        douts: Any,
        arguments: tuple[Any, ...],
        results: Any,
        saved: Any,
        out: Any,
        accumulate: bool,
        workspace: Workspace | None,
    ) -> Any:
        op, label, fields = self.op, f"{self.op.label}_backward", self.op.signature.Gradients._fields
        checks.check_accumulate(label, accumulate, out)
        if out is not None and len(as_tuple(out)) != len(fields):
            raise TypeError(
                f"{label}(): out must be a tuple ({', '.join(fields)}), but has {len(as_tuple(out))} entries"
            )
        douts, results, saved, out = as_tuple(douts), as_tuple(results), as_tuple(saved), as_tuple(out)
        counts = Buffers(len(results), len(saved), len(douts), len(out), bool(accumulate))
        flat: tuple[Any, ...] = (*douts[:1], counts, *douts[1:], *results, *saved, *out, *arguments)
        if recording := self.backward_into.find(flat):
            grads = recording.run(workspace, flat)
        else:
            inputs, numbers = op.signature.split(arguments)
            op.signature.check(label, inputs)
            checks.check_tensors(label, grad_output=douts[0] if douts else None)
            checks.check_buffers(label, grad_output=douts, result=results, saved=saved, out=out)
            if op.defines("backward") and _can_launch(op, inputs, [*douts, *results, *saved, *out]):
                read = [for_reading(x) for x in (*douts, *results, *saved)]
                flat = (read[0], counts, *read[1:], *writable(out), *readable(op, inputs), *numbers.values())
                grads = self.backward_into(workspace, *flat)
            else:
                fallbacks.note(op)
                with reference.as_launcher():
                    grads = self._backward_into(None, *flat)
        return grads[0] if len(fields) == 1 else op.signature.Gradients._make(grads[: len(fields)])

    def _backward_into(self, workspace: Workspace | None, first: Tensor, counts: Buffers, *rest: Any) -> Tensors:
        """Without a workspace, by the reference."""
        op, label, fields = self.op, f"{self.op.label}_backward", self.op.signature.Gradients._fields
        douts, results, saved, out, rest = _cut(
            (first, *rest), counts.douts, counts.results, counts.saved, counts.grads
        )
        inputs, numbers = op.signature.split(rest)
        device, specs = _device_of(inputs), specs_of(op, inputs, numbers)
        count = len(specs) - op.saves
        # A result that is not given has a stand-in, so that it is known if backward would have read it.
        results += (None,) * (count - len(results))
        absent = [spec.empty("meta") if x is None and spec else None for x, spec in zip(results, specs, strict=False)]
        results = tuple(stand_in if x is None else x for x, stand_in in zip(results, absent, strict=True))
        outputs = [*results, *saved, *[None] * (op.saves - len(saved))]
        for name, x, spec in zip(_names("result", count) + _names("saved", op.saves), outputs, specs, strict=True):
            if not any(x is stand_in for stand_in in absent):
                checks.buffer(label, name, x, spec, device, allocate=False)

        wanted = [i < len(fields) and (not out or out[i] is not None) for i in range(len(inputs))]
        plan, kept = Backward.plan(op, inputs, outputs, wanted)
        plan = plan._replace(passed=(False,) * len(inputs), skipping=None)
        if any(x is not None and x is stand_in for x in kept for stand_in in absent):
            raise ValueError(f"{label}() needs result=, the forward call's")
        if len(douts) != len(plan.results):
            raise TypeError(f"{label}() needs a gradient for each of {len(plan.results)} results, but got {len(douts)}")
        for dout, (_, spec) in zip(douts, plan.results, strict=True):
            checks.buffer(label, "grad_output", dout, spec, device)

        names = ["out"] if len(fields) == 1 else [f"out.{field}" for field in fields]
        given = dict(zip(names, out, strict=False))
        named = op.signature.named(inputs) | dict(zip(_names("saved", len(outputs)), outputs, strict=True))
        read = {name: x for name, x in named.items() if any(x is y for y in kept)}
        read |= dict(zip(_names("grad_output", len(douts)), douts, strict=True))
        checks.check_writable(label, given, read, tuple(read) if "grad_output" in op.may_overwrite else ())
        grads = [
            checks.buffer(label, name, given.get(name), spec, device)
            for name, spec in zip(names, plan.specs, strict=False)
        ]
        grads += [None] * (len(inputs) - len(grads))

        if workspace is not None:
            plan.fill(grads, (*douts, *kept, *numbers.values()), workspace, counts.accumulate)
            mark_written(out)
        elif op.defines("reference_backward"):
            reference.deliver(plan.by_reference(douts, kept, numbers), grads, counts.accumulate)
        else:
            reference.deliver(plan.from_inputs(douts, inputs, numbers), grads, counts.accumulate)
        return tuple(grads)


def specs_of(op: Op, inputs: Tensors, numbers: dict[str, Any]) -> Specs:
    entering(type(op), type(op).__name__, op.replays)
    specs = op.signature.call(op, "outputs", inputs, numbers)
    specs = [specs] if isinstance(specs, Spec) else specs
    if not isinstance(specs, list | tuple) or not all(spec is None or isinstance(spec, Spec) for spec in specs):
        raise TypeError(f"{type(op).__name__}.outputs must return a tilewise.Spec, or a list of them and Nones")
    if len(specs) <= op.saves:
        raise TypeError(f"{type(op).__name__}.outputs must describe the results, and then the {op.saves} that it saves")
    return specs


def allocate(op: Op, inputs: Tensors, numbers: dict[str, Any], save: bool) -> Tensors:
    if not op.replays and any(map(internals.is_fake, inputs)):
        _refuse_attributes(op, inputs, numbers)
    specs, device = specs_of(op, inputs, numbers), _device_of(inputs)
    count = len(specs) if save else len(specs) - op.saves
    return [None if spec is None or i >= count else spec.empty(device) for i, spec in enumerate(specs)]


def _refuse_attributes(op: Op, inputs: Tensors, numbers: dict[str, Any]) -> None:
    """Whether a compiled graph hands an operator the caller's own tensor is the compiler's choice."""
    hints = {name: internals.hint_of(number) for name, number in numbers.items()}
    if name := attributes.first_read(lambda *tensors: op.reference(*tensors, **hints), inputs):
        raise TypeError(
            f"{type(op).__name__}.reference reads a tensor's Python attribute .{name}, which a compiled graph would "
            "lose. Make it an input, a setting or a keyword-only number, or call the Op under torch.compiler.disable"
        )


def readable(op: Op, inputs: Tensors) -> Tensors:
    """With ordinary tensors for lazy ones. The first input sets the result's format, so it keeps its strides."""
    if not any(isinstance(x, Deferred) for x in inputs):
        return inputs
    return [
        writable([x])[0] if name in op.overwrites else for_reading(x, any_strides=i > 0)
        for i, (name, x) in enumerate(op.signature.named(inputs).items())
    ]


def writable(tensors: Tensors) -> Tensors:
    return [x.for_writing() if isinstance(x, Deferred) else x for x in tensors]


def for_reading(x: Tensor | None, any_strides: bool = True) -> Tensor | None:
    return x.for_reading(any_strides=any_strides) if isinstance(x, Deferred) else x


def _can_launch(op: Op, inputs: Tensors, buffers: Tensors) -> bool:
    dtypes = {x.dtype for x in buffers if x is not None and not x.is_complex()}
    return op.serves(*inputs) and uses_kernels(*buffers, dtypes=dtypes) and not any(map(internals.is_fake, inputs))


def _results(op: Op, outputs: Tensors) -> Tensor | Tensors:
    first, *others = outputs[: len(outputs) - op.saves]
    return (first, *others) if others or first is None else first


def _device_of(inputs: Tensors) -> Any:
    return next(x.device for x in inputs if x is not None)


def _names(name: str, count: int) -> list[str]:
    return [name if i == 0 else f"{name}[{i}]" for i in range(count)]


def _cut(items: Sequence[Any], *lengths: int) -> list[tuple[Any, ...]]:
    """Consecutive parts of these lengths, and the rest."""
    parts = []
    for length in lengths:
        parts.append(tuple(items[:length]))
        items = items[length:]
    return [*parts, tuple(items)]
