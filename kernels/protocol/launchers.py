"""Running an Op: check, allocate, launch. Each of these sequences is recorded once, and then replayed."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from tilewise.kernels.protocol import attributes, checks, reference
from tilewise.kernels.protocol.backward import Backward, call
from tilewise.kernels.protocol.declarations import Declarations
from tilewise.kernels.protocol.reference import Tensors
from tilewise.kernels.protocol.spec import Spec, Specs
from tilewise.kernels.runtime import Replayed, Workspace, internals
from tilewise.kernels.runtime.deferred import Deferred
from tilewise.kernels.runtime.guard import is_builtin
from tilewise.kernels.runtime.replay import entering, mark_written


class Launchers:
    """One Op's launch sequences, for a caller that has chosen the kernels.

    Their `arguments` are the Op's inputs and then its numbers. Its `outputs` are its results and then its `saves`.
    """

    def __init__(self, op: Declarations) -> None:
        self.op = op
        self.is_deterministic = False  # its reference has been seen to draw no random numbers
        self.autocast_rules: dict[object, Any] = {}
        name, numbers = f"tilewise::{op.name}", len(op.signature.numbers)
        self.input_slice = slice(-numbers or None)  # of the arguments, without the numbers
        self.in_place, self.updated = op.overwrites_first, [op.signature.inputs.index(name) for name in op.updated]
        # A replay asks neither `serves` nor `shortcut`, and a user's may decide by sizes.
        generalises = op.replays and is_builtin(op.serves) and is_builtin(getattr(op, "shortcut", op.serves))
        self.infer = Replayed(self._infer, name, numbers, generalises)
        self.train = Replayed(self._train, name, numbers, generalises)
        self.backward = Replayed(self._backward, f"{name}_backward", numbers, generalises)
        self.functional = Replayed(self._functional, name, numbers, generalises)

    def _infer(self, workspace: Workspace, *arguments: Any) -> Tensor | Tensors:
        return results_of(self.op, self.forward(arguments, workspace, save=False))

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
        names = [*names_of("out", count), *names_of("saved", op.saves)]
        given = dict(zip(names, out, strict=False)) | dict(zip(names[count:], saved, strict=False))
        for i, name in enumerate(op.overwrites):
            if name is not None:
                names[i], given[name] = name, named.pop(name)
        checks.check_writable(op.label, given, named, op.may_overwrite + op.overwrites[:1])
        device = device_of(inputs)
        outputs = [
            checks.buffer(op.label, name, given.get(name), spec, device, allocate=save or i < count)
            for i, (name, spec) in enumerate(zip(names, specs, strict=True))
        ]
        return outputs, list(given.values())

    def gradients_by_reference(self, plan: Backward, douts: Tensors, kept: Tensors, numbers: dict[str, Any]) -> Tensors:
        """With gradients enabled, these can be differentiated in turn."""
        op = self.op
        if op.defines("reference_backward"):
            grads = op.signature.call(op, "reference_backward", (douts, kept, plan.specs), numbers)
        elif plan.sources is not None:
            inputs = [None if i is None else kept[i] for i in plan.sources]
            grads = self.differentiate_reference(plan, douts, inputs, numbers)
        else:
            raise RuntimeError(
                f"{type(op).__name__}.keep drops an input, so this gradient (create_graph=True, or tensors that the "
                f"kernels do not serve) needs {type(op).__name__}.reference_backward(douts, kept, specs), in PyTorch"
            )
        return plan.with_passed(grads, douts[0])

    def differentiate_reference(
        self, plan: Backward, douts: Tensors, inputs: Tensors, numbers: dict[str, Any]
    ) -> Tensors:
        """Autograd's gradients of the reference, which runs again on the inputs."""

        def function(*tensors: Tensor | None) -> list[Tensor]:
            with nullcontext() if self.is_deterministic else _Deterministic(self.op):
                results = self.op.reference(*tensors, **numbers)
            self.is_deterministic = True
            return [results[i] for i, _ in plan.results] if isinstance(results, tuple) else [results]

        return reference.vjp(function, inputs, douts, [spec is not None for spec in plan.specs])


class _Deterministic(internals.Observer):
    """Refuses a reference that would draw other random numbers for the gradients than the kernels drew."""

    def __init__(self, op: Declarations) -> None:
        super().__init__()
        self.name = type(op).__name__

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        if torch.Tag.nondeterministic_seeded in func.tags and "attention" not in func.__name__:
            raise RuntimeError(
                f"{self.name}.reference draws random numbers, so it cannot give the gradients of forward's result. "
                f"Make the noise or its seed an input, or define {self.name}.backward and reference_backward"
            )
        return func(*args, **(kwargs or {}))


def specs_of(op: Declarations, inputs: Tensors, numbers: dict[str, Any]) -> Specs:
    entering(type(op), type(op).__name__, op.replays)
    specs = op.signature.call(op, "outputs", inputs, numbers)
    specs = [specs] if isinstance(specs, Spec) else specs
    if not isinstance(specs, list | tuple) or not all(spec is None or isinstance(spec, Spec) for spec in specs):
        raise TypeError(f"{type(op).__name__}.outputs must return a tilewise.Spec, or a list of them and Nones")
    if len(specs) <= op.saves:
        raise TypeError(f"{type(op).__name__}.outputs must describe the results, and then the {op.saves} that it saves")
    return specs


def allocate(op: Declarations, inputs: Tensors, numbers: dict[str, Any], save: bool) -> Tensors:
    if not op.replays and any(map(internals.is_fake, inputs)):
        _refuse_attributes(op, inputs, numbers)
    specs, device = specs_of(op, inputs, numbers), device_of(inputs)
    count = len(specs) if save else len(specs) - op.saves
    return [None if spec is None or i >= count else spec.empty(device) for i, spec in enumerate(specs)]


def _refuse_attributes(op: Declarations, inputs: Tensors, numbers: dict[str, Any]) -> None:
    """Whether a compiled graph hands an operator the caller's own tensor is the compiler's choice."""
    hints = {name: internals.hint_of(number) for name, number in numbers.items()}
    if name := attributes.first_read(lambda *tensors: op.reference(*tensors, **hints), inputs):
        raise TypeError(
            f"{type(op).__name__}.reference reads a tensor's Python attribute .{name}, which a compiled graph would "
            "lose. Make it an input, a setting or a keyword-only number, or call the Op under torch.compiler.disable"
        )


def readable(op: Declarations, inputs: Tensors) -> Tensors:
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


def results_of(op: Declarations, outputs: Tensors) -> Tensor | Tensors:
    first, *others = outputs[: len(outputs) - op.saves]
    return (first, *others) if others or first is None else first


def device_of(inputs: Tensors) -> Any:
    return next(x.device for x in inputs if x is not None)


def names_of(name: str, count: int) -> list[str]:
    return [name if i == 0 else f"{name}[{i}]" for i in range(count)]
