"""Recording a launcher whose tensors report `Size`s. It launches nothing, so it may give up at any point."""

import math
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
import triton.language as tl
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary
from triton.compiler import CompiledKernel

from tilewise.kernels.runtime import internals
from tilewise.kernels.runtime.general.sizes import Size, concrete, in_use, map_sizes
from tilewise.kernels.runtime.general.views import VIEWS, Layout, listed
from tilewise.kernels.runtime.launch import Launch, Tiles, compiled_for, local, replace_in
from tilewise.kernels.runtime.memory import are_apart
from tilewise.kernels.runtime.patching import appended, assigned
from tilewise.kernels.runtime.policy import Recording
from tilewise.kernels.runtime.recorder import Recorder, constexprs, unspecialised
from tilewise.kernels.runtime.variable import Variable

# What these answer does not depend on a tensor's sizes.
_SIZELESS = {"dtype", "device", "layout", "ndim", "dim", "requires_grad", "element_size", "get_device", "is_inference"}
_SIZELESS |= {"promote_types", "can_cast", "untyped_storage", "_set_grad_enabled"}
_SIZELESS |= {f"is_{what}" for what in ("cuda", "cpu", "meta", "nested", "floating_point", "complex", "conj", "neg")}
_QUERIES: dict[str, Callable[..., object]] = {
    "shape": Layout.size,
    "size": Layout.size,
    "stride": Layout.stride,
    "numel": lambda x: math.prod(x.shape),
    "__len__": lambda x: x.shape[0],
    "is_contiguous": Layout.is_contiguous,
}


class GeneralRecorder(Recorder):
    """What it cannot follow raises NotImplementedError."""

    def __init__(self, arguments: Sequence[object], device: torch.device) -> None:
        super().__init__(arguments, device)
        self.made: WeakValueDictionary[int, Tensor] = WeakValueDictionary()  # the allocations, by slot
        self.placed = WeakIdKeyDictionary()  # for each tensor: the slot of its buffer, and its `Layout` there
        self.launched: list[object] = []  # by a user's code: at the sizes at hand, and without the tensors

    def run(self, launcher: Callable[..., object], name: str) -> Recording | None:
        with assigned(local, "recorder", self), appended(in_use, self.arithmetic), _Mode(self):
            result = launcher()
        return None if self.arithmetic.is_fixed else self.finish(self.arithmetic.code(result), name)

    def refuse(self, why: str, sees_all_writes: bool = False) -> None:
        raise NotImplementedError(why)

    def place(self, tensor: Tensor, slot: int, layout: Layout) -> Tensor:
        """Note a tensor's layout, if PyTorch agrees with it. A dimension of one element may have any stride."""
        shape, strides, offset = concrete(layout)
        rows = zip(shape, strides, tensor.stride(), strict=True)
        if shape != tensor.shape or any(size > 1 and ours != theirs for size, ours, theirs in rows):
            raise NotImplementedError
        if offset * tensor.element_size() != tensor.data_ptr() - self._start(slot):
            raise NotImplementedError
        self.placed.setdefault(tensor, (slot, layout))
        return tensor

    def allocate(self, layout: Layout, dtype: torch.dtype) -> Tensor:
        tensor = torch.empty_strided(*concrete((layout.shape, layout.strides)), dtype=dtype, device=self.device)
        shape, strides = self.arithmetic.code((layout.shape, layout.strides))
        self.lines.append(f"{self._new_buffer(tensor)} = {self._allocation(shape, strides, dtype)}")
        self.made[self.count - 1] = tensor
        return self.place(tensor, self.count - 1, layout)

    def address(self, tensor: Tensor) -> int:
        """An argument's address is a `Size`. A new buffer is always aligned and apart from others, so needs none."""
        slot, layout = self.placed[tensor]
        start = self._start(slot)
        start = self.arithmetic.size(f"p{slot}", start) if slot in self.guard.spans else start
        return start + layout.offset * tensor.element_size()

    def _keep_apart(self, written: Tensor) -> None:
        if not all(x is written or are_apart(x, written) for x in self.guard.tensors.values()):
            raise NotImplementedError

    def launch(self, call: Launch) -> CompiledKernel | None:
        fixed, plain = constexprs(call.kernel), unspecialised(call.kernel)
        arguments = {
            name: _fixed(value) if name in fixed else self._as_compiled(value, name not in plain)
            for name, value in call.arguments.items()
        }
        call = Launch(call.kernel, call.grid, arguments, _fixed(call.options))
        with internals.without_torch_function():
            compiled = compiled_for(Launch(call.kernel, concrete(call.grid), concrete(arguments), call.options))
            if self.guard.has_users_code:
                numbers = replace_in(replace_in(arguments, Tensor, lambda _: None), Variable, lambda x: x.value)
                self.launched.append(concrete((call.kernel, call.grid, numbers, call.options)))
            grid, arguments = self.arithmetic.code((call.grid, arguments))
            self._write_launch(Launch(call.kernel, grid, arguments, call.options), compiled)
        return compiled

    def _as_compiled(self, value: Any, is_specialised: bool) -> Any:
        """Ask of an argument what Triton asks when it specialises a kernel. Each comparison becomes a condition."""
        if type(value) is Size:
            if isinstance(value, int):
                _ = is_specialised and (value == 1 or value % 16 == 0), -(2**31) <= value < 2**31
            if isinstance(value, int) and not -(2**31) <= value < 2**31:
                _ = value % 16 == 0, value < 2**63
            return value
        if type(value) is Variable:  # a replay calls its function, which must then have captured no size
            before = self.arithmetic.steps
            if type(value.value) is Size or self.arithmetic.steps != before:
                raise NotImplementedError
        if type(value) is Tiles:
            value = Tiles(value.tensor, _fixed(value.block))
        if isinstance(value, Tensor):
            _ = value.data_ptr() % 16 == 0
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)([self._as_compiled(item, True) for item in value])
        if type(value) is tl.constexpr:
            return _fixed(value)
        if hasattr(value, "base"):  # a descriptor that a user's launcher has built
            raise NotImplementedError
        return value

    def _place(self, tensor: Tensor) -> tuple[int, Any]:
        slot, layout = self.placed[tensor]
        self.used.add(slot)
        return slot, self.arithmetic.code(layout.offset * tensor.element_size())

    def _layout(self, tensor: Tensor) -> tuple[Any, Any]:
        _, layout = self.placed[tensor]
        return self.arithmetic.code((layout.shape, layout.strides))

    def _slot_of(self, tensor: Tensor) -> int | None:
        """A view is never its buffer, even if at these sizes it covers all of it."""
        slot, _ = self.placed.get(tensor, (None, None))
        return slot if self.guard.tensors.get(slot) is tensor or self.made.get(slot) is tensor else None


