"""residual + input * factor in one pass: the end of a block with a layer scale or stochastic depth."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tilewise.kernels.arithmetic.kernels import add_product_kernel
from tilewise.kernels.arithmetic.op import DTYPES, Arithmetic, scale_and_sum
from tilewise.kernels.blocks.addressing import compute_dtype, memory_order
from tilewise.kernels.blocks.broadcast import expanded
from tilewise.kernels.blocks.elementwise import launch_elementwise
from tilewise.kernels.protocol import checks
from tilewise.kernels.protocol.op import Specs, Tensors
from tilewise.kernels.protocol.spec import Spec
from tilewise.kernels.runtime import FLOATS, Workspace


class AddProduct(Arithmetic):
    """The factor broadcasts to the input, and the residual has its shape. The result lies as the input does."""

    dtypes = FLOATS  # type: ignore[assignment]
    may_overwrite = ()  # type: ignore[assignment]
    Gradients = None  # type: ignore[assignment]
    passes = ("residual",)

    def reference(self, input: Tensor, factor: Tensor, residual: Tensor) -> Tensor:  # type: ignore[override]
        return input * factor + residual

    def outputs(self, input: Tensor, factor: Tensor, residual: Tensor) -> Spec:  # type: ignore[override]
        checks.check_broadcasts(self.name, input.shape, factor=factor)
        checks.check_shape(self.name, input.shape, residual=residual)
        return Spec.like(input, torch.promote_types(torch.result_type(input, factor), residual.dtype))

    def forward(self, input: Tensor, factor: Tensor, residual: Tensor, out: Tensor) -> None:
        views = [expanded(x, out.shape) for x in (input, factor, residual, out)]
        compute = DTYPES[compute_dtype(out.dtype)]
        launch_elementwise(add_product_kernel, views, memory_order(out.stride()), COMPUTE=compute)

    def keep(self, wanted: Sequence[bool], input: Tensor, factor: Tensor, residual: Tensor, out: Tensor) -> Tensors:
        return input if wanted[1] else None, factor if wanted[0] else None

    def backward(
        self, dy: Tensor, input: Tensor | None, factor: Tensor | None, *grads: Tensor | None, workspace: Workspace
    ) -> None:
        scale_and_sum(dy, list(zip(grads, (factor, input, None), strict=True)), workspace, accumulate=False)

    def reference_backward(self, douts: Sequence[Tensor], kept: Tensors, specs: Specs) -> Tensors:
        input, factor = kept
        rows = zip((factor, input, None), specs, strict=True)
        return [spec and self.gradient(douts[0], other, spec) for other, spec in rows]
