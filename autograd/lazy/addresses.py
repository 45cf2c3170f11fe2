"""What stands in the place of a lazy tensor's memory: an error for whoever asks for its address.

Before version 2.16, PyTorch's profiler asks for that of every operand whose shape it records, and the error spoils the
whole profile. So while that profiler runs, only an address to write to is refused.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.autograd import profiler

from tilewise.kernels.runtime.patching import wraps

_NO_MEMORY = (
    "this tensor came from a lazy tilewise.zeros or tilewise.ones by a route that PyTorch does not report, "
    "and has no memory. Pass tilewise.materialize(tensor) instead"
)
_PROFILER_READS_ADDRESSES = torch.__version__ < "2.16"
_internal: Any = torch._C
_tensors: WeakValueDictionary[int, Any] = WeakValueDictionary()  # by id


def guard(tensor: Tensor) -> None:
    """Code that goes straight to the memory gets an error in the place of a null pointer."""
    if _PROFILER_READS_ADDRESSES and profiler._is_profiler_enabled:
        _internal._set_throw_on_mutable_data_ptr(tensor)
    else:
        _internal._set_storage_data_ptr_access_error_msg(_internal._storage_address(tensor), _NO_MEMORY)


def follow(tensor: Tensor) -> None:
    """Have a lazy tensor change its guard when the profiler starts and stops."""
    if _PROFILER_READS_ADDRESSES:
        _tensors[id(tensor)] = tensor


def _guard_anew(start_or_stop: Callable[[], None]) -> None:
    start_or_stop()
    for tensor in list(_tensors.values()):
        tensor._guard_anew()


if _PROFILER_READS_ADDRESSES:
    wraps(profiler, "_run_on_profiler_start")(_guard_anew)
    wraps(profiler, "_run_on_profiler_stop")(_guard_anew)
