"""The one way to start a kernel: it runs, interprets, or only prepares a compilation."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from triton import JITFunction
from triton.compiler import CompiledKernel
from triton.tools.tensor_descriptor import TensorDescriptor

from tilewise.kernels.runtime import compiler, interpreter
from tilewise.kernels.runtime.patching import appended, assigned
from tilewise.kernels.runtime.settings import INTERPRETING, settings
from tilewise.kernels.runtime.variable import Variable

if TYPE_CHECKING:
    from tilewise.kernels.runtime.recorder import Recorder

compiler.repair()

_GRID_LIMITS = (2**31 - 1, 65_535, 65_535)


class Tiles(NamedTuple):
    """A kernel argument that arrives as a tensor descriptor, for loading `block`-shaped tiles by TMA."""

    tensor: torch.Tensor
    block: tuple[int, ...]


@dataclass
class Launch:
    """One call of a kernel, as `recording` shows it."""

    kernel: JITFunction
    grid: tuple[int, int, int]
    arguments: dict[str, Any]  # by name and in the kernel's order, constexprs included
    options: dict[str, Any]  # for the compiler, such as num_warps
    work: interpreter.Work | None = None  # counted by the interpreter

    @property
    def name(self) -> str:
        return self.kernel.fn.__name__

    @property
    def tensors(self) -> list[torch.Tensor]:
        return list(tensors_among(tuple(self.arguments.values())))

    def triton_arguments(self) -> list[object]:
        return [
            TensorDescriptor.from_tensor(value.tensor, list(value.block)) if type(value) is Tiles else value
            for value in self.arguments.values()
        ]


class _Local(threading.local):
    in_launcher = False  # then `kernel[grid](...)` comes to `start`
    recorder: "Recorder | None" = None  # of the launcher that is running
    watcher: Any = None  # an `autograd.tape.watcher.Watcher`, while it writes a tape
    check_fit: Callable[[Launch], None] | None = None  # raises for an autotuned config that the card cannot run
    algorithms: tuple[str, ...] = ()  # the names of the registered algorithms that are running
    devices: frozenset[int] = frozenset()  # those that `bind_context` has seen


local = _Local()
observers: list[list[Launch]] = []  # one for each open `recording` block


def launch(kernel: JITFunction, grid: tuple[int, ...], /, *args: object, **named: object) -> None:
    """Start `kernel` on its tensors' device and that device's current stream. An empty grid does nothing.

    Beside the kernel's arguments it takes Triton's options, such as `num_warps` (4) and `num_stages` (3), and
    `registers`, a thread's allowance. Without one, ptxas may spill a few to fit one more program.
    """
    registers = named.pop("registers", None)
    if registers and (settings.target.capability if settings.target else not torch.version.hip):
        named["maxnreg"] = registers
    start(kernel, grid, args, named)


def start(
    kernel: JITFunction,
    grid: tuple[int, ...] | Callable[[dict[str, Any]], tuple[int, ...]],
    args: tuple[object, ...],
    named: dict[str, object],
) -> CompiledKernel | None:
    """As `kernel[grid](*args, **named)`. It consumes `named`."""
    function, names = kernel.fn, kernel.arg_names
    if len(args) > len(names):
        raise TypeError(f"{function.__name__} takes {len(names)} arguments, but got {len(args)}")
    defaults = dict(zip(reversed(names), reversed(function.__defaults__ or ()), strict=False))
    arguments: dict[str, Any] = dict(zip(names, args, strict=False))
    for name in names[len(args) :]:
        if name not in named and name not in defaults:
            raise TypeError(f"{function.__name__} is missing its argument {name}")
        arguments[name] = named.pop(name, defaults.get(name))
    if unknown := named.keys() - compiler.OPTIONS:
        raise TypeError(f"{function.__name__} got unexpected arguments: {', '.join(sorted(unknown))}")

    grid = grid(arguments) if callable(grid) else grid
    x, y, z = (*grid, 1, 1)[:3]
    if x * y * z == 0:
        return None
    if any(size > limit for size, limit in zip(grid, _GRID_LIMITS, strict=False)):
        raise RuntimeError(f"{function.__name__}: the grid {grid} exceeds the limits {_GRID_LIMITS}")
    for name, value in arguments.items():
        if type(value) is int and abs(value) >= 2**31 and function.__annotations__.get(name) is int:
            raise RuntimeError(f"{function.__name__}: {name} is {value}, but must be less than 2^31")
    # Triton is changing the default of enable_fp_fusion.
    call = Launch(kernel, (x, y, z), arguments, {"num_warps": 4, "num_stages": 3, "enable_fp_fusion": True, **named})
    return execute(call) if local.recorder is None else local.recorder.launch(call)


def execute(call: Launch) -> CompiledKernel | None:
    """Carry out a launch. On a GPU, returns the compiled kernel."""
    arguments = replace_in(call.arguments, Variable, lambda variable: variable.value)
    call = Launch(call.kernel, call.grid, arguments, call.options)
    if local.check_fit is not None:
        local.check_fit(call)
    for launches in observers:
        launches.append(call)
    if settings.offline and not any(x.is_cuda for x in call.tensors):  # those are another thread's real work
        return None
    with assigned(local, "in_launcher", False):  # or the kernel's `run` would come back to `start`
        if INTERPRETING:
            asserts = bool(call.options.get("debug"))
            call.work = interpreter.run(call.kernel, call.grid, call.triton_arguments(), call.tensors, asserts)
            return None
        first = next(tensors_among(tuple(call.arguments.values())), None)
        device = torch.cuda.current_device() if first is None else first.get_device()
        with torch.cuda.device(device):
            bind_context(device)
            return call.kernel.run(*call.triton_arguments(), grid=call.grid, warmup=False, **call.options)


def compiled_for(call: Launch) -> CompiledKernel | None:
    """The kernel that `execute` would start on the current device."""
    if INTERPRETING:
        return None
    values = replace_in(call.triton_arguments(), Variable, lambda variable: variable.value)
    return call.kernel.run(*values, grid=call.grid, warmup=True, **call.options)


def bind_context(device: int) -> None:
    """Give this thread the current device's CUDA context.

    Autograd's thread starts with none, and encoding a TMA descriptor needs one.
    """
    if device not in local.devices:
        torch.cuda.set_device(device)
        local.devices |= {device}


def recording(into: list[Launch] | None = None) -> AbstractContextManager[list[Launch]]:
    """Collect the launches made inside the block, on any thread. They keep their tensors alive."""
    return appended(observers, [] if into is None else into)


def replace_in(value: Any, kind: type, change: Callable[[Any], object]) -> Any:
    """`value` with `change` applied to everything of type `kind` in its dicts, lists and tuples."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, dict):
        return {name: replace_in(item, kind, change) for name, item in value.items()}
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))([replace_in(item, kind, change) for item in value])
    return value


def tensors_among(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, TensorDescriptor):
        yield value.base
    elif isinstance(value, tuple):
        for item in value:
            yield from tensors_among(item)
