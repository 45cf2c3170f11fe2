"""The one way to start a kernel: it runs, interprets, or only prepares a compilation."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

from tilewise.kernels.runtime import compiler, interpreter
from tilewise.kernels.runtime.settings import INTERPRETING, settings

compiler.repair()

_GRID_LIMITS = (2**31 - 1, 65_535, 65_535)


class Tiles(NamedTuple):
    """A kernel argument that arrives as a tensor descriptor, for loading `block`-shaped tiles by TMA."""

    tensor: torch.Tensor
    block: tuple[int, ...]


class Variable(int):
    """An integer that a replay takes from its own call: see `replayed`. `slot` counts back from the last of them."""

    slot: int


@dataclass
class Launch:
    """One call of a kernel, as `recording` shows it."""

    kernel: Any
    grid: tuple[int, int, int]
    arguments: dict[str, Any]  # by name and in the kernel's order, constexprs included
    options: dict[str, int]  # for the compiler, such as num_warps
    work: interpreter.Work | None = None  # counted by the interpreter

    @property
    def name(self) -> str:
        return self.kernel.fn.__name__

    @property
    def tensors(self) -> list[torch.Tensor]:
        return list(_tensors_in(tuple(self.arguments.values())))

    def triton_arguments(self) -> list[Any]:
        values = [int(value) if type(value) is Variable else value for value in self.arguments.values()]
        return [
            TensorDescriptor.from_tensor(value.tensor, list(value.block)) if type(value) is Tiles else value
            for value in values
        ]


class _Local(threading.local):
    # While a launch sequence is recorded, this runs each launch in the place of `execute`.
    intercept: Callable[[Launch], None] | None = None
    devices: frozenset[int] = frozenset()  # those that `bind_context` has seen


local = _Local()
observers: list[list[Launch]] = []
_compiled: dict[tuple[Any, ...], Any] = {}


def launch(kernel: Any, grid: tuple[int, ...], /, *args: Any, **named: Any) -> None:
    """Start `kernel` on its tensors' device and that device's current stream. An empty grid does nothing.

    Beside the kernel's arguments it takes `num_warps` (4), `num_stages` (3) and `registers`, a thread's
    allowance. Without one, ptxas may spill a few to fit one more program.
    """
    x, y, z = (*grid, 1, 1)[:3]
    if x * y * z == 0:
        return
    if any(size > limit for size, limit in zip(grid, _GRID_LIMITS, strict=False)):
        raise RuntimeError(f"{kernel.fn.__name__}: the grid {grid} exceeds the limits {_GRID_LIMITS}")
    options = {"num_warps": named.pop("num_warps", 4), "num_stages": named.pop("num_stages", 3)}
    options["enable_fp_fusion"] = True  # Triton is changing the default
    registers = named.pop("registers", None)
    if registers and (settings.target.capability if settings.target else not torch.version.hip):
        options["maxnreg"] = registers
    values = (*args, *(named.pop(name) for name in kernel.arg_names[len(args) :]))
    if named:
        raise TypeError(f"{kernel.fn.__name__} got unexpected arguments: {', '.join(named)}")
    arguments = dict(zip(kernel.arg_names, values, strict=True))
    for name, value in arguments.items():
        if kernel.fn.__annotations__.get(name) is int and abs(value or 0) >= 2**31:  # Triton would truncate it
            raise RuntimeError(f"{kernel.fn.__name__}: {name} is {value}, but must be less than 2^31")
    call = Launch(kernel, (x, y, z), arguments, options)
    (local.intercept or execute)(call)


def execute(call: Launch) -> Any:
    """Carry out a launch. On a GPU, returns the compiled kernel."""
    for launches in observers:
        launches.append(call)
    if settings.offline:
        return None
    tensors = call.tensors
    if INTERPRETING:
        call.work = interpreter.run(call.kernel, call.grid, call.triton_arguments(), tensors)
        return None
    device = tensors[0].get_device()
    with torch.cuda.device(device):
        bind_context(device)
        return run_directly(call, device)


def bind_context(device: int) -> None:
    """Give this thread the current device's CUDA context.

    Autograd's thread starts with none, and encoding a TMA descriptor needs one.
    """
    if device not in local.devices:
        torch.cuda.set_device(device)
        local.devices |= {device}


def run_directly(call: Launch, device: int) -> Any:
    """Call the cached compiled kernel, without the hooks and checks of `kernel[grid](...)`."""
    arguments = call.triton_arguments()
    key = (device, variant_of(call, device))
    compiled = _compiled.get(key)
    if compiled is None:
        compiled = _compiled[key] = call.kernel.warmup(*arguments, grid=call.grid, **call.options)
    run = compiled.run  # the first access loads the module, and so sets compiled.function
    stream = triton.runtime.driver.active.get_current_stream(device)
    run(*call.grid, stream, compiled.function, compiled.packed_metadata, None, None, None, *arguments)
    return compiled


def variant_of(call: Launch, device: Any) -> tuple[Any, ...]:
    """Equal for launches that share machine code.

    Triton's own binder supplies it, so it covers whatever this version specialises on.
    """
    binder = call.kernel.device_caches[device][-1]
    _, specialisation, _ = binder(*call.triton_arguments())
    return (call.kernel, *specialisation, *call.options.values())


@contextmanager
def recording() -> Iterator[list[Launch]]:
    """Collect the launches made inside the block, on any thread. They keep their tensors alive."""
    launches: list[Launch] = []
    observers.append(launches)
    try:
        yield launches
    finally:
        observers[:] = [other for other in observers if other is not launches]


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _tensors_in(item)
