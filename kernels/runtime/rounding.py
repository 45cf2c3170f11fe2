"""Making Triton's interpreter round as a GPU does.

It keeps bfloat16 and float8 as integers, and would compute on the bits or convert them wrongly. And it takes every
float32 `tl.dot` at full precision, where a card's default is TF32.
"""

import ctypes
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from tilewise.kernels.runtime import internals
from tilewise.kernels.runtime.patching import wraps

_FLOAT8 = {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}


def _widen(value: Any) -> Any:
    """float32 for a bfloat16 or float8 handle. Anything else stays."""
    name = value.dtype.scalar.name if isinstance(value, TensorHandle) else None
    if name == "bf16":
        return TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
    if name in _FLOAT8:
        with internals.unwatched():
            return TensorHandle(torch.from_numpy(np.array(value.data)).view(_FLOAT8[name]).float().numpy(), tl.float32)
    return value


def _to_bfloat16(data: np.ndarray) -> Any:
    single = data.astype(np.float32)
    bits = single.view(np.uint32)
    nearest_even = (bits + np.uint32(0x7FFF) + ((bits >> 16) & 1)) >> 16
    return TensorHandle(np.where(np.isnan(single), 0x7FFF, nearest_even).astype(np.uint16), tl.bfloat16)


def _to_float8(data: np.ndarray, dtype: tl.dtype) -> Any:
    """To nearest, and what is too large becomes the largest finite value."""
    to = _FLOAT8[dtype.name]
    saturated = np.array(data, np.float32).clip(torch.finfo(to).min, torch.finfo(to).max)
    with internals.unwatched():
        return TensorHandle(torch.from_numpy(saturated).to(to).view(torch.uint8).numpy(), dtype)


def _truncated_to_tf32(x: np.ndarray) -> np.ndarray:
    """What tensor cores read of a float32."""
    return (x.view(np.int32) & -0x2000).view(np.float32)


def _rounded_to_tf32(x: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(x), _truncated_to_tf32(x.view(np.int32) + 0x1000), x)


def _rounded_to_bfloat16(x: np.ndarray) -> np.ndarray:
    return _widen(_to_bfloat16(x)).data


# By `input_precision`: how each part of a float32 operand is taken from what the parts before it have left.
_PARTS: dict[str, list[Callable[[np.ndarray], np.ndarray]]] = {
    "tf32": [_truncated_to_tf32],
    "tf32x3": [_rounded_to_tf32, _truncated_to_tf32],
    "bf16x3": [_rounded_to_bfloat16] * 2,
    "bf16x6": [_rounded_to_bfloat16] * 3,
}


def _split(x: np.ndarray, precision: str) -> list[np.ndarray]:
    parts = []
    for take in _PARTS[precision]:
        parts.append(take(x))
        x = x - parts[-1]
    return parts


def _dot(original: Any, self: Any, a: Any, b: Any, acc: Any, input_precision: Any, *args: Any) -> Any:
    precision = input_precision.name.lower()
    if a.dtype.scalar != tl.float32 or precision not in _PARTS:
        return original(self, _widen(a), _widen(b), acc, input_precision, *args)
    a_parts, b_parts = _split(a.data, precision), _split(b.data, precision)
    count = len(a_parts)
    small = sum(a_parts[i] @ b_parts[j] for i in range(count) for j in range(count - i) if i or j)
    small = np.where(np.isnan(small), np.float32(0), small)  # splitting inf gives NaN, which Triton drops
    return TensorHandle(a_parts[0] @ b_parts[0] + small.astype(np.float32) + acc.data, tl.float32)


def _cast(original: Any, self: Any, source: Any, to: Any) -> Any:
    if to.scalar.name in _FLOAT8:
        return _to_float8(_widen(source).data, to.scalar)
    return _to_bfloat16(_widen(source).data) if to.scalar == tl.bfloat16 else original(self, _widen(source), to)


def _convert(original: Any, self: Any, source: Any, to: Any, mode: Any) -> Any:
    """Triton's way to and from float8, and for a cast that names its rounding."""
    if source.dtype.scalar.name in _FLOAT8 or (to.scalar.name in _FLOAT8 and getattr(mode, "name", None) != "RTZ"):
        return self.cast_impl(source, to)
    return original(self, source, to, mode)


def _operate(original: Any, self: Any, *args: Any) -> Any:
    result = original(self, *map(_widen, args))
    if result.data.dtype == np.bool_:  # a comparison keeps its operands' type, and would broadcast as that
        return TensorHandle(result.data, tl.int1)
    return _to_bfloat16(result.data) if args[0].dtype.scalar == tl.bfloat16 else result


def _sum(original: Any, self: Any, x: tl.tensor) -> tl.tensor:
    return original(self, x.to(tl.float32)).to(tl.bfloat16) if x.dtype == tl.bfloat16 else original(self, x)


def _atomic(original: Any, self: Any, operation: Any, pointers: Any, value: Any, mask: Any, *args: Any) -> Any:
    if value.dtype.scalar != tl.bfloat16 or operation.name != "FADD":
        return original(self, operation, pointers, value, mask, *args)
    before, addends = np.zeros(pointers.data.shape, np.uint16), _widen(value).data
    for at in zip(*np.nonzero(mask.data), strict=True):
        cell = ctypes.c_uint16.from_address(int(pointers.data[at]))
        before[at] = cell.value
        total = _widen(TensorHandle(np.array([cell.value], np.uint16), tl.bfloat16)).data + addends[at]
        cell.value = _to_bfloat16(total).data.item()
    return TensorHandle(before, tl.bfloat16)


def repair() -> None:
    for name in ("unary_op", "binary_op", "create_fma"):
        wraps(InterpreterBuilder, name)(_operate)
    wraps(InterpreterBuilder, "cast_impl")(_cast)
    wraps(InterpreterBuilder, "create_fp_to_fp")(_convert)
    wraps(InterpreterBuilder, "create_dot")(_dot)
    wraps(InterpreterBuilder, "create_atomic_rmw")(_atomic)
    wraps(interpreter.ReduceOps, "sum")(_sum)
    InterpreterBuilder.get_bf16 = lambda self, value: _to_bfloat16(np.array([value]))
    shared = interpreter.interpreter_builder
    shared.options = replace(shared.options, allowed_dot_input_precisions=("ieee", *_PARTS))
