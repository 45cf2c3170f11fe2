"""Convolution on the matrix kernels: im2col and a product, or a product and col2im.

The im2col matrix of a channels-last 1 x 1 convolution is the input itself. Any other is written out a box of
pixels at a time, so that the workspace stays bounded and the product reads it back from L2.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

from torch import Tensor

from tilewise.kernels.blocks.addressing import cdiv, compute_dtype, round_up
from tilewise.kernels.blocks.copy import copy_into
from tilewise.kernels.blocks.epilogue import Epilogue
from tilewise.kernels.blocks.reduce import add_up
from tilewise.kernels.conv.operation import Operation, is_planar, merged
from tilewise.kernels.conv.tapwise import launcher as tapwise
from tilewise.kernels.linear.launcher import multiply_all
from tilewise.kernels.linear.operands import as_matrix
from tilewise.kernels.linear.product import Product
from tilewise.kernels.runtime import pinnable, pins

_MATRIX_BYTES = 32 * 2**20  # of im2col matrix at a time, to fit an H100's 50 MB of L2. Not measured
pinnable("im2col", bytes=int)

Box = tuple[slice, ...]  # of (batch, *spatial)


def convolve(operation: Operation, source: Tensor, weight: Tensor, epilogue: Epilogue) -> None:
    workspace = operation.workspace
    taps_innermost = _taps_are_innermost(weight)
    matrix = _as_matrix(weight, taps_innermost)
    if matrix is None:
        matrix = workspace.take((len(weight), weight[0].numel()), weight.dtype)
        copy_into(matrix.view(weight.shape), weight)
    if operation.is_pointwise:
        right = matrix if operation.geometry.transposed else matrix.T
        _multiply(operation, as_matrix(source, workspace), right, epilogue)
    elif operation.geometry.transposed:
        _multiply_and_fold(operation, source, matrix, taps_innermost, epilogue)
    else:
        for box in _boxes(epilogue.out.shape[:-1], matrix.shape[1] * source.element_size()):
            with workspace.frame():
                _multiply(operation, _unfolded(operation, source, box, taps_innermost), matrix.T, _part(epilogue, box))


def weight_gradient(operation: Operation, x: Tensor, dy: Tensor, dw: Tensor, accumulate: bool) -> None:
    workspace, pointwise, K = operation.workspace, operation.is_pointwise, dw[0].numel()
    taps_innermost = _taps_are_innermost(dw)
    whole = [tuple(slice(0, size) for size in dy.shape[:-1])]
    boxes = whole if pointwise else list(_boxes(dy.shape[:-1], K * x.element_size()))
    total = _as_matrix(dw, taps_innermost) if len(boxes) == 1 else None
    is_final = total is not None
    if total is None:
        total = workspace.take((len(dw), K), compute_dtype(x.dtype))
    for i, box in enumerate(boxes):
        with workspace.frame():
            columns = as_matrix(x, workspace) if pointwise else _unfolded(operation, x, box, taps_innermost)
            epilogue = Epilogue.into(total, accumulate if is_final else i > 0)
            _multiply(operation, as_matrix(dy[box], workspace).T, columns, epilogue)
    if not is_final:
        add_up(total[None], dw.movedim(-1, 1) if taps_innermost else dw, accumulate)


def _unfolded(operation: Operation, x: Tensor, box: Box, taps_innermost: bool) -> Tensor:
    """The rows of the im2col matrix for the target pixels in `box`."""
    geometry, (images, *sizes) = operation.geometry, [part.stop - part.start for part in box]
    K = operation.taps * operation.depth
    M, vector = images * math.prod(sizes), 16 // x.element_size()
    if is_planar(x):  # then so is the matrix, and reads and writes both run along the pixels
        columns = operation.workspace.take((K, round_up(M, vector)), x.dtype)[:, :M].T
    else:
        columns = operation.workspace.take((M, round_up(K, vector)), x.dtype)[:, :K]
    before = tuple(p - part.start * s for p, s, part in zip(geometry.before, geometry.stride, box[1:], strict=True))
    source, shifted = x[box[0]][..., : operation.depth], geometry._replace(before=before)
    tapwise.unfold(source, columns.unflatten(0, (images, -1)), sizes, operation.kernel, shifted, taps_innermost)
    return columns


def _multiply_and_fold(
    operation: Operation, source: Tensor, matrix: Tensor, taps_innermost: bool, epilogue: Epilogue
) -> None:
    """A transposed convolution. Each box of the target multiplies all source pixels that reach it, and is complete."""
    geometry, workspace, K = operation.geometry, operation.workspace, matrix.shape[1]
    reaches = [(k - 1) * d for k, d in zip(operation.kernel, geometry.dilation, strict=True)]
    dtype = compute_dtype(source.dtype)
    for box in _boxes(epilogue.out.shape[:-1], cdiv(K * dtype.itemsize, math.prod(geometry.stride))):
        reaching, before = [box[0]], []
        axes = zip(box[1:], source.shape[1:-1], geometry.stride, geometry.before, reaches, strict=True)
        for part, size, s, p, reach in axes:
            first = min(max((part.start + p - reach) // s, 0), size - 1)
            reaching.append(slice(first, (part.stop - 1 + p) // s + 1))
            before.append(p + part.start - first * s)
        with workspace.frame():
            pixels = source[tuple(reaching)]
            columns = workspace.take((*pixels.shape[:-1], round_up(K, 4)), dtype)[..., :K]
            _multiply(operation, as_matrix(pixels, workspace), matrix, Epilogue(columns))
            shifted = geometry._replace(before=tuple(before))
            tapwise.fold(columns, operation.kernel, shifted, taps_innermost, _part(epilogue, box))


def _boxes(shape: Sequence[int], pixel_bytes: int) -> Iterator[Box]:
    """Cut (batch, *spatial) into boxes within the budget: whole images if they fit, then whole rows, and so on."""
    room = max(pins("im2col").get("bytes", _MATRIX_BYTES) // pixel_bytes, 1)
    steps = [max(room // math.prod(shape[dim + 1 :]), 1) for dim in range(len(shape))]
    cuts = [[slice(i, min(i + step, n)) for i in range(0, n, step)] for n, step in zip(shape, steps, strict=True)]
    return itertools.product(*cuts)


def _part(epilogue: Epilogue, box: Box) -> Epilogue:
    return epilogue._replace(moments=None).seen_as(lambda x: x[box])


def _taps_are_innermost(weight: Tensor) -> bool:
    """The im2col matrix orders its columns as the weight lies, which then needs no copy."""
    return _as_matrix(weight, False) is None and _as_matrix(weight, True) is not None


def _as_matrix(weight: Tensor, taps_innermost: bool) -> Tensor | None:
    return merged(weight.movedim(-1, 1) if taps_innermost else weight, 1, weight.dim())


def _multiply(operation: Operation, a: Tensor, b: Tensor, epilogue: Epilogue) -> None:
    multiply_all([Product(a, b, epilogue, role="convolution")], operation.tf32, operation.workspace)
