"""Timing on a GPU. Device time comes from graph replay, and host and wall time from the clock."""

import gc
import itertools
import math
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import ModuleType
from typing import NamedTuple

import numpy as np
import torch

from tilewise.benchmarks.report.results import Ceilings, Reading, Timing
from tilewise.kernels.runtime import Target, target_of

Call = Callable[[], object]
Context = Callable[[], AbstractContextManager[object]]

WARM_UP = 4  # calls: autotuners search in the first, our launchers record the second, and a block the third
_BURSTS = 4  # in a reading of the wall clock, so that starting and waiting count for little
_MOST_COPIES = 32  # enough to spread a replay's few microseconds of overhead thinly


class Entry(NamedTuple):
    """A provider that is ready to be timed."""

    calls: Sequence[Call]  # the same work, each on its own copy of the inputs
    context: Context
    graph: torch.cuda.CUDAGraph | None  # of all the calls, or None if they wait for the device
    timing: Timing

    def run(self) -> None:
        for call in self.calls if self.graph is None else [self.graph.replay]:
            call()


@contextmanager
def _warm(entry: Entry) -> Iterator[None]:
    """The entry's context, warmed up: entering it can drop cached launches, and a capture empties the allocator."""
    with entry.context():
        for _ in range(WARM_UP):
            entry.calls[0]()
        yield


@contextmanager
def no_collection() -> Iterator[None]:
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


def spread_of(samples: Sequence[float]) -> Reading:
    """The median and its percentiles. None is 0, which events can read around an empty graph and has no ratio."""
    return Reading(*(float(f"{max(value, 1e-6):.5g}") for value in np.percentile(samples, (20, 50, 80))))


class Clocked(NamedTuple):
    """What ordinary calls take, outside a CUDA graph."""

    host_us: Reading  # to queue one call
    wall_ms: Reading  # to finish one: about the longer of its host time and its device time


