"""What can be known of a call without timing it: its error, its memory, its launches and its work."""

import gc
import math
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from tilewise.benchmarks.run.workload import Inputs, is_plain, tensors_in
from tilewise.kernels.runtime import Launch

# Operators that start no kernel on a GPU, besides views and allocations.
_FREE = {"set_", "resize_", "_unsafe_view", "_local_scalar_dense", "scalar_tensor", "lift_fresh"}
_FILLS = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "fill_", "zero_"}


def errors(found: Sequence[Tensor | None], exact: Sequence[Tensor | None]) -> list[float]:
    """For each tensor, its largest error over its largest exact magnitude. None stands for a gradient of zeros."""
    if len(found) != len(exact):
        raise ValueError(f"it gave {len(found)} results and gradients, but the reference gave {len(exact)}")
    sizes = [0.0 if y is None else _largest(y.nan_to_num(0, 0, 0) if y.is_floating_point() else y) for y in exact]
    top = max(sizes, default=0.0)
    # A gradient that cancels exactly, such as that of a bias before a batch norm, is rounding noise throughout.
    scales = [(size if size > 1e-9 * top else top) or 1.0 for size in sizes]
    return [_distance(x, y) / scale for x, y, scale in zip(found, exact, scales, strict=True)]


def _distance(x: Tensor | None, y: Tensor | None) -> float:
    if x is None or y is None:
        return max((_largest(z) for z in (x, y) if z is not None), default=0.0)
    if x.shape != y.shape:
        raise ValueError(f"it gave the shape {tuple(x.shape)}, but the reference gave {tuple(y.shape)}")
    x, y = x.double(), y.double()
    return _largest((x - y).masked_fill((x == y) | (x.isnan() & y.isnan()), 0))


def _largest(x: Tensor) -> float:
    largest = float(x.double().abs().max()) if x.numel() else 0.0
    return math.inf if math.isnan(largest) else largest


@contextmanager
def saved_storages(inputs: Inputs) -> Iterator[dict[int, int]]:
    """The bytes, by address, of what autograd keeps for backward. `Parameter`s are held anyway, and left out."""
    parameters = {x.untyped_storage().data_ptr() for x in tensors_in(inputs) if type(x) is torch.nn.Parameter}
    saved: dict[int, int] = {}

    def pack(x: Tensor) -> Tensor:
        if is_plain(x) and (storage := x.untyped_storage()).data_ptr() not in parameters:
            saved[storage.data_ptr()] = storage.nbytes()
        return x.detach()  # a saved result would otherwise keep its own graph alive

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        yield saved


class Tally(TorchDispatchMode):
    """Follows PyTorch's operators on the CPU. Each counts as one launch that moves each operand once."""

    def __init__(self, launches: list[Launch]) -> None:
        super().__init__()
        self.recorded = launches
        self.launches = self.multiplies = self.bytes_moved = self.live_bytes = self.peak_bytes = 0
        self.missed_a_kernel = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import torch._dynamo, which takes seconds

    def __enter__(self) -> "Tally":
        # The interpreter leaves a launch's tensors in reference cycles. While the collector is off they stay in
        # its youngest generation, which takes no time to sweep after each launch.
        self.was_collecting = gc.isenabled()
        gc.disable()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        if self.was_collecting:
            gc.enable()
        super().__exit__(*error)

    def totals(self) -> tuple[int | None, int | None, int | None]:
        """Launches, multiplies and bytes moved, with those of our kernels."""
        self._collect()
        if self.missed_a_kernel:
            return None, None, None
        # Only matrix products are counted, so a kernel that multiplies element by element must not show 0.
        return self.launches, self.multiplies or None, self.bytes_moved

    def _collect(self) -> None:
        """Count finished launches and let them go, since they keep their tensors alive."""
        while self.recorded and (work := self.recorded[0].work) is not None:
            del self.recorded[0]
            gc.collect(0)
            self.launches += 1
            self.multiplies += work.multiplies
            self.bytes_moved += work.bytes_loaded + work.bytes_stored

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind is not Tensor for kind in types):
            return NotImplemented  # let a lazy constant turn the call into plain ones first
        self._collect()
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if func.is_view or name in _FREE or torch.Tag.inplace_view in func.tags:
            return result
        read, written = ([x for x in tensors_in(tree) if is_plain(x) and x.is_cpu] for tree in ((args, kwargs), result))
        if name == "copy_" and args[0].data_ptr() == args[1].data_ptr():
            # The interpreter copies each argument onto itself. Outside `launch`, nobody counted that kernel.
            self.missed_a_kernel |= not self.recorded
            return result
        known = {x.untyped_storage().data_ptr() for x in read}
        for storage in (y.untyped_storage() for y in written):
            if storage.data_ptr() not in known:
                self._change(storage.nbytes())
                weakref.finalize(storage, self._change, -storage.nbytes())
        if "empty" not in name and any(y.numel() for y in written):
            read = [] if name in _FILLS else read[1:] if name == "copy_" else read
            self.launches += 1
            self.multiplies += _multiplies(name, args, result)
            self.bytes_moved += sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in (*read, *written))
        return result

    def _change(self, nbytes: int) -> None:
        self.live_bytes += nbytes
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)


def _multiplies(name: str, args: Sequence[Any], result: Any) -> int:
    """Of products and convolutions. PyTorch's own counter takes a grouped weight gradient for a dense one."""
    if name in ("mm", "bmm", "addmm", "baddbmm"):
        return result.numel() * args[name not in ("mm", "bmm")].shape[-1]
    if name == "convolution":
        x, weight, transposed = args[0], args[1], args[6]
        return (x if transposed else result).numel() * math.prod(weight.shape[1:])
    if name == "convolution_backward":
        dy, x, weight, transposed, wanted = *args[:3], args[7], args[10]
        return (x if transposed else dy).numel() * math.prod(weight.shape[1:]) * sum(wanted[:2])
    return 0
