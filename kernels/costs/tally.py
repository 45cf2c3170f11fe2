"""Following a call on meta tensors: our launches, PyTorch's operators and the memory of both."""

import itertools
import sys
import traceback
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Self

import torch

from tilewise.kernels.costs import launches, operators
from tilewise.kernels.costs.cost import Cost, bytes_of
from tilewise.kernels.protocol.op import Op
from tilewise.kernels.runtime import H100, Launch, Workspace, recording
from tilewise.kernels.runtime.introspection import OperatorCall, OperatorMode, is_plain, tensors_in
from tilewise.kernels.runtime.settings import changed

_Owner = torch.UntypedStorage | Workspace


@contextmanager
def as_on_h100() -> Iterator[None]:
    """Meta tensors go to our kernels and to the operators that CUDA has. No launch runs."""
    with changed(target=H100, offline=True), operators.fused_as_on_cuda(), _CudaLayouts():
        yield


class _CudaLayouts(OperatorMode):
    def handle(self, call: OperatorCall) -> object:
        return operators.in_cuda_layout(call, call.run())


@dataclass
class _Allocation:
    size: int = 0
    is_used: bool = False  # host code also makes meta tensors only to work out shapes


class Tally(OperatorMode):
    """Counts what happens in its block, inside `as_on_h100`.

    Meta tensors have no values, so `nonzero` says what share of a gradient's rows our backward passes would keep.
    """

    def __init__(self, nonzero: float = 1.0) -> None:
        super().__init__()
        self.total = Cost()
        self.product_bytes = 0  # the operands of PyTorch's products, convolutions and attention
        self._nonzero, self._row_share = nonzero, 1.0
        self._tilings: list[launches.Tiling] = []
        self._allocations: weakref.WeakKeyDictionary[_Owner, _Allocation] = weakref.WeakKeyDictionary()
        self._changes: list[tuple[_Allocation, int]] = []  # 1 when it is allocated, and -1 when it is freed
        self._blocks = ExitStack()

    @property
    def peak_bytes(self) -> int:
        """The most that was alive at once, of what the block allocated."""
        return max(itertools.accumulate((sign * x.size for x, sign in self._changes if x.is_used), initial=0))

    @property
    def busy_sms(self) -> float | None:
        """The share of the SMs that work during our products."""
        offered = sum(tiling.multiplies / tiling.busy(H100) for tiling in self._tilings)
        return sum(tiling.multiplies for tiling in self._tilings) / offered if offered else None

    # What a subclass may extend.

    def add(self, source: Launch | OperatorCall, cost: Cost) -> None:
        self.total += cost

    def run(self, call: OperatorCall) -> object:
        return call.run()

    # The two kinds of event: a launch of ours, and an operator of PyTorch's.

    def append(self, call: Launch) -> None:
        """`recording` calls this for each launch. Storing the launch would keep its tensors alive."""
        if (share := launches.rows_left(call, self._nonzero)) is not None:
            self._row_share = share
        if tiling := launches.tiling_of(call, self._row_share):
            self._tilings.append(tiling)
        self._use(call.tensors)
        self.add(call, launches.launch_cost(call, self._row_share))

    def handle(self, call: OperatorCall) -> object:
        frames = {frame.f_code: frame for frame, _ in traceback.walk_stack(sys._getframe(1))}
        if Op.outputs.__code__ in frames:
            return call.run()  # a reference, which runs only for its shapes
        result = self.run(call)
        if taking := frames.get(Workspace.take.__code__):
            # Once it is replayed, a launcher holds all its scratch as one block, to its end.
            workspace = taking.f_locals["self"]
            self._allocation(workspace).size = workspace.needed
            self._allocation(workspace).is_used = True
            return result
        operands = _storages((call.args, call.kwargs))
        for storage in _storages(result):
            if storage not in operands:
                self._allocation(storage).size = storage.nbytes()
        if (cost := operators.operator_cost(call, result)).launches:
            self._use((call.args, call.kwargs, result))
            self.add(call, cost)
            if operators.is_product(call):
                self.product_bytes += bytes_of(call.args, result)
        return result

    def _allocation(self, owner: _Owner) -> _Allocation:
        """The owner's memory, which is freed when the owner is."""
        if owner not in self._allocations:
            allocation = self._allocations[owner] = _Allocation()
            self._changes.append((allocation, 1))
            weakref.finalize(owner, self._changes.append, (allocation, -1)).atexit = False
        return self._allocations[owner]

    def _use(self, tensors: object) -> None:
        for storage in _storages(tensors):
            if allocation := self._allocations.get(storage):
                allocation.is_used = True

    def __enter__(self) -> Self:
        self._blocks.enter_context(recording(self))  # type: ignore[arg-type]
        return super().__enter__()

    def __exit__(self, *error: object) -> None:
        self._blocks.close()
        super().__exit__(*error)


def _storages(tree: object) -> list[torch.UntypedStorage]:
    return [x.untyped_storage() for x in tensors_in(tree) if is_plain(x) and x.is_meta]
