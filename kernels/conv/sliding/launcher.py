"""Running the sliding kernel: 1d and 2d, with one or two channels a group and a filter that fits in registers."""

import torch
import triton.language as tl
from torch import Tensor

from tilewise.kernels.activation.device import bind
from tilewise.kernels.blocks.addressing import Hinted, Strided, cdiv, compute_dtype, constant, hinted, plain, strided
from tilewise.kernels.blocks.copy import EpilogueBackward, copy_into
from tilewise.kernels.blocks.epilogue import Epilogue
from tilewise.kernels.blocks.reduce import add_up
from tilewise.kernels.conv.operation import Operation, is_planar, merged
from tilewise.kernels.conv.sliding import tiles
from tilewise.kernels.conv.sliding.kernels import sliding_kernel
from tilewise.kernels.conv.sliding.strips import Extent
from tilewise.kernels.conv.window import offset_type
from tilewise.kernels.runtime import launch, pins, target_of
from tilewise.kernels.runtime.tuning import lookup


def serves(operation: Operation, dtype: torch.dtype) -> bool:
    depth = operation.depth
    return depth == operation.width <= 2 and tiles.fits(operation.kernel, depth, operation.geometry, dtype)


def convolve(operation: Operation, source: Tensor, weight: Tensor, epilogue: Epilogue) -> None:
    _slide(operation, EpilogueBackward(_laid_out_as(source, epilogue.out, operation)), weight, epilogue, None, None)


def weight_gradient(operation: Operation, x: Tensor, dy: Tensor, dw: Tensor, accumulate: bool) -> None:
    adjoint = operation._replace(geometry=operation.geometry.adjoint(x.shape[1:-1], operation.kernel))
    _slide(adjoint, EpilogueBackward(dy, accumulate=accumulate), None, None, _laid_out_as(x, dy, operation), dw)


def backward_in_one_pass(
    adjoint: Operation, job: EpilogueBackward, x: Tensor, weight: Tensor, to_dx: Epilogue | None, dw: Tensor | None
) -> bool:
    """The epilogue's backward `job` and both gradients in one kernel, if that can be done. Returns whether it was."""
    dy, target = job.dy, x if to_dx is None else to_dx.out
    if job.dresidual is not None or dy.dtype != target.dtype or not adjoint.geometry.transposed:
        return False
    if adjoint.depth > 1 or not serves(adjoint, dy.dtype) or not tiles.is_small(adjoint.kernel, adjoint.geometry):
        return False
    # All tensors must have one layout, and that of a packed mask is channels-last.
    if any(t is not None and (t.dtype != torch.int32 and is_planar(t)) != is_planar(target) for t in (dy, job.saved)):
        return False
    for_dw = None if dw is None else _laid_out_as(x, target, adjoint)
    _slide(adjoint, job, None if to_dx is None else weight, to_dx, for_dw, dw)
    return True


