"""Running the implicit GEMM: bring the operands into a form that loads widely, choose a tile, launch."""

import math
from collections.abc import Sequence

import triton.language as tl
from torch import Tensor

from tilewise.kernels.blocks.addressing import batched, cdiv, collapse, compute_dtype, hinted, opaque, round_up, strided
from tilewise.kernels.blocks.copy import copy_into
from tilewise.kernels.blocks.elementwise import launch_elementwise
from tilewise.kernels.blocks.epilogue import Epilogue
from tilewise.kernels.blocks.reduce import add_up, reduce_partials
from tilewise.kernels.conv.geometry import Geometry
from tilewise.kernels.conv.implicit import tiles
from tilewise.kernels.conv.implicit.boxes import Box, Pixels, box_count, box_of, boxes_along, spans_of
from tilewise.kernels.conv.implicit.edges import word_type
from tilewise.kernels.conv.implicit.gradient_kernels import implicit_weight_gradient_kernel
from tilewise.kernels.conv.implicit.kernels import implicit_gemm_kernel, round_kernel
from tilewise.kernels.conv.implicit.partials import Partials
from tilewise.kernels.conv.operation import Operation, loads_widely, merged
from tilewise.kernels.conv.window import axes_of, by_dividing, by_multiplying, filter_of, offset_type
from tilewise.kernels.runtime import Tiles, Workspace, launch, pins, target_of
from tilewise.kernels.runtime.tuning import lookup


def convolve(operation: Operation, source: Tensor, weight: Tensor, epilogue: Epilogue) -> None:
    source, geometry, reads_planes = _prepared(operation, source)
    workspace, out, groups, width = operation.workspace, epilogue.out, geometry.groups, operation.width
    depth, sizes, filters = source.shape[-1] // groups, out.shape[1:-1], operation.filters(weight)
    if reads_planes:
        sizes, filters = source.shape[1:2], filters.flatten(2, -2)

    # A phase's pixels lie one stride apart.
    spacing = geometry.stride if geometry.transposed else (1,) * geometry.rank
    phase_sizes = [cdiv(size, step) for size, step in zip(sizes, spacing, strict=True)]
    M, phases = out.shape[0] * math.prod(phase_sizes), math.prod(spacing)
    K = cdiv(operation.taps, phases) * depth
    form = operation.form(epilogue, source, out)
    tile = _choose(tiles.Problem(M, width, K, groups * phases, source.dtype, operation.tf32, form), source)
    filters = _packed_filters(filters, depth, tile.precision == "tf32", workspace)

    descriptors = None if reads_planes else _descriptors(source, filters, phase_sizes, geometry, tile)
    box = None if descriptors is None else descriptors[0].block[:-1]
    row_tiles = cdiv(M, tile.block_m) if box is None else box_count(out.shape[0], phase_sizes, box)

    rows = out.numel() // out.shape[-1]
    sums = workspace.take((tile.splits, rows, out.shape[-1]), compute_dtype(source.dtype)) if tile.splits > 1 else None
    stored = epilogue
    if phases > 1 and out.stride(-1) > 1:  # in planes, a phase would write only 2 bytes of each 32-byte sector
        stored = epilogue._replace(out=workspace.take(out.shape, out.dtype))
    writes_planes = stored.out.stride(-1) != 1
    axes = axes_of(source.shape[1:-1], sizes, filters.shape[2:-1], geometry)
    index = offset_type(source, filters, stored.out)
    launch(
        implicit_gemm_kernel,
        (row_tiles * tile.splits * phases * groups * cdiv(width, tile.block_n),),
        strided(source),
        strided(filters),
        *(descriptors or (None, None)),
        pixels=_pixels(out.shape[0], phase_sizes, box, reads_planes, writes_planes, index),
        splits=tile.splits,
        partials=Partials.of(sums, out, source) if tiles.may_split(tile, K, phases) else None,
        steps=cdiv(cdiv(operation.taps * depth, tile.block_k), tile.splits),
        axes=axes,
        filter=filter_of(groups, operation.taps, depth, width, phases, geometry.transposed),
        **stored.arguments(0 if geometry.transposed else row_tiles),
        BOX=box,
        DEPTH_INNERMOST=filters.stride(-1) == 1,
        PLANAR=writes_planes,
        WORD=word_type([axis.KERNEL.value for axis in axes if axis.CHECKED.value]),
        INDEX=index,
        **tile.arguments,
    )
    if sums is not None:
        reduce_partials(sums, epilogue)
    elif stored is not epilogue:
        copy_into(out, stored.out)


