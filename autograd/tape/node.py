"""Some consecutive Ops of a tape as one autograd node, with one replay in each direction."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewise.autograd.function import dense, gradients_of, kept_by, plus_skip, save
from tilewise.autograd.lazy.gradients import zero_gradients
from tilewise.autograd.tape.calls import Numbers, OpCall
from tilewise.kernels.cast.op import Cast
from tilewise.kernels.protocol.backward import Backward
from tilewise.kernels.protocol.launchers import for_reading
from tilewise.kernels.protocol.op import Tensors
from tilewise.kernels.runtime import Replayed, Variable, Workspace, internals, uses_kernels

# Given a call's plan, its results' gradients, what it kept, its numbers and `skip`: its inputs' gradients.
Differentiate = Callable[[Backward, Tensors, Tensors, Numbers, Tensor | None], Tensors]


class Step(NamedTuple):
    """A call, as backward sees it."""

    call: OpCall
    plan: Backward
    kept: slice  # its part of the node's saved tensors


class Node:
    """Its saved tensors are those of the separate calls, in order, and its gradients have the same bits as theirs.

    So checkpointing may take one way in forward and the other when it recomputes.
    """

    def __init__(self, calls: Sequence[OpCall], values: Sequence[Tensor], needed: Collection[int | None]) -> None:
        """`values` has a meta tensor for each slot, and `needed` the slots that are used after the node."""
        self.calls, self.values = calls, values
        read = [slot for call in calls for slot in call.inputs if slot is not None]
        made = [slot for call in calls for slot in call.outputs if slot is not None and slot not in call.inputs]
        self.inputs = [slot for slot in dict.fromkeys(read) if slot not in made]
        self.kept: list[int | None] = []  # the slots that it saves for backward
        self.snapshots: list[int] = []  # positions among those, as in `Backward.snapshots`
        self.steps: list[Step] = []  # in backward's order
        for call in calls:
            if call.plan is not None:
                self.steps.insert(0, Step(call, call.plan, slice(len(self.kept), len(self.kept) + len(call.kept))))
                self.snapshots += [len(self.kept) + i for i in call.plan.snapshots if call.kept[i] in self.inputs]
                self.kept += call.kept

        # Autograd adds up the gradients of an input's uses, in the order in which it would for separate nodes.
        rows = [row for step in self.steps for row in zip(step.call.inputs, step.plan.wanted, strict=True)]
        self.uses = [slot for slot, wanted in rows if wanted and slot not in made]
        # What is kept is a result too, so that second derivatives can flow through it.
        differentiable = [slot for slot in made if values[slot].requires_grad]
        self.results = [slot for slot in differentiable if slot in needed]
        self.visible = len(self.results)  # so many results are used outside the node
        self.results += [slot for slot in differentiable if slot in self.kept and slot not in needed]
        self.constants = [slot for slot in made if slot in needed and slot not in differentiable]
        forked = {call.outputs[-1]: call.inputs[0] for call in calls if call.forks}
        self.aliases = [i for i, slot in enumerate(self.results) if slot in forked]
        # A gradient of these reaches an input without any kernel.
        self.skips = [i for i in self.aliases if forked[self.results[i]] in self.inputs]

        name = "tilewise::" + "+".join(call.op.name for call in calls)
        self.forward = Replayed(self._forward, name)
        self.backward = Replayed(self._backward, f"{name}_backward")

    def _forward(self, workspace: Workspace, *inputs: Tensor) -> tuple[Tensors, Tensors, Tensors]:
        """The `results`, the `constants`, and what is `kept`."""
        tensors: dict[int | None, Tensor | None] = {None: None} | dict(zip(self.inputs, inputs, strict=True))
        groups = self.results, self.constants, self.kept
        for i, call in enumerate(self.calls):
            arguments = *[tensors[slot] for slot in call.inputs], *_variables(call.numbers)
            with workspace.frame():
                outputs = call.op.launchers.forward(arguments, workspace, save=call.plan is not None)
            tensors.update(zip(call.outputs, outputs, strict=False))
            if call.forks:
                tensors[call.outputs[-1]] = tensors[call.inputs[0]]
            alive = set().union(*groups, *[later.inputs for later in self.calls[i + 1 :]])
            tensors = {slot: x for slot, x in tensors.items() if slot in alive} | {None: None}
        results, constants, kept = (tuple([tensors[slot] for slot in group]) for group in groups)
        return results, constants, kept

    def _backward(self, workspace: Workspace, *arguments: Tensor) -> Tensors:
        """The arguments are the gradients of the visible results, and then the saved tensors."""
        return self.gradients(
            arguments[: self.visible],
            arguments[self.visible :],
            partial(_by_kernels, workspace),
            partial(_cast, workspace),
        )

    def gradients(
        self,
        douts: Tensors,
        kept: Tensors,
        differentiate: Differentiate = gradients_of,
        cast: Callable[[Tensor, torch.dtype], Tensor] = Tensor.to,
    ) -> Tensors:
        """One for each of the `uses`."""
        sums: dict[int | None, Tensor | None] = dict(zip(self.results, douts, strict=False))
        found = []
        for call, plan, place in self.steps:
            douts = [sums.pop(call.outputs[i], None) for i, _ in plan.results]
            saved = call.outputs[plan.result_count : plan.result_count + call.op.differentiates_saved]
            through_saved = [grad for slot in saved if (grad := sums.pop(slot, None)) is not None]
            skip = sums.pop(call.outputs[-1], None) if call.forks else None
            if plan.only_passes or all(dout is None for dout in (*douts, *through_saved)):
                grads = plus_skip(plan.with_passed([None] * len(call.inputs), douts[0]), skip)
            else:
                present = [*dense(plan, douts, through_saved), *through_saved]
                grads = plan.reached(differentiate(plan, present, kept[place], call.numbers, skip), douts)
            for slot, grad, wanted in zip(call.inputs, grads, plan.wanted, strict=True):
                if grad is not None and slot is not None and grad.dtype != self.values[slot].dtype:
                    grad = cast(grad, self.values[slot].dtype)
                if wanted and slot in self.inputs:
                    found.append(grad)
                elif grad is not None:
                    sums[slot] = grad if (earlier := sums.get(slot)) is None else earlier + grad
        return tuple(found)


class Block(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, node: Node, results: Tensors, kept: Tensors, *uses: Tensor) -> Tensors:
        ctx.node = node
        ctx.set_materialize_grads(False)
        save(ctx, kept, node.snapshots)
        if node.aliases:
            return tuple([y.detach() if y is not None and i in node.aliases else y for i, y in enumerate(results)])
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Tensors:
        node = ctx.node
        if node.skips and all(grad is None for i, grad in enumerate(grads) if i not in node.skips):
            return None, None, None, *node.gradients(grads, ())  # what it saved may be gone
        douts, kept = grads[: node.visible], kept_by(ctx, node.snapshots)
        is_plain = not (torch.is_grad_enabled() or torch.compiler.is_compiling())
        is_plain = is_plain and all(grad is None for grad in grads[node.visible :])
        if is_plain and (recording := node.backward.find(arguments := douts + kept)):
            return (None, None, None) + recording.run(None, arguments)
        if zeros := zero_gradients(ctx, grads):
            return zeros
        if is_plain and all(dout is not None for dout in douts) and uses_kernels(*douts) and not internals.is_watched():
            return None, None, None, *node.backward(None, *map(for_reading, douts), *kept)
        return None, None, None, *node.gradients(grads, kept)


attach = internals.direct_apply(Block)


def _by_kernels(
    workspace: Workspace, plan: Backward, douts: Tensors, kept: Tensors, numbers: Numbers, skip: Tensor | None
) -> Tensors:
    with workspace.frame():
        return plan.by_kernels(workspace, (*douts, *kept, *_variables(numbers)), skip)


def _cast(workspace: Workspace, x: Tensor, dtype: torch.dtype) -> Any:
    return Cast.of(dtype).launchers.forward([x], workspace, save=False)[0]


def _variables(numbers: Numbers) -> list[Variable]:
    return [Variable(None, number) for number in numbers]
