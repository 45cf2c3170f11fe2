"""An Op's backward pass: what it remembers of the forward call, and how it launches the kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from tilewise.kernels.protocol import reference
from tilewise.kernels.protocol.declarations import Declarations
from tilewise.kernels.protocol.reference import Tensors
from tilewise.kernels.protocol.spec import Spec, Specs
from tilewise.kernels.runtime import Workspace
from tilewise.kernels.runtime.replay import entering


class Backward(NamedTuple):
    """The plan for a backward pass. It holds no tensor, so one plan serves all calls with the same layouts.

    Its methods' `arguments` are the results' gradients, the tensors that `Op.keep` chose, and the numbers.
    """

    op: Declarations
    result_count: int  # of the results that autograd sees, which leaves out running statistics and the `saves`
    results: tuple[tuple[int, Spec], ...]  # those that have a gradient, by position
    inputs: tuple[Spec | None, ...]  # the layout of each input's gradient, or without one its own shape
    wanted: tuple[bool, ...]  # for each input, whether it needs a gradient
    passed: tuple[bool, ...]  # for each input, whether its gradient is the result's own, as a residual's is
    sources: tuple[int | None, ...] | None  # each input's place among the kept tensors, if all were kept
    is_traced: bool = False  # the sizes may be symbolic
    skip_input: int | None = None  # a passed input that is the first one again, as in x + f(x)
    only_passes: bool = False  # every wanted gradient is a passed one, so no kernel runs
    has_one_new_result: bool = False  # the usual case, for which the Function has a short way
    snapshots: tuple[int, ...] = ()  # see `Op.snapshots`

    @staticmethod
    def plan(op: Declarations, inputs: Tensors, outputs: Tensors, wanted: Sequence[bool]) -> tuple[Backward, Tensors]:
        """The plan, and the tensors to keep for it."""
        if op.overwrites_first and not op.defines("keep"):
            raise TypeError(f"{type(op).__name__} overwrites an input, so it needs keep(), to say what backward gets")
        specs = tuple(op.gradients(*inputs))
        wanted = tuple(is_wanted and spec is not None for is_wanted, spec in zip(wanted, specs, strict=True))
        specs = tuple(
            spec or (None if x is None else Spec(x.shape, x.dtype)) for x, spec in zip(inputs, specs, strict=True)
        )
        kept = tuple(op.keep(wanted, *inputs, *outputs))
        if any(x is not None and not any(x is known for known in (*inputs, *outputs)) for x in kept):
            raise TypeError(
                f"{type(op).__name__}.keep must choose among the tensors that it gets. To save another, describe it "
                "in outputs(), count it in `saves`, and fill it in forward()"
            )
        count = len(outputs) - op.saves - len(op.updated)
        results = tuple(
            (i, Spec(x.shape, x.dtype))
            for i, x in enumerate(outputs[:count])
            if x is not None and (x.is_floating_point() or x.is_complex())
        )
        passed = tuple(
            is_wanted and name in op.passes and x.shape == results[0][1].shape
            for (name, x), is_wanted in zip(op.signature.named(inputs).items(), wanted, strict=True)
        )
        places = [next((i for i, y in enumerate(kept) if y is x), None) for x in inputs]
        has_all = all(x is None or place is not None for x, place in zip(inputs, places, strict=True))
        sources = tuple(places) if has_all else None
        repeats = [i for i, x in enumerate(inputs) if passed[i] and x is inputs[0]]
        plan = Backward(op, count, results, specs, wanted, passed, sources)
        plan = plan._replace(
            skip_input=repeats[0] if repeats and op.signature.takes_skip and not passed[0] else None,
            only_passes=not any(plan.specs),
            has_one_new_result=count == 1 and not op.overwrites_first and not op.differentiates_saved,
            snapshots=tuple(i for i in op.snapshots(*kept) if kept[i] is not None and i in places),
        )
        return plan, kept

    @property
    def specs(self) -> Specs:
        """The gradients that are to be computed."""
        rows = zip(self.inputs, self.wanted, self.passed, strict=True)
        return [spec if wanted and not passed else None for spec, wanted, passed in rows]

    def by_kernels(self, workspace: Workspace, arguments: Sequence[Any], skip: Tensor | None) -> Tensors:
        """`skip` is another gradient of the first input, to be added to it."""
        grads = [None if spec is None else spec.empty(arguments[0].device) for spec in self.specs]
        # In x + f(x), the kernel adds the sum's gradient to f's, and the second use of x then gets none.
        added = self.skip_input if skip is None else None
        self.fill(grads, arguments, workspace, accumulate=False, skip=skip if added is None else arguments[0])
        return tuple(None if i == added else x for i, x in enumerate(self.with_passed(grads, arguments[0])))

    def fill(
        self,
        grads: Tensors,
        arguments: Sequence[Any],
        workspace: Workspace,
        accumulate: bool,
        skip: Tensor | None = None,
    ) -> None:
        op, count = self.op, len(self.results)
        entering(type(op), type(op).__name__, op.replays)
        tensors, numbers = op.signature.split(arguments)
        groups = {"gradient of a result": count, "kept": len(tensors) - count, "gradients of the inputs": len(grads)}
        op.signature.check_count(op, "backward", groups)
        if not any(dout.numel() for dout in tensors[:count]):  # sums of nothing
            for grad in grads:
                if grad is not None and not accumulate:
                    grad.zero_()
            if skip is not None:
                reference.deliver([skip], grads[:1])
        elif any(grad is not None for grad in grads):
            adds_later = accumulate and "accumulate" not in op.signature.keywords["backward"]
            skip = skip if skip is None or op.strided else skip.contiguous()
            offered = {"skip": skip, **numbers, "workspace": workspace, "accumulate": accumulate}
            with reference.staged(grads, op.strided, accumulate, adds_later) as targets:
                call(op, "backward", [*(tensors if op.strided else reference.contiguous(tensors)), *targets], offered)

    def reached(self, grads: Tensors, douts: Tensors) -> Tensors:
        """Without the zeros of inputs that only feed results whose gradient is absent. Optimisers tell them apart."""
        absent = [i for (i, _), dout in zip(self.results, douts, strict=True) if dout is None]
        return [None if self.op.feeds(i) in absent else grad for i, grad in enumerate(grads)] if absent else grads

    def with_passed(self, grads: Tensors, dout: Tensor | None) -> Tensors:
        rows = zip(grads, self.wanted, self.passed, strict=True)
        return tuple(dout if passed else grad if wanted else None for grad, wanted, passed in rows)


def call(op: Declarations, method: str, tensors: Tensors, offered: dict[str, Any]) -> None:
    """`forward` or `backward`."""
    returned = op.signature.call(op, method, tensors, offered)
    if returned is not None and any(isinstance(x, Tensor) for x in reference.as_tuple(returned)):
        if not all(any(x is given for given in tensors) for x in reference.as_tuple(returned)):
            raise TypeError(
                f"{type(op).__name__}.{method} returned a new tensor, which nothing would use. Write into "
                "the tensors that it gets last, and return nothing"
            )
