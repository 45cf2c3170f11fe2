"""The linear layer: y = activation(x @ weight.T + bias + residual)."""

import math

import torch
from torch import Tensor

from tilewise.kernels.activation import ActivationLike, split_activation
from tilewise.kernels.blocks.copy import EpilogueBackward
from tilewise.kernels.blocks.epilogue import Epilogue
from tilewise.kernels.fused.op import Affine, AffineGradients
from tilewise.kernels.linear.backward import gradients
from tilewise.kernels.linear.launcher import multiply_all
from tilewise.kernels.linear.operands import as_matrix, is_transposed
from tilewise.kernels.linear.product import Product
from tilewise.kernels.protocol import checks
from tilewise.kernels.protocol.op import Specs, Tensors
from tilewise.kernels.protocol.spec import Spec
from tilewise.kernels.runtime import Workspace, tf32_allowed


class Linear(Affine):
    """For input [..., in] and weight [out, in]."""

    channel_dim = -1

    def product(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if weight.dim() == 2 and not input.is_nested:
            result_shape(input, weight)
        return torch.nn.functional.linear(input, weight, bias)

    def product_gradients(self, dz: Tensor, x: Tensor, weight: Tensor, specs: Specs) -> Tensors:
        rows = math.prod(dz.shape[:-1])
        columns = dz.reshape(rows, dz.shape[-1]).T
        dx, dw, db = specs
        return (
            dx and self.again(dz, weight.T),
            dw and self.again(columns, x.reshape(rows, x.shape[-1]).T),
            db and self.again(columns, dz.new_ones(1, rows))[:, 0],
        )

    def again(self, input: Tensor, weight: Tensor) -> Tensor:
        """Each gradient is a linear layer again."""
        return torch.nn.functional.linear(input, weight)

    def product_spec(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Spec:
        shape = result_shape(input, weight)
        checks.check_broadcasts("linear", shape[-1:], bias=bias)
        return Spec(shape, input.dtype)

    def operand_specs(self, input: Tensor, weight: Tensor) -> Specs:
        order = (1, 0) if is_transposed(weight) else None  # in any other layout, autograd would copy it
        dtype = input.dtype
        return Spec(input.shape, dtype), Spec(weight.shape, dtype, order), Spec(weight.shape[:1], dtype)

    def multiply(self, x: Tensor, weight: Tensor, epilogue: Epilogue, workspace: Workspace) -> None:
        multiply(x, weight, epilogue, workspace)

    def propagate(
        self, job: EpilogueBackward, operands: Tensors, grads: Tensors, workspace: Workspace, skip: Tensor | None
    ) -> None:
        (x, weight), (dx, dw) = operands, grads
        to_dx = None if dx is None else Epilogue.into(dx, job.accumulate, skip)
        gradients(job, x, weight, to_dx, dw, workspace)


def multiply(x: Tensor, weight: Tensor, epilogue: Epilogue, workspace: Workspace) -> None:
    with workspace.frame():
        multiply_all([Product(as_matrix(x, workspace), weight.T, epilogue)], tf32_allowed("matmul"), workspace)


def result_shape(x: Tensor | Spec, weight: Tensor) -> tuple[int, ...]:
    if len(x.shape) < 1 or weight.dim() != 2:
        raise RuntimeError(
            f"linear(): input must be [..., in] and weight [out, in], but their shapes are "
            f"{tuple(x.shape)} and {tuple(weight.shape)}"
        )
    if x.shape[-1] != weight.shape[1]:
        raise RuntimeError(
            f"linear(): input and weight shapes cannot be multiplied: input {tuple(x.shape)} has "
            f"{x.shape[-1]} features, but weight {tuple(weight.shape)} expects {weight.shape[1]}"
        )
    return (*x.shape[:-1], weight.shape[0])


def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: ActivationLike = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
    saved: Tensor | None = None,
    workspace: Workspace | None = None,
) -> Tensor:
    """activation(input @ weight.T + bias + residual), for input [..., in] and weight [out, in].

    `residual` may be `out`. `saved`, of the result's shape, receives what `linear_backward` needs of the
    activation: its input, or its output if it saves that.
    """
    setting, parameters = split_activation(activation, dim=-1)
    op = Linear.of(activation=setting, by_hand=True)
    return op.run(input, weight, bias, residual, *parameters, out=out, saved=saved, workspace=workspace)


def linear_backward(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor,
    *,
    activation: ActivationLike = None,
    saved: Tensor | None = None,
    out: Tensors | None = None,
    accumulate: bool = False,
    workspace: Workspace | None = None,
) -> AffineGradients:
    """The gradients of `linear`. With an activation, pass the `saved` that the forward call filled.

    `out` is (input, weight, bias), with None for a gradient that is not wanted. With `accumulate`, the
    gradients are added to it.
    """
    setting, parameters = split_activation(activation, dim=-1)
    op = Linear.of(activation=setting, by_hand=True)
    inputs = *op.backward_inputs(grad_output, input, weight, saved), *parameters
    return op.run_backward(grad_output, *inputs, saved=saved, out=out, accumulate=accumulate, workspace=workspace)
