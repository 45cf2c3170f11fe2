"""Calling a compiled kernel with bare addresses, through as little of Triton's Python as the kernel allows."""

import copy
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import triton
from triton.compiler import CompiledKernel

from tilewise.kernels.runtime.launch import bind_context
from tilewise.kernels.runtime.source import Code, Source

STREAM = Code("stream")
_DRIVER = "triton.backends.nvidia.driver"
_knobs = triton.knobs.runtime


class Descriptor(NamedTuple):
    """What Triton's launcher reads of a tensor descriptor, without the constructor's checks."""

    address: int | Code
    shape: Sequence[int]
    strides: Sequence[int]


class _Filled:
    """A `Descriptor` with the attributes of a `TensorDescriptor`, and of the tensor that is its base."""

    padding = "zero"
    round_f32_to_tf32 = False

    def __init__(self, device: int, address: int, shape: Sequence[int], strides: Sequence[int]) -> None:
        bind_context(device)
        self.address, self.shape, self.strides = address, list(shape), list(strides)

    @property
    def base(self) -> "_Filled":
        return self

    def data_ptr(self) -> int:
        return self.address


def has_launch_hooks() -> bool:
    """Whether a profiler, such as Proton, wants to hear of each launch. A direct call would not tell it."""
    enter, leave = _knobs.launch_enter_hook, _knobs.launch_exit_hook
    return bool(getattr(enter, "calls", enter) or getattr(leave, "calls", leave))


def call(source: Source, kernel: CompiledKernel, grid: tuple[int, ...], arguments: list[object], device: int) -> Code:
    """The code of one launch."""
    source.constant(kernel)  # keep it alive, or its machine code would be unloaded
    arguments = list(map(_unnamed, arguments))
    launcher, layouts = kernel.run, getattr(kernel.metadata, "tensordesc_meta", None) or ()  # `run` loads `function`
    head = (*grid, STREAM, kernel.function, kernel.packed_metadata, None, None, None)
    descriptors = [value for value in arguments if type(value) is Descriptor]
    if not _is_plain(launcher) or len(layouts) != len(descriptors):
        filled = [source.call(_Filled, device, *x) if type(x) is Descriptor else x for x in arguments]
        return source.call(launcher, *head, *filled)

    # The order in which the C launcher takes its arguments differs between versions, so Triton is made to show it.
    encoders = iter([_encoder(layout, device) for layout in layouts])
    spliced = [Code("*" + source.call(next(encoders), *x)) if type(x) is Descriptor else x for x in arguments]
    shown: list[object] = []
    spy = copy.copy(launcher)
    spy.launch = lambda *passed: shown.extend(passed)
    if hasattr(launcher, "arg_annotations"):  # by which Triton 3.8's would take the tuples apart at every launch
        spliced = list(_flat(spliced, kernel.src.signature.values()))
        spy.arg_annotations = _all_plain(len(launcher.kernel_signature))
    spy(*head, *spliced)
    native = inspect.getclosurevars(launcher.launch).nonlocals["launcher"] if descriptors else launcher.launch
    return source.call(native, *shown)


def _unnamed(value: object) -> object:
    """With plain tuples for named ones. They are built ten times as fast, and the launcher reads no names."""
    return tuple(map(_unnamed, value)) if isinstance(value, tuple) and type(value) is not Descriptor else value


def _flat(values: Iterable[Any], kinds: Iterable[object]) -> Iterator[object]:
    """The arguments that reach the device."""
    for value, kind in zip(values, kinds, strict=True):
        if isinstance(kind, tuple):
            yield from _flat(value, kind)
        elif kind != "constexpr":
            yield value


@cache
def _all_plain(count: int) -> list[object]:
    return sys.modules[_DRIVER].annotate_arguments(["i64"]) * count


def _is_plain(launcher: object) -> bool:
    """Whether this is NVIDIA's launcher, with nothing to prepare at each call."""
    needs = ("global_scratch_size", "profile_scratch_size", "gsan_enabled")
    return type(launcher).__name__ == "CudaLauncher" and not any(getattr(launcher, need, 0) for need in needs)


def _encoder(layout: object, device: int) -> Callable[..., list[object]]:
    """From a `Descriptor`'s fields to its encoding. The allocator hands out the same addresses at every step."""
    encode = sys.modules[_DRIVER].make_tensordesc_arg
    unused = [None] * (len(inspect.signature(encode).parameters) - 2)

    @lru_cache(256)
    def encoded(address: int, shape: Sequence[int], strides: Sequence[int]) -> list[object]:
        return encode(_Filled(device, address, shape, strides), layout, *unused)

    return encoded
