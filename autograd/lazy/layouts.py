"""The shape, strides, dtype and device of a result that eager code does not compute.

Each function takes an operator's arguments. For a call that PyTorch may refuse it raises PyTorch's error, or returns
None and so leaves the last word to PyTorch.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from tilewise.kernels.blocks.broadcast import broadcast_shape, result_order

aten = torch.ops.aten
as_dense = torch._C._DisableTorchDispatch  # inside, PyTorch takes a lazy tensor for an ordinary one


class Layout(NamedTuple):
    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, meta: Tensor, device: torch.device) -> "Layout":
        return cls(meta.shape, meta.stride(), meta.dtype, device)

    @classmethod
    def contiguous(cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> "Layout":
        return cls.of(torch.empty(shape, dtype=dtype, device="meta"), device)

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)

    def fits(self, out: Tensor) -> bool:
        """Whether PyTorch would write such a result to `out` as it is."""
        overlaps = any(stride == 0 and size > 1 for size, stride in zip(out.shape, out.stride(), strict=True))
        with as_dense():
            can_cast = torch.can_cast(self.dtype, out.dtype)
        return out.shape == self.shape and out.device == self.device and can_cast and not overlaps


def like(
    x: Tensor,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    memory_format: torch.memory_format | None = None,
    **options: object,
) -> Layout:
    """As `torch.empty_like`, by PyTorch's C++. Its Python version for the meta device imports the compiler."""
    with as_dense():
        key = torch._C.DispatchKey.CompositeExplicitAutograd
        meta = aten.empty_like.default._op_dk(key, x, dtype=dtype, device="meta", memory_format=memory_format)
    return Layout.of(meta, x.device if device is None else resolve(device))


def resolve(device: torch.device | None) -> torch.device:
    """The device, with its index, that a factory would put a tensor on. It raises if there is none such."""
    return torch.empty(0, device=device).device


def _elementwise(a: Tensor | float, b: Tensor | float, alpha: float = 1) -> Layout | None:
    tensors = [x for x in (a, b) if isinstance(x, Tensor)]
    devices = {x.device for x in tensors if x.dim() or not x.is_cpu} or {tensors[0].device}
    if len(devices) > 1:
        return None
    with as_dense():
        dtype = torch.result_type(a, b)  # type: ignore[arg-type]
        if type(alpha) is not int or alpha != 1:
            torch.zeros((), dtype=dtype, device="cpu").add_(False, alpha=alpha)  # checks alpha
    shape = broadcast_shape("elementwise", tensors)
    meta = torch.empty_permuted(shape, result_order(shape, tensors), dtype=dtype, device="meta")
    return Layout.of(meta, devices.pop())


def _product(rank_a: int, rank_b: int) -> Callable[..., Layout | None]:
    def layout(*tensors: Tensor, **scales: float) -> Layout | None:
        *bias, a, b = tensors
        batch = max(rank_a - 2, 0)
        if (a.dim(), b.dim()) != (rank_a, rank_b) or (*a.shape[:batch], a.shape[-1]) != b.shape[: batch + 1]:
            return None
        shape = (*a.shape[:-1], *b.shape[batch + 1 :])
        if not _alike(*tensors) or (bias and bias[0].dim() > len(shape)):
            return None
        if bias and any(n not in (1, m) for n, m in zip(reversed(bias[0].shape), reversed(shape), strict=False)):
            return None
        return Layout.contiguous(shape, a.dtype, a.device)

    return layout


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: object) -> Layout | None:
    """An empty batch has the same checks and the same shape, and is not computed."""
    if not _alike(x, weight, x if bias is None else bias) or x.dim() < 3 or not x.numel():
        return None
    with as_dense():
        stand_ins = [None if t is None else t.new_empty(t.shape) for t in (weight, bias)]
        empty = aten.convolution(x.new_empty(0, *x.shape[1:]), *stand_ins, *geometry)
        order = suggest_memory_format(x)
        order = suggest_memory_format(weight) if order is torch.contiguous_format else order
    meta = torch.empty(x.shape[0], *empty.shape[1:], dtype=x.dtype, device="meta", memory_format=order)
    return Layout.of(meta, x.device)


def _alike(first: Tensor, *others: Tensor) -> bool:
    """Whether they are floats of one dtype, on one device."""
    return first.is_floating_point() and all((x.dtype, x.device) == (first.dtype, first.device) for x in others)


def _sum(x: Tensor, dims: list[int] | None = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Layout:
    with as_dense():  # the same sum over one element checks the arguments and gives the dtype
        dtype = torch.zeros([1] * x.dim(), dtype=x.dtype, device="cpu").sum(dims, dtype=dtype).dtype
    summed = {dim % max(x.dim(), 1) for dim in dims or range(x.dim())}
    shape = [1 if dim in summed else size for dim, size in enumerate(x.shape) if keepdim or dim not in summed]
    return Layout.contiguous(shape, dtype, x.device)


# For each operator that has a rule.
LAYOUTS: dict[object, Callable[..., Layout | None]] = {
    aten.add: _elementwise,
    aten.mul: _elementwise,
    aten.mm: _product(2, 2),
    aten.bmm: _product(3, 3),
    aten.mv: _product(2, 1),
    aten.dot: _product(1, 1),
    aten.addmm: _product(2, 2),
    aten.baddbmm: _product(3, 3),
    aten.addmv: _product(2, 1),
    aten.convolution: _convolution,
    aten.sum: _sum,
    aten.clone: like,
    aten._to_copy: like,
}
