"""Level 1: `unfold` (im2col) and `fold` (col2im), as PyTorch defines them. Each is the other's gradient."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewise.kernels import checks, reference
from tilewise.kernels.blocks.epilogue import Epilogue
from tilewise.kernels.conv.geometry import Geometry, Sizes, per_dimension
from tilewise.kernels.conv.tapwise import launcher as tapwise
from tilewise.kernels.runtime import Workspace, replayed, uses_kernels

Pair = tuple[int, ...]


def unfold(
    input: Tensor,
    kernel_size: Sizes,
    dilation: Sizes = 1,
    padding: Sizes = 0,
    stride: Sizes = 1,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Every window of input [batch, channels, height, width] as a column: [batch, channels * taps, windows]."""
    window: tuple[Pair, Pair, Pair, Pair] = parse(
        "unfold", input, kernel_size=kernel_size, dilation=dilation, padding=padding, stride=stride
    )
    checks.check_writable("unfold", {"out": out}, {"input": input})
    if uses_kernels(input, out):
        columns = run_unfold(None, input, *window, out)
        checks.mark_written(out)
        return columns
    with reference.as_launcher(input):
        return unfold_result(input, *window, out).copy_(torch.nn.functional.unfold(input, *window))


def fold(
    input: Tensor,
    output_size: Sizes,
    kernel_size: Sizes,
    dilation: Sizes = 1,
    padding: Sizes = 0,
    stride: Sizes = 1,
    *,
    out: Tensor | None = None,
    accumulate: bool = False,
) -> Tensor:
    """The sum of the windows in input [batch, channels * taps, windows], as images of `output_size`.

    With `accumulate`, it is added to `out`.
    """
    named = {"kernel_size": kernel_size, "dilation": dilation, "padding": padding, "stride": stride}
    window: tuple[Pair, Pair, Pair, Pair, Pair] = parse("fold", input, output_size=output_size, **named)
    checks.check_accumulate("fold", accumulate, out)
    checks.check_writable("fold", {"out": out}, {"input": input})
    if uses_kernels(input, out):
        image = run_fold(None, input, *window, out, accumulate)
        checks.mark_written(out)
        return image
    with reference.as_launcher(input):
        image = fold_result(input, *window, out)
        return reference.deliver(torch.nn.functional.fold(input, *window), image, accumulate)


def parse(op: str, x: Tensor, **arguments: Any) -> Any:
    """Each argument as a pair."""
    if not isinstance(x, Tensor):
        checks.check_tensors(op, input=x)
    for name, value in arguments.items():
        if isinstance(value, tuple | list) and len(value) != 2:
            raise RuntimeError(f"{op}(): {name} must be one integer or two, but got {tuple(value)}")
    return tuple(per_dimension(op, name, value, 2, 0 if name == "padding" else 1) for name, value in arguments.items())


def unfold_result(
    x: Tensor, kernel: Pair, dilation: Pair, padding: Pair, stride: Pair, out: Tensor | None = None
) -> Tensor:
    if x.dim() not in (3, 4) or any(size == 0 for size in x.shape[-3:]):
        raise RuntimeError(
            f"unfold(): input must be [batch, channels, height, width], or that without the batch, and only the "
            f"batch may be 0, but its shape is {tuple(x.shape)}"
        )
    windows = math.prod(_windows("unfold", x.shape[-2:], kernel, dilation, padding, stride))
    shape = (*x.shape[:-3], x.shape[-3] * math.prod(kernel), windows)
    return checks.result("unfold", "out", out, shape, x.dtype, x.device)


def fold_result(
    x: Tensor, sizes: Pair, kernel: Pair, dilation: Pair, padding: Pair, stride: Pair, out: Tensor | None = None
) -> Tensor:
    taps, windows = math.prod(kernel), math.prod(_windows("fold", sizes, kernel, dilation, padding, stride))
    if x.dim() not in (2, 3) or x.shape[-2] == 0 or x.shape[-2] % taps or x.shape[-1] != windows:
        raise RuntimeError(
            f"fold(): with output_size {tuple(sizes)} and kernel_size {tuple(kernel)}, input must be "
            f"[batch, channels * {taps}, {windows}], or that without the batch, but its shape is {tuple(x.shape)}"
        )
    return checks.result("fold", "out", out, (*x.shape[:-2], x.shape[-2] // taps, *sizes), x.dtype, x.device)


@replayed
def run_unfold(
    _: Workspace, x: Tensor, kernel: Pair, dilation: Pair, padding: Pair, stride: Pair, out: Tensor | None
) -> Tensor:
    columns, geometry = unfold_result(x, kernel, dilation, padding, stride, out), _geometry(dilation, padding, stride)
    sizes = geometry.result_sizes(x.shape[-2:], kernel)
    tapwise.unfold(_channels_last(x, 4), _channels_last(columns, 3), sizes, kernel, geometry, True)
    return columns


@replayed
def run_fold(
    _: Workspace,
    x: Tensor,
    sizes: Pair,
    kernel: Pair,
    dilation: Pair,
    padding: Pair,
    stride: Pair,
    out: Tensor | None,
    accumulate: bool,
) -> Tensor:
    image, geometry = (
        fold_result(x, sizes, kernel, dilation, padding, stride, out),
        _geometry(dilation, padding, stride),
    )
    columns, target = _channels_last(x, 3).unflatten(1, geometry.result_sizes(sizes, kernel)), _channels_last(image, 4)
    if image.numel():
        tapwise.fold(columns, kernel, geometry, True, Epilogue(target, residual=target if accumulate else None))
    return image


def _geometry(dilation: Pair, padding: Pair, stride: Pair) -> Geometry:
    return Geometry(stride, padding, padding, dilation)


def _windows(op: str, sizes: Sequence[int], kernel: Pair, dilation: Pair, padding: Pair, stride: Pair) -> list[int]:
    counts = _geometry(dilation, padding, stride).result_sizes(sizes, kernel)
    if any(count < 1 for count in counts):
        raise RuntimeError(
            f"{op}(): kernel_size {tuple(kernel)} with dilation {tuple(dilation)} is larger than the image, "
            f"which has size {tuple(sizes)} and padding {tuple(padding)}"
        )
    return counts


def _channels_last(x: Tensor, batched_dims: int) -> Tensor:
    return (x if x.dim() == batched_dims else x[None]).movedim(1, -1)
