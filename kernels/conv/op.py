"""A convolution and its backward pass as sequences of launches, with the checks that come first."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewise.kernels import checks
from tilewise.kernels.activation import Activation
from tilewise.kernels.activation.device import MASK_BITS
from tilewise.kernels.blocks.epilogue import Epilogue, allocate_saved
from tilewise.kernels.blocks.gradient_pass import GradientPass, gradient_pass, padded_like
from tilewise.kernels.conv import algorithms, direct
from tilewise.kernels.conv.geometry import Geometry, dimension_order, result_is_channels_last, result_shape
from tilewise.kernels.conv.implicit import launcher as implicit
from tilewise.kernels.conv.operation import Operation, is_planar
from tilewise.kernels.runtime import Workspace, replayed


class Operands(NamedTuple):
    """What the backward pass must know of an input and a weight that it may not have been given."""

    input_shape: tuple[int, ...]
    weight_shape: tuple[int, ...]
    dtype: torch.dtype
    channels_last: bool  # the result, and so the input gradient
    weight_channels_last: bool


def check_types(op: str, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None) -> None:
    """The one check that must come before a replay, since it cannot assume tensors."""
    for name, value in (("input", x), ("weight", weight), ("bias", bias), ("residual", residual)):
        if not isinstance(value, Tensor) and (value is not None or name in ("input", "weight")):
            checks.check_tensors(op, **{name: value})


def check_shapes(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, geometry: Geometry, algorithm: str | None
) -> tuple[int, ...]:
    """The result's shape."""
    shape = result_shape(x.shape, weight.shape, geometry)
    checks.check_shape(geometry.name, (shape[geometry.channel_dim] or len(weight),), bias=bias)
    checks.check_broadcasts(geometry.name, shape, residual=residual)
    algorithms.check(algorithm, weight.shape, geometry)
    return shape


