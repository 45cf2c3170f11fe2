"""What can be known of a call without timing it: its memory, its launches and its work."""

import gc
import math
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from tilewise.benchmarks.run.workload import Inputs
from tilewise.kernels.runtime import Launch
from tilewise.kernels.runtime.introspection import OperatorCall, OperatorMode, is_plain, tensors_in
from tilewise.kernels.runtime.traffic import bytes_moved, only_renames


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


class Tally(OperatorMode):
    """Follows PyTorch's operators on the CPU. Each counts as one launch that moves each operand once.

    The interpreter leaves a launch's tensors in reference cycles. Keep the collector off meanwhile: they then stay
    in its youngest generation, which takes no time to sweep after each launch.
    """

    def __init__(self, launches: list[Launch]) -> None:
        super().__init__()
        self.recorded = launches
        self.launches = self.multiplies = self.bytes_moved = self.live_bytes = self.peak_bytes = 0
        self.missed_a_kernel = False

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

    def handle(self, call: OperatorCall) -> object:
        self._collect()
        name, result = call.name, call.run()
        if only_renames(call):
            return result
        read, written = ([x for x in tensors_in(tree) if is_plain(x) and x.is_cpu] for tree in (call.arguments, result))
        if name == "copy_" and call.arguments["self"].data_ptr() == call.arguments["src"].data_ptr():
            # The interpreter copies each argument onto itself. Outside `launch`, nobody counted that kernel.
            self.missed_a_kernel |= not self.recorded
            return result
        known = {x.untyped_storage().data_ptr() for x in read}
        for storage in (y.untyped_storage() for y in written):
            if storage.data_ptr() not in known:
                self._change(storage.nbytes())
                weakref.finalize(storage, self._change, -storage.nbytes())
        if (moved := bytes_moved(call, result, "cpu")) is not None:
            self.launches += 1
            self.multiplies += _multiplies(call, written[0])
            self.bytes_moved += moved
        return result

    def _change(self, nbytes: int) -> None:
        self.live_bytes += nbytes
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)


def _multiplies(call: OperatorCall, result: Tensor) -> int:
    """Of products and convolutions. PyTorch's own counter takes a grouped weight gradient for a dense one."""
    given = call.arguments
    if call.name in ("mm", "bmm", "addmm", "baddbmm"):
        return result.numel() * given["batch2" if call.name == "baddbmm" else "mat2"].shape[-2]
    if call.name in ("convolution", "convolution_backward"):
        positions = given["input"] if given["transposed"] else given.get("grad_output", result)
        products = sum(given["output_mask"][:2]) if "output_mask" in given else 1
        return positions.numel() * math.prod(given["weight"].shape[1:]) * products
    return 0
