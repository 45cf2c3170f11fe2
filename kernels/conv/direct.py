"""Direct convolution, for groups too small to fill a tensor core. Depthwise filters that fit in registers slide."""

import torch
from torch import Tensor

from tilewise.kernels.blocks.copy import EpilogueBackward, copy_into
from tilewise.kernels.blocks.epilogue import Epilogue
from tilewise.kernels.conv.operation import Operation, is_planar
from tilewise.kernels.conv.sliding import launcher as sliding
from tilewise.kernels.conv.sliding import tiles as sliding_tiles
from tilewise.kernels.conv.tapwise import launcher as tapwise


def convolve(operation: Operation, source: Tensor, weight: Tensor, epilogue: Epilogue) -> None:
    if sliding.serves(operation, source.dtype):
        sliding.slide(operation, _laid_out_as(source, epilogue.out, operation), weight=weight, epilogue=epilogue)
    else:
        tapwise.convolve(operation, source, weight, epilogue)


def weight_gradient(operation: Operation, x: Tensor, dy: Tensor, dw: Tensor, accumulate: bool) -> None:
    if sliding.serves(operation, x.dtype):
        adjoint = operation._replace(geometry=operation.geometry.adjoint(x.shape[1:-1], operation.kernel))
        sliding.slide(adjoint, dy, x=_laid_out_as(x, dy, operation), dw=dw, accumulate=accumulate)
    else:
        tapwise.weight_gradient(operation, x, dy, dw, accumulate)


def backward_in_one_pass(
    adjoint: Operation,
    first: EpilogueBackward,
    x: Tensor | None,
    weight: Tensor | None,
    to_dx: Epilogue | None,
    dw: Tensor | None,
) -> bool:
    """The epilogue's backward and both gradients in one kernel, if that can be done. Returns whether it was."""
    dy, target = first.dy, x if to_dx is None else to_dx.out
    if target is None or first.dresidual is not None or dy.dtype != target.dtype or not adjoint.geometry.transposed:
        return False
    if adjoint.depth > 1 or not sliding.serves(adjoint, dy.dtype):
        return False
    if not sliding_tiles.shares_a_pass(*sliding_tiles.lines_of(adjoint.kernel, adjoint.geometry)):
        return False
    # Everything must lie one way, and a packed mask lies along the channels.
    if any(t is not None and (t.dtype != torch.int32 and is_planar(t)) != is_planar(target) for t in (dy, first.saved)):
        return False
    sliding.slide(
        adjoint,
        dy,
        weight=None if to_dx is None else weight,
        epilogue=to_dx,
        x=None if x is None or dw is None else _laid_out_as(x, target, adjoint),
        dw=dw,
        db=first.dbias,
        accumulate=first.accumulate,
        activation=first.activation,
        saved=first.saved,
    )
    return True


def _laid_out_as(x: Tensor, like: Tensor, operation: Operation) -> Tensor:
    """x, or a copy of it, in planes if `like` is and else with its channels last."""
    if is_planar(x) == is_planar(like):
        return x
    copy = operation.scratch(x.shape, x.dtype, is_planar(like))
    copy_into(copy, x)
    return copy
