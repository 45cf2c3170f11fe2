"""The hooks that PyTorch runs for every module, which it keeps in private tables."""

from torch.nn.modules import module


def has_global_hooks() -> bool:
    return bool(
        module._global_forward_hooks
        or module._global_forward_pre_hooks
        or module._global_backward_hooks
        or module._global_backward_pre_hooks
    )
