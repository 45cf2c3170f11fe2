"""The memory that a lazy constant shares with its views. It is filled once, whichever thread or stream asks first."""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.cuda._utils import _get_hip_runtime_library

_PROXY_MODE = torch._C._TorchDispatchModeKey.PROXY


def is_making_fx() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0 and torch._C._get_dispatch_mode(_PROXY_MODE) is not None


class Cell:
    """`count` elements that all hold `value`, until `written` is set. They have no memory before `memory` is called."""

    def __init__(self, value: int, count: int, dtype: torch.dtype, device: torch.device) -> None:
        self.value, self.count, self.dtype, self.device = value, count, dtype, device
        self.written = False
        self.lock = threading.RLock()
        self._on_gpu = device.type == "cuda"
        self._made_in = self._capture()  # None outside a CUDA graph capture
        self._memory: Tensor | None = None
        self._filled: torch.cuda.Event | None = None

    @property
    def constant(self) -> int | None:
        """The value of every element. A graph that is being recorded cannot count on one from outside it."""
        if self.written or is_making_fx():
            return None
        if self._on_gpu and self._made_in is None and torch._C._cuda_isCurrentStreamCapturing():
            return None
        return self.value

    def memory(self, writing: bool) -> torch.UntypedStorage:
        """The filled memory, ready for the current stream."""
        with self.lock:
            capture = self._capture()
            if writing and not self.written and self._made_in not in (None, capture):
                raise RuntimeError(
                    "this lazy constant was made in a CUDA graph that never fills it, so a replay would not undo a "
                    "write to it. Call tilewise.materialize on it during that capture, or clone it"
                )
            if self._memory is None:
                self._memory = self._fill(capture)
            self.wait()
            self.written |= writing
            return self._memory.untyped_storage()

    def wait(self) -> None:
        """Order the current stream after the fill, which another stream may have run."""
        if self._memory is not None and self._filled is not None and self._capture() is None:
            stream = torch.cuda.current_stream(self.device)
            stream.wait_event(self._filled)
            self._memory.record_stream(stream)

    def _fill(self, capture: int | None) -> Tensor:
        """A graph replays the fill of its own constants, as it would `torch.zeros`, and of no others."""
        if capture not in (None, self._made_in):
            with _outside_capture(self.device):
                return self._fill(None)
        memory = torch.full((self.count,), self.value, dtype=self.dtype, device=self.device)
        if self._on_gpu and capture is None:
            self._filled = torch.cuda.current_stream(self.device).record_event()
        return memory

    def _capture(self) -> int | None:
        """The number of the CUDA graph capture that is under way."""
        if not (self._on_gpu and torch._C._cuda_isCurrentStreamCapturing()):
            return None
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        status, number = ctypes.c_int(), ctypes.c_ulonglong()
        _call_runtime("StreamGetCaptureInfo", stream, ctypes.byref(status), ctypes.byref(number), *[None] * 4)
        return number.value


@contextmanager
def _outside_capture(device: torch.device) -> Iterator[None]:
    """In the middle of a capture, run the block now and wait for it. Only relaxed mode may allocate and wait."""
    mode = ctypes.c_int(2)  # relaxed
    stream = torch.cuda.default_stream(device)  # which is never captured
    _call_runtime("ThreadExchangeStreamCaptureMode", ctypes.byref(mode))
    try:
        with torch.cuda.stream(stream):
            yield
        stream.synchronize()
    finally:
        _call_runtime("ThreadExchangeStreamCaptureMode", ctypes.byref(mode))


def _call_runtime(name: str, *arguments: object) -> None:
    """Call a function that PyTorch does not wrap. ROCm's has another prefix, and ignores CUDA's further arguments."""
    function = _get_hip_runtime_library()[f"hip{name}"] if torch.version.hip else ctypes.CDLL(None)[f"cuda{name}"]
    torch.cuda.check_error(function(*arguments))
