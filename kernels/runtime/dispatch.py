"""Which calls run our kernels, and which the PyTorch reference."""

from collections.abc import Collection

import torch

from tilewise.kernels.runtime import checkpoints, internals
from tilewise.kernels.runtime.deferred import Deferred
from tilewise.kernels.runtime.settings import INTERPRETING, check_interpreter, settings

FLOATS = frozenset({torch.float32, torch.bfloat16, torch.float16, torch.float64})


def uses_kernels(*tensors: torch.Tensor | None, dtypes: Collection[torch.dtype] = FLOATS) -> bool:
    """Whether every tensor is a plain dense one, of one of `dtypes`, where a kernel can run."""
    checkpoints.notice()
    if settings.disabled or internals.is_transforming():
        return False
    is_traced = torch.compiler.is_dynamo_compiling()
    if not (is_traced or INTERPRETING):
        check_interpreter()
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) is torch.Tensor or type(tensor) is torch.nn.Parameter:
            # Dynamo cannot trace this question, and takes none of the tensors that fail it.
            if not is_traced and not internals.memory_holds_values(tensor):
                return False
        elif is_traced or not _stands_for_dense(tensor):
            return False
        if not has_kernels(tensor) or tensor.dtype not in dtypes or tensor.is_nested:
            return False
    return True


def _stands_for_dense(tensor: object) -> bool:
    """Whether it is a lazy constant or a tracer's tensor. Non-strict export gets the reference, which is portable."""
    if isinstance(tensor, Deferred):
        return True
    return internals.is_fake(tensor) and tensor.layout is torch.strided and not torch.compiler.is_exporting()


def has_kernels(tensor: torch.Tensor) -> bool:
    """Whether kernels run on the tensor's device."""
    return (
        tensor.is_cuda or (INTERPRETING and tensor.is_cpu) or (settings.offline and (tensor.is_meta or tensor.is_cpu))
    )
