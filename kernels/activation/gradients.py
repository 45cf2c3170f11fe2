"""The gradient before an activation: in PyTorch, and by a kernel where its parameters learn."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tilewise.kernels.activation.definition import Activation
from tilewise.kernels.activation.device import bind
from tilewise.kernels.activation.kernels import learning_backward_kernel
from tilewise.kernels.blocks.addressing import compute_dtype, strided
from tilewise.kernels.blocks.rows import Matrix, choose_chunks
from tilewise.kernels.protocol import reference
from tilewise.kernels.protocol.reference import Tensors
from tilewise.kernels.runtime import Workspace, target_of
from tilewise.kernels.sum_to.launcher import sum_into

_TILE, _PER_THREAD = 4096, 8  # elements, at most, in a tile and in a thread, which holds their sums too. Unmeasured


def by_reference(dy: Tensor, saved: Tensor, activation: Activation, parameters: Tensors = ()) -> list[Tensor]:
    """The gradients of the input and the `parameters`. `saved` is what the activation saves, or booleans."""
    definition = activation.definition
    if saved.dtype == torch.bool:
        clear, set_ = definition.slopes(*activation.values)
        return [torch.where(saved, dy * set_, 0.0 if definition.cuts_gradient else dy * clear)]
    if activation.saves != "output":
        return reference.vjp(activation.reference, [saved, *parameters], dy)
    if definition.output_derivative is None:
        raise RuntimeError(
            f"activation {activation.name!r} saves its output, so this gradient (create_graph=True, or tensors "
            "that the kernels do not serve) needs output_derivative= in its definition"
        )
    return [dy * definition.output_derivative(saved, *activation.values)]


def with_parameters(
    dy: Tensor, x: Tensor, activation: Activation, parameters: Sequence[Tensor], grads: Tensors, workspace: Workspace
) -> None:
    """Fill the `grads` of x and of the `parameters`, in one pass for each parameter. The first also writes dx."""
    dx, *dparameters = grads
    names = [name for name, value in activation.parameters.items() if value is None]
    jobs = [(name, grad) for name, grad in zip(names, dparameters, strict=True) if grad is not None]
    compute, whole = compute_dtype(x.dtype), [p.expand(x.shape) for p in parameters]
    for name, grad in jobs or [(None, None)]:  # type: ignore[list-item]
        shape = () if grad is None else grad.shape
        row_dims = [dim for dim, size in enumerate(shape, x.dim() - len(shape)) if size > 1]
        matrix = Matrix([x, dy, dx, *whole], row_dims, compute, longest=_TILE, per_thread=_PER_THREAD)
        chunks = choose_chunks(matrix.row_tiles, matrix.steps, matrix.tile.warps, target_of(x))
        with workspace.frame():
            sums = None if grad is None else workspace.take((chunks, math.prod(shape)), compute)
            source, incoming, outgoing, *tensors = matrix.operands
            matrix.launch(
                learning_backward_kernel,
                incoming,
                source,
                outgoing,
                None if sums is None else strided(sums.T),
                grid=(matrix.row_tiles, chunks),
                BY_PARAMETER=activation.definition.parameter_derivatives.get(name),
                **bind(activation, x.dtype, tensors),
            )
            if grad is not None and sums is not None:
                sum_into(grad, sums.view(chunks, *shape), workspace)
        dx = None
