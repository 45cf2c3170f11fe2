"""What a GPU would launch and move, told without one. A launch counts as moving each of its operands once."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from tilewise.kernels.runtime import internals
from tilewise.kernels.runtime.introspection import OperatorCall, is_plain, tensors_in
from tilewise.kernels.runtime.launch import Launch, recording
from tilewise.kernels.runtime.settings import changed
from tilewise.kernels.runtime.target import H100

# Operators that start no kernel on a GPU, besides views and allocations.
_FREE = {"set_", "resize_", "_unsafe_view", "_local_scalar_dense", "scalar_tensor", "lift_fresh"}
_FILLS = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "fill_", "zero_"}


def only_renames(call: OperatorCall) -> bool:
    """Whether it gives a view or a number, and so neither launches nor allocates."""
    return call.operator.is_view or call.name in _FREE or torch.Tag.inplace_view in call.operator.tags


def bytes_moved(call: OperatorCall, result: object, device: str) -> int | None:
    """By one of PyTorch's operators on that kind of device, or None if it starts no kernel there."""
    read, written = (
        [x for x in tensors_in(tree) if is_plain(x) and x.device.type == device] for tree in (call.arguments, result)
    )
    if only_renames(call) or "empty" in call.name or not any(y.numel() for y in written):
        return None
    if call.name in _FILLS:
        read = []
    elif call.name == "copy_":
        read = read[1:]
    elif call.name == "embedding":  # of its table, only the rows that it returns
        read = [*read[1:], *written]
    return _bytes_of([*read, *written])


def _bytes_of(tensors: Iterable[Tensor]) -> int:
    return sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in tensors)


class _Counted(list[Launch]):
    """It keeps no launch, since autograd would then have to copy each gradient that one refers to."""

    def __init__(self, count: Callable[[Launch, int], None]) -> None:
        self.count_launch = count

    def append(self, launch: Launch) -> None:
        distinct = {(x.untyped_storage(), x.storage_offset()): x for x in launch.tensors}
        self.count_launch(launch, _bytes_of(distinct.values()))


@contextmanager
def counting_launches(count: Callable[[Launch, int], None]) -> Iterator[None]:
    """Meta tensors go to our kernels, as on an H100. No launch runs; `count` gets each, and its bytes."""
    counted = _Counted(count)
    with changed(target=H100, offline=True), recording(counted):
        yield


def newest_node() -> int:
    """The number of the autograd node that this thread made last."""
    return torch.autograd._get_sequence_nr() - 1


def running_node() -> int | None:
    """The number of the autograd node whose backward is running."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


@contextmanager
def fused_as_on_cuda() -> Iterator[None]:
    """On meta tensors, attention and dropout are CUDA's one operator each, and do not fall apart into many."""
    library = torch.library.Library("aten", "IMPL")
    fused: dict[str, Callable[..., Tensor]] = {"scaled_dot_product_attention": _attention, "dropout": _dropout}
    try:
        for name, function in fused.items():
            library.impl(name, function, "AutogradMeta")
        yield
    finally:
        internals.unregister(library)


def _attention(query: Tensor, key: Tensor, value: Tensor, *_: object, **__: object) -> Tensor:
    """Without its mask, which is small beside the operands."""
    operands = [x[(None,) * (4 - x.dim())].flatten(0, -4) for x in (query, key, value)]
    result = torch.ops.aten._scaled_dot_product_efficient_attention(*operands, None, True)[0]
    return result if query.dim() == 4 else result.reshape(*query.shape[:-1], value.shape[-1])


def _dropout(input: Tensor, p: float, train: bool) -> Tensor:
    return torch.native_dropout(input, p, True)[0] if train and p else input
