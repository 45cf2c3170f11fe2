"""Record a launcher's work once, and repeat it without running its Python.

Checking arguments, choosing tiles and binding a kernel take far longer than a small kernel runs, and they
depend only on shapes, strides, dtypes and alignment. So the first call with a given signature runs as
written, the second runs under a recorder, and later ones only allocate the results and call the compiled
kernels with new addresses.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch

from tilewise.kernels.runtime.launch import Variable, observers
from tilewise.kernels.runtime.recorder import Recorder, Recording
from tilewise.kernels.runtime.settings import settings
from tilewise.kernels.runtime.workspace import Workspace

P = ParamSpec("P")
R = TypeVar("R")

_CAPACITY = 4096  # signatures a launcher; batch sizes that never repeat must not leak memory


def replayed(
    launcher: Callable[Concatenate[Workspace, P], R],
) -> Callable[Concatenate[Workspace | None, P], R]:
    """Decorate `launcher(workspace, *arguments)`, where each argument is a tensor or hashable.

    Callers pass a `Workspace` or None, and then the arguments by position. The launcher always gets a
    `Workspace`, and runs without gradients. It must decide from its arguments' values and its tensors'
    shapes, strides, dtypes, devices and 16-byte alignment alone: read flags, check overlap and raise version
    counters outside it. It returns a tensor, None, or a tuple of those, and calls no other replayed launcher.

    Keyword arguments are integers that may change at every call, and are no part of the signature. Give them
    in one order, decide nothing from them, and pass each as it is to a kernel parameter that is `tl.int64` and
    not specialised.

    A launcher that calls PyTorch for anything but `empty` and views is never replayed, only slower.
    """
    # The bytes of scratch that a signature needs after one call; after two, its recording, or None.
    known: dict[tuple[Any, ...], int | Recording | None] = {}

    @wraps(launcher)
    def call(workspace: Workspace | None, /, *arguments: Any, **variables: int) -> Any:
        if torch.compiler.is_dynamo_compiling():  # level 1 is no operator, so it breaks the graph
            return untraced(workspace, *arguments, **variables)
        if workspace is not None and not isinstance(workspace, Workspace):
            raise TypeError(f"workspace must be a kernels.Workspace, but got {type(workspace).__name__}")
        signature: list[Any] = [settings.generation]
        tensors, addresses = [], []
        for value in arguments:
            if isinstance(value, torch.Tensor):
                address = value.data_ptr()
                tensors.append(value)
                addresses.append(address)
                has_memory = address > 8 * value.storage_offset()
                signature += (
                    value.shape,
                    value.stride(),
                    value.dtype,
                    value.device,
                    address & 15,
                    has_memory,
                )
            else:
                signature.append(value)
        if len(set(addresses)) < len(addresses):
            objects = list(map(id, tensors))
            signature += (*map(addresses.index, addresses), *map(objects.index, objects))
        key = tuple(signature)
        entry = known.get(key, -1)
        # Whoever watches launches or PyTorch's operators sees the launcher as written.
        watched = observers or torch._C._len_torch_dispatch_stack()
        if type(entry) is Recording and not watched:
            return entry.replay(tensors, addresses, workspace, variables.values())

        _check_memory(tensors)
        if settings.on_call and not variables:
            settings.on_call(call, arguments)
        for slot, name in enumerate(variables, -len(variables)):
            variables[name] = variable = Variable(variables[name])
            variable.slot = slot
        device = tensors[0].device
        scratch = Workspace() if workspace is None else workspace
        scratch.begin(device)
        with torch.no_grad():
            if type(entry) is int and entry >= 0 and not watched:
                with Recorder(tensors, scratch.reserve(entry, device) if entry else None, entry) as recorder:
                    result = launcher(scratch, *arguments, **variables)  # type: ignore[call-arg, arg-type]
                known[key] = recorder.finish(result)
                return result
            result = launcher(scratch, *arguments, **variables)  # type: ignore[call-arg, arg-type]
        if workspace is not None and scratch.needed:
            workspace.reserve(scratch.needed, device)
        if entry == -1:
            if len(known) >= _CAPACITY:
                known.clear()
            known[key] = scratch.needed
        return result

    untraced = torch._disable_dynamo(call)
    return call  # type: ignore[return-value]


def _check_memory(tensors: list[torch.Tensor]) -> None:
    for tensor in tensors:
        if tensor.numel() and not tensor.untyped_storage().nbytes():
            raise RuntimeError(
                f"a tensor of shape {tuple(tensor.shape)} has no memory: its storage was freed or resized to 0"
            )
