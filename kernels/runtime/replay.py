"""Record a launcher's work once, and repeat it without running its Python.

Checking arguments, choosing tiles and binding a kernel take far longer than a small kernel runs, and they
depend only on shapes, strides, dtypes and alignment. So the first call with a given signature runs as
written, the second runs under a recorder, and later ones only allocate the results and call the compiled
kernels with new addresses. `policy.py` has the limits.

Nothing can tell what else Python reads, so a user's code is skipped only where its author has said that it may be.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewise.kernels.runtime import direct, internals
from tilewise.kernels.runtime.general.shapes import General
from tilewise.kernels.runtime.launch import local, observers, replace_in
from tilewise.kernels.runtime.patching import assigned
from tilewise.kernels.runtime.policy import Cache, History, Recording
from tilewise.kernels.runtime.recorder import Recorder
from tilewise.kernels.runtime.settings import settings
from tilewise.kernels.runtime.variable import Variable
from tilewise.kernels.runtime.workspace import Workspace

_FIRST = "it was the first with its shapes, strides and dtypes since a kernel was defined or a pin changed"
_OBSERVED = "it was watched, by `recording`, a dispatch mode, a launch hook or another launcher"


class Replayed(Cache):
    """Wraps `launcher(workspace, *arguments)`, where each argument is a tensor or hashable.

    Callers pass a `Workspace` or None. The launcher always gets one, and runs without gradients or autocast. It
    must decide from its arguments' values and its tensors' shapes, strides, dtypes and 16-byte alignment alone.
    It returns tensors and constants, in any nest of tuples.

    The last `numbers` arguments may change at every call, and reach it as `Variable`s. If it `generalises`,
    it gets no caller's workspace, and once its shapes keep changing it is recorded for shapes never seen.
    """

    def __init__(
        self, launcher: Callable[..., Any], name: str = "", numbers: int = 0, generalises: bool = False
    ) -> None:
        self.launcher, self.numbers, self.generalises = launcher, numbers, generalises
        self.refusal: str | None = None  # why the last call that found no recording has not left one either
        self.name = name or launcher.__name__
        self.forget()

    def forget(self) -> None:
        super().forget()
        self.general = General() if self.generalises else None

    def find(self, arguments: tuple[Any, ...]) -> Recording | None:
        """The recording that holds for these arguments, which may be anything. The key is the first one's size."""
        try:
            size = arguments[0].numel()
            candidates = self.recordings.get(size, ())
        except AttributeError:
            size, candidates = None, self.recordings.get(None, ())
        except (LookupError, TypeError):  # a symbolic size has no hash
            return None
        for recording in candidates:
            if recording.matches(arguments):
                return recording
        return self.general.find(arguments) if self.general and self.general.groups and size else None

    def __call__(self, workspace: Workspace | None, /, *arguments: Any) -> Any:
        if recording := self.find(arguments):
            return recording.run(workspace, arguments)
        tensors = [value for value in arguments if isinstance(value, Tensor)]
        device = tensors[0].device
        if device.type == "cuda" and device.index != torch.cuda.current_device():
            with torch.cuda.device(device):
                return self(workspace, *arguments)

        _check_memory(tensors)
        if settings.on_call and not local.in_launcher:
            settings.on_call(self, arguments)
        count = len(arguments) - self.numbers
        values = [*arguments[:count], *(_variable(i, arguments[i]) for i in range(count, len(arguments)))]
        history = self.history_of(tuple(map(_signature_of, values)))
        is_new = history.calls == 0
        if self.general and is_new and type(values[0]) is Tensor and not (is_observed() or settings.offline):
            self.general.learn(partial(self._as_written, _begun(None, device)), values, self.name)

        scratch = _begun(workspace, device)
        if history.is_due and not is_observed():
            result = self._record(scratch, values, history, device)
        else:
            self.refusal = _FIRST if is_new else _OBSERVED if history.is_due else history.refusal
            result = self._as_written(scratch, values)
            if is_new:
                history.scratch_bytes = scratch.needed
            if workspace is not None and scratch.needed:
                workspace.reserve(scratch.needed, device)
        history.calls += 1
        return replace_in(result, Variable, lambda variable: variable.value) if self.numbers else result

    def _record(self, scratch: Workspace, values: list[Any], history: History, device: torch.device) -> Any:
        recorder = Recorder(values, device)
        recorder.guard.follow(self.launcher)
        if history.scratch_bytes:
            recorder.lend(scratch.reserve(history.scratch_bytes, device), history.scratch_bytes)
        with assigned(local, "recorder", recorder), recorder:
            result = self._as_written(scratch, values)
        if scratch.needed > history.scratch_bytes:  # a flag has changed since the first call: record the next one
            history.scratch_bytes = scratch.needed
        elif recording := recorder.finish(result, self.name):
            self.add(values[0].numel() if isinstance(values[0], Tensor) else None, recording, history)
        else:
            history.attempts, history.refusal = 0, str(recorder.refusal)
        self.refusal = recorder.refusal
        return result

    def _as_written(self, scratch: Workspace, values: list[Any]) -> Any:
        with assigned(local, "in_launcher", True), torch.no_grad(), internals.without_autocast():
            with internals.profiler_range(self.name):
                return self.launcher(scratch, *values)


def replayed(launcher: Callable[..., Any]) -> Replayed:
    """Decorate a launcher that is no Op. Call it as `launcher(workspace or None, *arguments)`.

    This claims for it what `replays = True` does for an Op.
    """
    return Replayed(launcher)


def entering(code: object, name: str, replays: bool) -> None:
    """Call this before a launcher runs a class's methods, or a function, that may be a user's."""
    if local.recorder is not None:
        local.recorder.guard.follow(code)
        if not replays:
            local.recorder.refuse(f"{name} does not say `replays = True`", sees_all_writes=True)


def mark_written(tensors: Sequence[Tensor | None]) -> None:
    """Raise the version counters, so that autograd notices a write to a tensor that it has saved."""
    if written := [tensor for tensor in tensors if tensor is not None]:
        torch.autograd.graph.increment_version(written)
        if local.recorder is not None:
            local.recorder.wrote(written)


def _begun(workspace: Workspace | None, device: torch.device) -> Workspace:
    workspace = Workspace() if workspace is None else workspace
    workspace.begin(device)
    return workspace


def _variable(slot: int, number: Any) -> Variable:
    """Only the outermost launcher is recorded, so a number that an inner one gets is no argument of the recording."""
    return number if isinstance(number, Variable) else Variable(None if local.in_launcher else slot, number)


def is_observed() -> bool:
    """Whether a launcher must run as written, for an outer launcher or for code that watches launches or operators."""
    return bool(observers or local.in_launcher or internals.count_dispatch_modes() or direct.has_launch_hooks())


def _signature_of(value: object) -> Hashable:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device, value.requires_grad, value.data_ptr() & 15
    return type(value.number) if isinstance(value, Variable) else value


def _check_memory(tensors: list[Tensor]) -> None:
    for tensor in tensors:
        if tensor.numel() and not tensor.untyped_storage().nbytes():
            raise RuntimeError(
                f"a tensor of shape {tuple(tensor.shape)} has no memory: its storage was freed or resized to 0"
            )
