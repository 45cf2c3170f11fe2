"""An activation on its own, and as a gate."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewise.kernels.activation import gradients
from tilewise.kernels.activation.definition import Activation, required, split_activation
from tilewise.kernels.activation.device import bind
from tilewise.kernels.activation.kernels import activate_backward_kernel, activate_kernel, gated_backward_kernel
from tilewise.kernels.blocks.addressing import cdiv, memory_order
from tilewise.kernels.blocks.bits import MASK_BITS, unpack_in_pytorch
from tilewise.kernels.blocks.broadcast import broadcast_shape, expanded, result_order, unpermuted
from tilewise.kernels.blocks.elementwise import Elementwise, launch_elementwise
from tilewise.kernels.protocol import checks, reference
from tilewise.kernels.protocol.op import OnlyInput, Op, Specs, Tensors
from tilewise.kernels.protocol.spec import Spec
from tilewise.kernels.runtime import Workspace
from tilewise.kernels.sum_to.launcher import summed_into


class Activate(Op):
    """activation(input). In place, an activation that saves its input needs a `copy` of it."""

    activation: Activation
    inplace: bool = False

    replays = True
    strided = True
    may_overwrite = ("input", "grad_output")
    Gradients = OnlyInput
    saves = 1  # the mask, whose bits follow the order of the result's memory

    @property
    def label(self) -> str:
        return self.activation.name

    @property
    def overwrites(self) -> tuple[str | None, ...]:
        return ("input",) if self.inplace else ()

    def reference(self, input: Tensor, copy: Tensor | None = None, *parameters: Tensor) -> Tensor:
        return self.activation.reference(input, *parameters)

    def outputs(self, input: Tensor, copy: Tensor | None, *parameters: Tensor) -> Specs:
        checks.check_parameters(self.activation.name, input.shape, parameters)
        mask = Spec((cdiv(input.numel(), MASK_BITS),), torch.int32)
        return Spec.like(input), mask if self.activation.saves == "mask" else None

    def forward(self, input: Tensor, copy: Tensor | None, *rest: Tensor) -> None:
        *parameters, out, mask = rest
        _activate(self.activation, (input, None, out, *parameters), mask)

    def gradients(self, input: Tensor, copy: Tensor | None, *parameters: Tensor) -> Specs:
        return Spec.like(input), None, *map(Spec.like, parameters)

    def keep(self, wanted: Sequence[bool], input: Tensor, copy: Tensor | None, *rest: Tensor) -> Tensors:
        """Level 1's caller has no mask, and gives the input in its place."""
        *parameters, out, mask = rest
        saved = out if self.activation.saves == "output" else next(x for x in (mask, copy, input) if x is not None)
        return saved, *parameters

    def backward(self, dy: Tensor, saved: Tensor, *rest: Tensor, workspace: Workspace, accumulate: bool) -> None:
        parameters, (dx, _, *dparameters) = self.activation.split_off(rest)
        if parameters:
            with reference.staged([dx], strided=True, adds_later=accumulate) as targets:
                gradients.with_parameters(dy, saved, self.activation, parameters, [*targets, *dparameters], workspace)
            return
        values, mask = (saved, None) if saved.is_floating_point() else (None, saved)
        named = {"bits_ptr": mask, "ACCUMULATE": accumulate, **bind(self.activation, dy.dtype)}
        launch_elementwise(activate_backward_kernel, (dy, values, dx), memory_order(dx.stride()), **named)

    def reference_backward(self, douts: Sequence[Tensor], kept: Sequence[Tensor], specs: Specs) -> Tensors:
        (dy,), (saved, *parameters), (spec, *_) = douts, kept, specs
        if saved.dtype == torch.int32 and spec is not None:
            order = spec.order or ()
            flags = unpack_in_pytorch(saved, dy.numel()).view([dy.shape[dim] for dim in order])
            saved = unpermuted(flags, order)
        dx, *dparameters = gradients.by_reference(dy, saved, self.activation, parameters)
        return dx, None, *dparameters


class GatedGradients(NamedTuple):
    gate: Tensor | None
    up: Tensor | None


