"""Operators that end in activation(... + residual), and those among them that are a product plus a bias."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from tilewise.kernels.activation import Activation, gradients
from tilewise.kernels.blocks.bits import unpack_in_pytorch
from tilewise.kernels.blocks.copy import EpilogueBackward
from tilewise.kernels.blocks.epilogue import Epilogue, saved_for
from tilewise.kernels.protocol import checks
from tilewise.kernels.protocol.op import Op, Specs, Tensors
from tilewise.kernels.protocol.spec import Spec
from tilewise.kernels.runtime import Workspace
from tilewise.kernels.sum_to.launcher import sum_into, summed_into


class Fused(Op):
    """Its inputs start with (input, weight, bias, residual), and end with the activation's tensors, if it learns."""

    activation: Activation | None = dataclasses.field(default=None, kw_only=True)

    replays = True
    strided = True
    may_overwrite = ("residual",)

    @property
    def passes(self) -> tuple[str, ...]:
        return ("residual",) if self.activation is None else ()

    def finish(self, y: Tensor, residual: Tensor | None, parameters: Sequence[Tensor]) -> Tensor:
        """The end of the reference."""
        if not y.is_nested:
            self.check_extras(y.shape, residual, parameters)
        y = y if residual is None else y + residual
        return y if self.activation is None else self.activation.reference(y, *parameters)

    def check_extras(self, shape: Sequence[int], residual: Tensor | None, parameters: Sequence[Tensor]) -> None:
        checks.check_broadcasts(self.label, shape, residual=residual)
        checks.check_parameters(self.label, shape, parameters)

    def split_off(self, tensors: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """The activation's tensors, and those that follow them."""
        return ((), tensors) if self.activation is None else self.activation.split_off(tensors)

    def residual_spec(self, residual: Tensor | None, result: Spec) -> Spec | None:
        if residual is None:
            return None
        return Spec(residual.shape, residual.dtype, result.order if residual.shape == tuple(result.shape) else None)

    @contextmanager
    def whole_residual(
        self, dresidual: Tensor | None, dy: Tensor, activates: bool, workspace: Workspace, accumulate: bool
    ) -> Iterator[Tensor | None]:
        """Where the backward kernel writes the gradient before the activation, if the residual's is made from it."""
        if dresidual is not None and not activates:
            sum_into(dresidual, dy, workspace, accumulate=accumulate)
        with summed_into([dresidual if activates else None], dy, workspace, accumulate) as (whole,):
            yield whole


class AffineGradients(NamedTuple):
    input: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


class Affine(Fused):
    """activation(product(input, weight) + bias + residual): linear and convolution."""

    # Level 1's caller holds `saved`, which then has the result's shape, whatever the activation saves.
    by_hand: bool = dataclasses.field(default=False, kw_only=True)

    Gradients = AffineGradients
    saves = 1

    @property
    def differentiates_saved(self) -> bool:
        return self.activation is not None and self.activation.saves == "input"

    def sum_to(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        return x.sum_to_size(shape)

    def backward_inputs(self, grad_output: Tensor, input: Tensor, weight: Tensor, saved: Tensor | None) -> Tensors:
        """For level 1's backward, which gets neither bias nor residual. A wider residual has made the result wider."""
        if (self.activation is None) != (saved is None):
            raise ValueError(
                f"{self.label}_backward(): activation= and saved= go together: the forward call fills saved for the "
                "backward call"
            )
        is_wider = isinstance(grad_output, Tensor) and isinstance(input, Tensor) and grad_output.dtype != input.dtype
        return input, weight, None, grad_output if is_wider else None

    # What a subclass writes.

    @property
    def channel_dim(self) -> int:
        """Of the result, counted from the end."""
        raise NotImplementedError

    def product(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """In PyTorch."""
        raise NotImplementedError

    def product_gradients(self, dz: Tensor, x: Tensor, weight: Tensor, specs: Specs) -> Tensors:
        """(dx, dw, db) by differentiable calls."""
        raise NotImplementedError

    def product_spec(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Spec:
        """Check the operands, and describe the product."""
        raise NotImplementedError

    def operand_specs(self, input: Tensor, weight: Tensor) -> Specs:
        """Describe (dx, dw, db)."""
        raise NotImplementedError

    def packs_mask(self, weight: Tensor, result: Spec) -> bool:
        """Whether every kernel that may run has tiles of whole 32 channels, and so can save one bit an element."""
        return True

    def multiply(self, x: Tensor, weight: Tensor, epilogue: Epilogue, workspace: Workspace) -> None:
        raise NotImplementedError

    def propagate(
        self, job: EpilogueBackward, operands: Tensors, grads: Tensors, workspace: Workspace, skip: Tensor | None
    ) -> None:
        """Run `job`, and fill (dx, dw) from (x, weight). dx includes `skip`."""
        raise NotImplementedError

    # The Op.

    def reference(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
        *parameters: Tensor,
    ) -> Tensor:
        return self.finish(self.product(input, weight, bias), residual, parameters)

    def reference_saved(
        self, input: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, *_: Tensor
    ) -> Tensors:
        z = self.product(input, weight, bias)
        z = z if residual is None else z + residual
        return [self.activation.reference(z) if self.activation and self.activation.saves == "output" else z]

    def outputs(
        self, input: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, *parameters: Tensor
    ) -> Specs:
        checks.check_dtype(self.label, input.dtype, weight=weight, bias=bias)
        y = self.product_spec(input, weight, bias)._replace(dtype=checks.sum_dtype(input.dtype, residual))
        self.check_extras(y.shape, residual, parameters)
        if self.by_hand:
            return y, None if self.activation is None else y
        return y, saved_for(y, self.activation, self.channel_dim, self.packs_mask(weight, y))

    def forward(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        *rest: Tensor,
        workspace: Workspace,
    ) -> None:
        *parameters, out, saved = rest
        epilogue = Epilogue(out, bias, residual, self.activation, saved, parameters=parameters)
        self.multiply(input, weight, epilogue, workspace)

    def gradients(
        self, input: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, *parameters: Tensor
    ) -> Specs:
        dresidual = self.residual_spec(residual, self.product_spec(input, weight, bias))
        return *self.operand_specs(input, weight), dresidual, *map(Spec.like, parameters)

    def keep(self, wanted: Sequence[bool], input: Tensor, weight: Tensor, *rest: Tensor) -> Tensors:
        _bias, _residual, *parameters, out, saved = rest
        if saved is None and self.activation is not None:
            saved = out
        return input if wanted[1] else None, weight if wanted[0] else None, saved, *parameters

    def backward(
        self,
        dy: Tensor,
        x: Tensor | None,
        weight: Tensor | None,
        saved: Tensor,
        *rest: Tensor,
        workspace: Workspace,
        accumulate: bool,
        skip: Tensor | None,
    ) -> None:
        parameters, (dx, dw, db, dresidual, *dparameters) = self.split_off(rest)
        activation = self.activation
        if activation is not None and parameters:
            dz = torch.empty_like(saved)
            gradients.with_parameters(dy, saved, activation, parameters, [dz, *dparameters], workspace)
            dy, activation = dz, None
        with self.whole_residual(dresidual, dy, activation is not None, workspace, accumulate) as whole:
            job = EpilogueBackward(dy, activation, None if activation is None else saved, None, whole, db, accumulate)
            self.propagate(job, (x, weight), (dx, dw), workspace, skip)

    def reference_backward(self, douts: Sequence[Tensor], kept: Sequence[Tensor], specs: Specs) -> Tensors:
        """A second one of `douts` is the gradient of the saved tensor, in a second derivative."""
        (dz, *through_saved), (x, weight, saved, *parameters) = douts, kept
        dparameters: list[Tensor] = []
        if self.activation is not None:
            if saved.dtype == torch.int32:
                saved = unpack_in_pytorch(saved, dz.shape[self.channel_dim])
            if not saved.is_floating_point():
                saved = saved.bool().movedim(-1, self.channel_dim)
            dz, *dparameters = gradients.by_reference(dz, saved, self.activation, parameters)
        for extra in through_saved:
            dz = dz + extra
        dx, dw, db, dresidual, *_ = specs
        dtype = next((spec.dtype for spec in (dx, dw, db) if spec is not None), dz.dtype)
        products = self.product_gradients(dz.to(dtype), x, weight, (dx, dw, db))
        return *products, dresidual and self.sum_to(dz, dresidual.shape), *dparameters
