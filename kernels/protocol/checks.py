"""Argument checks that every operator shares. They raise what PyTorch raises, before anything is written."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tilewise.kernels.protocol.spec import Spec
from tilewise.kernels.runtime import Workspace, internals
from tilewise.kernels.runtime.memory import are_apart

Sizes = int | Sequence[int]


def check_tensors(op: str, optional: Iterable[str] = (), /, **arguments: object) -> None:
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
            first, device = name, value.device
        elif value.device != device:
            raise RuntimeError(
                f"{op}(): expected all tensors to be on the same device, but {first} is on {device} and {name} is on "
                f"{value.device}"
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


def check_parameters(activation: str, shape: Sequence[int], parameters: Sequence[Tensor]) -> None:
    """An activation's tensors, as `Activation.split` has shaped them, fit a result of `shape`."""
    for x in parameters:
        if x.dim() and (x.dim() > len(shape) or x.shape[0] != shape[-x.dim()]):
            raise RuntimeError(
                f"{activation}: a parameter has {x.shape[0]} elements, but must have one, or one for each channel of "
                f"a result of shape {tuple(shape)}"
            )


def check_buffers(op: str, **groups: Sequence[object]) -> None:
    for name, group in groups.items():
        for value in group:
            check_tensors(op, (name,), **{name: value})


def check_accumulate(op: str, accumulate: bool, out: object) -> None:
    if accumulate and out is None:
        raise ValueError(f"{op}(): accumulate=True needs out=, which is added to")


def check_workspace(workspace: object) -> None:
    if workspace is not None and not isinstance(workspace, Workspace):
        raise TypeError(f"workspace must be a kernels.Workspace, but got {type(workspace).__name__}")


def buffer(
    op: str, name: str, given: Tensor | None, spec: Spec | None, device: torch.device, allocate: bool = True
) -> Tensor | None:
    """The tensor to write to: `given`, once it is found to fit, or a new one."""
    if given is None:
        return spec.empty(device) if allocate and spec is not None else None
    if spec is None:
        raise ValueError(f"{op}(): {name} is given, but must be None: there is no such result for these arguments")
    check_shape(op, spec.shape, **{name: given})
    check_dtype(op, spec.dtype, **{name: given})
    if given.device != device:
        raise RuntimeError(f"{op}(): {name} is on {given.device}, but {device} was expected")
    return given


def integer(op: str, name: str, value: Any, least: int | None = None) -> int:
    """An argument as a Python int, which is all that Triton takes. PyTorch also takes NumPy's and its own."""
    if isinstance(value, bool) or not hasattr(type(value), "__index__"):
        raise TypeError(f"{op}(): {name} must be an int, but got {type(value).__name__}")
    value = value if isinstance(value, int | torch.SymInt) else operator.index(value)
    if least is not None and value < least:
        raise RuntimeError(f"{op}(): {name} must be at least {least}, but got {value}")
    return value


def per_dimension(op: str, name: str, value: object, rank: int, least: int) -> tuple[int, ...]:
    """One integer, or one for each dimension, as a tuple."""
    values = value if isinstance(value, tuple | list) else (value,)
    if len(values) not in (1, rank):
        raise RuntimeError(f"{op}(): {name} must be one integer or {rank} of them, but got {tuple(values)}")
    return tuple([integer(op, name, n, least) for n in values]) * (rank // len(values))


def sum_dtype(dtype: torch.dtype, residual: Tensor | None) -> torch.dtype:
    """The dtype of y + residual, for a y of `dtype` with at least one dimension."""
    if residual is None or residual.dtype == dtype or residual.dim() == 0:
        return dtype
    return torch.promote_types(dtype, residual.dtype)


def check_writable(
    op: str, outputs: dict[str, Tensor | None], inputs: dict[str, Tensor | None], in_place: Sequence[str | None] = ()
) -> None:
    """No output overlaps itself, another output or an input.

    An input named in `in_place` is read element by element just before the write, so it may be the output.
    """
    others = {name: tensor for name, tensor in inputs.items() if isinstance(tensor, Tensor)}
    for name, out in outputs.items():
        if out is None:
            continue
        if out.is_inference() and not torch.is_inference_mode_enabled():
            raise RuntimeError(f"{op}(): {name} is an inference tensor, and cannot be written outside inference mode")
        if internals.overlaps_itself(out):
            raise RuntimeError(
                f"{op}(): more than one element of {name} refers to a single memory location "
                f"(shape {tuple(out.shape)}, strides {out.stride()}); clone() it first"
            )
        for other_name, other in others.items():
            if not (other_name in in_place and _coincide(out, other)) and _overlap(out, other):
                raise RuntimeError(f"{op}(): {name} overlaps {other_name} in memory; clone() one of them first")
        others[name] = out


def _coincide(a: Tensor, b: Tensor) -> bool:
    if a is b:
        return True
    if a.data_ptr() != b.data_ptr() or a.shape != b.shape or a.element_size() != b.element_size():
        return False
    return all(size == 1 or s == t for size, s, t in zip(a.shape, a.stride(), b.stride(), strict=True))


def _overlap(a: Tensor, b: Tensor) -> bool:
    if a.is_meta or b.layout is not torch.strided or not a.data_ptr() or not b.data_ptr():
        return False
    if are_apart(a, b) or a.device != b.device:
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