def forward_results(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: Activation | None,
    geometry: Geometry,
    algorithm: str | None,
    save: bool,
    out: Tensor | None = None,
    saved: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Check the arguments, and give the tensors that `forward` writes.

    A saved mask has its channels last. Anything else that is saved has the result's shape.
    """
    op = geometry.name
    checks.check_tensors(op, ("bias", "residual"), input=x, weight=weight, bias=bias, residual=residual)
    shape = check_shapes(x, weight, bias, residual, geometry, algorithm)
    checks.check_dtype(op, x.dtype, weight=weight, bias=bias)
    channels_last = result_is_channels_last(x, weight)
    y = _result(op, "out", out, shape, checks.sum_dtype(x.dtype, residual), x, geometry, channels_last)
    if saved is not None:
        checks.check_saved(op, activation, saved, y)
    elif save and activation is not None and activation.saves == "mask":
        packed = _tiles_start_at_words(weight.shape, shape[geometry.channel_dim], geometry, algorithm, channels_last)
        saved = allocate_saved(y.movedim(geometry.channel_dim, -1), activation, packed)
    elif save:
        saved = allocate_saved(y, activation)
    return y, saved


def _tiles_start_at_words(
    weight_shape: Sequence[int], channels: int, geometry: Geometry, algorithm: str | None, channels_last: bool
) -> bool:
    """Whether every kernel that may run has tiles of whole 32 channels, and so can save one bit an element."""
    if channels <= MASK_BITS // 2:
        return False
    if weight_shape[1] == 1 and weight_shape[0] == geometry.groups:
        return channels_last and algorithm != "implicit"
    return geometry.groups == 1 or channels // geometry.groups % MASK_BITS == 0


@replayed
def forward(
    workspace: Workspace,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: Activation | None,
    geometry: Geometry,
    algorithm: str | None,
    tf32: bool,
    save: bool,
    out: Tensor | None,
    saved: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """y, and with `save` the least that the activation's backward needs beside y."""
    y, saved = forward_results(x, weight, bias, residual, activation, geometry, algorithm, save, out, saved)
    if y.numel():
        if residual is not None and residual.shape != y.shape:
            residual = residual.expand(y.shape)
        source, filters, target, added, kept = _views(geometry, x, weight, y, residual, saved)
        operation = Operation(geometry, tuple(filters.shape), tf32, workspace)
        algorithms.convolve(operation, algorithm, source, filters, Epilogue(target, bias, added, activation, kept))
    return y, saved


def backward_results(
    dy: Tensor,
    operands: Operands,
    geometry: Geometry,
    algorithm: str | None,
    wanted: Sequence[bool],
    dx: Tensor | None = None,
    dw: Tensor | None = None,
    db: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    """Check the arguments, and give the tensors that `backward` writes."""
    op, (x_shape, w_shape, dtype, channels_last, weight_channels_last) = f"{geometry.name}_backward", operands
    checks.check_shape(op, result_shape(x_shape, w_shape, geometry), grad_output=dy)
    checks.check_dtype(op, checks.sum_dtype(dtype, dy), grad_output=dy)
    algorithms.check(algorithm, w_shape, geometry)
    bias_shape = (dy.shape[geometry.channel_dim] or w_shape[0],)
    return (
        _result(op, "out.input", dx, x_shape, dtype, dy, geometry, channels_last) if wanted[0] else None,
        _result(op, "out.weight", dw, w_shape, dtype, dy, geometry, weight_channels_last) if wanted[1] else None,
        checks.result(op, "out.bias", db, bias_shape, dtype, dy.device) if wanted[2] else None,
        _result(op, "", None, dy.shape, dy.dtype, dy, geometry, channels_last) if wanted[3] else None,
    )


@replayed
def backward(
    workspace: Workspace,
    dy: Tensor,
    x: Tensor | None,
    weight: Tensor | None,
    saved: Tensor | None,
    activation: Activation | None,
    operands: Operands,
    geometry: Geometry,
    algorithm: str | None,
    wanted: tuple[bool, ...],
    tf32: bool,
    dx: Tensor | None,
    dw: Tensor | None,
    db: Tensor | None,
    accumulate: bool,
) -> tuple[Tensor | None, ...]:
    """The `wanted` ones of (dx, dw, db, dresidual). dx needs only `weight`, and dw only `x`."""
    results = backward_results(dy, operands, geometry, algorithm, wanted, dx, dw, db)
    dx, dw, db, dresidual = results
    if not dy.numel() or not all(operands.input_shape):
        for empty_sum in (dw, db):
            if empty_sum is not None and not accumulate:
                empty_sum.zero_()
        return results

    dy, x, weight, saved, dx, dw, dresidual = _views(geometry, dy, x, weight, saved, dx, dw, dresidual)
    out, channels, *kernel = operands.weight_shape
    operation = Operation(geometry, (out, *kernel, channels), tf32, workspace)
    adjoint = operation._replace(geometry=geometry.adjoint(operands.input_shape[-geometry.rank :], kernel))
    to_dx = None if dx is None else Epilogue(dx, residual=dx if accumulate else None)

    chosen = algorithm or algorithms.choose(adjoint, dy)
    first = GradientPass(dy, activation, saved, None, dresidual, db, accumulate)
    if chosen == "direct" and direct.backward_in_one_pass(adjoint, first, None if dw is None else x, weight, to_dx, dw):
        return results

    dz, written = dy, None
    if dx is not None or dw is not None:
        if chosen == "direct":
            planar = not operands.channels_last
            is_ready = is_planar(dy) == planar
        else:
            planar = chosen == "implicit" and implicit.as_planes(adjoint, dy) is not None
            is_ready = planar or geometry.groups > 1 or implicit.is_packed(dy)
        if activation is not None or dy.dtype != operands.dtype or not is_ready:
            if planar or geometry.groups > 1 or chosen == "direct":
                dz = written = operation.scratch(dy.shape, operands.dtype, planar)
            else:
                dz = written = padded_like(dy, operands.dtype, workspace)
    if written is not None or dresidual is not None or db is not None:
        gradient_pass(dy, workspace, activation, saved, written, dresidual, db, accumulate)
    if to_dx is not None and weight is not None:
        algorithms.convolve(adjoint, algorithm, dz, weight, to_dx)
    if dw is not None and x is not None:
        algorithms.weight_gradient(operation, algorithm, x, dz, dw, accumulate)
    return results


def channels_last_view(x: Tensor | None, geometry: Geometry) -> Tensor | None:
    """A mask has its channels last already."""
    return x if x is None or not x.is_floating_point() else x.movedim(geometry.channel_dim, -1)


def _views(geometry: Geometry, *tensors: Tensor | None) -> list[Any]:
    """The tensors as the algorithms take them: batched, and with their channels last."""
    views = [channels_last_view(x, geometry) for x in tensors]
    return [x[None] if x is not None and x.dim() == geometry.rank + 1 else x for x in views]


def _result(
    op: str,
    name: str,
    given: Tensor | None,
    shape: Sequence[int],
    dtype: torch.dtype,
    like: Tensor,
    geometry: Geometry,
    channels_last: bool,
) -> Tensor:
    if given is not None:
        return checks.result(op, name, given, shape, dtype, like.device)
    order = dimension_order(len(shape), geometry.rank, channels_last)
    return torch.empty_permuted(shape, order, dtype=dtype, device=like.device)
