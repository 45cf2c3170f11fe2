"""PyTorch's flags for the precision of products: reading them in a launcher, and setting TF32 for a block.

TF32 has two sets: the older `allow_tf32` and `set_float32_matmul_precision`, and a tree of `fp32_precision`s, in
which "none" inherits. Reading an older one raises while the two disagree, and `cudnn.flags` reads one.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Literal

import torch

from tilewise.kernels.runtime.launch import local

_PARENTS = [("generic", "all"), ("cuda", "all"), ("mkldnn", "all")]
_LEAVES = [("cuda", "conv"), ("cuda", "rnn"), ("cuda", "matmul"), ("mkldnn", "matmul")]
# Later versions have a state of their own for "never set", which only this option reads and writes.
_RAW: dict[str, Any] = {"raw": True} if hasattr(torch.backends, "_get_fp32_precision_state") else {}
_get: Callable[..., str] = partial(torch._C._get_fp32_precision_getter, **_RAW)
_set: Callable[..., object] = partial(torch._C._set_fp32_precision_setter, **_RAW)


def tf32_allowed(operator: Literal["matmul", "conv"]) -> bool:
    """PyTorch's flag, however it was set."""
    return _guarded(torch._C._get_fp32_precision_getter, "cuda", operator) == "tf32"


def bf16_slices_allowed() -> bool:
    """PyTorch's `allow_bf16_reduced_precision_reduction`."""
    return _guarded(torch._C._get_cublas_allow_bf16_reduced_precision_reduction)[0]


def _guarded(flag: Callable[..., Any], *arguments: object) -> Any:
    """The flag's value. A recording that has read it holds only while it stays."""
    return flag(*arguments) if local.recorder is None else local.recorder.guard.require(flag, *arguments)


@contextmanager
def allowing_tf32(*, matmul: bool | None = None, conv: bool | None = None) -> Iterator[None]:
    """In the block, both sets of flags allow or forbid TF32. None leaves an operator's flags as they are."""
    with ExitStack() as undo:
        for key, precision in _own_precisions().items():
            undo.callback(_set, *key, precision)
        if matmul is not None:
            undo.callback(torch.set_float32_matmul_precision, _read(torch.get_float32_matmul_precision, "highest"))
            torch.set_float32_matmul_precision("high" if matmul else "highest")
        if conv is not None:
            undo.callback(torch._C._set_cudnn_allow_tf32, _read(torch._C._get_cudnn_allow_tf32, True))
            torch._C._set_cudnn_allow_tf32(conv)
            for operator in ("conv", "rnn"):
                _set("cuda", operator, "tf32" if conv else "ieee")
        yield


def _own_precisions() -> dict[tuple[str, str], str]:
    """Each is read while its parents are "none". Writing an inherited value back would stop it from following them."""
    found = {}
    for key in _PARENTS + _LEAVES:
        found[key] = _get(*key)
        _set(*key, "none")
    for key, precision in found.items():
        _set(*key, precision)
    return found


def _read(older_flag: Callable[[], Any], default: object) -> Any:
    try:
        return older_flag()
    except RuntimeError:  # the program has set the newer flags
        return default
