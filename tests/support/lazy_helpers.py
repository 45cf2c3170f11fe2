"""What the tests of lazy constants share."""

from contextlib import contextmanager

import pytest
import torch

import tilewise
from helpers import DEVICE, Operators
from programs import LazyFunctions, LazyOperators
from tilewise.kernels.runtime import recording

BOTH = pytest.mark.parametrize("n", [LazyOperators, LazyFunctions])


def zeros(*size, **options):
    return tilewise.zeros(*size, device=DEVICE, **options)


def ones(*size, **options):
    return tilewise.ones(*size, device=DEVICE, **options)


class Work(Operators):
    """What reaches the device, once lazy tensors have had their say."""

    def __init__(self):
        super().__init__()
        self.writes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented
        if func.__name__.startswith(("copy_", "clone", "fill_", "zero_", "full")):
            self.writes.append(func.overloadpacket.__name__)
        if "meta" in str((kwargs or {}).get("device")):
            return func(*args, **kwargs)
        return super().__torch_dispatch__(func, types, args, kwargs)


@contextmanager
def free():
    """Fails if the block allocates, writes or launches anything."""
    with Work() as work, recording() as launches:
        yield
    assert not (work.allocated or work.writes or work.computing or launches)
