"""Triton's interpreter, repaired so that it computes what a GPU does, and made to count and check accesses."""

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch
import triton.language as tl

from tilewise.kernels.runtime.memory import span
from tilewise.kernels.runtime.settings import INTERPRETING

# With TILEWISE_CHECK_BOUNDS=1, an access outside the kernel's tensors raises, and a masked load without
# `other=` gives NaN, where a GPU gives whatever the register held.
CHECK_BOUNDS = os.environ.get("TILEWISE_CHECK_BOUNDS") == "1"


@dataclass
class Work:
    """What one launch did."""

    multiplies: int = 0  # by tl.dot, the padding of tiles included
    bytes_loaded: int = 0
    bytes_stored: int = 0


class _Running:
    """The launch in progress. The interpreter's own state is global too, hence the lock."""

    lock = threading.Lock()
    work: Work | None = None
    spans: list[range]
    patched: set[tuple[bool, bool]]


def run(kernel: Any, grid: tuple[int, ...], arguments: list[Any], tensors: list[torch.Tensor]) -> Work:
    with _Running.lock, np.errstate(all="ignore"):
        work = _Running.work = Work()
        _Running.spans = [span(tensor) for tensor in tensors if tensor.is_cpu]
        _Running.patched = set()
        try:
            kernel[grid](*arguments)
        finally:
            _Running.work = None
    return work


def _wraps(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replace `owner.name` by a function that takes the original as its first argument."""

    def install(replacement: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: replacement(original, *args, **kwargs))

    return install


def _repair_arithmetic(module: Any) -> None:
    """The interpreter keeps bfloat16 as uint16, and would compute on the bits."""
    builder, handle = module.InterpreterBuilder, module.TensorHandle

    def widen(value: Any) -> Any:
        if getattr(value, "dtype", None) is None or value.dtype.scalar != tl.bfloat16:
            return value
        return handle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def narrow(data: np.ndarray) -> Any:
        single = data.astype(np.float32)
        bits = single.view(np.uint32)
        nearest_even = (bits + np.uint32(0x7FFF) + ((bits >> 16) & 1)) >> 16
        return handle(np.where(np.isnan(single), 0x7FFF, nearest_even).astype(np.uint16), tl.bfloat16)

    def cast(original: Any, self: Any, source: Any, to: Any) -> Any:
        return narrow(widen(source).data) if to.scalar == tl.bfloat16 else original(self, widen(source), to)

    def operate(original: Any, self: Any, *args: Any) -> Any:
        result = original(self, *map(widen, args))
        if result.data.dtype == np.bool_:  # a comparison keeps its operands' type, and would broadcast as that
            return handle(result.data, tl.int1)
        return narrow(result.data) if args[-2].dtype.scalar == tl.bfloat16 else result  # args end with the operation

    def dot(original: Any, self: Any, a: Any, b: Any, *args: Any) -> Any:
        if _Running.work is not None:
            _Running.work.multiplies += a.data.size * b.data.shape[-1]
        return original(self, widen(a), widen(b), *args)

    _wraps(builder, "cast_impl")(cast)
    _wraps(builder, "unary_op")(operate)
    _wraps(builder, "binary_op")(operate)
    _wraps(builder, "create_dot")(dot)
    builder.get_bf16 = lambda self, value: narrow(np.array([value]))


def _repair_language(module: Any) -> None:
    # The overflow check repeats all integer arithmetic in 64 bits, for an assertion that is switched off.
    shared = module.interpreter_builder
    shared.options = replace(shared.options, sanitize_overflow=shared.options.debug)
    # This builds its table anew for every operation, which is a tenth of the interpreter's time.
    numpy_dtype = cache(module._get_np_dtype)
    module._get_np_dtype = lambda dtype: np.dtype(np.uint64) if dtype.scalar.is_ptr() else numpy_dtype(dtype.scalar)

    @_wraps(module, "_patch_lang_tensor")
    def _(original: Any, tensor: Any, scope: Any) -> None:
        original(tensor, scope)
        # Triton 3.6 calls int() on an array for a loop bound, which NumPy 2.4 refuses.
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    @_wraps(module, "_patch_lang")
    def _(original: Any, function: Any) -> Any:
        # Triton patches the whole language again at each call of a jit function, which takes a millisecond.
        if _Running.work is not None:
            languages = _languages_of(function)
            if languages in _Running.patched or not any(languages):
                return module._LangPatchScope()
            _Running.patched.add(languages)
        return original(function)


@cache
def _languages_of(function: Any) -> tuple[bool, bool]:
    visible = {id(value) for value in function.__globals__.values()}
    return id(tl) in visible, id(tl.core) in visible


def _watch_memory(module: Any) -> None:
    def touch(verb: str, pointers: Any, mask: Any) -> int:
        """The bytes that an access moves."""
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool, copy=False)]
        if CHECK_BOUNDS and _Running.spans and addresses.size:
            low, high = int(addresses.min()), int(addresses.max())
            if not any(low in allowed and high in allowed for allowed in _Running.spans):
                raise IndexError(f"a {verb} reaches outside the kernel's tensors")
        return addresses.size * max(pointers.get_element_ty().primitive_bitwidth // 8, 1)

    @_wraps(module.InterpreterBuilder, "create_masked_load")
    def _(original: Any, self: Any, pointers: Any, mask: Any, other: Any, *args: Any, **kwargs: Any) -> Any:
        if _Running.work is not None:
            _Running.work.bytes_loaded += touch("load", pointers, mask)
            if CHECK_BOUNDS and other is None:
                dtype = pointers.get_element_ty()
                poison = np.empty(pointers.data.shape, module._get_np_dtype(dtype))
                poison.view(np.uint8).fill(0xFF)
                other = module.TensorHandle(poison, dtype)
        return original(self, pointers, mask, other, *args, **kwargs)

    @_wraps(module.InterpreterBuilder, "create_masked_store")
    def _(original: Any, self: Any, pointers: Any, value: Any, mask: Any, *args: Any, **kwargs: Any) -> Any:
        if _Running.work is not None:
            _Running.work.bytes_stored += touch("store", pointers, mask)
        return original(self, pointers, value, mask, *args, **kwargs)


if INTERPRETING:
    from triton.runtime import interpreter

    _repair_arithmetic(interpreter)
    _repair_language(interpreter)
    _watch_memory(interpreter)
