"""`unfold` (im2col) and `fold` (col2im), as PyTorch defines them. Each is the other's gradient."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tilewise.kernels.blocks.epilogue import Epilogue
from tilewise.kernels.conv.geometry import Geometry
from tilewise.kernels.conv.tapwise import launcher as tapwise
from tilewise.kernels.protocol import checks
from tilewise.kernels.protocol.checks import Sizes
from tilewise.kernels.protocol.op import OnlyInput, Op, Specs, Tensors
from tilewise.kernels.protocol.spec import Spec


class Windows(Op):
    """Windows over images [batch, channels, height, width], and their columns [batch, channels * taps, windows]."""

    kernel_size: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[int, ...]
    stride: tuple[int, ...]

    replays = True
    strided = True
    Gradients = OnlyInput

    def keep(self, wanted: Sequence[bool], *tensors: Tensor | None) -> Tensors:
        return ()

    def gradients(self, *inputs: Tensor | None) -> Specs:
        return [None if x is None else Spec(x.shape, x.dtype) for x in inputs]

    @property
    def window(self) -> tuple[Sequence[int], ...]:
        return self.kernel_size, self.dilation, self.padding, self.stride

    @property
    def geometry(self) -> Geometry:
        return Geometry(self.stride, self.padding, self.padding, self.dilation)

    def counts(self, sizes: Sequence[int]) -> list[int]:
        """The windows down and across an image."""
        counts = self.geometry.result_sizes(sizes, self.kernel_size)
        if any(count < 1 for count in counts):
            raise RuntimeError(
                f"{self.name}(): kernel_size {self.kernel_size} with dilation {self.dilation} is larger than the "
                f"image, which has size {tuple(sizes)} and padding {self.padding}"
            )
        return counts

    def im2col(self, image: Tensor, columns: Tensor) -> None:
        counts = self.counts(image.shape[-2:])
        source, target = _channels_last(image, 4), _channels_last(columns, 3)
        tapwise.unfold(source, target, counts, self.kernel_size, self.geometry, taps_innermost=True)

    def col2im(self, columns: Tensor, image: Tensor, addend: Tensor | None = None) -> None:
        terms = _channels_last(columns, 3).unflatten(1, self.counts(image.shape[-2:]))
        epilogue = Epilogue(_channels_last(image, 4), residual=None if addend is None else _channels_last(addend, 4))
        tapwise.fold(terms, self.kernel_size, self.geometry, True, epilogue)


class Unfold(Windows):
    def reference(self, input: Tensor) -> Tensor:
        return torch.nn.functional.unfold(input, *self.window)  # type: ignore[arg-type]

    def outputs(self, input: Tensor) -> Spec:
        if input.dim() not in (3, 4) or any(size == 0 for size in input.shape[-3:]):
            raise RuntimeError(
                f"unfold(): input must be [batch, channels, height, width], or that without the batch, and only the "
                f"batch may be 0, but its shape is {tuple(input.shape)}"
            )
        rows, windows = input.shape[-3] * math.prod(self.kernel_size), math.prod(self.counts(input.shape[-2:]))
        return Spec((*input.shape[:-3], rows, windows), input.dtype)

    def forward(self, input: Tensor, out: Tensor) -> None:
        self.im2col(input, out)

    def backward(self, dy: Tensor, dx: Tensor) -> None:
        self.col2im(dy, dx)

    def reference_backward(self, douts: Sequence[Tensor], kept: Tensors, specs: Sequence[Spec]) -> Tensors:
        return [torch.nn.functional.fold(douts[0], specs[0].shape[-2:], *self.window)]  # type: ignore[arg-type]


class Fold(Windows):
    output_size: tuple[int, ...]

    may_overwrite = ("addend",)
    passes = ("addend",)

    def reference(self, input: Tensor, addend: Tensor | None = None) -> Tensor:
        image = torch.nn.functional.fold(input, self.output_size, *self.window)  # type: ignore[arg-type]
        return image if addend is None else image + addend

    def outputs(self, input: Tensor, addend: Tensor | None) -> Spec:
        shape, taps, windows = input.shape, math.prod(self.kernel_size), math.prod(self.counts(self.output_size))
        if len(shape) not in (2, 3) or shape[-2] == 0 or shape[-2] % taps or shape[-1] != windows:
            raise RuntimeError(
                f"fold(): with output_size {self.output_size} and kernel_size {self.kernel_size}, input must be "
                f"[batch, channels * {taps}, {windows}], or that without the batch, but its shape is {tuple(shape)}"
            )
        return Spec((*shape[:-2], shape[-2] // taps, *self.output_size), input.dtype)

    def forward(self, input: Tensor, addend: Tensor | None, out: Tensor) -> None:
        self.col2im(input, out, addend)

    def backward(self, dy: Tensor, dx: Tensor, _: None) -> None:
        self.im2col(dy, dx)

    def reference_backward(self, douts: Sequence[Tensor], kept: Tensors, specs: Specs) -> Tensors:
        return torch.nn.functional.unfold(douts[0], *self.window), None  # type: ignore[arg-type]


def _channels_last(x: Tensor, batched_dims: int) -> Tensor:
    return (x if x.dim() == batched_dims else x[None]).movedim(1, -1)


def parse(op: str, *arguments: Sizes) -> tuple[tuple[int, ...], ...]:
    """PyTorch's `arguments`, in the order of `Fold`'s fields, each as a pair."""
    named = dict(zip(("kernel_size", "dilation", "padding", "stride", "output_size"), arguments, strict=False))
    for name, value in named.items():
        if isinstance(value, tuple | list) and len(value) != 2:
            raise RuntimeError(f"{op}(): {name} must be one integer or two, but got {tuple(value)}")
    return tuple([checks.per_dimension(op, name, n, 2, 0 if name == "padding" else 1) for name, n in named.items()])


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
    return Unfold.of(*parse("unfold", kernel_size, dilation, padding, stride)).run(input, out=out)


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
    checks.check_accumulate("fold", accumulate, out)
    op = Fold.of(*parse("fold", kernel_size, dilation, padding, stride, output_size))
    return op.run(input, out if accumulate else None, out=out)
