"""Watching a launcher run, and writing down its allocations, launches and PyTorch operators as one flat function.

For an activation, that function is about this, and `guard.py` writes the one that says when it may be called:

    def replay(workspace, arguments):
        b0, = arguments
        b1 = empty_strided((32, 64), (64, 1), torch.float16)
        launcher(2, 1, 1, stream, kernel, ..., b0.data_ptr(), b1.data_ptr(), 2048)
        return b1
"""

import re
import warnings
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton import JITFunction
from triton.compiler import CompiledKernel
from triton.tools.tensor_descriptor import TensorDescriptor

from tilewise.kernels.runtime import direct, internals
from tilewise.kernels.runtime.general.sizes import Arithmetic
from tilewise.kernels.runtime.guard import Guard
from tilewise.kernels.runtime.launch import Launch, Tiles, execute, local, replace_in
from tilewise.kernels.runtime.memory import as_recorded, span
from tilewise.kernels.runtime.patching import assigned
from tilewise.kernels.runtime.policy import Recording
from tilewise.kernels.runtime.source import Code
from tilewise.kernels.runtime.variable import Variable
from tilewise.kernels.runtime.workspace import Workspace

_ALLOCATORS = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_QUERIES = {"promote_types", "result_type", "can_cast"}
READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_UNREPEATABLE = {*READS_VALUES, torch.Tag.inplace_view}


class Allocation(NamedTuple):
    """A buffer that the launcher has made. A strong reference would hold all of a block's intermediate results."""

    storage: "weakref.ref[torch.UntypedStorage]"
    identity: tuple[object, ...]  # tells the buffer itself from a view of it
    span: range  # its addresses