def _slide(
    operation: Operation,
    job: EpilogueBackward,
    weight: Tensor | None,
    epilogue: Epilogue | None,
    x: Tensor | None,
    dw: Tensor | None,
) -> None:
    """One pass over the source, `job.dy`, after `job.activation`'s derivative if there is one.

    It convolves the source with `weight` into `epilogue`, if those are given. If `operation` is an input gradient,
    it can also give `dw` from `x`, and `job.dbias`.
    """
    source, activation, saved, db = job.dy, job.activation, job.saved, job.dbias
    target = x if epilogue is None else epilogue.out
    assert target is not None
    geometry, planes, pairs = operation.geometry, is_planar(target), operation.depth == 2
    batch, height, width, channels = _as_images(target).shape
    down, across = tiles.down_and_across(operation.kernel, geometry)

    form = operation.form(epilogue) + ("" if activation is None else f"+after-{activation.name}")
    form += "+pairs" if pairs else ""
    is_small, jobs = tiles.is_small(operation.kernel, geometry), (weight is not None) + (x is not None)
    problem = tiles.Problem(tuple(target.shape), is_small, planes, jobs, source.dtype, form)
    tile = lookup(tiles.FAMILY, problem, source) or tiles.choose(problem, pins("sliding"))
    source_width = source.shape[-2]
    pattern = tiles.pattern_of(down, across, pairs, geometry.transposed, planes, tile.width, source_width)

    # For db, the strips must cover the source too.
    strips_across = max(cdiv(width, tile.width), 0 if db is None else cdiv(source_width, pattern.SOURCE_WIDTH.value))
    strips = batch * strips_across
    if planes:
        tile = tiles.spread_over_planes(tile, strips)
    source_bytes = source.element_size() + (0 if saved is None else saved.element_size())
    tile = tiles.fit_stages(tile, pattern, source_bytes, 0 if x is None else x.element_size(), target_of(source))
    first_step, end_step = 0, height
    if geometry.transposed:
        first_step, end_step = down.padding // down.stride, cdiv(height + down.padding, down.stride)
    blocks_s, blocks_c = cdiv(strips, tile.block_s), cdiv(channels, tile.block_c)
    is_persistent = dw is not None or db is not None or not is_small
    steps, slots = end_step - first_step, tile.resident * target_of(source).sm_count
    chunk_steps, slices = tiles.share_out(steps, pattern.WARM_UP.value, blocks_s, blocks_c, is_persistent, slots)
    chunk_steps = pins("sliding").get("chunk_steps", chunk_steps)

    is_final = slices == 1 and not job.accumulate
    dtype, workspace = compute_dtype(source.dtype), operation.workspace
    dw_sums, db_sums = (
        None if grad is None else grad[None] if is_final else workspace.take((slices, *grad.shape), dtype)
        for grad in (dw, db)
    )
    bias = None if epilogue is None else epilogue.bias
    finishing: dict[str, object] = {"epilogue": None, "FORWARD": None, "DERIVATIVE": None}
    if epilogue is not None:
        finishing = (_as_elements(epilogue) if planes else epilogue)._replace(bias=None).arguments()
    bound = bind(activation, source.dtype)
    if activation is not None:
        finishing["DERIVATIVE"] = bound["DERIVATIVE"]
    launch(
        sliding_kernel,
        (slices * blocks_c,),
        source=_operand(source, planes),
        saved=_operand(saved, planes),
        weight=None if weight is None else _filters(weight),
        bias=strided(bias),
        x=_operand(x, planes),
        dw=strided(None if dw_sums is None else dw_sums.view(slices, channels, down.kernel, across.kernel, -1)),
        db=strided(db_sums),
        extent=_extent(source, target, operation.taps, planes),
        strips=strips,
        strips_across=strips_across,
        first_step=first_step,
        end_step=end_step,
        chunk_steps=chunk_steps,
        pattern=pattern,
        act=bound["act"],
        **finishing,
        BLOCK_S=tile.block_s,
        BLOCK_C=tile.block_c,
        STAGES=tile.stages,
        INDEX=offset_type(source, saved, weight, bias, x, target, dw_sums, db_sums),
        num_warps=tiles.THREADS // 32,
        registers=tile.registers,
    )
    for sums, grad in ((dw_sums, dw), (db_sums, db)):
        if sums is not None and grad is not None and not is_final:
            row = merged(grad, 0, grad.dim())
            add_up(sums, grad.squeeze(-1) if row is None else row[None], job.accumulate)


def _laid_out_as(x: Tensor, like: Tensor, operation: Operation) -> Tensor:
    """x, or a copy of it, in planes if `like` is and else with its channels last."""
    if is_planar(x) == is_planar(like):
        return x
    copy = operation.scratch(x.shape, x.dtype, is_planar(like))
    copy_into(copy, x)
    return copy


def _extent(source: Tensor, target: Tensor, taps: int, planes: bool) -> Extent:
    _, height, width, channels = _as_images(target).shape
    _, source_height, source_width, _ = _as_images(source).shape
    if not planes:
        steps = height * width, width, 0
    elif target.dim() == 4:
        steps = channels * height * width, width, height * width
    else:
        steps = 0, channels * width, width
    # Only what is contiguous is worth a hint, since each makes a kernel variant.
    hint = _hinted if planes else plain
    return Extent(source_height, hint(source_width), height, hint(width), _hinted(channels), taps, *map(hint, steps))


def _as_images(x: Tensor, dim: int = 0) -> Tensor:
    """A 1d batch is the rows of one image."""
    return x if x.dim() == 4 else x.unsqueeze(dim)


def _hinted(n: int) -> Hinted:
    """With a factor of 2 too: planes 14 wide are common, and an asynchronous copy takes at least two elements."""
    return Hinted(n // 2, tl.constexpr(2)) if n % 4 == 2 and n < 2**31 else hinted(n)


def _operand(x: Tensor | None, planes: bool) -> Strided | None:
    operand = None if x is None else strided(_as_images(x))
    if x is None or operand is None:
        return None
    strides = list(operand.strides)
    if planes:
        strides = [_hinted(n.value) if type(n.value) is int and n.factor == 1 else n for n in strides]
    elif x.stride(-2) == x.shape[-1]:  # a constant of the layer, which is compiled into the loads
        strides[2] = constant(x.shape[-1])
    return operand._replace(strides=tuple(strides))


def _filters(weight: Tensor) -> Strided:
    """The strides are constants of the layer, which are compiled into the loads."""
    taps = _as_images(weight, 1)
    strides = [stride if size > 1 else 0 for size, stride in zip(taps.shape, taps.stride(), strict=True)]
    return Strided(taps, tuple(map(constant, strides)))


def _as_elements(epilogue: Epilogue) -> Epilogue:
    """Every element as a row of its own, in the order of contiguous planes."""
    return epilogue.seen_as(lambda x: x.movedim(-1, 1)[..., None])
