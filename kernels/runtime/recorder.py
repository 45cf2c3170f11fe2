"""A launcher's allocations and launches, with every tensor reduced to a place in one of a few buffers."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tilewise.kernels.runtime.launch import Launch, Tiles, Variable, bind_context, execute, local
from tilewise.kernels.runtime.memory import span
from tilewise.kernels.runtime.workspace import Workspace

_ALLOCATORS = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}


class Place(NamedTuple):
    """A view, `offset` bytes into buffer number `slot`."""

    slot: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def view(self, buffers: list[torch.Tensor]) -> torch.Tensor:
        buffer = buffers[self.slot]
        start = (buffer.storage_offset() * buffer.element_size() + self.offset) // self.dtype.itemsize
        empty = torch.empty(0, dtype=self.dtype, device=buffer.device)
        return empty.set_(buffer.untyped_storage(), start, self.shape, self.strides)


class Descriptor:
    """What Triton's launcher reads of a tensor descriptor, without the constructor's checks."""

    __slots__ = ("address", "shape", "strides")
    padding = "zero"
    round_f32_to_tf32 = False

    def __init__(self, address: int, shape: list[int], strides: list[int]) -> None:
        self.address, self.shape, self.strides = address, shape, strides

    @property
    def base(self) -> "Descriptor":
        return self

    def data_ptr(self) -> int:
        return self.address


class Step:
    """One recorded launch, whose arguments hold a `Place` for each tensor."""

    def __init__(self, call: Launch, compiled: Any) -> None:
        self.call, self.compiled = call, compiled
        # One flat expression over the addresses: walking the nested arguments costs more than the launch.
        constants: dict[str, Any] = {"Descriptor": Descriptor}
        source = _expression(tuple(call.arguments.values()), constants)
        self.arguments: Callable[[list[int]], tuple[Any, ...]] = eval(f"lambda at: {source}", constants)

    def run(self, addresses: list[int], stream: int) -> None:
        kernel = self.compiled
        arguments = self.arguments(addresses)
        kernel.run(*self.call.grid, stream, kernel.function, kernel.packed_metadata, None, None, None, *arguments)

    def interpret(self, buffers: list[torch.Tensor], addresses: list[int]) -> None:
        arguments = _convert(self.call.arguments, Variable, lambda variable: addresses[variable.slot])
        arguments = _convert(arguments, Place, lambda place: place.view(buffers))
        execute(Launch(self.call.kernel, self.call.grid, arguments, self.call.options))


class Recording(NamedTuple):
    """Buffers are numbered: first the tensor arguments, then the scratch if any, then the allocations."""

    device: torch.device
    scratch_bytes: int
    allocations: list[Place]
    steps: list[Step]
    result: int | tuple[int | None, ...] | None  # slots

    def replay(
        self, buffers: list[torch.Tensor], addresses: list[int], workspace: Workspace | None, variables: Iterable[int]
    ) -> Any:
        device, scratch_bytes, allocations, steps, result = self
        if scratch_bytes:
            if workspace is None:
                buffers.append(torch.empty(scratch_bytes, dtype=torch.uint8, device=device))
            else:
                buffers.append(workspace.reserve(scratch_bytes, device))
            addresses.append(buffers[-1].data_ptr())
        for place in allocations:
            buffers.append(torch.empty_strided(place.shape, place.strides, dtype=place.dtype, device=device))
            addresses.append(buffers[-1].data_ptr())
        addresses += variables
        if steps and steps[0].compiled is not None:
            self._run(addresses)
        else:
            for step in steps:
                step.interpret(buffers, addresses)
        if isinstance(result, tuple):
            return tuple([None if slot is None else buffers[slot] for slot in result])
        return None if result is None else buffers[result]

    def _run(self, addresses: list[int]) -> None:
        index = self.device.index
        previous = torch.cuda._exchange_device(index)
        try:
            bind_context(index)
            stream = torch._C._cuda_getCurrentRawStream(index)
            for step in self.steps:
                step.run(addresses, stream)
        finally:
            if previous != index:
                torch.cuda._maybe_exchange_device(previous)


class Recorder(TorchDispatchMode):
    """Watches a launcher run. Anything that a `Recording` could not repeat makes `finish` return None."""

    def __init__(self, tensors: list[torch.Tensor], scratch: torch.Tensor | None, scratch_bytes: int) -> None:
        super().__init__()
        self.buffers = [*tensors] if scratch is None else [*tensors, scratch]
        self.scratch_bytes = scratch_bytes
        self.allocations: list[Place] = []
        self.steps: list[Step] = []
        self.repeatable = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import torch._dynamo, which takes seconds

    def __enter__(self) -> "Recorder":
        local.intercept = self._launch
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        local.intercept = None
        super().__exit__(*error)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__ in _ALLOCATORS:
            if not result.is_meta:
                self.allocations.append(Place(len(self.buffers), 0, result.shape, result.stride(), result.dtype))
                self.buffers.append(result)
        elif not func.is_view and func.overloadpacket.__name__ not in ("promote_types", "result_type"):
            self.repeatable = False
        return result

    def finish(self, result: Any) -> Recording | None:
        slots = tuple(map(self._slot, result)) if isinstance(result, tuple) else self._slot(result)
        if not self.repeatable:
            return None
        return Recording(self.buffers[0].device, self.scratch_bytes, self.allocations, self.steps, slots)

    def _launch(self, call: Launch) -> None:
        with torch._C._DisableTorchDispatch():
            compiled = execute(call)
        arguments = _convert(call.arguments, torch.Tensor, self._place)
        self.steps.append(Step(Launch(call.kernel, call.grid, arguments, call.options), compiled))

    def _slot(self, tensor: torch.Tensor | None) -> int | None:
        """The buffer that a result is."""
        if tensor is None:
            return None
        place = self._place(tensor)
        buffer = self.buffers[place.slot]
        self.repeatable &= place[1:] == (0, buffer.shape, buffer.stride(), buffer.dtype)
        return place.slot

    def _place(self, tensor: torch.Tensor) -> Place:
        address = tensor.data_ptr()
        owners = [slot for slot, buffer in enumerate(self.buffers) if address in span(buffer)]
        same = [slot for slot, buffer in enumerate(self.buffers) if buffer is tensor]
        # Arguments that overlap now may not next time, unless they start together, which the signature holds.
        self.repeatable &= bool(same) or len({self.buffers[slot].data_ptr() for slot in owners}) == 1
        slot = (same or owners or [0])[0]
        return Place(slot, address - self.buffers[slot].data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)


def _convert(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """`value` with `change` applied to everything of type `kind` in its dicts and tuples."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, dict):
        return {name: _convert(item, kind, change) for name, item in value.items()}
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(_convert(item, kind, change) for item in value)
    return value


def _expression(value: Any, constants: dict[str, Any]) -> str:
    """Python source that builds `value` for Triton's launcher from `at`, the buffers' addresses."""
    if isinstance(value, Place):
        return f"at[{value.slot}] + {value.offset}"
    if isinstance(value, Variable):
        return f"at[{value.slot}]"
    if isinstance(value, Tiles):
        place: Any = value.tensor
        return f"Descriptor({_expression(place, constants)}, {list(place.shape)}, {list(place.strides)})"
    if isinstance(value, tuple):
        source = f"({''.join(_expression(item, constants) + ', ' for item in value)})"
        if "at[" in source:
            return source
    name = f"constant_{len(constants)}"
    constants[name] = value
    return name
