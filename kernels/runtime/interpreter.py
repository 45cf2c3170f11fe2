"""Triton's interpreter, repaired so that it computes what a GPU does, and made to count and check accesses."""

import threading
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton import JITFunction
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter

from tilewise.kernels.runtime import rounding
from tilewise.kernels.runtime.memory import span
from tilewise.kernels.runtime.patching import assigned, wraps
from tilewise.kernels.runtime.settings import INTERPRETING, settings


class StrayAccessError(IndexError):
    """A load or store outside the kernel's tensors, which `settings.checks_bounds` has caught."""


@dataclass
class Work:
    """What one launch did."""

    multiplies: int = 0  # by tl.dot, the padding of tiles included
    bytes_loaded: int = 0
    bytes_stored: int = 0
    uses_tf32: bool = False
    may_wait: bool = False  # for another program: it has made a volatile load, or an atomic access to an integer


class _Running:
    """The launch in progress. The interpreter's own state is global too, hence the lock."""

    lock = threading.Lock()
    work: Work | None = None
    spans: list[range]  # the addresses of its tensors
    patched: set[tuple[bool, bool]]  # the answers of `_languages_of` for which Triton has patched the language
    failed: str | None  # the message of an assertion
    has_other = False  # the `tl.load` in progress was given `other=`
    is_reversed = False
    # Addresses, while the programs are reversed.
    stored_by_this: set[int]
    stored_by_others: set[int]


def run(
    kernel: JITFunction, grid: tuple[int, ...], arguments: list[object], tensors: list[torch.Tensor], asserts: bool
) -> Work:
    """With `asserts`, a failed `tl.device_assert` raises IndexError, as PyTorch's checks of indices do on a CPU."""
    with _Running.lock, np.errstate(all="ignore"):
        _Running.spans = [span(tensor) for tensor in tensors if tensor.is_cpu]
        _Running.patched, _Running.failed = set(), None
        _Running.stored_by_this, _Running.stored_by_others = set(), set()
        work, builder = Work(), interpreter.interpreter_builder
        with assigned(_Running, "work", work), assigned(builder, "options", replace(builder.options, debug=asserts)):
            kernel[grid](*arguments)
        if _Running.failed is not None:
            raise IndexError(_Running.failed)
    return work


# CPython maps and unmaps 16 KB each time that nested calls cross the end of a chunk of frames, which can take a quarter
# of the interpreter's time. A frame this large starts a chunk that has room for all of them.
run.__code__ = run.__code__.replace(co_stacksize=2**16)


def programs_reversed() -> AbstractContextManager[None]:
    """A GPU promises no order. So here a grid's last program runs first, and loads NaN where another has stored."""
    return assigned(_Running, "is_reversed", True)


def stray_access_in(error: BaseException | None) -> StrayAccessError | None:
    """The interpreter wraps a kernel's error in one of its own."""
    while error is not None and not isinstance(error, StrayAccessError):
        error = error.__cause__
    return error


def _repair_language() -> None:
    # The overflow check repeats all integer arithmetic in 64 bits, for an assertion that is switched off.
    shared = interpreter.interpreter_builder
    shared.options = replace(shared.options, sanitize_overflow=shared.options.debug)
    # This builds its table anew for every operation, which is a tenth of the interpreter's time.
    to_numpy = cache(interpreter._get_np_dtype)
    interpreter._get_np_dtype = lambda dtype: np.dtype(np.uint64) if dtype.scalar.is_ptr() else to_numpy(dtype.scalar)

    @wraps(interpreter.InterpreterBuilder, "set_grid_idx")
    def _(original: Any, self: Any, *index: int) -> None:
        last_first = (size - 1 - i for size, i in zip(self.grid_dim, index, strict=True))
        original(self, *(last_first if _Running.is_reversed else index))
        if _Running.work is not None:
            _Running.stored_by_others |= _Running.stored_by_this
            _Running.stored_by_this = set()

    @wraps(interpreter.InterpreterBuilder, "create_assert")
    def _(original: Any, self: Any, condition: Any, message: str) -> None:
        if _Running.work is None:
            original(self, condition, message)
        elif not np.all(condition.data):
            _Running.failed = message

    @wraps(interpreter, "_implicit_cvt")
    def _(original: Any, argument: Any) -> Any:
        # An argument from 2^31 to 2^32 has the type int64, but Triton holds it in 32 bits, where a shift wraps it.
        converted = original(argument)
        if type(argument) is int:
            converted.handle.data = converted.handle.data.astype(to_numpy(converted.dtype))
        return converted

    @wraps(interpreter, "_patch_lang_tensor")
    def _(original: Any, tensor: Any, scope: Any) -> None:
        original(tensor, scope)
        # Triton 3.6 calls int() on an array for a loop bound, which NumPy 2.4 refuses.
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    @wraps(interpreter, "_patch_lang")
    def _(original: Any, function: Any) -> Any:
        # Triton patches the whole language again at each call of a jit function, which takes a millisecond.
        if _Running.work is not None:
            languages = _languages_of(function)
            if languages in _Running.patched or not any(languages):
                return interpreter._LangPatchScope()
            _Running.patched.add(languages)
        return original(function)


