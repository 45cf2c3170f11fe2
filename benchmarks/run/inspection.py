"""Compile the kernels that the suites' full-size cases select, without a GPU, and judge the machine code."""

import gc
import math
import multiprocessing
from collections import Counter
from collections.abc import Generator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, NamedTuple

from tilewise.benchmarks.declare import Case, Suite
from tilewise.benchmarks.run.plan import quick_cases
from tilewise.benchmarks.run.workload import cause_of, run_ours
from tilewise.kernels.runtime import Launch, Target, compiling_for, offline
from tilewise.kernels.runtime.offline import MachineCode


class Variant(NamedTuple):
    """A launch, and the case that made it."""

    call: Launch
    origin: str

    @property
    def dtype(self) -> str:
        return str(self.call.tensors[0].dtype).removeprefix("torch.")

    @property
    def tile(self) -> dict[str, Any]:
        """The compile-time sizes and names. Flags, such as which operand is transposed, do not make a new tile."""
        constants = {p.name: self.call.arguments[p.name] for p in self.call.kernel.params if p.is_constexpr}
        sizes = {name: value for name, value in constants.items() if type(value) in (int, str, tuple)}
        return {**sizes, "warps": self.call.options["num_warps"], "stages": self.call.options["num_stages"]}

    @property
    def is_large(self) -> bool:
        """Whether, if it is a product, only pipelined tensor cores can keep up with memory.

        Operands of M x K and K x N elements and a result of M x N give M N K as the root of their product.
        """
        if len(tensors := self.call.tensors) < 3:
            return False
        a, b, result = tensors[0], tensors[1], max(x.numel() for x in tensors[2:])
        if a.dim() == b.dim() == 2 and a.shape[1] == b.shape[0]:
            result = min(result, a.shape[0] * b.shape[1])  # a split reduction writes a stack of results
        multiplies = math.sqrt(a.numel() * b.numel() * result)
        return multiplies >= max(2**28, 32 * (a.numel() + b.numel() + result))

    @property
    def demand(self) -> tuple[int, ...]:
        """Of launches that share a tile, the one with the most to do is the likeliest to show a fault."""
        functions = sum(hasattr(value, "fn") for value in self.call.arguments.values())
        return self.is_large, functions, len(self.call.tensors), sum(x.numel() for x in self.call.tensors)


class Finding(NamedTuple):
    code: MachineCode | None  # None if it did not compile
    faults: list[str]


def collect(
    suites: Sequence[Suite], target: Target, everything: bool = False, quick: bool = False
) -> tuple[list[Variant], list[str]]:
    """One variant for each kernel, dtype and tile, or every one; and the cases that failed before a launch."""
    chosen: dict[Any, Variant] = {}
    failures = []
    for suite in suites:
        cases = [case for case in suite.cases if case.role != "small"]
        for case in quick_cases([case for case in cases if case.role == "report"]) if quick else cases:
            origin = f"{suite.name}: {case.name}"
            try:
                for variant in (Variant(call, origin) for call in _launches(suite, case, target)):
                    key = (variant.call.kernel, variant.dtype, *variant.tile.values())
                    key = offline.variant(variant.call, target) if everything else key
                    if key not in chosen or variant.demand > chosen[key].demand:
                        chosen[key] = variant
            except Exception as error:
                failures.append(f"{origin}: {cause_of(error)}")
    return sorted(chosen.values(), key=lambda v: (v.call.name, v.dtype, str(v.tile))), failures


def sample(variants: Sequence[Variant], count: int) -> list[Variant]:
    """Spread over the kernels, largest tiles first, since those are what another card may have no room for."""
    by_size = sorted(variants, key=lambda v: -math.prod(max(n, 1) for n in v.tile.values() if type(n) is int))
    seen: Counter[str] = Counter()
    turns = []
    for variant in by_size:
        turns.append(seen[variant.call.name])
        seen[variant.call.name] += 1
    return [variant for _, variant in sorted(zip(turns, by_size, strict=True), key=lambda pair: pair[0])][:count]


def faults_of(code: MachineCode, target: Target, is_large: bool, stages_asked: int) -> list[str]:
    """Every target must have room for the tile. The tuned one, sm_90, must also get fast code."""
    faults = {f"needs over {target.shared_memory} bytes of shared memory": code.shared_memory > target.shared_memory}
    if target.name == "sm_90":
        large_product = is_large and code.multiplies
        faults |= {
            f"spills {code.spilled_bytes} bytes": code.spilled_bytes > 0,
            "tensor-core instructions are serialised (C7515)": code.serialised,
            "a large product is off the tensor cores": large_product and not code.tensor_instruction,
            # Two stages are one buffer, which a kernel that is usually idle may ask for.
            "a large product is not pipelined": large_product and code.stages < 2 < stages_asked,
        }
    return [fault for fault, found in faults.items() if found]


def examine_all(variants: Sequence[Variant], target: Target, jobs: int) -> Generator[Finding, None, None]:
    """A finding for each variant, in order."""
    _queue[:] = [(variant, target) for variant in variants]
    if jobs == 1 or len(variants) < 2:
        yield from map(_examine, range(len(variants)))
        return
    # Kernels cannot be pickled, so the workers inherit the queue by forking and are sent positions in it.
    # They must not collect inherited garbage: freeing a CUDA graph or tensor fails in a forked process.
    pool = ProcessPoolExecutor(min(jobs, len(variants)), multiprocessing.get_context("fork"), gc.freeze)
    try:
        for future in [pool.submit(_examine, index) for index in range(len(variants))]:
            try:
                yield future.result()
            except BrokenProcessPool:
                yield Finding(None, ["the compiler crashed, here or nearby: --jobs 1 shows where"])
    finally:
        pool.shutdown(cancel_futures=True)


_queue: list[tuple[Variant, Target]] = []


def _examine(index: int) -> Finding:
    variant, target = _queue[index]
    try:
        code = offline.examine(variant.call, target, disassemble=False)
    except Exception as error:
        return Finding(None, [f"does not compile: {cause_of(error)}"])
    return Finding(code, faults_of(code, target, variant.is_large, variant.call.options["num_stages"]))


def _launches(suite: Suite, case: Case, target: Target) -> list[Launch]:
    with compiling_for(target) as launches:
        run_ours(suite, case, "meta")
    return launches
