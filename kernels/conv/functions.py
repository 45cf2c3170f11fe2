"""Level 1: y = activation(convolution(x, weight) + bias + residual) and its gradients, without autograd."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from tilewise.kernels import checks, reference
from tilewise.kernels.activation import ActivationLike, as_activation
from tilewise.kernels.conv import op as launchers
from tilewise.kernels.conv.algorithms import Algorithm
from tilewise.kernels.conv.geometry import Geometry, Sizes, is_channels_last, parse, result_is_channels_last
from tilewise.kernels.conv.implicit.tiles import tf32_allowed
from tilewise.kernels.conv.reference import conv_reference
from tilewise.kernels.linear.op import Gradients
from tilewise.kernels.runtime import Workspace, uses_kernels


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
    algorithm: Algorithm | None = None,
    out: Tensor | None = None,
    saved: Tensor | None = None,
    workspace: Workspace | None = None,
) -> Tensor:
    """activation(convolution + bias + residual), in 1, 2 or 3 spatial dimensions.

    `input` is [batch, in, *spatial] and `weight` [out, in / groups, *kernel]. `residual` may be `out`. `saved`, of
    the result's shape, receives what `conv_backward` needs of the activation: its input, or its output if it
    saves that.
    """
    geometry = parse(_rank("conv", weight), weight, stride, padding, dilation, groups)
    return _forward(input, weight, bias, residual, activation, geometry, algorithm, out, saved, workspace)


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
    algorithm: Algorithm | None = None,
    out: Tensor | None = None,
    saved: Tensor | None = None,
    workspace: Workspace | None = None,
) -> Tensor:
    """As `conv`, but transposed, for weight [in, out / groups, *kernel]."""
    geometry = parse(_rank("conv_transpose", weight), weight, stride, padding, dilation, groups, True, output_padding)
    return _forward(input, weight, bias, residual, activation, geometry, algorithm, out, saved, workspace)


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
    algorithm: Algorithm | None = None,
    out: Sequence[Tensor | None] | None = None,
    accumulate: bool = False,
    workspace: Workspace | None = None,
) -> Gradients:
    """The gradients of `conv`. With an activation, pass the `saved` that the forward call filled.

    `out` is (input, weight, bias), with None for a gradient that is not wanted. With `accumulate`, the
    gradients are added to it.
    """
    geometry = parse(_rank("conv_backward", weight), weight, stride, padding, dilation, groups)
    return _backward(grad_output, input, weight, saved, activation, geometry, algorithm, out, accumulate, workspace)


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
    algorithm: Algorithm | None = None,
    out: Sequence[Tensor | None] | None = None,
    accumulate: bool = False,
    workspace: Workspace | None = None,
) -> Gradients:
    """The gradients of `conv_transpose`, with the arguments of `conv_backward`."""
    rank = _rank("conv_transpose_backward", weight)
    geometry = parse(rank, weight, stride, padding, dilation, groups, True, output_padding)
    return _backward(grad_output, input, weight, saved, activation, geometry, algorithm, out, accumulate, workspace)


def _rank(op: str, weight: Tensor) -> int:
    if not isinstance(weight, Tensor):
        checks.check_tensors(op, weight=weight)
    if not 3 <= weight.dim() <= 5:
        raise RuntimeError(f"{op}(): weight must have 3, 4 or 5 dimensions, but has shape {tuple(weight.shape)}")
    return weight.dim() - 2


def _forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: ActivationLike,
    geometry: Geometry,
    algorithm: str | None,
    out: Tensor | None,
    saved: Tensor | None,
    workspace: Workspace | None,
) -> Tensor:
    op, activation = geometry.name, as_activation(activation)
    launchers.check_types(op, x, weight, bias, residual)
    writes = out is not None or saved is not None
    if writes:
        inputs = {"input": x, "weight": weight, "bias": bias, "residual": residual}
        checks.check_writable(op, {"out": out, "saved": saved}, inputs, in_place=("residual",))
    arguments = (x, weight, bias, residual, activation, geometry, algorithm)
    if uses_kernels(x, weight, bias, residual, out, saved):
        y, _ = launchers.forward(workspace, *arguments, tf32_allowed(), False, out, saved)
        if writes:
            checks.mark_written(out, saved)
        return y
    y, _ = launchers.forward_results(*arguments, False, out, saved)
    with reference.as_launcher(x):
        z = conv_reference(x, weight, bias, residual, None, geometry)
        y.copy_(reference.finish(z, None, activation))
        if saved is not None:
            saved.copy_(y if activation is not None and activation.saves == "output" else z)
    return y


def _backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor,
    saved: Tensor | None,
    activation: ActivationLike,
    geometry: Geometry,
    algorithm: str | None,
    out: Sequence[Tensor | None] | None,
    accumulate: bool,
    workspace: Workspace | None,
) -> Gradients:
    op, activation = f"{geometry.name}_backward", as_activation(activation)
    inputs = {"grad_output": dy, "input": x, "weight": weight, "saved": saved}
    checks.check_tensors(op, ("saved",), **inputs)
    checks.check_dtype(op, x.dtype, weight=weight)
    checks.check_accumulate(op, accumulate, out)
    given, wanted = checks.gradient_buffers(op, Gradients._fields, out)
    checks.check_writable(op, {f"out.{name}": g for name, g in zip(Gradients._fields, given, strict=True)}, inputs)
    checks.check_saved(op, activation, saved, dy)
    formats = result_is_channels_last(x, weight), is_channels_last(weight)
    described = (launchers.Operands(x.shape, weight.shape, x.dtype, *formats), geometry, algorithm, (*wanted, False))
    if uses_kernels(dy, x, weight, saved, *given):
        arguments = (dy, x, weight, saved, activation, *described, tf32_allowed())
        grads = launchers.backward(workspace, *arguments, given[0], given[1], given[2], accumulate)
        checks.mark_written(*given)
        return Gradients(*grads[:3])
    buffers = launchers.backward_results(dy, *described, *given)
    with reference.as_launcher(x):
        if activation is not None and saved is not None:
            dy = reference.activation_gradient(dy, saved, activation)
        operands = [x, weight, weight.new_zeros(dy.shape[geometry.channel_dim] or len(weight))]
        function = partial(conv_reference, residual=None, activation=None, geometry=geometry)
        found = reference.vjp(function, operands, dy.to(x.dtype))
        return Gradients(*reference.deliver_all(found, buffers[:3], accumulate))