def _remember_types() -> None:
    """Every operation builds the same few shapes anew, which is a third of the interpreter's time."""
    blocks: dict[tuple[object, ...], dict[str, object]] = {}
    tensors: dict[str, dict[str, object]] = {}

    @wraps(tl.block_type, "__init__")
    def _(original: Any, self: Any, element_ty: Any, shape: Any) -> None:
        key = element_ty.name, *shape
        if key not in blocks:
            original(self, element_ty, shape)
            blocks[key] = vars(self).copy()
        vars(self).update(blocks[key])

    @wraps(tl.tensor, "__init__")
    def _(original: Any, self: Any, handle: Any, type: Any) -> None:
        if type.name not in tensors:
            original(self, None, type)
            tensors[type.name] = vars(self).copy()
        vars(self).update(tensors[type.name], handle=handle)


@cache
def _languages_of(function: Any) -> tuple[bool, bool]:
    visible = {id(value) for value in function.__globals__.values()}
    return id(tl) in visible, id(tl.core) in visible


def _watch_products() -> None:
    @wraps(interpreter.InterpreterBuilder, "create_dot")
    def _(original: Any, self: Any, a: Any, b: Any, acc: Any, precision: Any, *args: Any) -> Any:
        if _Running.work is not None:
            _Running.work.multiplies += a.data.size * b.data.shape[-1]
            _Running.work.uses_tf32 |= a.dtype.scalar == tl.float32 and precision.name == "TF32"
        return original(self, a, b, acc, precision, *args)


def _watch_memory() -> None:
    def touch(access: str, pointers: Any, mask: Any) -> int:
        """The bytes that an access moves."""
        addresses = pointers.data[np.broadcast_to(mask, pointers.data.shape).astype(bool, copy=False)]
        if settings.checks_bounds and _Running.spans and addresses.size:
            low, high = int(addresses.min()), int(addresses.max())
            if not any(low in allowed and high in allowed for allowed in _Running.spans):
                raise StrayAccessError(f"{access} reaches outside the kernel's tensors. Does it have a mask?")
        if _Running.is_reversed and access != "a load":
            _Running.stored_by_this.update(addresses.tolist())
        return addresses.size * max(pointers.get_element_ty().primitive_bitwidth // 8, 1)

    def poison_for(pointers: Any) -> Any:
        dtype = pointers.get_element_ty()
        poison = np.empty(pointers.data.shape, interpreter._get_np_dtype(dtype))
        poison.view(np.uint8).fill(0xFF)
        return interpreter.TensorHandle(poison, dtype)

    @wraps(TritonSemantic, "load")
    def _(original: Any, self: Any, pointers: Any, mask: Any, other: Any, *args: Any) -> Any:
        # Triton drops an `other` that is false, which only in the interpreter a lone 0 is.
        with assigned(_Running, "has_other", other is not None):
            return original(self, pointers, mask, other, *args)

    @wraps(interpreter.InterpreterBuilder, "create_masked_load")
    def _(original: Any, self: Any, pointers: Any, mask: Any, other: Any, *args: Any, **kwargs: Any) -> Any:
        if _Running.work is None:
            return original(self, pointers, mask, other, *args, **kwargs)
        _Running.work.bytes_loaded += touch("a load", pointers, mask.data)
        _Running.work.may_wait |= bool(kwargs["is_volatile"] if "is_volatile" in kwargs else args[-1])
        if settings.checks_bounds and other is None and not _Running.has_other:
            other = poison_for(pointers)
        loaded = original(self, pointers, mask, other, *args, **kwargs)
        if _Running.stored_by_others:
            raced = np.vectorize(_Running.stored_by_others.__contains__)(pointers.data.astype(object)) & mask.data
            loaded.data = np.where(raced, poison_for(pointers).data, loaded.data)
        return loaded

    @wraps(interpreter.InterpreterBuilder, "create_masked_store")
    def _(original: Any, self: Any, pointers: Any, value: Any, mask: Any, *args: Any, **kwargs: Any) -> Any:
        if _Running.work is not None:
            _Running.work.bytes_stored += touch("a store", pointers, mask.data)
        return original(self, pointers, value, mask, *args, **kwargs)

    @wraps(interpreter.InterpreterBuilder, "create_atomic_rmw")
    def _(original: Any, self: Any, operation: Any, pointers: Any, value: Any, mask: Any, *args: Any) -> Any:
        if _Running.work is not None:
            touch("an atomic", pointers, mask.data)
            _Running.work.may_wait |= value.dtype.scalar.is_int()
        return original(self, operation, pointers, value, mask, *args)

    @wraps(interpreter.InterpreterBuilder, "create_atomic_cas")
    def _(original: Any, self: Any, pointers: Any, *args: Any) -> Any:
        if _Running.work is not None:
            touch("an atomic", pointers, True)
            _Running.work.may_wait = True
        return original(self, pointers, *args)


if INTERPRETING:
    rounding.repair()
    _repair_language()
    _remember_types()
    _watch_products()
    _watch_memory()