class Timer:
    """`seconds` is about how long each provider of a case is timed for. Tests pass a stand-in for `cuda`."""

    least_cache_bytes = 2**26  # some cards have a larger cache behind the L2 that they report

    def __init__(self, seconds: float, cuda: ModuleType = torch.cuda, device: str = "cuda") -> None:
        self.seconds, self.cuda, self.device = seconds, cuda, device
        properties = cuda.get_device_properties(cuda.current_device())
        self.name, self.cache_bytes = properties.name, max(properties.L2_cache_size, self.least_cache_bytes)
        self.stream = cuda.Stream()
        self.evictor = torch.empty(4 * self.cache_bytes, dtype=torch.uint8, device=device)

    @property
    def target(self) -> Target:
        return target_of(self.evictor)

    def with_peak_bytes(self, call: Call) -> tuple[object, int]:
        """The results of `call`, and the most memory that it holds at once, those included."""
        with no_collection():  # garbage that is freed meanwhile would lower it
            self.cuda.reset_peak_memory_stats()
            before = self.cuda.memory_allocated()
            return call(), self.cuda.max_memory_allocated() - before

    def is_usable(self) -> bool:
        """False after a fault, which fails every later call, or a failed capture that broke the random generator."""
        try:
            self.cuda.synchronize()
            with torch.random.fork_rng([self.cuda.current_device()] * (self.device == "cuda")):
                torch.rand(1, device=self.device)
        except RuntimeError:
            return False
        return True

    def enter(self, prepare: Callable[[], Call], footprint: int, context: Context = nullcontext) -> Entry:
        """Warm up and capture. `prepare` gives a call on fresh inputs, which touches about `footprint` bytes."""
        copies = min(math.ceil(4 * self.cache_bytes / max(footprint, 1)), _MOST_COPIES)
        self.cuda.synchronize()
        # Backward runs on the stream that its forward ran on, so that must be the one that captures.
        with self.cuda.stream(self.stream), context():
            calls = [prepare() for _ in range(copies)]
            for _ in range(WARM_UP):
                calls[0]()
            entry = Entry(calls, context, None, "events")
            if not self._waits_for_device(calls[0]):
                entry = Entry(calls, context, *self._capture(calls))
        self.cuda.synchronize()
        return entry

    def device_ms(self, entries: Sequence[Entry]) -> list[Reading]:
        """Each entry's time for one call. They take turns, so that a change of clock speed affects them all."""
        with self.cuda.stream(self.stream):
            slowest = max(samples[-1] for samples in self._rounds(entries, 2))
            rounds = min(max(int(1e3 * self.seconds / max(slowest, 1e-3)), 10), 200)
            found = self._rounds(entries, rounds)
        return [spread_of([ms / len(e.calls) for ms in samples]) for e, samples in zip(entries, found, strict=True)]

    def clock(self, entries: Sequence[Entry], slowest_ms: float) -> list[Clocked]:
        """Time ordinary calls in bursts. Host time is the first burst's alone: later the queue may be full."""
        burst = min(max(int(1 / slowest_ms), 1), 20)  # calls: about a millisecond of the device's work
        host: list[list[float]] = [[] for _ in entries]
        wall: list[list[float]] = [[] for _ in entries]
        deadline = time.perf_counter() + self.seconds * len(entries)
        with self.cuda.stream(self.stream):
            while len(host[0]) < 5 or (len(host[0]) < 100 and time.perf_counter() < deadline):
                for i, entry in enumerate(entries):
                    calls = list(itertools.islice(itertools.cycle(entry.calls), _BURSTS * burst))
                    with _warm(entry):
                        self.cuda.synchronize()
                        start = time.perf_counter()
                        for call in calls[:burst]:
                            call()
                        host[i].append(1e6 * (time.perf_counter() - start) / burst)
                        for call in calls[burst:]:
                            call()
                        self.cuda.synchronize()
                        wall[i].append(1e3 * (time.perf_counter() - start) / len(calls))
        return [Clocked(spread_of(us), spread_of(ms)) for us, ms in zip(host, wall, strict=True)]

    def ceilings(self, size: int = 8192) -> Ceilings:
        """What the card gives PyTorch for a copy far larger than L2, and for a large bfloat16 product."""
        source = torch.randn(2 * self.cache_bytes, device=self.device)
        a = torch.randn(size, size, dtype=torch.bfloat16, device=self.device)
        b, copy = torch.randn_like(a), torch.empty_like(source)

        def ms(call: Call) -> float:
            return self.device_ms([self.enter(lambda: call, 4 * self.cache_bytes)])[0].value

        # In a graph, copy_ may go to a copy engine, which can be slower than a kernel that moves the same bytes.
        copying = min(ms(lambda: copy.copy_(source)), ms(lambda: torch.neg(source, out=copy)))
        return Ceilings(2 * source.nbytes / copying / 1e6, 2 * size**3 / ms(lambda: a @ b.T) / 1e9)

    def _rounds(self, entries: Sequence[Entry], count: int) -> list[list[float]]:
        """For each entry, the milliseconds of `count` runs that start with a cold L2 cache."""
        events: list[list[tuple[torch.cuda.Event, torch.cuda.Event]]] = [[] for _ in entries]
        for turn in range(count):
            for place in range(len(entries)):
                index = (turn + place) % len(entries)
                start, end = (self.cuda.Event(enable_timing=True) for _ in range(2))
                with _warm(entries[index]) if entries[index].graph is None else nullcontext():
                    self.evictor.zero_()  # this also keeps the device busy while the host queues the replay
                    start.record()
                    entries[index].run()
                    end.record()
                events[index].append((start, end))
        self.cuda.synchronize()
        return [[start.elapsed_time(end) for start, end in pairs] for pairs in events]

    def _capture(self, calls: Sequence[Call]) -> tuple[torch.cuda.CUDAGraph, Timing]:
        graph = self.cuda.CUDAGraph()
        # Collecting an old graph or kernel calls the driver in a way that ends a capture with an error.
        with _noting_warnings() as caught, no_collection(), self.cuda.graph(graph, stream=self.stream):
            # While the results live, each call writes to memory of its own, and not to lines still in L2.
            results = [call() for call in calls]
        del results
        return graph, "empty" if any("Graph is empty" in str(warning.message) for warning in caught) else "graph"

    def _waits_for_device(self, call: Call) -> bool:
        """Asked beforehand, because a capture that fails can leave the allocator and the generator unusable."""
        before = self.cuda.get_sync_debug_mode()
        with _noting_warnings() as caught:
            self.cuda.set_sync_debug_mode("warn")
            try:
                call()
            finally:
                self.cuda.set_sync_debug_mode(before)
        return any("called a synchronizing" in str(warning.message) for warning in caught)


def _noting_warnings() -> AbstractContextManager[list[warnings.WarningMessage]]:
    return warnings.catch_warnings(record=True, action="always")