class Gated(Op):
    """activation(gate) * up, in one pass each way. The two broadcast against each other."""

    activation: Activation

    replays = True
    strided = True
    may_overwrite = ("gate", "up", "grad_output")
    Gradients = GatedGradients

    def reference(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.activation.reference(gate) * up

    def outputs(self, gate: Tensor, up: Tensor) -> Spec:
        shape = broadcast_shape("gated", [gate, up])
        return Spec(shape, torch.result_type(gate, up), tuple(result_order(shape, [gate, up])))

    def forward(self, gate: Tensor, up: Tensor, out: Tensor) -> None:
        _activate(self.activation, (gate, up, out))

    def keep(self, wanted: Sequence[bool], gate: Tensor, up: Tensor, out: Tensor) -> Tensors:
        return gate, up if wanted[0] else None

    def backward(
        self, dy: Tensor, gate: Tensor, up: Tensor | None, *grads: Tensor | None, workspace: Workspace, accumulate: bool
    ) -> None:
        with summed_into(grads, dy, workspace, accumulate) as whole:
            _gated_backward(self.activation, dy, gate.expand(dy.shape), expanded(up, dy.shape), whole, accumulate)

    def reference_backward(self, douts: Sequence[Tensor], kept: Tensors, specs: Specs) -> Tensors:
        (dy,), (gate, up), (_, dup) = douts, kept, specs
        if up is None and dup is not None:  # its gradient does not depend on it
            up = dy.new_ones(dup.shape, dtype=dup.dtype)
        return reference.vjp(self.reference, [gate, up], dy)


class Glu(Op):
    """The first half of `dim` times the activation of the second half."""

    activation: Activation
    dim: int

    replays = True
    strided = True

    def reference(self, input: Tensor) -> Tensor:
        gate, up = halves(input, self.dim)
        return self.activation.reference(gate) * up

    def outputs(self, input: Tensor) -> Spec:
        return Spec.like(halves(input, self.dim)[0])

    def forward(self, input: Tensor, out: Tensor) -> None:
        _activate(self.activation, (*halves(input, self.dim), out))

    def backward(self, dy: Tensor, input: Tensor, dx: Tensor) -> None:
        _gated_backward(self.activation, dy, *halves(input, self.dim), halves(dx, self.dim), accumulate=False)


def halves(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """GLU's (gate, up)."""
    if x.dim() == 0:
        raise RuntimeError("glu does not support scalars because halving size must be even")
    size = x.size(dim)
    if size % 2:
        raise RuntimeError(f"Halving dimension must be even, but dimension {dim % x.dim()} is size {size}")
    up, gate = x.split((size // 2, size // 2), dim)
    return gate, up


def _activate(activation: Activation, tensors: Sequence[Any], mask: Tensor | None = None) -> None:
    """`tensors` are x, a gate's `up` or None, the result, and the activation's parameters."""
    x, _up, out, *_ = tensors
    job = Elementwise([expanded(tensor, out.shape) for tensor in tensors], memory_order(out.stride()))
    source, factor, result, *parameters = job.operands
    job.launch(activate_kernel, source, factor, result, bits_ptr=mask, **bind(activation, x.dtype, parameters))


def _gated_backward(
    activation: Activation, dy: Tensor, gate: Tensor, up: Tensor | None, grads: Tensors, accumulate: bool
) -> None:
    order = memory_order(next(grad for grad in grads if grad is not None).stride())
    named = {"ACCUMULATE": accumulate, **bind(activation, gate.dtype)}
    launch_elementwise(gated_backward_kernel, (dy, gate, up, *grads), order, **named)


def activate(x: Tensor, activation: Activation | str, *, out: Tensor | None = None) -> Tensor:
    """activation(x). With `out=x` it works in place."""
    setting, parameters = split_activation(required(activation), dim=1, x=x)
    return Activate.of(setting).run(x, None, *parameters, out=out)


def activate_backward(
    grad_output: Tensor,
    saved: Tensor,
    activation: Activation | str,
    *,
    out: Tensor | None = None,
    accumulate: bool = False,
) -> Tensor:
    """The gradient of `activate`'s input.

    `saved` is that input, or the output where `activation.saves` is "output" (sigmoid and tanh). `out` may be
    `grad_output`. With `accumulate`, the gradient is added to `out`.
    """
    setting, parameters = split_activation(required(activation), dim=1, x=saved)
    op = Activate.of(setting)
    return op.run_backward(grad_output, saved, None, *parameters, result=saved, out=out, accumulate=accumulate)


def gated(gate: Tensor, up: Tensor, activation: Activation | str = "silu", *, out: Tensor | None = None) -> Tensor:
    """activation(gate) * up, in one pass. The two broadcast against each other, and either may be `out`."""
    return Gated(_without_tensors(activation)).run(gate, up, out=out)


def gated_backward(
    grad_output: Tensor,
    gate: Tensor,
    up: Tensor,
    activation: Activation | str = "silu",
    *,
    out: Tensors | None = None,
    accumulate: bool = False,
) -> GatedGradients:
    """The gradients of `gated`.

    `out` is (gate, up), with None for a gradient that is not wanted. With `accumulate`, they are added to it.
    """
    return Gated(_without_tensors(activation)).run_backward(grad_output, gate, up, out=out, accumulate=accumulate)


def _without_tensors(activation: Activation | str) -> Activation:
    if (found := required(activation)).learns:
        raise TypeError(
            f"gated(): at level 1, {found!r} cannot have a tensor for a parameter: use activate and multiply"
        )
    return found
