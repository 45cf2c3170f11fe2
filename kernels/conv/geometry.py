"""A convolution's arguments: what they mean, whether they are valid, and the shape and format of the result."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from tilewise.kernels.protocol.checks import Sizes, integer, per_dimension
from tilewise.kernels.protocol.spec import is_channels_last
from tilewise.kernels.runtime.memo import memoised


class Geometry(NamedTuple):
    """All of PyTorch's arguments, with one entry for each spatial dimension.

    Padding may differ at the two ends. That covers "same" with an even kernel, and `output_padding`, which is
    less padding after a transposed convolution.
    """

    stride: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int = 1
    transposed: bool = False

    @property
    def rank(self) -> int:
        return len(self.stride)

    @property
    def name(self) -> str:
        return f"conv{'_transpose' if self.transposed else ''}{self.rank}d"

    @property
    def channel_dim(self) -> int:
        """Counted from the end, so that it serves unbatched tensors too."""
        return -1 - self.rank

    @property
    def per_axis(self) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
        return self.stride, self.before, self.after, self.dilation

    def result_sizes(self, sizes: Sequence[int], kernel: Sequence[int]) -> list[int]:
        found = []
        for n, k, stride, before, after, dilation in zip(sizes, kernel, *self.per_axis, strict=False):
            margin = dilation * (k - 1) - before - after
            found.append((n - 1) * stride + margin + 1 if self.transposed else (n - margin - 1) // stride + 1)
        return found

    def adjoint(self, sizes: Sequence[int], kernel: Sequence[int]) -> "Geometry":
        """The convolution that takes this one's result back to an input of `sizes`: its input gradient."""
        if self.transposed:
            return Geometry(*self.per_axis, self.groups, False)
        rows = zip(sizes, kernel, *self.per_axis, strict=True)
        after = tuple(a - (n + b + a - d * (k - 1) - 1) % s for n, k, s, b, a, d in rows)
        return Geometry(self.stride, self.before, after, self.dilation, self.groups, True)


@memoised
def parse(
    rank: int,
    kernel: Sequence[int],
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
    transposed: bool = False,
    output_padding: Sizes = 0,
) -> Geometry:
    """Check PyTorch's arguments. Only a named padding depends on the `kernel`'s sizes."""
    op = f"conv_transpose{rank}d" if transposed else f"conv{rank}d"
    strides = per_dimension(op, "stride", stride, rank, 1)
    dilations = per_dimension(op, "dilation", dilation, rank, 1)
    groups = integer(op, "groups", groups, 1)
    if isinstance(padding, str) and not transposed:
        return Geometry(strides, *_named_padding(op, padding, kernel, strides, dilations), dilations, groups)
    before = per_dimension(op, "padding", padding, rank, 0)
    if not transposed:
        return Geometry(strides, before, before, dilations, groups)
    extra = per_dimension(op, "output_padding", output_padding, rank, 0)
    if any(n >= max(s, d) for n, s, d in zip(extra, strides, dilations, strict=True)):
        raise RuntimeError(
            f"{op}(): output_padding {extra} must be smaller than either stride {strides} or dilation {dilations}"
        )
    return Geometry(strides, before, tuple(p - n for p, n in zip(before, extra, strict=True)), dilations, groups, True)


def _named_padding(
    op: str, name: str, kernel: Sequence[int], stride: tuple[int, ...], dilation: tuple[int, ...]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    if name not in ("same", "valid"):
        raise RuntimeError(f"{op}(): padding must be integers, 'same' or 'valid', but got {name!r}")
    if name == "same" and any(s != 1 for s in stride):
        raise RuntimeError(f"{op}(): padding='same' needs a stride of 1, but got {stride}")
    totals = [d * (k - 1) if name == "same" else 0 for k, d in zip(kernel, dilation, strict=False)]
    return tuple(n // 2 for n in totals), tuple(n - n // 2 for n in totals)


def result_shape(x: Sequence[int], weight: Sequence[int], geometry: Geometry) -> tuple[int, ...]:
    """The result's shape, from those of the input and the weight, once they are found to fit."""
    op, rank, groups = geometry.name, geometry.rank, geometry.groups
    if len(weight) != rank + 2:
        raise RuntimeError(f"{op}(): weight must have {rank + 2} dimensions, but has shape {tuple(weight)}")
    if len(x) not in (rank + 1, rank + 2):
        raise RuntimeError(
            f"{op}(): expected {rank + 1}D (unbatched) or {rank + 2}D (batched) input, but got shape {tuple(x)}"
        )
    batch, channels, sizes, kernel = x[: -1 - rank], x[-1 - rank], x[-rank:], weight[2:]
    if weight[0] < groups or weight[0] % groups:
        raise RuntimeError(
            f"{op}(): with groups={groups}, weight's first dimension must be a positive multiple of {groups}, "
            f"but its shape is {tuple(weight)}"
        )
    expected, produced = (weight[0], weight[1] * groups) if geometry.transposed else (weight[1] * groups, weight[0])
    if channels != expected:
        raise RuntimeError(
            f"{op}(): with groups={groups} and weight {tuple(weight)}, expected input {tuple(x)} to have "
            f"{expected} channels, but it has {channels}"
        )
    if any(k == 0 for k in kernel) or produced == 0:
        raise RuntimeError(f"{op}(): weight must not be empty, but has shape {tuple(weight)}")
    if any(n == 0 for n in sizes) and all(n != 0 for n in (*batch, channels)):
        raise RuntimeError(f"{op}(): only input's batch or channels may be 0, but its shape is {tuple(x)}")
    found = geometry.result_sizes(sizes, kernel)
    if any(n < 1 for n in found):
        reason = "the padding removes the whole result" if geometry.transposed else "the kernel is larger than that"
        raise RuntimeError(
            f"{op}(): input has size {tuple(sizes)} and padding {geometry.before}, and with kernel size "
            f"{tuple(kernel)} and dilation {geometry.dilation} {reason}"
        )
    return (*batch, produced if channels else 0, *found)  # as in PyTorch, no channels in give none out


def result_is_channels_last(x: Tensor, weight: Tensor) -> bool:
    """The one rule for the result's format. As in PyTorch, only a batched 2d or 3d input has a format."""
    return is_channels_last(weight, (3, 4, 5)) or (x.dim() == weight.dim() and is_channels_last(x))
