"""Spares the interpreter a launch that it has already run on the same bytes, so that repeating a call costs little.

The host code runs in full. If it passes another number, another layout or other memory, the launch runs too.
"""

import ctypes
from contextlib import contextmanager
from itertools import combinations
from unittest import mock

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from tilewise.kernels.runtime import INTERPRETING
from tilewise.kernels.runtime.memory import span

MOST_BYTES = 2**26  # of a launch that is worth keeping


class LaunchCache:
    def __init__(self):
        self.results = {}

    @contextmanager
    def active(self, reuse):
        """Keep what the block's launches write. With `reuse`, write that again in the place of an equal launch."""
        if not INTERPRETING:
            yield
            return
        from triton.runtime.interpreter import GridExecutor

        interpret = GridExecutor.__call__

        def run(executor, *args, **kwargs):
            spans = []
            arguments = _described((*args, *kwargs.items()), spans)
            if sum(map(len, spans)) > MOST_BYTES:
                return interpret(executor, *args, **kwargs)
            overlaps = [a.start - b.start if a.start in b or b.start in a else None for a, b in combinations(spans, 2)]
            key = (executor.fn, executor.grid, arguments, *overlaps, *_contents(spans))
            if reuse and key in self.results:
                for addresses, content in zip(spans, self.results[key], strict=True):
                    ctypes.memmove(addresses.start, content, len(content))
            else:
                interpret(executor, *args, **kwargs)
                self.results[key] = _contents(spans)

        with mock.patch.object(GridExecutor, "__call__", run), _filling_empty_tensors():
            yield


@contextmanager
def _filling_empty_tensors():
    """With NaN, so that they are equal from call to call. The public switch imports Inductor, which takes seconds."""
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(before[0], warn_only=before[1])


def _described(value, spans):
    """An argument without its addresses, which go to `spans`."""
    if isinstance(value, torch.Tensor):
        spans.append(span(value))
        return value.dtype
    if isinstance(value, TensorDescriptor):
        return _described(list(vars(value).values()), spans)
    if isinstance(value, tuple | list):
        return tuple(_described(item, spans) for item in value)
    return value, repr(value)  # 0.0 equals -0.0 and False


def _contents(spans):
    return [ctypes.string_at(addresses.start, len(addresses)) for addresses in spans]
