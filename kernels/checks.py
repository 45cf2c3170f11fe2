"""Argument checks that every operator shares. They raise what PyTorch raises, before anything is written."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tilewise.kernels.runtime.memory import span


def check_tensors(op: str, optional: Iterable[str] = (), /, **arguments: Any) -> None:
    """Each argument is a tensor on the first one's device. Those named in `optional` may be None."""
    first = None
    for name, value in arguments.items():
        if value is None and name in optional:
            continue
        if not isinstance(value, Tensor):
            if isinstance(value, torch.fx.Proxy):
                raise TypeError("torch.fx cannot trace Tilewise's layers: call tilewise.revert(model) first")
            raise TypeError(f"{op}(): {name} must be a Tensor, but got {type(value).__name__}")
        if first is None:
            first = name
        elif value.device != arguments[first].device:
            raise RuntimeError(
                f"{op}(): expected all tensors to be on the same device, but {first} is on "
                f"{arguments[first].device} and {name} is on {value.device}"
            )


def check_dtype(op: str, dtype: torch.dtype, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tensor.dtype != dtype:
            raise RuntimeError(f"{op}(): {name} has dtype {tensor.dtype}, but {dtype} was expected")


def check_shape(op: str, shape: Sequence[int], **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tuple(tensor.shape) != tuple(shape):
            raise RuntimeError(f"{op}(): {name} has shape {tuple(tensor.shape)}, but {tuple(shape)} was expected")


def check_broadcasts(op: str, shape: Sequence[int], **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
        if tensor.dim() > len(shape) or any(size != wanted and size != 1 for size, wanted in pairs):
            raise RuntimeError(
                f"{op}(): {name} has shape {tuple(tensor.shape)}, which does not broadcast to {tuple(shape)}"
            )


def result(
    op: str, name: str, given: Tensor | None, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """The tensor to write a result to: `given`, once it is found to fit, or a new contiguous one."""
    if given is None:
        return torch.empty(shape, dtype=dtype, device=device)
    check_shape(op, shape, **{name: given})
    check_dtype(op, dtype, **{name: given})
    if given.device != device:
        raise RuntimeError(f"{op}(): {name} is on {given.device}, but {device} was expected")
    return given


def result_like(op: str, name: str, given: Tensor | None, like: Tensor, dtype: torch.dtype) -> Tensor:
    """As `result`, but a new tensor takes the memory format of `like`."""
    if given is None:
        return torch.empty_like(like, dtype=dtype)
    return result(op, name, given, like.shape, dtype, like.device)


def gradient_buffers(
    op: str, names: Sequence[str], out: Sequence[Tensor | None] | None
) -> tuple[tuple[Tensor | None, ...], tuple[bool, ...]]:
    """A backward launcher's `out=` as (buffers, wanted). Without it all are wanted; in it, None is not."""
    if out is None:
        return (None,) * len(names), (True,) * len(names)
    if not isinstance(out, tuple | list) or len(out) != len(names):
        found = f"{len(out)} entries" if isinstance(out, tuple | list) else type(out).__name__
        raise TypeError(f"{op}(): out must be a tuple ({', '.join(names)}), but got {found}")
    return tuple(out), tuple(buffer is not None for buffer in out)


def check_accumulate(op: str, accumulate: bool, out: Any) -> None:
    if accumulate and out is None:
        raise ValueError(f"{op}(): accumulate=True needs out=, which the gradients are added to")


def check_saved(op: str, activation: Any, saved: Tensor | None, like: Tensor) -> None:
    """`saved=` goes with an activation, and matches the result."""
    if (activation is None) != (saved is None):
        raise ValueError(
            f"{op}(): activation= and saved= go together: the forward call fills saved for the backward call"
        )
    if saved is not None:
        result(op, "saved", saved, like.shape, like.dtype, like.device)


def sum_dtype(dtype: torch.dtype, residual: Tensor | None) -> torch.dtype:
    """The dtype of y + residual, for a y of `dtype` with at least one dimension."""
    if residual is None or residual.dtype == dtype or residual.dim() == 0:
        return dtype
    return torch.promote_types(dtype, residual.dtype)


def check_writable(
    op: str, outputs: dict[str, Any], inputs: dict[str, Tensor | None], in_place: Iterable[str] = ()
) -> None:
    """No output overlaps itself, another output or an input.

    An input named in `in_place` is read element by element just before the write, so it may be the output.
    """
    others = {name: tensor for name, tensor in inputs.items() if isinstance(tensor, Tensor)}
    for name, out in outputs.items():
        if out is None:
            continue
        if not isinstance(out, Tensor):
            raise TypeError(f"{op}(): {name} must be a Tensor, but got {type(out).__name__}")
        if out.is_inference() and not torch.is_inference_mode_enabled():
            raise RuntimeError(f"{op}(): {name} is an inference tensor, and cannot be written outside inference mode")
        if not out.is_contiguous() and torch._debug_has_internal_overlap(out) == 1:
            raise RuntimeError(
                f"{op}(): more than one element of {name} refers to a single memory location "
                f"(shape {tuple(out.shape)}, strides {out.stride()}); clone() it first"
            )
        for other_name, other in others.items():
            if not (other_name in in_place and _coincide(out, other)) and _overlap(out, other):
                raise RuntimeError(f"{op}(): {name} overlaps {other_name} in memory; clone() one of them first")
        others[name] = out


def mark_written(*tensors: Tensor | None) -> None:
    """Raise the version counters, so that autograd notices a write to a tensor that it has saved."""
    torch.autograd.graph.increment_version([tensor for tensor in tensors if tensor is not None])


def _coincide(a: Tensor, b: Tensor) -> bool:
    if a is b:
        return True
    if a.data_ptr() != b.data_ptr() or a.shape != b.shape or a.element_size() != b.element_size():
        return False
    return all(size == 1 or s == t for size, s, t in zip(a.shape, a.stride(), b.stride(), strict=True))


def _overlap(a: Tensor, b: Tensor) -> bool:
    if a.is_meta or b.layout is not torch.strided or not a.data_ptr() or not b.data_ptr():
        return False
    first, second = span(a), span(b)
    if first.stop <= second.start or second.stop <= first.start or a.device != b.device:
        return False
    # Interleaved slices of one buffer can be disjoint. NumPy decides that from addresses alone.
    try:
        return np.shares_memory(np.asarray(_Addresses(a)), np.asarray(_Addresses(b)), max_work=10_000)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


class _Addresses:
    """Describes a tensor's memory to NumPy, which never reads it."""

    def __init__(self, tensor: Tensor) -> None:
        size = tensor.element_size()
        self.__array_interface__ = {
            "version": 3,
            "typestr": f"|V{size}",
            "data": (tensor.data_ptr(), True),
            "shape": tuple(tensor.shape),
            "strides": tuple(stride * size for stride in tensor.stride()),
        }
