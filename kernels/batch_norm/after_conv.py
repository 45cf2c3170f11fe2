"""A convolution and the BatchNorm that trains on its result, as one Op.

The convolution's epilogue gives each tile's moments while it holds the tile, which spares the norm a pass over memory.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tilewise.kernels.batch_norm.op import BatchNorm
from tilewise.kernels.blocks.copy import EpilogueBackward
from tilewise.kernels.blocks.epilogue import Epilogue
from tilewise.kernels.blocks.moments import Moments
from tilewise.kernels.conv.op import Conv, Windowed
from tilewise.kernels.protocol.op import Specs, Tensors
from tilewise.kernels.protocol.spec import Spec
from tilewise.kernels.runtime import Variable, Workspace

_NORM_INPUTS = 7  # how many of BatchNorm's inputs follow its first: from `weight` to `batches`


class ConvBatchNorm(Windowed, BatchNorm):
    """BatchNorm's inputs, with the convolution's input first, and its `filters` and `offsets` (weight and bias) last.

    It saves the convolution's result z, after what BatchNorm saves. The activation does not learn.
    """

    Gradients = None  # type: ignore[assignment]
    saves = BatchNorm.saves + 1

    @property
    def conv(self) -> Conv:
        return Conv.of(*self.geometry, self.algorithm)

    def convolved(self, input: Tensor, filters: Tensor, offsets: Tensor | None) -> Tensor:
        """The convolution's result, by a differentiable call."""
        return self.conv.reference(input, filters, offsets)

    def reference(  # type: ignore[override]
        self,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        rate: Tensor | None,
        batches: Tensor | None,
        filters: Tensor,
        offsets: Tensor | None,
        *,
        momentum: float = 0.1,
    ) -> Any:
        z = self.conv.reference(input, filters, offsets)
        return super().reference(z, weight, bias, residual, running_mean, running_var, rate, batches, momentum=momentum)

    def reference_saved(self, input: Tensor, *others: Tensor) -> Tensors:
        *norm_inputs, filters, offsets = others
        z = self.conv.reference(input, filters, offsets)
        return *super().reference_saved(z, *norm_inputs), z

    def outputs(self, input: Tensor, *others: Tensor) -> Specs:  # type: ignore[override]
        *norm_inputs, filters, offsets = others
        z, _ = self.conv.outputs(input, filters, offsets, None)
        assert z is not None
        return *super().outputs(z.empty("meta"), *norm_inputs), z

    def forward(self, input: Tensor, *rest: Tensor, momentum: Variable, workspace: Workspace) -> None:  # type: ignore[override]
        norm_inputs, (filters, offsets, *norm_outputs, z) = rest[:_NORM_INPUTS], rest[_NORM_INPUTS:]
        if z is None:
            z = self.conv.product_spec(input, filters, offsets).empty(input.device)
        moments = Moments()
        self.conv.multiply(input, filters, Epilogue(z, offsets, moments=moments), workspace)
        self.normalize([z, *norm_inputs, *norm_outputs], moments.parts, momentum, workspace)

    def gradients(self, input: Tensor, *others: Any) -> Specs:
        weight, bias, residual, *state, filters, offsets = others
        dx, dfilters, doffsets = self.conv.operand_specs(input, filters)
        affine = [None if x is None else Spec(x.shape, x.dtype) for x in (weight, bias)]
        dresidual = self.residual_spec(residual, self.conv.product_spec(input, filters, offsets))
        return dx, *affine, dresidual, *[None] * len(state), dfilters, doffsets

    def keep(self, wanted: Sequence[bool], input: Tensor, *rest: Tensor) -> Tensors:  # type: ignore[override]
        norm_inputs, (filters, offsets, *norm_outputs, z) = rest[:_NORM_INPUTS], rest[_NORM_INPUTS:]
        return input, filters, offsets, *super().keep(wanted, z, *norm_inputs, *norm_outputs)

    def backward(self, dy: Tensor, *tensors: Any, workspace: Workspace, skip: Tensor | None) -> None:  # type: ignore[override]
        x, filters, _offsets, z, *rest, dfilters, doffsets = tensors
        (*norm_kept, dx), norm_grads = rest[:-_NORM_INPUTS], rest[-_NORM_INPUTS:]
        dz: Any = None if dx is dfilters is doffsets is None else Spec.like(z).empty(z.device)
        with workspace.frame():
            super().backward(dy, z, *norm_kept, dz, *norm_grads, workspace=workspace, accumulate=False, skip=None)
        if dz is not None:
            self.conv.propagate(EpilogueBackward(dz, dbias=doffsets), (x, filters), (dx, dfilters), workspace, skip)

    def reference_backward(self, douts: Sequence[Tensor], kept: Sequence[Tensor], specs: Specs) -> Tensors:
        """Autograd knows nothing of the saved z, so it is computed again."""
        (x, filters, offsets, _z, *norm_kept), (dx, *norm_specs, dfilters, doffsets) = kept, specs
        z = self.convolved(x, filters, offsets)
        dz, *norm_grads = super().reference_backward(douts, [z, *norm_kept], [None, *norm_specs])
        assert dz is not None
        grads = self.conv.product_gradients(dz.to(z.dtype), x, filters, (dx, dfilters, doffsets))
        return grads[0], *norm_grads, *grads[1:]