def weight_gradient(operation: Operation, x: Tensor, dy: Tensor, dw: Tensor, accumulate: bool) -> None:
    workspace, groups, sizes = operation.workspace, operation.geometry.groups, dy.shape[1:-1]
    dy_planes = as_planes(operation, dy)
    dy = _packed(dy, groups, operation.width, workspace) if dy_planes is None else dy_planes
    x, geometry, reads_planes = _prepared(operation, x)
    if reads_planes:
        sizes, dw = x.shape[1:2], dw.flatten(1, -2)
    depth, width, pixels = x.shape[-1] // groups, dy.shape[-1] // groups, dy.shape[0] * math.prod(sizes)
    form = operation.form(None, x, dy)
    tile = _choose(tiles.Problem(operation.taps * depth, width, pixels, groups, x.dtype, operation.tf32, form), x)

    # The fallback for "bf16x6" walks runs of pixels, so its slices must be runs too.
    takes_boxes = tile.boxes and tile.precision != "bf16x6" and not reads_planes and dy_planes is None
    box = box_of(dy.shape[0], sizes, tile.block_k) if takes_boxes else None
    spans = () if box is None else spans_of(box, operation.kernel, geometry)
    if word_type(spans) is None:
        box, spans = None, ()
    steps = cdiv(pixels, tile.block_k) if box is None else box_count(dy.shape[0], sizes, box)

    stores_dw = not accumulate and dw.stride(-1) <= 1
    sums = None if stores_dw and tile.splits == 1 else workspace.take((tile.splits, *dw.shape), compute_dtype(x.dtype))
    index = offset_type(x, dy, dw)
    dy = dy.unflatten(-1, (groups, width))
    rows = collapse([dy], range(dy.dim() - 2))
    row_strides = dy.stride()[:-2] if box else rows.strides[0] or ()
    launch(
        implicit_weight_gradient_kernel,
        (tile.splits * groups * cdiv(operation.taps * depth, tile.block_m) * cdiv(width, tile.block_n),),
        strided(x),
        strided(dy, (*row_strides, dy.stride(-2) if groups > 1 else 0, dy.stride(-1))),
        pixels=_pixels(dy.shape[0], sizes, box, reads_planes, dy_planes is not None, index),
        dy_sizes=rows.inner_sizes,
        splits=tile.splits,
        steps=cdiv(steps, tile.splits),
        axes=axes_of(x.shape[1:-1], sizes, dw.shape[1:-1], geometry),
        filter=filter_of(groups, operation.taps, depth, width),
        dw=strided(dw.unflatten(0, (groups, -1))) if stores_dw else None,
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


def _prepared(operation: Operation, x: Tensor) -> tuple[Tensor, Geometry, bool]:
    """(x in a form that loads widely, the geometry for that form, whether it is that of `as_planes`)."""
    geometry = operation.geometry
    if (planes := as_planes(operation, x)) is not None:
        return planes, Geometry((1,), (0,), (0,), (1,), geometry.groups), True
    if operation.taps == 1 and not geometry.transposed and not any(geometry.before):
        x = x[tuple(slice(None, None, step) for step in (1, *geometry.stride))]  # only the pixels that it reads
        geometry = geometry._replace(stride=(1,) * geometry.rank)
    return _packed(x, geometry.groups, operation.depth, operation.workspace), geometry, False


def _pixels(
    batch: int, sizes: Sequence[int], box: Box | None, planar_source: bool, planar_target: bool, index: tl.dtype
) -> Pixels:
    """Planes are read or written along the pixels, in wide accesses only if the compiler knows a divisor of those."""
    if box is not None:
        return Pixels(total=None, images=opaque(batch), sizes=by_multiplying(boxes_along(sizes, box), index))
    area = math.prod(sizes)
    total = batched(batch * area, area) if planar_source or planar_target else opaque(batch * area)
    divisors = by_dividing([hinted(area)]) if planar_source else by_multiplying(sizes, index)
    return Pixels(total=total, images=None, sizes=divisors)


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
    """Tensor cores take 16-bit weights along either side. TF32 ones must lie along the reduction, and be rounded."""
    if filters.shape[-1] == depth and not tf32 and (is_packed(filters) or loads_widely(filters, 1)):
        return filters
    copy = workspace.take((*filters.shape[:-1], depth), filters.dtype)
    copy_into(copy, filters)
    if tf32:
        launch_elementwise(round_kernel, [copy], range(copy.dim()))
    return copy


def _descriptors(
    source: Tensor, filters: Tensor, sizes: Sequence[int], geometry: Geometry, tile: tiles.Tile
) -> tuple[Tiles, Tiles] | None:
    """For the source and the filters, if TMA is to load them. It takes neighbouring pixels, and one tap a step."""
    is_dense = geometry.groups == 1 and (geometry.transposed or math.prod(geometry.stride) == 1)
    if not (tile.boxes and tile.block_n <= tiles.NARROW_COLUMNS and is_dense and source.shape[-1] % tile.block_k == 0):
        return None
    is_depth_innermost = filters.stride(-1) == 1
    stored = filters[0] if is_depth_innermost else filters[0].transpose(0, -1)
    matrix, box = merged(stored, 1, stored.dim()), box_of(source.shape[0], sizes, tile.block_m)
    if matrix is None or box is None or not (_suits_tma(source) and _suits_tma(matrix)):
        return None
    block = (tile.block_n, tile.block_k) if is_depth_innermost else (tile.block_k, tile.block_n)
    return Tiles(source, (*box, tile.block_k)), Tiles(matrix, block)


def _suits_tma(x: Tensor) -> bool:
    is_aligned = loads_widely(x) and all(stride > 0 and stride % 8 == 0 for stride in x.stride()[:-1])
    return target_of(x).has_tma and x.element_size() == 2 and is_aligned and max(x.shape) < 2**30


def _choose(problem: tiles.Problem, x: Tensor) -> tiles.Tile:
    return lookup(tiles.FAMILY, problem, x) or tiles.choose(problem, target_of(x), pins("implicit"))
