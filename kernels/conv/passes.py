"""A convolution and its backward pass as sequences of launches."""

from typing import Any

from torch import Tensor

from tilewise.kernels.blocks.copy import EpilogueBackward, padded_like
from tilewise.kernels.blocks.epilogue import Epilogue
from tilewise.kernels.conv import algorithms, direct
from tilewise.kernels.conv.geometry import Geometry
from tilewise.kernels.conv.implicit import launcher as implicit
from tilewise.kernels.conv.operation import Operation, is_planar
from tilewise.kernels.protocol.op import Tensors
from tilewise.kernels.runtime import Workspace, tf32_allowed


def forward(
    geometry: Geometry, algorithm: str | None, x: Tensor, weight: Tensor, epilogue: Epilogue, workspace: Workspace
) -> None:
    source, filters = _view(x, geometry), _view(weight, geometry)
    operation = Operation(geometry, tuple(filters.shape), tf32_allowed("conv"), workspace)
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
    operation = Operation(geometry, tuple(filters.shape), tf32_allowed("conv"), workspace)
    adjoint = operation._replace(geometry=geometry.adjoint(image.shape[1:-1], operation.kernel))
    to_dx = None if dx is None else Epilogue.into(dx, job.accumulate, _view(skip, geometry))
    chosen = algorithms.named(algorithm) or algorithms.choose(adjoint, dy)
    if chosen == "direct" and not algorithms.named(algorithm) and algorithms.is_left_to_pytorch(adjoint, dy, to_dx):
        chosen = "pytorch"
    if chosen == "direct" and direct.backward_in_one_pass(adjoint, job, None if dw is None else x, weight, to_dx, dw):
        return

    if chosen == "direct":
        planar = is_planar(image)
        is_ready = is_planar(dy) == planar
    else:
        planar = chosen == "implicit" and implicit.as_planes(adjoint, dy) is not None
        is_ready = planar or geometry.groups > 1 or not algorithms.is_ours(chosen) or implicit.is_packed(dy)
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


def _view(x: Tensor | None, geometry: Geometry) -> Any:
    """As the algorithms take a tensor: batched, and with its channels last, where a mask has them already."""
    if x is None:
        return None
    x = x.movedim(geometry.channel_dim, -1) if x.is_floating_point() else x
    return x[None] if x.dim() == geometry.rank + 1 else x
