"""What can be known of a full-size case without a GPU: its launches, its work and its memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakSet

import torch
from torch import Tensor
from triton import OutOfResources

from tilewise.benchmarks.declare import Case, Pass, Provider, Suite, is_pin
from tilewise.benchmarks.report.results import Row
from tilewise.benchmarks.run.timing import no_collection
from tilewise.benchmarks.run.workload import Contender, Inputs, run_ours
from tilewise.kernels.costs import Cost, Tally, as_on_h100
from tilewise.kernels.costs.cost import bytes_of
from tilewise.kernels.runtime import H100, INTERPRETING, compiling_for, offline
from tilewise.kernels.runtime.introspection import is_plain, tensors_in

# Up to these, the interpreter checks a case in about a second.
INTERPRETED = Cost(bytes=2**20, multiplies=2**25)
_MOST_WARPS = 32  # of a program


@contextmanager
def noting_saved_bytes(row: Row, inputs: Inputs, provider: Provider) -> Iterator[None]:
    """Put in `row` what autograd keeps for backward during the block. `Parameter`s are held anyway, and left out."""
    seen = WeakSet(x.untyped_storage() for x in tensors_in(inputs) if type(x) is torch.nn.Parameter)
    sizes = []

    def pack(x: Tensor) -> Tensor:
        if is_plain(x) and (storage := x.untyped_storage()) not in seen:
            seen.add(storage)
            sizes.append(storage.nbytes())
        return x.detach()  # a saved result would otherwise keep its own graph alive

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        yield
    if row.pass_ != "forward" and not provider.by_hand:
        row.saved_bytes = sum(sizes)


class Count:
    """One pass of one case on meta tensors, with the tiles that an H100 would get."""

    def __init__(self, suite: Suite, case: Case, pass_: Pass) -> None:
        self.suite, self.case, self.pass_ = suite, case, pass_
        with as_on_h100():
            self.inputs = Contender(suite, case, suite.provider("eager"), "meta").make_inputs()
        self.totals: list[Cost] = []
        self.least_bytes = self.least_multiplies = 0

    @property
    def is_small(self) -> bool:
        """Whether the interpreter can check the case too."""
        if not self.totals or self.inputs.nbytes > INTERPRETED.bytes:
            return False
        return all(total.fits(INTERPRETED) for total in self.totals)

    def fill(self, row: Row) -> None:
        """Count the row's provider."""
        if row.provider in self.suite.ours and any(map(is_pin, row.parameters)) and not INTERPRETING:
            self._check_fit(row.provider)
        with as_on_h100():
            contender = Contender(self.suite, self.case, self.suite.provider(row.provider), "meta")
            inputs = self.inputs.copy()
            with contender.active(self.pass_), noting_saved_bytes(row, inputs, contender.provider):
                call = contender.prepare(self.pass_, inputs)
                with no_collection(), Tally(self.suite.nonzero_rows(self.case)) as tally:
                    found = call()
        self.totals.append(tally.total)
        row.launches, row.bytes_moved, row.peak_bytes = tally.total.launches, tally.total.bytes, tally.peak_bytes
        row.multiplies = tally.total.multiplies or None  # a kernel that multiplies element by element must not show 0
        row.busy_sms = tally.busy_sms and round(tally.busy_sms, 4)
        if row.provider == "eager":
            self.least_multiplies = tally.total.multiplies
            self.least_bytes = tally.product_bytes or min(bytes_of(self.inputs, found), tally.total.bytes)

    def add_least(self, row: Row) -> None:
        """Put in `row` the least work that the job needs: what the suite declares, or else an estimate from eager.

        The estimate is eager's products with all else fused into them, or without any, each tensor moved once.
        """
        row.least_bytes = round(self.least_bytes if row.bytes is None else row.bytes) or None
        if self.least_multiplies:
            backward_share = {"forward": 0.0, "backward": 1.0, "forward+backward": 2 / 3}[self.pass_]
            needed = self.least_multiplies * (1 - backward_share * (1 - self.suite.nonzero_rows(self.case)))
            row.least_multiplies = round(needed if row.flops is None else row.flops / 2)

    def _check_fit(self, name: str) -> None:
        """Compile the provider's kernels, and raise if an H100 could not launch one. A swept pin may be any size."""
        with compiling_for(H100) as launches:
            run_ours(self.suite, self.case, "meta", [self.pass_], [name])
        for call in launches:
            if (warps := call.options["num_warps"]) > _MOST_WARPS:
                raise OutOfResources(warps, _MOST_WARPS, "warps")
            if (shared := offline.build(call, H100).metadata.shared) > H100.shared_memory:
                raise OutOfResources(shared, H100.shared_memory, "shared memory")
