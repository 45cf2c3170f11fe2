"""Scratch memory that launchers borrow."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch

from tilewise.kernels.runtime.patching import assigned

_ALIGNMENT = 256  # bytes; TMA needs 16, and whole cache lines load fastest


class Workspace:
    """Reusable scratch memory: pass one as `workspace=`, and calls with shapes it has seen allocate nothing.

    One workspace can serve every layer and time step of a model, since nothing in it outlives a call. It
    grows to the largest need that it meets. Use one for each stream and thread.
    """

    def __init__(self) -> None:
        self._buffers: dict[torch.device, torch.Tensor] = {}
        self._captured: dict[int, torch.Tensor] = {}  # by id: the buffers that a CUDA graph uses
        self._device = torch.device("cpu")
        self._used = 0
        self.needed = 0  # for the runtime: the most bytes in use at once since `begin`

    @property
    def nbytes(self) -> int:
        """The memory held, on all devices."""
        held = {id(buffer): buffer for buffer in self._buffers.values()} | self._captured
        return sum(buffer.numel() for buffer in held.values())

    def clear(self) -> None:
        """Give the memory back. A CUDA graph captured with this workspace must not be replayed afterwards."""
        self._buffers.clear()
        self._captured.clear()

    def __repr__(self) -> str:
        return f"Workspace(nbytes={self.nbytes})"

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Workspace, ()  # a copy starts empty

    def take(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """For launchers: an uninitialised contiguous tensor, valid until the enclosing frame or call ends."""
        size = math.prod(shape) * dtype.itemsize
        start = self._used
        self._used += -(-size // _ALIGNMENT) * _ALIGNMENT
        self.needed = max(self.needed, self._used)
        buffer = self._buffers.get(self._device)
        if buffer is None or self._used > buffer.numel():
            return torch.empty(shape, dtype=dtype, device=self._device)
        return buffer[start : start + size].view(dtype).view(shape)

    def frame(self) -> AbstractContextManager[None]:
        """For launchers: what is taken inside the block is free again after it."""
        return assigned(self, "_used", self._used)

    def begin(self, device: torch.device) -> None:
        """For the runtime: start a call on `device`."""
        self._device, self._used, self.needed = device, 0, 0
        if device in self._buffers:
            self.reserve(0, device)  # a graph that is being captured is about to use it

    def reserve(self, size: int, device: torch.device) -> torch.Tensor:
        """For the runtime: the buffer on `device`, grown to at least `size` bytes."""
        buffer = self._buffers.get(device)
        if buffer is None or buffer.numel() < size:
            with torch.inference_mode(False):  # or it could not be written outside inference mode
                buffer = self._buffers[device] = torch.empty(size, dtype=torch.uint8, device=device)
        if buffer.is_cuda and torch.cuda.is_current_stream_capturing():
            self._captured[id(buffer)] = buffer  # the graph keeps its address, so it must outlive any growth
        return buffer
