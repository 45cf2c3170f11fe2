"""A convolution and its backward pass as sequences of launches."""

from typing import Any

import torch
from torch import Tensor

from tilewise.kernels.blocks.copy import EpilogueBackward, padded_like
from tilewise.kernels.blocks.epilogue import Epilogue
from tilewise.kernels.conv import algorithms
from tilewise.kernels.conv.geometry import Geometry
from tilewise.kernels.conv.implicit import launcher as implicit
from tilewise.kernels.conv.operation import Operation, is_planar
from tilewise.kernels.conv.sliding import launcher as sliding
from tilewise.kernels.protocol.op import Tensors
from tilewise.kernels.runtime import Workspace, tf32_allowed


def forward(
    geometry: Geometry, algorithm: str | None, x: Tensor, weight: Tensor, epilogue: Epilogue, workspace: Workspace
) -> None:
    source, filters = _view(x, geometry), _view(weight, geometry)
    operation = _operation(geometry, filters, workspace)
    algorithms.convolve(operation, algorithm, source, filters, epilogue.seen_as(lambda t: _view(t, geometry)))


def backward(
    geometry: Geometry,
    algorithm: str | None,
    job: EpilogueBackward,
    operands: Tensors,
    grads: Tensors,
    workspace: Workspace,
    skip: Tensor | None = None,
) -> None:
    """Run `job`, and fill (dx, dw) from (x, weight). dx needs only the weight and includes `skip`; dw needs only x."""
    x, weight, dx, dw = (_view(tensor, geometry) for tensor in (*operands, *grads))
    dy = _view(job.dy, geometry)
    job = job._replace(dy=dy, saved=_view(job.saved, geometry), dresidual=_view(job.dresidual, geometry))
    if dx is None and dw is None:
        job.run(workspace)
        return

    image, filters = (x, dw) if dx is None else (dx, weight)
    operation = _operation(geometry, filters, workspace)
    adjoint = operation._replace(geometry=geometry.adjoint(image.shape[1:-1], operation.kernel))
    to_dx = None if dx is None else Epilogue.into(dx, job.accumulate, _view(skip, geometry))
    chosen = algorithms.for_backward(adjoint, algorithm, dy, to_dx)
    if chosen == "direct" and sliding.backward_in_one_pass(adjoint, job, x, weight, to_dx, dw):
        return

    # Both gradients read dz, the gradient before the activation. That is dy itself, if dy lies as the kernels want it.
    if chosen == "direct":
        planar = is_planar(image)
        is_ready = is_planar(dy) == planar
    else:
        planar = chosen == "implicit" and implicit.as_planes(adjoint, dy) is not None
        wants_packed = not planar and geometry.groups == 1 and chosen in ("implicit", "matrix", "im2col")
        is_ready = not wants_packed or implicit.is_packed(dy)
    if job.activation is not None or dy.dtype != image.dtype or not is_ready:
        unpadded = planar or geometry.groups > 1 or chosen == "direct"
        dz = operation.scratch(dy.shape, image.dtype, planar) if unpadded else padded_like(dy, image.dtype, workspace)
        job = job._replace(dz=dz)
    job.run(workspace)
    dz = dy if job.dz is None else job.dz
    if to_dx is not None:
        algorithms.convolve(adjoint, algorithm, dz, weight, to_dx)
    if dw is not None:
        algorithms.weight_gradient(operation, algorithm, x, dz, dw, job.accumulate)


def _operation(geometry: Geometry, filters: Tensor, workspace: Workspace) -> Operation:
    return Operation(geometry, tuple(filters.shape), tf32_allowed("conv") and filters.dtype == torch.float32, workspace)


def _view(x: Tensor | None, geometry: Geometry) -> Any:
    """As the algorithms take a tensor: batched, and with its channels last, where a mask has them already."""
    if x is None:
        return None
    x = x.movedim(geometry.channel_dim, -1) if x.is_floating_point() else x
    return x[None] if x.dim() == geometry.rank + 1 else x
