"""Running the tapwise kernels: direct convolution of any geometry, im2col and col2im."""

import math
from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from tilewise.kernels.blocks.addressing import (
    Hinted,
    cdiv,
    compute_dtype,
    constant,
    hinted,
    plain,
    power_of_two,
    strided,
)
from tilewise.kernels.blocks.bits import MASK_BITS
from tilewise.kernels.blocks.epilogue import Epilogue
from tilewise.kernels.blocks.reduce import add_up
from tilewise.kernels.conv.geometry import Geometry
from tilewise.kernels.conv.operation import Operation
from tilewise.kernels.conv.tapwise.kernels import Spacing, tapwise_kernel, tapwise_weight_gradient_kernel, unfold_kernel
from tilewise.kernels.conv.window import axes_of, by_multiplying, filter_of, offset_type
from tilewise.kernels.runtime import launch, target_of

# None of these has been measured.
_TILE_ELEMENTS = 1024  # 8 a thread
_LONG_PIXELS = 512  # in planes, with more pixels than this a tile lies within one channel
_PROGRAMS_AN_SM = 8  # that the weight gradient's slices aim at


def convolve(operation: Operation, source: Tensor, weight: Tensor, epilogue: Epilogue) -> None:
    _sum_taps(source, operation.filters(weight), None, operation.kernel, operation.geometry, epilogue)


def fold(columns: Tensor, kernel: Sequence[int], geometry: Geometry, taps_innermost: bool, epilogue: Epilogue) -> None:
    """col2im of `columns` [batch, *spatial, K]. Each target pixel collects its terms, so nothing is atomic."""
    tap, channel = (1, math.prod(kernel)) if taps_innermost else (epilogue.out.shape[-1], 1)
    spacing = Spacing(tl.constexpr(tap), tl.constexpr(channel))
    _sum_taps(columns, None, spacing, kernel, geometry._replace(transposed=True), epilogue)


def unfold(
    x: Tensor, columns: Tensor, sizes: Sequence[int], kernel: Sequence[int], geometry: Geometry, taps_innermost: bool
) -> None:
    """im2col into `columns` [batch, pixels, K], for windows at `sizes` places."""
    batch, pixels, K = columns.shape
    along_pixels = columns.stride(-1) != 1
    block_m, block_n = (128, 16) if along_pixels else choose_tile(batch * pixels, K, True)
    launch(
        unfold_kernel,
        (cdiv(batch * pixels, block_m) * cdiv(K, block_n),),
        strided(x),
        strided(columns),
        _rows(batch * pixels, columns),
        hinted(pixels),
        tuple(map(plain, sizes[1:])),
        axes_of(x.shape[1:-1], sizes, kernel, geometry._replace(transposed=False)),
        filter_of(1, math.prod(kernel), x.shape[-1], 1),
        taps_innermost,
        along_pixels,
        block_m,
        block_n,
        offset_type(x, columns),
    )


def weight_gradient(operation: Operation, x: Tensor, dy: Tensor, dw: Tensor, accumulate: bool) -> None:
    sizes, M, N = dy.shape[1:-1], math.prod(dy.shape[:-1]), len(dw)
    block_m, block_n = choose_tile(M, N, dy.stride(-1) == 1)
    programs, blocks = cdiv(N, block_n) * operation.taps * operation.depth, cdiv(M, block_m)
    steps = cdiv(blocks, cdiv(_PROGRAMS_AN_SM * target_of(x).sm_count, programs))
    splits, index = cdiv(blocks, steps), offset_type(x, dy)
    partials = operation.workspace.take((splits, *dw.shape), compute_dtype(x.dtype))
    launch(
        tapwise_weight_gradient_kernel,
        (splits * programs,),
        strided(x),
        strided(dy),
        M,
        by_multiplying(sizes, index),
        steps,
        axes_of(x.shape[1:-1], sizes, operation.kernel, operation.geometry),
        filter_of(operation.geometry.groups, operation.taps, operation.depth, operation.width),
        partials,
        block_m,
        block_n,
        index,
    )
    add_up(partials, dw, accumulate)


def choose_tile(pixels: int, columns: int, along_columns: bool) -> tuple[int, int]:
    """(pixels, columns), long on the side that is contiguous."""
    block_n = power_of_two(columns, 1, 64 if along_columns else 1 if pixels > _LONG_PIXELS else 8)
    return _TILE_ELEMENTS // block_n, block_n


def _sum_taps(
    source: Tensor,
    filters: Tensor | None,
    spacing: Spacing | None,
    kernel: Sequence[int],
    geometry: Geometry,
    epilogue: Epilogue,
) -> None:
    out = epilogue.out
    sizes, M, N = out.shape[1:-1], math.prod(out.shape[:-1]), out.shape[-1]
    packs = epilogue.saved is not None and epilogue.saved.dtype == torch.int32
    block_m, block_n = choose_tile(M, max(N, MASK_BITS) if packs else N, packs or out.stride(-1) == 1)
    axes = axes_of(source.shape[1:-1], sizes, kernel, geometry)
    steps = [cdiv(k, axis.PERIOD.value) if geometry.transposed else k for k, axis in zip(kernel, axes, strict=True)]
    groups, depth = (1, 1) if filters is None else (len(filters), filters.shape[-1])
    launch(
        tapwise_kernel,
        (cdiv(M, block_m) * cdiv(N, block_n),),
        strided(source),
        strided(filters),
        _rows(M, out),
        tuple(map(plain, sizes)),
        tuple(map(constant, steps[1:])),
        spacing,
        axes,
        filter_of(groups, math.prod(steps), depth, N // groups, 1, geometry.transposed),
        **epilogue.arguments(),
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        INDEX=offset_type(source, filters, out),
    )


def _rows(count: int, out: Tensor) -> Hinted:
    """The number of target pixels. A hint helps only where the stores run along them."""
    return plain(count) if out.stride(-1) == 1 else hinted(count)
