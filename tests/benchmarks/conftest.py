"""A pretend GPU, whose clock only the providers advance, so that the timing path runs anywhere and exactly."""

import warnings
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from tilewise.benchmarks import Case, Suite
from tilewise.benchmarks.report.plots import pictures
from tilewise.benchmarks.report.results import Ceilings
from tilewise.benchmarks.run.timing import Timer
from tilewise.kernels.runtime.patching import assigned


class Card:
    """Stands in for `torch.cuda`."""

    def __init__(self):
        self.now, self.replays = 0.0, []
        self.current_stream = self.capturing = None
        self.sync_debug_mode, self.is_lost = 0, False

    def work(self, name, ms, x=None):
        """What a provider calls in the place of a launch."""
        if self.capturing is None:
            self.now += ms
        else:
            self.capturing.nodes.append(SimpleNamespace(name=name, ms=ms, address=x is not None and x.data_ptr()))

    def CUDAGraph(self):
        def replay():
            self.now += sum(node.ms for node in graph.nodes)
            self.replays.append(graph.nodes)

        graph = SimpleNamespace(nodes=[], replay=replay)
        return graph

    def Event(self, enable_timing):
        event = SimpleNamespace(elapsed_time=lambda end: end.at - event.at)
        event.record = lambda: setattr(event, "at", self.now)
        return event

    def stream(self, stream):
        return assigned(self, "current_stream", stream)

    @contextmanager
    def graph(self, graph, stream):
        assert stream is self.current_stream
        with assigned(self, "capturing", graph):
            yield
        if not graph.nodes:
            warnings.warn("The CUDA Graph is empty.", stacklevel=1)

    def synchronize(self):
        if self.is_lost or self.capturing is not None:
            raise RuntimeError("an illegal memory access" if self.is_lost else "not permitted while capturing")

    def get_device_properties(self, device):
        return SimpleNamespace(name="Pretend GPU", L2_cache_size=1024)

    def set_sync_debug_mode(self, mode):
        self.sync_debug_mode = mode

    def get_sync_debug_mode(self):
        return self.sync_debug_mode

    Stream = object
    current_device = reset_peak_memory_stats = staticmethod(lambda: 0)
    memory_allocated = staticmethod(lambda: 1000)
    max_memory_allocated = staticmethod(lambda: 1512)


class PretendTimer(Timer):
    least_cache_bytes = 0

    def ceilings(self):
        return Ceilings(copy_gb_per_s=1e-3, bf16_tflop_per_s=1e-5)


@pytest.fixture
def card():
    return Card()


@pytest.fixture
def timer(card):
    return PretendTimer(seconds=0, cuda=card, device="cpu")


@pytest.fixture
def doubler(card):
    """Makes providers of 2 * x that take the card `forward` and `backward` milliseconds."""

    def make(name, forward, backward=0.0, slope=2):
        class Double(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                card.work(name, forward, x)
                ctx.stream = card.current_stream
                return 2 * x

            @staticmethod
            def backward(ctx, dy):
                assert ctx.stream is card.current_stream, "a capture would miss this backward"
                card.work(name, backward, dy)
                return slope * dy

        return Double.apply

    return make


@pytest.fixture
def toy(doubler):
    """Makes a suite in which we are twice as fast as eager. Keywords replace its parts."""

    def make(name="toy", more=None, **changes):
        parts = {
            "inputs": lambda case: (case.randn(case.n),),
            "providers": {"ours": doubler("ours", 1, 3), "eager": doubler("eager", 2, 6), **(more or {})},
            "cases": [Case(n=128, dtype=torch.float32)],
        }
        return Suite(name, **parts | changes)

    return make


@pytest.fixture
def no_plots(monkeypatch):
    """Drawing takes most of a small run's time."""
    for name in ("overview", "suite", "passes", "sweep", "roofline", "changes"):
        monkeypatch.setattr(pictures, name, lambda *_: None)
