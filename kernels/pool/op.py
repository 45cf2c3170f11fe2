"""Pooling in two dimensions. Backward does not need the input: a maximum saves one byte a window, a mean nothing.

At level 1, backward takes the forward call's arguments again, and uses only the shape and layout of `input`.
"""

from collections.abc import Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
import triton.language as tl
from torch import Tensor

from tilewise.kernels.blocks.addressing import Strided, cdiv, compute_dtype, hinted, opaque, strided
from tilewise.kernels.blocks.rows import Matrix, runs_across
from tilewise.kernels.conv.window import by_multiplying, offset_type
from tilewise.kernels.pool import kernels
from tilewise.kernels.pool.kernels import PoolAxis, Tiling
from tilewise.kernels.pool.tiles import choose_mean_tile, choose_tile, choose_unroll
from tilewise.kernels.protocol import checks, reference
from tilewise.kernels.protocol.checks import Sizes
from tilewise.kernels.protocol.op import Op, Specs, Tensors
from tilewise.kernels.protocol.spec import Spec, is_channels_last
from tilewise.kernels.runtime import launch
from tilewise.kernels.runtime.memo import memoised

_Pair = tuple[int, ...]
_NO_TAP = 255  # what a maximum saves for a window that is all padding


class Pool(Op):
    """For input [batch, channels, height, width], whose batch is optional. The tuples are (height, width)."""

    size: tuple[int, ...]  # of the window; for adaptive pooling, of the result
    stride: tuple[int, ...] = (1, 1)
    padding: tuple[int, ...] = (0, 0)
    dilation: tuple[int, ...] = (1, 1)
    ceil_mode: bool = False
    count_include_pad: bool = True
    divisor_override: int | None = None

    replays = True
    strided = True

    def reference(self, input: Tensor) -> Any:
        raise NotImplementedError

    def outputs(self, input: Tensor) -> Specs:
        return [Spec.image((*input.shape[:-2], *self.result_sizes(input.shape)), input.dtype, is_channels_last(input))]

    def forward(self, input: Tensor, out: Tensor, *where: Tensor | None) -> None:
        x, y, saved = _batched(input, out, where[0] if where else None)
        if self._is_global_mean(x, y):
            area = x.shape[2] * x.shape[3]
            rows = choose_mean_tile(area, runs_across(x, [1]))
            matrix = Matrix([x, y.expand(x.shape)], [0, 1], compute_dtype(x.dtype), tile=rows)
            matrix.launch(kernels.mean_kernel, *matrix.operands, self.divisor_override or area)
            return
        grid, tile = _tiled(y, y.shape[2], y.shape[3], offset_type(x, y, saved))
        axes = [self._axis(dim, x, y, backward=False) for dim in (0, 1)]
        flags = {"MAX": isinstance(self, MaxPool2d), "COUNT_PADDING": self.count_include_pad}
        launch(kernels.pool_kernel, grid, *_operands(x, y, saved), *axes, self.divisor_override, **flags, **tile)

    def gradients(self, input: Tensor) -> Specs:
        return [Spec.image(input.shape, input.dtype, input.dim() == 4 and runs_across(input, [1]))]

    def keep(self, wanted: Sequence[bool], input: Tensor, out: Tensor, *where: Tensor | None) -> Tensors:
        return [where[0] if where else None]

    def backward(self, dy: Tensor, where: Tensor | None, dx: Tensor, *, accumulate: bool) -> None:
        dy, saved, dx = _batched(dy, where, dx)
        height, width = dx.shape[2:]
        if self._is_global_mean(dx, dy):
            matrix = Matrix([dx, dy.expand(dx.shape)], [0, 1], compute_dtype(dx.dtype))
            grid, divisor = (matrix.row_tiles * matrix.steps,), self.divisor_override or height * width
            matrix.launch(kernels.mean_backward_kernel, *matrix.operands, divisor, grid=grid, ACCUMULATE=accumulate)
            return
        grid, tile = _tiled(dx, cdiv(height, 2), cdiv(width, 2), offset_type(dy, saved, dx))
        axes = [self._axis(dim, dx, dy, backward=True) for dim in (0, 1)]
        arguments = *_operands(dy, saved, dx), *axes, self.divisor_override, hinted(width)
        flags = {"COUNT_PADDING": self.count_include_pad, "ACCUMULATE": accumulate}
        launch(kernels.pool_backward_kernel, grid, *arguments, **flags, **tile)

    def reference_backward(self, douts: Sequence[Tensor], kept: Sequence[Tensor], specs: Sequence[Spec]) -> Tensors:
        x = torch.zeros(specs[0].shape, dtype=douts[0].dtype, device=douts[0].device)  # unbatched, whatever douts are
        return reference.vjp(self.reference, [x], douts)

    def covers(self, sizes: Sequence[int]) -> bool:
        """Whether a lone window is the whole image."""
        return self.size == tuple(sizes) and not any(self.padding)

    def window(self, dim: int, inputs: int, outputs: int) -> tuple[int, int]:
        """(size, stride) along one dimension. Both are 0 if the windows differ in size."""
        return self.size[dim], self.stride[dim]

    def result_sizes(self, shape: Sequence[int]) -> Sequence[int]:
        if len(shape) not in (3, 4) or any(size == 0 for size in shape[-3:]):
            raise RuntimeError(
                f"{self.name}(): Expected 3D or 4D (batch mode) tensor with optional 0 dim batch size for input, "
                f"but got: {list(shape)}"
            )
        sizes = []
        axes = zip(shape[-2:], self.size, self.stride, self.padding, self.dilation, strict=True)
        for length, size, stride, padding, dilation in axes:
            rounding = stride - 1 if self.ceil_mode else 0
            count = (length + 2 * padding - dilation * (size - 1) - 1 + rounding) // stride + 1
            # The last window must not start in the padding.
            sizes.append(count - 1 if self.ceil_mode and (count - 1) * stride >= length + padding else count)
        if sizes[0] < 1 or sizes[1] < 1:
            raise RuntimeError(
                f"{self.name}(): Given input size {list(shape)}, the calculated output size {sizes} is too small"
            )
        return sizes

    def _is_global_mean(self, x: Tensor, y: Tensor) -> bool:
        return not isinstance(self, MaxPool2d) and y.shape[2:] == (1, 1) and self.covers(x.shape[2:])

    def _axis(self, dim: int, x: Tensor, y: Tensor, backward: bool) -> PoolAxis:
        inputs, outputs, padding, dilation = x.shape[2 + dim], y.shape[2 + dim], self.padding[dim], self.dilation[dim]
        size, stride = self.window(dim, inputs, outputs)
        if not size:
            taps = 1 + (cdiv(2 * outputs, inputs) if backward else cdiv(inputs, outputs))
        elif backward:  # the windows that reach a cell, for each place that it can have between two of their starts
            reach, places = (size - 1) * dilation, range(padding, padding + 2 * stride, 2)
            taps = max((place + 1) // stride - cdiv(place - reach, stride) + 1 for place in places)
        else:
            taps = size
        overhangs = not size or (outputs - 1) * stride - padding + (size - 1) * dilation >= inputs
        would_spill = backward and (not size or (dim == 0 and x.element_size() == 8))
        constants = size, stride, padding, dilation, taps, 1 if would_spill else choose_unroll(taps), overhangs
        return PoolAxis(inputs, outputs, *map(tl.constexpr, constants))


class MaxPool2d(Pool):
    """The largest element of each window."""

    return_indices: bool = False

    saves = 1  # each maximum's number in its window if one byte can hold it, or else PyTorch's flat index

    @classmethod
    @memoised
    def parse(
        cls, kernel_size: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes, ceil_mode: bool, indices: bool
    ) -> Self:
        window = _window(cls.name, kernel_size, stride, padding, dilation)
        return cls(*window, ceil_mode=bool(ceil_mode), return_indices=bool(indices))

    def reference(self, input: Tensor) -> Any:
        function: Any = F.max_pool2d_with_indices if self.return_indices else F.max_pool2d
        return function(input, self.size, self.stride, self.padding, self.dilation, self.ceil_mode)

    def outputs(self, input: Tensor) -> Specs:
        (y,) = super().outputs(input)
        assert y is not None
        if self.return_indices:
            return y, y._replace(dtype=torch.int64), None
        return y, y._replace(dtype=torch.uint8 if self.size[0] * self.size[1] <= _NO_TAP else torch.int64)

    def reference_saved(self, input: Tensor) -> Tensors:
        _, indices = self.with_(return_indices=True).reference(input)
        (top, left), width = self._corners(indices), input.shape[-1]
        row, column = (indices // width - top) // self.dilation[0], (indices % width - left) // self.dilation[1]
        return [row * self.size[1] + column]

    def reference_backward(self, douts: Sequence[Tensor], kept: Sequence[Tensor], specs: Sequence[Spec]) -> Tensors:
        (dy,), (indices,), shape = douts, kept, specs[0].shape
        area = shape[-2] * shape[-1]
        if indices.dtype == torch.uint8:
            (top, left), taps = self._corners(indices), indices.long()
            row, column = top + taps // self.size[1] * self.dilation[0], left + taps % self.size[1] * self.dilation[1]
            indices = torch.where(taps == _NO_TAP, area, row * shape[-1] + column)
        indices = torch.where((indices < 0) | (indices > area), area, indices)  # a last slot takes the empty windows
        indices = indices.flatten(-2)
        sums = dy.new_zeros((*shape[:-2], area + 1)).scatter_add(-1, indices, dy.reshape(indices.shape))
        return [sums[..., :area].reshape(shape)]

    def _corners(self, y: Tensor) -> tuple[Tensor, Tensor]:
        top, left = (torch.arange(y.shape[i - 2], device=y.device) * self.stride[i] - self.padding[i] for i in (0, 1))
        return top[:, None], left


class AvgPool2d(Pool):
    """The mean of each window."""

    @classmethod
    @memoised
    def parse(
        cls,
        kernel_size: Sizes,
        stride: Sizes | None,
        padding: Sizes,
        ceil_mode: bool,
        count_pad: bool,
        divisor: int | None,
    ) -> Self:
        if divisor is not None and (divisor := checks.integer(cls.name, "divisor_override", divisor)) == 0:
            raise RuntimeError("avg_pool2d(): divisor must be not zero")
        window = _window(cls.name, kernel_size, stride, padding, 1)
        return cls(*window, ceil_mode=bool(ceil_mode), count_include_pad=bool(count_pad), divisor_override=divisor)

    def reference(self, input: Tensor) -> Tensor:
        window = self.size, self.stride, self.padding
        return F.avg_pool2d(input, *window, self.ceil_mode, self.count_include_pad, self.divisor_override)


class AdaptiveAvgPool2d(Pool):
    """The means of windows that give a result of `size`."""

    @classmethod
    def parse(cls, x: Tensor, output_size: int | Sequence[int | None] | None) -> Self:
        """None keeps the input's size."""
        checks.check_tensors(cls.name, input=x)
        sizes = output_size if isinstance(output_size, tuple | list) else (output_size, output_size)
        if len(sizes) != 2 or any(isinstance(size, int) and size < 0 for size in sizes):
            # The type of this error depends on PyTorch's version, so PyTorch raises it.
            F.adaptive_avg_pool2d(torch.empty(1, 1, 1, 1, device="cpu"), output_size)  # type: ignore[arg-type]
        if x.dim() < 3 and sizes is output_size:
            raise ValueError(f"{cls.name}(): Input dimension should be at least 3, but its shape is {tuple(x.shape)}")
        kept = [x.shape[dim] if size is None else size for dim, size in zip((-2, -1), sizes, strict=True)]
        return cls.of(checks.per_dimension(cls.name, "output_size", kept, 2, 0))

    def reference(self, input: Tensor) -> Tensor:
        return F.adaptive_avg_pool2d(input, (self.size[0], self.size[1]))

    def covers(self, sizes: Sequence[int]) -> bool:
        return True

    def window(self, dim: int, inputs: int, outputs: int) -> tuple[int, int]:
        """Even windows are ordinary ones, which need no divisions."""
        return (0, 0) if inputs % outputs else (inputs // outputs, inputs // outputs)

    def result_sizes(self, shape: Sequence[int]) -> Sequence[int]:
        if len(shape) not in (3, 4) or any(size == 0 for size in shape[-2:]):  # PyTorch raises, as in `parse`
            F.adaptive_avg_pool2d(torch.empty((), device="cpu").expand(tuple(shape)), 2)
        return self.size


def _window(
    op: str, kernel_size: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes
) -> tuple[_Pair, _Pair, _Pair, _Pair]:
    size = checks.per_dimension(op, "kernel_size", kernel_size, 2, 1)
    pads = checks.per_dimension(op, "padding", padding, 2, 0)
    if pads[0] > size[0] // 2 or pads[1] > size[1] // 2:
        raise RuntimeError(f"{op}(): pad should be at most half of kernel size, but got pad={pads} and {size=}")
    absent = stride is None or (isinstance(stride, tuple | list) and not stride)
    steps = size if absent else checks.per_dimension(op, "stride", stride, 2, 1)
    return size, steps, pads, checks.per_dimension(op, "dilation", dilation, 2, 1)


def _batched(*tensors: Tensor | None) -> list[Any]:
    return [tensor if tensor is None or tensor.dim() == 4 else tensor[None] for tensor in tensors]


def _operands(*tensors: Tensor | None) -> list[Strided | None]:
    """With the channel as the last coordinate, a position's address is worked out once for all channels."""
    return [None if x is None else strided(x.movedim(1, -1)) for x in tensors]


def _tiled(written: Tensor, height: int, width: int, index: tl.dtype) -> tuple[tuple[int], dict[str, object]]:
    """The grid and the kernel's arguments for it, for images of `height` x `width` positions."""
    images, channels = written.shape[:2]
    block_m, block_n = choose_tile(channels, runs_across(written, [1]), written.element_size())
    blocks_m = cdiv(channels, block_m)
    tiling = Tiling(
        channels=hinted(channels),
        images=opaque(images),
        sizes=by_multiplying((height, width), index),
        blocks_m=by_multiplying((blocks_m,), index),
        EVEN=tl.constexpr(channels % block_m == 0),
        INDEX=tl.constexpr(index),
    )
    grid = (blocks_m * cdiv(images * height * width, block_n),)
    return grid, {"tiling": tiling, "BLOCK_M": block_m, "BLOCK_N": block_n}


def max_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    *,
    out: Tensor | None = None,
    saved: Tensor | None = None,
) -> Tensor:
    """The largest element of each window.

    `saved`, of the result's shape, receives where it was: PyTorch's indices if it is int64, or, for windows of
    up to 255 elements, the element's number in its window if it is uint8.
    """
    op = MaxPool2d.parse(kernel_size, stride, padding, dilation, ceil_mode, _is_indices(saved))
    return op.run(input, out=(out, saved))[0] if op.return_indices else op.run(input, out=out, saved=saved)


def avg_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """The mean of each window."""
    op = AvgPool2d.parse(kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)
    return op.run(input, out=out)


def adaptive_avg_pool2d(input: Tensor, output_size: int | Sequence[int | None], *, out: Tensor | None = None) -> Tensor:
    """The means of windows that give `output_size`. None keeps the input's size."""
    return AdaptiveAvgPool2d.parse(input, output_size).run(input, out=out)


def max_pool2d_backward(
    grad_output: Tensor,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    *,
    saved: Tensor,
    out: Tensor | None = None,
    accumulate: bool = False,
) -> Tensor:
    """The gradient of `max_pool2d`'s input, from the `saved` that it filled."""
    checks.check_tensors("max_pool2d_backward", saved=saved)
    op = MaxPool2d.parse(kernel_size, stride, padding, dilation, ceil_mode, _is_indices(saved))
    where = {"result": (None, saved)} if op.return_indices else {"saved": saved}
    return op.run_backward(grad_output, input, out=out, accumulate=accumulate, **where)


def avg_pool2d_backward(
    grad_output: Tensor,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    out: Tensor | None = None,
    accumulate: bool = False,
) -> Tensor:
    """The gradient of `avg_pool2d`'s input."""
    op = AvgPool2d.parse(kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)
    return op.run_backward(grad_output, input, out=out, accumulate=accumulate)


def adaptive_avg_pool2d_backward(
    grad_output: Tensor,
    input: Tensor,
    output_size: int | Sequence[int | None],
    *,
    out: Tensor | None = None,
    accumulate: bool = False,
) -> Tensor:
    """The gradient of `adaptive_avg_pool2d`'s input."""
    return AdaptiveAvgPool2d.parse(input, output_size).run_backward(grad_output, input, out=out, accumulate=accumulate)


def _is_indices(saved: object) -> bool:
    return isinstance(saved, Tensor) and saved.dtype == torch.int64
