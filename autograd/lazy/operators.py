"""What PyTorch's operators do with the memory of their arguments."""

from functools import cache
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

# An operator's arguments, of whatever types its schema names.
Args = tuple[Any, ...]
Kwargs = dict[str, Any]

aten = torch.ops.aten
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd

# These follow the rule of another operator, and write to `out` or else to their first argument.
WRITING = {
    aten.add_.Tensor: aten.add.Tensor,
    aten.add_.Scalar: aten.add.Tensor,
    aten.add.out: aten.add.Tensor,
    aten.mul_.Tensor: aten.mul.Tensor,
    aten.mul_.Scalar: aten.mul.Tensor,
    aten.mul.out: aten.mul.Tensor,
}
# These read no element of their argument.
SHAPE_ONLY = {
    *(getattr(aten, f"{name}_like").default for name in ("empty", "zeros", "ones", "full", "rand", "randn")),
    *(getattr(aten, f"new_{name}").default for name in ("empty", "empty_strided", "zeros", "ones", "full")),
    aten.is_same_size.default,
}
# The results of these keep an argument's memory, though their schemas do not say so.
_KEEPING = ("aten::set_", "aten::_sparse_coo_tensor", "aten::sparse_compressed_tensor")
_UNDECLARED_VIEWS = {aten._unsafe_view.default, aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default}


def is_view(operator: object) -> bool:
    """Whether the result shares its first argument's memory."""
    return getattr(operator, "is_view", False) or operator in _UNDECLARED_VIEWS


@cache
def is_composite(func: OpOverload) -> bool:
    """Whether its only kernel calls other operators. In inference mode those arrive whole."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key  # unlike the method, it ignores Python's kernels
    return has_kernel(func.name(), COMPOSITE) and not has_kernel(func.name(), "CPU")


def exposed_arguments(func: OpOverload, args: Args, kwargs: Kwargs) -> list[object]:
    """The arguments whose memory an operator writes to, or shares with its result."""
    name = func.name()
    # Other libraries' schemas are not to be trusted: those of the collectives declare no write.
    if func.namespace not in ("aten", "tilewise") or is_view(func) or name.startswith(_KEEPING):
        return tree_leaves((args, kwargs))
    schema = func._schema.arguments
    given = {argument.name: x for argument, x in zip(schema, args, strict=False)} | kwargs
    names = [argument.name for argument in schema if argument.alias_info is not None]
    if given.get("training", given.get("train", True)):
        names += ["running_mean", "running_var"]  # batch norm declares none either
    return tree_leaves([given.get(name) for name in names])