class Recorder(internals.Observer):
    """A buffer's slot is its number, first the arguments'. The code calls buffer i `b{i}`, and its address `p{i}`.

    Anything that a `Recording` could not repeat makes `finish` return None, and `refusal` says what that was.
    """

    def __init__(self, arguments: Sequence[object], device: torch.device) -> None:
        super().__init__()
        self.guard, self.device = Guard(arguments, device), device
        self.guard.watch_addresses()
        self.source = self.guard.source
        self.arithmetic = Arithmetic(self.source)  # stays empty unless sizes may change, as in a `GeneralRecorder`
        self.allocations: dict[int, Allocation] = {}  # by slot
        self.count = self.arity = len(arguments)  # of the slots so far, and of those that are arguments
        self.lines: list[str] = []
        self.used: set[int | None] = set()  # the slots that a kernel or an operator has been given
        self.refusal: str | None = None
        self.sees_all_writes = True  # only then can it tell that a result was never written
        self.is_unwritten = False

    def lend(self, scratch: Tensor, size: int) -> None:
        """`scratch` stands for `size` bytes of the caller's workspace, or for new ones."""
        new = self._allocation((size,), (1,), torch.uint8)
        lent = self.source.call(Code("workspace.reserve"), size, self.device)
        self.lines.append(f"{self._new_buffer(scratch)} = {new} if workspace is None else {lent}")

    def refuse(self, why: str, sees_all_writes: bool = False) -> None:
        self.refusal = self.refusal or why
        self.sees_all_writes &= sees_all_writes

    def wrote(self, tensors: list[Tensor]) -> None:
        """The launcher has written to these tensors of its caller's."""
        for tensor in tensors:
            self._keep_apart(tensor)
        self.lines.append(self.source.call(torch.autograd.graph.increment_version, list(map(self._view, tensors))))

    def launch(self, call: Launch) -> CompiledKernel | None:
        with internals.unwatched():
            compiled = execute(call)
        self._write_launch(call, compiled)
        return compiled

    def _write_launch(self, call: Launch, compiled: CompiledKernel | None) -> None:
        values = [self._as_tiles(value) for value in call.arguments.values()]
        self.guard.follow(call.kernel)
        if any(map(self._hides_memory, values)):
            self.refuse(f"it passes {call.name} an address in something other than a tensor")
        plain = [name for name in unspecialised(call.kernel) if call.kernel.fn.__annotations__.get(name) == tl.int64]
        constants = constexprs(call.kernel)
        for i, name in enumerate(call.arguments):
            as_code = self._number if name in plain else self._specialised
            values[i] = replace_in(values[i], Variable, Variable.fixed if name in constants else as_code)
        if compiled is None or not runs_directly(self.device):
            views = replace_in(values, Tensor, self._view)
            self.lines.append(self.source.call(partial(_execute, call.kernel, call.options), call.grid, views))
        else:
            values = replace_in(replace_in(values, Tiles, self._descriptor), Tensor, self._address)
            self.lines.append(direct.call(self.source, compiled, call.grid, values, call.tensors[0].get_device()))

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        # A custom operator may launch kernels, and is repeated whole.
        with assigned(local, "recorder", None), assigned(local, "in_launcher", False):
            result = func(*args, **kwargs)
        results = list(result) if isinstance(result, tuple | list) else [] if result is None else [result]
        if func.is_view or name in _QUERIES or (results and all(getattr(x, "is_meta", False) for x in results)):
            return result
        if name in _ALLOCATORS and result.device == self.device:
            allocation = self._allocation(result.shape, result.stride(), result.dtype)
            self.lines.append(f"{self._new_buffer(result)} = {allocation}")
        elif _is_repeatable(func, kwargs, results):
            args, kwargs = replace_in((args, kwargs), Tensor, self._view)
            step = self.source.call(partial(_operate, func), *args, **kwargs)
            targets = [self._new_buffer(x) if x is not None and self._is_new(x) else "_" for x in results]
            self.used.update(self._slot_of(x) for x in results if x is not None)
            self.lines.append(f"{''.join(f'{target}, ' for target in targets)}*_ = {step}")
            for target, x in zip(targets, results, strict=True):
                if target != "_":
                    self._keep_layout(Code(target), x)
        else:
            self.refuse(f"it calls {func}, which reads values, takes a generator or reshapes in place")
        return result

    def _keep_layout(self, name: Code, x: Tensor) -> None:
        if x.data_ptr() & 15 or internals.overlaps_itself(x):
            self.refuse("a PyTorch operator gives it a misaligned or expanded tensor")
        self.lines.append(f"{name} = {self.source.call(as_recorded, name, *self._layout(x), x.dtype)}")

    def finish(self, result: object, name: str) -> Recording | None:
        returned = self.source.expression(replace_in(replace_in(result, Tensor, self._result), Variable, self._number))
        if self.is_unwritten and self.sees_all_writes:
            self.refuse("it leaves a result unwritten")
            warnings.warn(
                f"{name} returns a tensor that no kernel or operator has written. Fill the tensors that the method "
                "gets, as with out.copy_(...): `out = ...` only renames one",
                stacklevel=2,
            )
        if self.refusal:
            return None
        lines = ["".join(f"b{i}, " for i in range(self.arity)) + "= arguments"]
        if any("stream" in line for line in self.lines):
            lines.append(f"stream = {self.source.call(internals.gpu_state()[1], self.device.index)}")
        lines += self._with_lifetimes([*self.lines, f"return {returned}"])
        body = self.source.define("replay", "workspace, arguments", self.arithmetic.with_definitions(lines))
        return Recording(self.guard.finish(self.arithmetic.checks()), partial(_profiled, body, name))

    def _keep_apart(self, written: Tensor) -> None:
        self.guard.keep_apart(written)

    def _layout(self, tensor: Tensor) -> tuple[Sequence[int], Sequence[int]]:
        return tuple(tensor.shape), tensor.stride()

    def _with_lifetimes(self, steps: list[str]) -> list[str]:
        """Each address is read before its first use, and each allocation freed after its last."""
        uses = [{(kind, int(i)) for kind, i in re.findall(r"\b([bp])(\d+)\b", step)} for step in steps]
        last = {i: position for position, found in enumerate(uses) for _, i in found}
        lines: list[str] = []
        known: set[tuple[str, int]] = set()
        for position, (step, found) in enumerate(zip(steps, uses, strict=True)):
            lines += [f"p{i} = b{i}.data_ptr()" for kind, i in sorted(found - known) if kind == "p"]
            lines.append(step)
            lines += [f"del b{i}" for i, end in last.items() if end == position < len(steps) - 2 and i >= self.arity]
            known |= found
        return lines

    def _allocation(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Code:
        if self.device.type == "cuda":
            return self.source.call(internals.empty_on_current_gpu, tuple(shape), strides, dtype)
        return self.source.call(torch.empty_strided, tuple(shape), strides, dtype=dtype, device=self.device)

    def _new_buffer(self, tensor: Tensor) -> str:
        self.allocations = {i: known for i, known in self.allocations.items() if known.storage() is not None}
        storage = weakref.ref(tensor.untyped_storage())
        self.allocations[self.count] = Allocation(storage, _identity(tensor), span(tensor))
        self.count += 1
        return f"b{self.count - 1}"

    def _is_new(self, tensor: Tensor) -> bool:
        return self._slot_of(tensor) is None and self._owner(tensor.data_ptr()) is None

    def _slot_of(self, tensor: Tensor) -> int | None:
        """None for a view. Under a dispatch mode, PyTorch hands out an alias of a new buffer, which counts as it."""
        slots = [i for i, x in self.guard.tensors.items() if x is tensor]
        storage, identity = tensor.untyped_storage(), _identity(tensor)
        slots += [i for i, made in self.allocations.items() if made.storage() is storage and made.identity == identity]
        return slots[0] if slots else None

    def _owner(self, address: int) -> int | None:
        """The slot of the buffer that holds this address."""
        alive = {i: known.span for i, known in self.allocations.items() if known.storage() is not None}
        return next((i for i, addresses in (self.guard.spans | alive).items() if address in addresses), None)

    def _start(self, slot: int) -> int:
        return self.guard.tensors[slot].data_ptr() if slot < self.arity else self.allocations[slot].span.start

    def _place(self, tensor: Tensor) -> tuple[int, int]:
        """The slot of the buffer that a tensor lies in, and its offset there in bytes."""
        slot = self._slot_of(tensor)
        slot = self._owner(tensor.data_ptr()) if slot is None else slot
        if slot is None or tensor.is_conj() or tensor.is_neg():
            self.refuse("it uses a tensor that it neither got nor allocated, or a conjugated or negated view")
            return 0, 0
        self.used.add(slot)
        return slot, tensor.data_ptr() - self._start(slot)

    def _address(self, tensor: Tensor) -> Code:
        slot, offset = self._place(tensor)
        return Code(f"p{slot} + {offset}" if offset else f"p{slot}")

    def _view(self, tensor: Tensor) -> Code:
        slot, offset = self._place(tensor)
        if self._slot_of(tensor) is not None:
            return Code(f"b{slot}")
        return self.source.call(_view, Code(f"b{slot}"), offset, *self._layout(tensor), tensor.dtype)

    def _descriptor(self, tiles: Tiles) -> direct.Descriptor:
        return direct.Descriptor(self._address(tiles.tensor), *map(tuple, self._layout(tiles.tensor)))

    def _as_tiles(self, value: object) -> object:
        if not isinstance(value, TensorDescriptor):
            return value
        if value.padding != "zero" or getattr(value, "round_f32_to_tf32", False):
            self.refuse("it uses a tensor descriptor that rounds, or pads with NaN")
        with internals.unwatched():
            return Tiles(value.base.as_strided(value.shape, value.strides), tuple(value.block_shape))

    def _hides_memory(self, value: object) -> bool:
        """Whether a kernel's argument holds an address in a way that a replay would not renew."""
        if isinstance(value, tuple):
            return any(map(self._hides_memory, value))
        if type(value) is int:
            return self._owner(value) is not None
        return not isinstance(value, Tensor) and (hasattr(value, "data_ptr") or hasattr(value, "base"))

    def _specialised(self, variable: Variable) -> Code:
        if variable.slot is not None:
            self.guard.specialised(variable)
        return self._number(variable)

    def _number(self, variable: Variable) -> Code:
        if variable.slot is None:
            return Code(self.source.constant(variable.value))
        number = Code(f"b{variable.slot}")
        if variable.function is None:
            return number
        recorded, value = self.source.constant(variable.number), self.source.constant(variable.value)
        return Code(f"({value} if {number} is {recorded} else {self.source.call(variable.function, number)})")

    def _result(self, tensor: Tensor) -> Code:
        slot = self._slot_of(tensor)
        if slot is None:
            self.refuse("it returns a view, or a tensor that it neither got nor allocated")
        self.is_unwritten |= slot is not None and slot >= self.arity and slot not in self.used and tensor.numel() > 0
        return Code(f"b{slot}")


def unspecialised(kernel: JITFunction) -> Sequence[str]:
    """The parameters of which Triton compiles in neither that they are 1 nor that 16 divides them."""
    options = getattr(kernel, "kwargs", None) or vars(kernel)  # the interpreter keeps them apart
    return options.get("do_not_specialize") or ()


def constexprs(kernel: JITFunction) -> list[str]:
    return [name for name, annotation in kernel.fn.__annotations__.items() if "constexpr" in str(annotation)]


def _is_repeatable(operator: Any, named: dict[str, object], results: Sequence[object]) -> bool:
    """A generator of the caller's may be new, or seeded anew, at each call."""
    gives_tensors = all(x is None or isinstance(x, Tensor) for x in results)
    return _UNREPEATABLE.isdisjoint(operator.tags) and named.get("generator") is None and gives_tensors


def _identity(x: Tensor) -> tuple[object, ...]:
    return x.storage_offset(), x.shape, x.stride(), x.dtype


def runs_directly(device: torch.device) -> bool:
    return device.type == "cuda"


def _profiled(body: Callable[..., object], name: str, workspace: Workspace | None, arguments: object) -> object:
    if not internals.is_profiling():
        return body(workspace, arguments)
    with internals.profiler_range(name):
        return body(workspace, arguments)


def _view(buffer: Tensor, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    start = (buffer.storage_offset() * buffer.element_size() + offset) // dtype.itemsize
    return torch.empty(0, dtype=dtype, device=buffer.device).set_(buffer.untyped_storage(), start, shape, strides)


def _execute(kernel: JITFunction, options: dict[str, Any], grid: tuple[int, int, int], values: list[object]) -> None:
    execute(Launch(kernel, grid, dict(zip(kernel.arg_names, values, strict=True)), options))


def _operate(func: Callable[..., object], *args: object, **named: object) -> Sequence[object]:
    with internals.below_autograd(), internals.without_autocast():
        result = func(*args, **named)
    return result if isinstance(result, tuple | list) else [result]
