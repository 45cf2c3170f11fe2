"""Level 1: y = activation(convolution(x, weight) + bias + residual) and its gradients, without autograd."""

from typing import Any

from torch import Tensor

from tilewise.kernels import checks
from tilewise.kernels.activation import ActivationLike, apart
from tilewise.kernels.checks import Sizes
from tilewise.kernels.conv.geometry import parse
from tilewise.kernels.conv.op import Conv
from tilewise.kernels.fused import Gradients, check_saved, stand_in_residual
from tilewise.kernels.op import Tensors
from tilewise.kernels.runtime import Workspace
from tilewise.kernels.runtime.memo import memoised

_parse = memoised(parse)


def conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    activation: ActivationLike = None,
    residual: Tensor | None = None,
    algorithm: str | None = None,
    out: Tensor | None = None,
    saved: Tensor | None = None,
    workspace: Workspace | None = None,
) -> Tensor:
    """activation(convolution + bias + residual), in 1, 2 or 3 spatial dimensions.

    `input` is [batch, in, *spatial] and `weight` [out, in / groups, *kernel]. `residual` may be `out`. `saved`, of
    the result's shape, receives what `conv_backward` needs of the activation: its input, or its output if it
    saves that.
    """
    op, parameters = _op(weight, activation, algorithm, stride, padding, dilation, groups)
    return op.run(input, weight, bias, residual, *parameters, out=out, saved=saved, workspace=workspace)


def conv_transpose(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    *,
    activation: ActivationLike = None,
    residual: Tensor | None = None,
    algorithm: str | None = None,
    out: Tensor | None = None,
    saved: Tensor | None = None,
    workspace: Workspace | None = None,
) -> Tensor:
    """As `conv`, but transposed, for weight [in, out / groups, *kernel]."""
    op, parameters = _op(weight, activation, algorithm, stride, padding, dilation, groups, True, output_padding)
    return op.run(input, weight, bias, residual, *parameters, out=out, saved=saved, workspace=workspace)


def conv_backward(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    activation: ActivationLike = None,
    saved: Tensor | None = None,
    algorithm: str | None = None,
    out: Tensors | None = None,
    accumulate: bool = False,
    workspace: Workspace | None = None,
) -> Gradients:
    """The gradients of `conv`. With an activation, pass the `saved` that the forward call filled.

    `out` is (input, weight, bias), with None for a gradient that is not wanted. With `accumulate`, the
    gradients are added to it.
    """
    op, parameters = _op(weight, activation, algorithm, stride, padding, dilation, groups)
    check_saved(f"{op.label}_backward", op.activation, saved)
    inputs = input, weight, None, stand_in_residual(grad_output, input), *parameters
    return op.run_backward(grad_output, *inputs, saved=saved, out=out, accumulate=accumulate, workspace=workspace)


def conv_transpose_backward(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    *,
    activation: ActivationLike = None,
    saved: Tensor | None = None,
    algorithm: str | None = None,
    out: Tensors | None = None,
    accumulate: bool = False,
    workspace: Workspace | None = None,
) -> Gradients:
    """The gradients of `conv_transpose`, with the arguments of `conv_backward`."""
    op, parameters = _op(weight, activation, algorithm, stride, padding, dilation, groups, True, output_padding)
    check_saved(f"{op.label}_backward", op.activation, saved)
    inputs = input, weight, None, stand_in_residual(grad_output, input), *parameters
    return op.run_backward(grad_output, *inputs, saved=saved, out=out, accumulate=accumulate, workspace=workspace)


def _op(
    weight: Tensor, activation: ActivationLike, algorithm: str | None, *arguments: Any
) -> tuple[Conv, list[Tensor]]:
    """The Op for PyTorch's `arguments`, and the activation's tensors."""
    checks.check_tensors("conv", weight=weight)
    if not 3 <= weight.dim() <= 5:
        raise RuntimeError(f"conv(): weight must have 3, 4 or 5 dimensions, but has shape {tuple(weight.shape)}")
    geometry = _parse(weight.dim() - 2, weight.shape[2:], *arguments)
    setting, parameters = apart(activation, geometry.rank)
    return Conv.of(*geometry, algorithm, activation=setting, by_hand=True), parameters
