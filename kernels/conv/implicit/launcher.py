"""Running the implicit GEMM: bring the operands into a form that loads widely, choose a tile, launch."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tilewise.kernels.blocks.addressing import batched, cdiv, collapse, compute_dtype, hinted, opaque, round_up, strided
from tilewise.kernels.blocks.copy import copy_into
from tilewise.kernels.blocks.elementwise import launch_elementwise
from tilewise.kernels.blocks.epilogue import Epilogue
from tilewise.kernels.blocks.reduce import add_up, reduce_partials
from tilewise.kernels.conv.geometry import Geometry
from tilewise.kernels.conv.implicit import tiles
from tilewise.kernels.conv.implicit.boxes import box_count, box_of, counts_of, spans_of
from tilewise.kernels.conv.implicit.edges import word_type
from tilewise.kernels.conv.implicit.gradient_kernels import implicit_weight_gradient_kernel
from tilewise.kernels.conv.implicit.kernels import implicit_gemm_kernel, round_kernel
from tilewise.kernels.conv.implicit.partials import Partials
from tilewise.kernels.conv.operation import Operation, loads_widely, merged
from tilewise.kernels.conv.window import axes_of, divisors, filter_of, offset_type
from tilewise.kernels.runtime import Tiles, Workspace, launch, pins, target_of
from tilewise.kernels.runtime.tuning import lookup


def convolve(operation: Operation, source: Tensor, weight: Tensor, epilogue: Epilogue) -> None:
    geometry, workspace, out = operation.geometry, operation.workspace, epilogue.out
    groups, width, sizes = geometry.groups, operation.width, out.shape[1:-1]
    filters = operation.filters(weight)
    if (planes := as_planes(operation, source)) is not None:
        source, sizes, filters = planes, planes.shape[1:2], filters.flatten(2, -2)
        geometry = _pointwise(geometry)
    else:
        source, geometry = _subsampled(source, operation)
        source = _packed(source, groups, operation.depth, workspace)
    depth = source.shape[-1] // groups

    # A phase's pixels lie one stride apart.
    spacing = geometry.stride if geometry.transposed else (1,) * geometry.rank
    pixel_sizes = [cdiv(size, step) for size, step in zip(sizes, spacing, strict=True)]
    M, phases = out.shape[0] * math.prod(pixel_sizes), math.prod(spacing)
    K = cdiv(operation.taps, phases) * depth
    tile = _choose(operation, M, width, K, groups * phases, source, tiles.form(operation, epilogue, source, out))
    filters = _packed_filters(filters, depth, tile.precision == "tf32", workspace)

    descriptors = _descriptors(source, filters, pixel_sizes, geometry, tile) if planes is None else None
    box = None if descriptors is None else descriptors[0].block[:-1]
    row_tiles = cdiv(M, tile.block_m) if box is None else box_count(out.shape[0], pixel_sizes, box)

    rows = out.numel() // out.shape[-1]
    sums = workspace.take((tile.splits, rows, out.shape[-1]), compute_dtype(source.dtype)) if tile.splits > 1 else None
    stored = epilogue
    if phases > 1 and out.stride(-1) > 1:  # a phase would write to planes 2 bytes of each 32-byte sector
        stored = epilogue._replace(out=workspace.take(out.shape, out.dtype))
    is_planar = stored.out.stride(-1) != 1 or planes is not None
    axes = axes_of(source.shape[1:-1], sizes, filters.shape[2:-1], geometry)
    index = offset_type(source, filters, stored.out)
    launch(
        implicit_gemm_kernel,
        (row_tiles * tile.splits * phases * groups * cdiv(width, tile.block_n),),
        strided(source),
        strided(filters),
        *(descriptors or (None, None)),
        M=opaque(out.shape[0]) if box else batched(M, math.prod(pixel_sizes)) if is_planar else opaque(M),
        pixel_sizes=divisors(counts_of(pixel_sizes, box), index) if planes is None else (hinted(sizes[0]),),
        splits=tile.splits,
        partials=Partials.of(sums, out, source) if tiles.may_split(tile, K, phases) else None,
        steps=cdiv(cdiv(operation.taps * depth, tile.block_k), tile.splits),
        axes=axes,
        filter=filter_of(groups, operation.taps, depth, width, phases, geometry.transposed),
        **stored.arguments(0 if geometry.transposed else row_tiles),
        BOX=box,
        DEPTH_INNERMOST=filters.stride(-1) == 1,
        PLANAR=stored.out.stride(-1) != 1,
        WORD=word_type([axis.KERNEL.value for axis in axes if axis.CHECKED.value]),
        INDEX=index,
        **tile.arguments,
    )
    if sums is not None:
        reduce_partials(sums, epilogue)
    elif stored is not epilogue:
        copy_into(out, stored.out)


def weight_gradient(operation: Operation, x: Tensor, dy: Tensor, dw: Tensor, accumulate: bool) -> None:
    geometry, workspace, groups = operation.geometry, operation.workspace, operation.geometry.groups
    planes, dy_planes = as_planes(operation, x), as_planes(operation, dy)
    sizes = dy.shape[1:-1]
    dy = _packed(dy, groups, operation.width, workspace) if dy_planes is None else dy_planes
    if planes is not None:
        x, sizes, dw, geometry = planes, planes.shape[1:2], dw.flatten(1, -2), _pointwise(geometry)
    else:
        x, geometry = _subsampled(x, operation)
        x = _packed(x, groups, operation.depth, workspace)
    depth, width, M = x.shape[-1] // groups, dy.shape[-1] // groups, dy.shape[0] * math.prod(sizes)
    tile = _choose(operation, operation.taps * depth, width, M, groups, x, tiles.form(operation, None, x, dy))

    has_planes = planes is not None or dy_planes is not None
    takes_boxes = tile.boxes and tile.precision != "bf16x6" and not has_planes  # its fallback walks runs of pixels
    box = box_of(dy.shape[0], sizes, tile.block_k) if takes_boxes else None
    spans = () if box is None else spans_of(box, operation.kernel, geometry)
    if word_type(spans) is None:
        box, spans = None, ()
    steps = cdiv(M, tile.block_k) if box is None else box_count(dy.shape[0], sizes, box)

    takes_dw = not accumulate and dw.stride(-1) <= 1
    sums = None if takes_dw and tile.splits == 1 else workspace.take((tile.splits, *dw.shape), compute_dtype(x.dtype))
    index = offset_type(x, dy, dw)
    dy = dy.unflatten(-1, (groups, width))
    rows = collapse([dy], range(dy.dim() - 2))
    row_strides = dy.stride()[:-2] if box else rows.strides[0] or ()
    launch(
        implicit_weight_gradient_kernel,
        (tile.splits * groups * cdiv(operation.taps * depth, tile.block_m) * cdiv(width, tile.block_n),),
        strided(x),
        strided(dy, (*row_strides, dy.stride(-2) if groups > 1 else 0, dy.stride(-1))),
        M=opaque(dy.shape[0]) if box else batched(M, math.prod(sizes)) if has_planes else opaque(M),
        pixel_sizes=divisors(counts_of(sizes, box), index) if planes is None else (hinted(sizes[0]),),
        dy_sizes=rows.inner_sizes,
        splits=tile.splits,
        steps=cdiv(steps, tile.splits),
        axes=axes_of(x.shape[1:-1], sizes, dw.shape[1:-1], geometry),
        filter=filter_of(groups, operation.taps, depth, width),
        dw=strided(dw.unflatten(0, (groups, -1))) if takes_dw else None,
        partials=Partials.of(sums, dw, x),
        IN_CHANNELS=operation.depth,
        OUT_CHANNELS=operation.width,
        BOX=box,
        SPANS=spans or None,
        WORD=word_type(spans),
        INDEX=index,
        **tile.arguments,
    )
    if sums is not None:
        add_up(sums, dw, accumulate)


def as_planes(operation: Operation, x: Tensor) -> Tensor | None:
    """x as [batch, pixels, channels], if a 1 x 1 convolution can load it along the pixels, with no repacking."""
    planes = merged(x, 1, x.dim() - 1) if operation.is_pointwise else None
    return planes if planes is not None and loads_widely(planes, 1, 4) else None


def is_packed(x: Tensor, groups: int = 1) -> bool:
    """Whether each group's channels can be loaded widely as they lie."""
    channels = x.shape[-1] // groups
    return channels == _padded(channels, x) and loads_widely(x, count=min(channels, 16 // x.element_size()))


def _padded(channels: int, like: Tensor) -> int:
    """Whole 16 bytes. A first layer's 3 channels stop at 4, where 8 would double the products for nothing."""
    return 4 if channels <= 4 and like.element_size() == 2 else round_up(channels, 16 // like.element_size())


def _packed(x: Tensor, groups: int, channels: int, workspace: Workspace) -> Tensor:
    """x [..., groups * channels] with the channels contiguous, and those of each group padded with zeros."""
    if is_packed(x, groups):
        return x
    grouped = x[..., : groups * channels].unflatten(-1, (groups, channels))
    copy = workspace.take((*grouped.shape[:-1], _padded(channels, x)), x.dtype)
    if copy.shape == grouped.shape:  # as whole rows, which makes wider tiles
        copy_into(copy.flatten(-2), grouped.flatten(-2))
    else:
        copy_into(copy, grouped)
    return copy.flatten(-2)


def _packed_filters(filters: Tensor, depth: int, tf32: bool, workspace: Workspace) -> Tensor:
    """Tensor cores take 16-bit weights along either side, but TF32 only along the reduction, and unrounded."""
    if filters.shape[-1] == depth and not tf32 and (is_packed(filters) or loads_widely(filters, 1)):
        return filters
    copy = workspace.take((*filters.shape[:-1], depth), filters.dtype)
    copy_into(copy, filters)
    if tf32:
        launch_elementwise(round_kernel, [copy], range(copy.dim()))
    return copy


def _subsampled(x: Tensor, operation: Operation) -> tuple[Tensor, Geometry]:
    """Only the pixels that a strided 1 x 1 convolution reads, and its geometry for those."""
    geometry = operation.geometry
    if operation.taps > 1 or geometry.transposed or any(geometry.before):
        return x, geometry
    used = tuple(slice(None, None, step) for step in (1, *geometry.stride))
    return x[used], geometry._replace(stride=(1,) * geometry.rank)


def _descriptors(
    source: Tensor, filters: Tensor, pixel_sizes: Sequence[int], geometry: Geometry, tile: tiles.Tile
) -> tuple[Tiles, Tiles] | None:
    """For the source and the filters, if TMA is to load them. It takes neighbouring pixels, and one tap a step."""
    is_dense = geometry.groups == 1 and (geometry.transposed or math.prod(geometry.stride) == 1)
    if not (tile.boxes and tile.block_n <= 64 and is_dense and source.shape[-1] % tile.block_k == 0):
        return None
    is_depth_innermost = filters.stride(-1) == 1
    stored = filters[0] if is_depth_innermost else filters[0].transpose(0, -1)
    matrix, box = merged(stored, 1, stored.dim()), box_of(source.shape[0], pixel_sizes, tile.block_m)
    if matrix is None or box is None or not (_suits_tma(source) and _suits_tma(matrix)):
        return None
    block = (tile.block_n, tile.block_k) if is_depth_innermost else (tile.block_k, tile.block_n)
    return Tiles(source, (*box, tile.block_k)), Tiles(matrix, block)


def _suits_tma(x: Tensor) -> bool:
    is_aligned = loads_widely(x) and all(stride > 0 and stride % 8 == 0 for stride in x.stride()[:-1])
    return target_of(x).has_tma and x.element_size() == 2 and is_aligned and max(x.shape) < 2**30


def _pointwise(geometry: Geometry) -> Geometry:
    return Geometry((1,), (0,), (0,), (1,), geometry.groups)


def _choose(operation: Operation, M: int, N: int, K: int, count: int, x: Tensor, form: str) -> tiles.Tile:
    problem = tiles.Problem(M, N, K, count, x.dtype, operation.tf32 and x.dtype == torch.float32, form)
    return lookup(tiles.FAMILY, problem, x) or tiles.choose(problem, target_of(x), pins("implicit"))
