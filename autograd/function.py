"""The one `torch.autograd.Function`. Each Op has a subclass of it, only so that graphs and profiles show its name."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewise.autograd.lazy.gradients import zero_gradients
from tilewise.kernels.protocol.attributes import attributes_of, with_attributes
from tilewise.kernels.protocol.backward import Backward
from tilewise.kernels.protocol.launchers import for_reading
from tilewise.kernels.protocol.op import Tensors
from tilewise.kernels.runtime import internals, uses_kernels

# Given no workspace and the arguments, it returns the outputs, the tensors to keep, and the plan for backward.
Run = Callable[[None, tuple[Any, ...]], tuple[Tensors, Tensors, Backward]]


class OpFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Run, arguments: tuple[Any, ...], *inputs: Tensor | None) -> Tensor | Tensors | None:
        """`arguments` are the inputs again, and then the numbers."""
        outputs, kept, plan = run(None, arguments)
        ctx.call = plan, arguments[len(inputs) :]
        ctx.set_materialize_grads(False)
        save(ctx, kept, plan.snapshots)
        if not plan.op.replays:
            ctx.attributes = [attributes_of(x) for x in kept]
        if plan.has_one_new_result:
            return outputs[0]
        if plan.op.overwrites_first and any(outputs[0] is x for x in inputs):
            ctx.mark_dirty(outputs[0])
        # A saved tensor that is also a result stays in the graph, so that second derivatives can flow through it.
        results = tuple(outputs[: plan.result_count + plan.op.differentiates_saved])
        return results if len(results) > 1 else results[0]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Tensors:
        return backward(ctx, grads, None)


def save(ctx: Any, kept: Sequence[Any], snapshots: Sequence[int]) -> None:
    """A leaf among the `snapshots` is saved as an alias, which an assignment to its `.data` leaves alone.

    PyTorch's linear saves a view of its weight, to the same effect. A view would cost an autograd node.
    """
    if snapshots:
        kept, ctx.leaves = list(kept), []
        for i in snapshots:
            if (x := kept[i]).is_leaf:
                kept[i] = x.detach()
                if x.requires_grad:
                    ctx.leaves.append((i, x))
    ctx.save_for_backward(*kept)


def kept_by(ctx: Any, snapshots: Sequence[int]) -> tuple[Any, ...]:
    """Under `create_graph`, each alias leads back to its leaf."""
    if not (snapshots and torch.is_grad_enabled()):
        return ctx.saved_tensors
    kept = list(ctx.saved_tensors)
    for i, leaf in ctx.leaves:
        alias, kept[i] = kept[i], leaf.view_as(leaf)
        kept[i].data = alias
    return tuple(kept)


def backward(ctx: Any, grads: Tensors, skip: Tensor | None) -> Tensors:
    """`skip` is another gradient of the first input, which the result includes."""
    plan, numbers = ctx.call
    kept = kept_by(ctx, plan.snapshots)
    if not plan.op.replays:  # a checkpoint gives back other tensors, and an attribute may have changed since forward
        kept = tuple(map(with_attributes, kept, ctx.attributes))
    if plan.only_passes:
        return None, None, *plus_skip([grads[0] if passed else None for passed in plan.passed], skip)
    douts, through_saved = grads, []
    if len(grads) > 1:
        douts = [grads[i] for i, _ in plan.results]
        through_saved = [grad for grad in grads[plan.result_count :] if grad is not None]
    if not (through_saved or torch.is_grad_enabled() or torch.compiler.is_dynamo_compiling() or plan.is_traced):
        arguments = (*douts, *kept, skip, plan, *numbers)
        if recording := plan.op.launchers.backward.find(arguments):
            return (None, None) + recording.run(None, arguments)
    if zeros := zero_gradients(ctx, grads):
        return None, None, *plus_skip(zeros[2:], skip)
    found = gradients_of(plan, [*dense(plan, douts, grads), *through_saved], kept, numbers, skip)
    return None, None, *plan.reached(found, douts)


def dense(plan: Backward, douts: Tensors, others: Tensors = ()) -> Tensors:
    """The results' gradients as ordinary tensors. One of them, or of the `others`, is present."""
    device = next(grad.device for grad in (*douts, *others) if grad is not None)
    return [
        torch.zeros(spec.shape, dtype=spec.dtype, device=device) if dout is None else for_reading(dout)
        for dout, (_, spec) in zip(douts, plan.results, strict=True)
    ]


def gradients_of(
    plan: Backward, douts: Tensors, kept: Tensors, numbers: tuple[Any, ...], skip: Tensor | None = None
) -> Tensors:
    """Under `create_graph`, or for gradients that the kernels do not serve, they come from differentiable calls."""
    op: Any = plan.op
    is_first_order = not torch.is_grad_enabled() and len(douts) == len(plan.results)
    if not (is_first_order and op.defines("backward") and uses_kernels(*douts)):
        return plus_skip(op.backward_by_reference(plan, douts, kept, numbers), skip)
    if plan.is_traced or torch.compiler.is_compiling() or internals.is_watched():
        return plus_skip(op.backward_by_library(plan, douts, kept, numbers), skip)
    if type(skip) is Tensor and uses_kernels(skip):
        return op.launchers.backward(None, *douts, *kept, skip, plan, *numbers)
    return plus_skip(op.launchers.backward(None, *douts, *kept, None, plan, *numbers), skip)


def plus_skip(grads: Tensors, skip: Tensor | None) -> Tensors:
    """With a skip connection's gradient added to the first input's, by PyTorch."""
    return grads if skip is None else (skip if grads[0] is None else grads[0] + skip, *grads[1:])
