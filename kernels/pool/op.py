"""What a call of a pooling means: its windows, its checks, its results' shapes, and its PyTorch reference."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._prims_common import suggest_memory_format

from tilewise.kernels import checks, reference
from tilewise.kernels.blocks.rows import integer, result_in_format

Size = int | Sequence[int]

# What `saved` says of each maximum: its number in the window if one byte can, or else PyTorch's flat index.
TAPS, INDICES = torch.uint8, torch.int64


class Pool(NamedTuple):
    """The sequences are (height, width)."""

    op: str  # max_pool2d, avg_pool2d or adaptive_avg_pool2d
    size: Sequence[int]  # of the window; for adaptive pooling, of the result
    stride: Sequence[int] = (1, 1)
    padding: Sequence[int] = (0, 0)
    dilation: Sequence[int] = (1, 1)
    ceil_mode: bool = False
    count_include_pad: bool = True
    divisor_override: int | None = None

    @property
    def least_saved(self) -> torch.dtype | None:
        """The dtype of the least that backward needs. 255 stands for a window that is all padding."""
        if self.op != "max_pool2d":
            return None
        return TAPS if self.size[0] * self.size[1] <= 255 else INDICES

    def reference(self, x: Tensor, return_indices: bool = False) -> Any:
        size, stride, padding, dilation = (list(pair) for pair in self[1:5])
        if self.op == "max_pool2d":
            function: Any = F.max_pool2d_with_indices if return_indices else F.max_pool2d
            return function(x, size, stride, padding, dilation, self.ceil_mode)
        if self.op == "avg_pool2d":
            return F.avg_pool2d(x, size, stride, padding, self.ceil_mode, self.count_include_pad, self.divisor_override)
        return F.adaptive_avg_pool2d(x, (size[0], size[1]))

    def output_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        adaptive = self.op == "adaptive_avg_pool2d"
        if len(shape) not in (3, 4) or any(size == 0 for size in shape[-2 if adaptive else -3 :]):
            raise RuntimeError(
                f"{self.op}(): Expected 3D or 4D (batch mode) tensor with optional 0 dim batch size for input, "
                f"but got: {list(shape)}"
            )
        if adaptive:
            return (*shape[:-2], *self.size)
        sizes = []
        for length, size, stride, padding, dilation in zip(shape[-2:], *self[1:5], strict=True):
            count = (length + 2 * padding - dilation * (size - 1) - 1 + self.ceil_mode * (stride - 1)) // stride + 1
            # The last window must not start in the padding.
            sizes.append(count - 1 if self.ceil_mode and (count - 1) * stride >= length + padding else count)
        if sizes[0] < 1 or sizes[1] < 1:
            raise RuntimeError(
                f"{self.op}(): Given input size {list(shape)}, the calculated output size {sizes} is too small"
            )
        return (*shape[:-2], *sizes)


def sliding(
    op: str,
    kernel_size: Size,
    stride: Size | None,
    padding: Size,
    dilation: Size,
    ceil_mode: bool,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Pool:
    size = _pair(op, "kernel_size", kernel_size, 1)
    absent = stride is None or (isinstance(stride, tuple | list) and not stride)
    steps = size if absent else _pair(op, "stride", stride, 1)
    pads, gaps = _pair(op, "padding", padding, 0), _pair(op, "dilation", dilation, 1)
    if pads[0] > size[0] // 2 or pads[1] > size[1] // 2:
        raise RuntimeError(f"{op}(): pad should be at most half of kernel size, but got pad={pads} and {size=}")
    if divisor_override is not None:
        divisor_override = integer(op, "divisor_override", divisor_override)
    if divisor_override == 0:
        raise RuntimeError(f"{op}(): divisor must be not zero")
    return Pool(op, size, steps, pads, gaps, bool(ceil_mode), bool(count_include_pad), divisor_override)


def adaptive(x: Tensor, output_size: int | Sequence[int | None] | None) -> Pool:
    op = "adaptive_avg_pool2d"
    checks.check_tensors(op, input=x)
    sizes = output_size if isinstance(output_size, tuple | list) else (output_size, output_size)
    if len(sizes) != 2 or any(isinstance(size, int) and size < 0 for size in sizes):
        # The type of this error depends on PyTorch's version, so PyTorch raises it.
        F.adaptive_avg_pool2d(torch.empty(1, 1, 1, 1, device="cpu"), output_size)  # type: ignore[arg-type]
    if x.dim() < 3 and sizes is output_size:
        raise ValueError(f"{op}(): Input dimension should be at least 3, but its shape is {tuple(x.shape)}")
    kept = [x.shape[dim] if size is None else size for dim, size in zip((-2, -1), sizes, strict=True)]
    return Pool(op, _pair(op, "output_size", kept, 0))


def _pair(op: str, name: str, value: Any, least: int) -> tuple[int, int]:
    values = value if isinstance(value, tuple | list) else (value,)
    if len(values) not in (1, 2):
        raise RuntimeError(f"{op}(): {name} must either be a single int, or a tuple of two ints, but got {value}")
    first, last = integer(op, name, values[0]), integer(op, name, values[-1])
    if first < least or last < least:
        raise RuntimeError(f"{op}(): {name} should be at least {least}, but got {value}")
    return first, last


def is_channels_last(x: Tensor) -> bool:
    return suggest_memory_format(x) == torch.channels_last


def forward_results(
    pool: Pool, x: Tensor, save: torch.dtype | None, out: Tensor | None = None, saved: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """Check the arguments, and give the tensors that `forward` writes. `save` is the dtype of the second."""
    shape = pool.output_shape(x.shape)
    y = result_in_format(pool.op, "out", out, x, shape, x.dtype)
    if saved is not None:
        save = _saved_dtype(pool, saved)
    return y, None if save is None else result_in_format(pool.op, "saved", saved, x, shape, save)


def backward_result(
    pool: Pool, dy: Tensor, saved: Tensor | None, shape: Sequence[int], channels_last: bool, out: Tensor | None = None
) -> Tensor:
    """`shape` and `channels_last` describe the forward call's input."""
    op = f"{pool.op}_backward"
    checks.check_shape(op, pool.output_shape(shape), grad_output=dy)
    if saved is not None:
        checks.result(op, "saved", saved, dy.shape, _saved_dtype(pool, saved), dy.device)
    if out is None and channels_last:
        return torch.empty(shape, dtype=dy.dtype, device=dy.device, memory_format=torch.channels_last)
    return checks.result(op, "out", out, shape, dy.dtype, dy.device)


