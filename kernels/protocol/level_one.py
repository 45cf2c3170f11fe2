"""Level 1's calls of an Op, in which the caller may give the buffers: `out=`, `saved=` and `result=`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from tilewise.kernels.protocol import checks, reference
from tilewise.kernels.protocol.backward import Backward
from tilewise.kernels.protocol.declarations import Declarations
from tilewise.kernels.protocol.launchers import (
    Launchers,
    device_of,
    for_reading,
    names_of,
    readable,
    results_of,
    specs_of,
    writable,
)
from tilewise.kernels.protocol.reference import Tensors, as_tuple
from tilewise.kernels.runtime import Replayed, Workspace, fallbacks, internals, uses_kernels
from tilewise.kernels.runtime.replay import mark_written


class Buffers(NamedTuple):
    """A recording takes one flat list of arguments. This says how many of each kind of buffer that starts with."""

    results: int
    saved: int
    douts: int = 0
    grads: int = 0
    accumulate: bool = False


class LevelOne(Launchers):
    def __init__(self, op: Declarations) -> None:
        super().__init__(op)
        name, numbers = f"tilewise::{op.name}", len(op.signature.numbers)
        self.into = Replayed(self._into, name, numbers)
        self.backward_into = Replayed(self._backward_into, f"{name}_backward", numbers)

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
        return results_of(op, outputs)

    def _into(self, workspace: Workspace, first: Tensor | None, counts: Buffers, *rest: Any) -> Tensor | Tensors:
        out, saved, rest = _cut(rest, counts.results, counts.saved)
        inputs, numbers = self.op.signature.split((first, *rest))
        outputs, written = self._destinations(inputs, numbers, out, saved)
        self._fill(inputs, outputs, numbers, workspace)
        mark_written(written)
        return results_of(self.op, outputs)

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
        device, specs = device_of(inputs), specs_of(op, inputs, numbers)
        count = len(specs) - op.saves
        # A result that is not given has a stand-in, so that it is known if backward would have read it.
        results += (None,) * (count - len(results))
        absent = [spec.empty("meta") if x is None and spec else None for x, spec in zip(results, specs, strict=False)]
        results = tuple(stand_in if x is None else x for x, stand_in in zip(results, absent, strict=True))
        outputs = [*results, *saved, *[None] * (op.saves - len(saved))]
        for name, x, spec in zip(names_of("result", count) + names_of("saved", op.saves), outputs, specs, strict=True):
            if not any(x is stand_in for stand_in in absent):
                checks.buffer(label, name, x, spec, device, allocate=False)

        wanted = [i < len(fields) and (not out or out[i] is not None) for i in range(len(inputs))]
        plan, kept = Backward.plan(op, inputs, outputs, wanted)
        plan = plan._replace(passed=(False,) * len(inputs), skip_input=None)
        if any(x is not None and x is stand_in for x in kept for stand_in in absent):
            raise ValueError(f"{label}() needs result=, the forward call's")
        if len(douts) != len(plan.results):
            raise TypeError(f"{label}() needs a gradient for each of {len(plan.results)} results, but got {len(douts)}")
        for dout, (_, spec) in zip(douts, plan.results, strict=True):
            checks.buffer(label, "grad_output", dout, spec, device)

        names = ["out"] if len(fields) == 1 else [f"out.{field}" for field in fields]
        given = dict(zip(names, out, strict=False))
        named = op.signature.named(inputs) | dict(zip(names_of("saved", len(outputs)), outputs, strict=True))
        read = {name: x for name, x in named.items() if any(x is y for y in kept)}
        read |= dict(zip(names_of("grad_output", len(douts)), douts, strict=True))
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
            reference.deliver(self.gradients_by_reference(plan, douts, kept, numbers), grads, counts.accumulate)
        else:
            reference.deliver(self.differentiate_reference(plan, douts, inputs, numbers), grads, counts.accumulate)
        return tuple(grads)


def _can_launch(op: Declarations, inputs: Tensors, buffers: Tensors) -> bool:
    dtypes = {x.dtype for x in buffers if x is not None and not x.is_complex()}
    return op.serves(*inputs) and uses_kernels(*buffers, dtypes=dtypes) and not any(map(internals.is_fake, inputs))


def _cut(items: Sequence[Any], *lengths: int) -> list[tuple[Any, ...]]:
    """Consecutive parts of these lengths, and the rest."""
    parts = []
    for length in lengths:
        parts.append(tuple(items[:length]))
        items = items[length:]
    return [*parts, tuple(items)]
