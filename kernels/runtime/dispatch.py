"""Which calls run our kernels, and which the PyTorch reference."""

from collections.abc import Collection

import torch
from torch.autograd import forward_ad

from tilewise.kernels.runtime.deferred import Deferred
from tilewise.kernels.runtime.settings import INTERPRETING, settings

FLOATS = frozenset({torch.float32, torch.bfloat16, torch.float16, torch.float64})

_PROXY_MODE = torch._C._TorchDispatchModeKey.PROXY


def uses_kernels(*tensors: torch.Tensor | None, dtypes: Collection[torch.dtype] = FLOATS) -> bool:
    """Whether every tensor is a plain dense one, of one of `dtypes`, where a kernel can run."""
    compiling = torch.compiler.is_compiling()
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return False
    # These tracers record PyTorch's operators, and would miss a launch.
    if not compiling and (torch._C._is_tracing() or torch._C._get_dispatch_mode(_PROXY_MODE) is not None):
        return False
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) is not torch.Tensor and type(tensor) is not torch.nn.Parameter:
            if compiling or not isinstance(tensor, Deferred):
                return False
            tensor.for_writing()  # a kernel needs its memory, as PyTorch's would
        if not (
            tensor.is_cuda
            or (INTERPRETING and tensor.is_cpu)
            or (settings.offline and (tensor.is_meta or tensor.is_cpu))
        ):
            return False
        if tensor.dtype not in dtypes or tensor.is_nested:
            return False
        if compiling:  # Dynamo cannot trace the rest, and takes none of those tensors
            continue
        # The memory of these does not hold their values.
        if tensor.is_neg() or tensor._is_zerotensor() or not torch._C._has_storage(tensor):
            return False
    return True