def _saved_dtype(pool: Pool, saved: Tensor) -> torch.dtype:
    return saved.dtype if saved.dtype == pool.least_saved else INDICES


def reference_gradient(pool: Pool, dy: Tensor, saved: Tensor | None, shape: Sequence[int]) -> Tensor:
    """By PyTorch. It can be differentiated in turn."""
    if saved is None:
        return reference.vjp(pool.reference, [dy.new_zeros(shape)], dy)[0]
    area = shape[-2] * shape[-1]
    if saved.dtype == TAPS:
        top, left = _corners(pool, saved)
        down, across = saved.long() // pool.size[1], saved.long() % pool.size[1]
        indices = (top + down * pool.dilation[0]) * shape[-1] + left + across * pool.dilation[1]
        saved = torch.where(saved == 255, area, indices)
    spare = torch.where((saved < 0) | (saved > area), area, saved)  # a last slot takes the empty windows
    sums = dy.new_zeros((*shape[:-2], area + 1)).scatter_add(-1, spare.flatten(-2), dy.flatten(-2))
    return sums[..., :area].reshape(shape)


def as_saved(pool: Pool, indices: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """PyTorch's indices in the form that `dtype` stands for."""
    if dtype == INDICES:
        return indices
    top, left = _corners(pool, indices)
    return (indices // width - top) // pool.dilation[0] * pool.size[1] + (indices % width - left) // pool.dilation[1]


def _corners(pool: Pool, y: Tensor) -> tuple[Tensor, Tensor]:
    top, left = (torch.arange(y.shape[i - 2], device=y.device) * pool.stride[i] - pool.padding[i] for i in (0, 1))
    return top[:, None], left