class _Mode(TorchFunctionMode):
    """Answers a launcher's questions about its tensors with `Size`s, and follows its allocations and views."""

    def __init__(self, recorder: GeneralRecorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        recorder, kwargs = self.recorder, kwargs or {}
        if name in _SIZELESS:
            return func(*args, **kwargs)
        if name in ("empty", "empty_permuted"):
            if kwargs.keys() != {"dtype", "device"} or torch.device(kwargs["device"]) != recorder.device:
                raise NotImplementedError
            layout = Layout.dense(listed(args)) if name == "empty" else Layout.dense(*args)
            return recorder.allocate(layout, kwargs["dtype"])

        if name == "result_type":  # of tensors, and of numbers that the guard knows the types of
            return func(*replace_in(args, Variable, lambda variable: variable.value))

        x, (slot, layout) = args[0], recorder.placed[args[0]]
        if name == "data_ptr":
            return recorder.address(x)
        if name in _QUERIES:
            return _QUERIES[name](layout, *args[1:], **kwargs)
        if name == "contiguous" and not kwargs and layout.is_contiguous():
            return x
        if name == "unbind" and args[1:] in ((), (0,)) and not kwargs:
            return tuple(recorder.place(x[i], slot, layout.subscript(i)) for i in range(layout.shape[0]))
        if name == "empty_like" and kwargs.keys() <= {"dtype"} and layout.is_contiguous():
            return recorder.allocate(Layout.dense(layout.shape), kwargs.get("dtype", x.dtype))
        if name == "new_empty" and kwargs.keys() <= {"dtype"}:
            return recorder.allocate(Layout.dense(listed(args[1:])), kwargs.get("dtype", x.dtype))
        if name == "view" and isinstance(args[-1], torch.dtype):
            return recorder.place(func(*args), slot, layout.subdivided(x.element_size() // args[-1].itemsize))
        if name not in VIEWS:
            raise NotImplementedError(name)
        return recorder.place(func(*concrete(args)), slot, VIEWS[name](layout, *args[1:], **kwargs))


def _fixed(value: Any) -> Any:
    """For what is compiled into a kernel: plain numbers for its sizes, which the recording then requires."""
    value = replace_in(value, tl.constexpr, lambda x: tl.constexpr(_fixed(x.value)))
    return map_sizes(value, int)
