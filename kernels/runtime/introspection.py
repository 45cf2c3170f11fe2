"""What the benchmarks, the tuner and `explain` need of PyTorch that it has no public name for."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from tilewise.kernels.runtime.internals import Observer

Tree = TypeVar("Tree")


def tensors_in(tree: object) -> list[Tensor]:
    """The tensors nested in tuples, lists, dicts and the containers that libraries have registered."""
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def is_plain(x: Tensor) -> bool:
    """Whether x owns memory that holds its values, which a lazy constant does not."""
    return type(x) in (Tensor, torch.nn.Parameter) and x.layout is torch.strided


def map_tensors(change: Callable[[Tensor], Tensor], tree: Tree) -> Tree:
    return tree_map_only(Tensor, change, tree)


class OperatorCall(NamedTuple):
    """One call of a PyTorch operator, below autograd."""

    operator: torch._ops.OpOverload
    args: Sequence[object]
    kwargs: Mapping[str, object]

    @property
    def name(self) -> str:
        return self.operator.overloadpacket.__name__

    @property
    def arguments(self) -> dict[str, Any]:
        """By their names in the operator's schema."""
        names = (argument.name for argument in self.operator._schema.arguments)
        return {**dict(zip(names, self.args, strict=False)), **self.kwargs}

    @property
    def defaults(self) -> dict[str, Any]:
        return {argument.name: argument.default_value for argument in self.operator._schema.arguments}

    @property
    def written(self) -> list[Tensor]:
        # Batch norm's schema does not admit to writing its running statistics, nor a collective's to anything.
        names = [
            argument.name
            for argument in self.operator._schema.arguments
            if argument.is_write or argument.name.startswith("running_") or self.operator.namespace == "c10d"
        ]
        return tensors_in([self.arguments.get(name) for name in names])

    def run(self) -> object:
        return self.operator(*self.args, **self.kwargs)


class OperatorMode(Observer):
    """Inside its block, `handle` gets every operator call on plain tensors."""

    def handle(self, call: OperatorCall) -> object:
        raise NotImplementedError

    def __torch_dispatch__(
        self,
        func: torch._ops.OpOverload,
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if any(kind not in (Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented  # let a subclass, such as a lazy constant, turn the call into plain ones first
        return self.handle(OperatorCall(func, args, kwargs or {}))


def newest_node() -> int:
    """The number of the autograd node that this thread made last."""
    return torch.autograd._get_sequence_nr() - 1


def running_node() -> int | None:
    """The number of the autograd node whose backward is running."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def keeping_versions(tensors: Iterable[Tensor]) -> AbstractContextManager[None]:
    return torch.autograd._unsafe_preserve_version_counter(tuple(tensors))


def buffers_of(module: torch.nn.Module) -> dict[str, Tensor | None]:
    """The module's own dictionary, with the buffers that are None."""
    return vars(module).get("_buffers", {})


def uncompiled() -> AbstractContextManager[None]:
    """`torch.compile` is off in the block. Where nothing was compiled, this spares importing the compiler."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


def max_autotune_options() -> dict[str, str | int | bool]:
    """The mode "max-autotune" as options, since `torch.compile` takes a mode or options but not both."""
    from torch._inductor import list_mode_options

    return list_mode_options("max-autotune")


def repeatable_backward() -> AbstractContextManager[None]:
    """A backward pass that is compiled in the block leaves the saved tensors alone, and so can run twice."""
    from torch._functorch import config

    return config.patch(donated_buffer=False)  # type: ignore[attr-defined]


@contextmanager
def cudnn_benchmark() -> Iterator[None]:
    """Assigning the public flag fails once `torch.testing` has frozen it, and `flags` refuses mixed precisions."""
    before = torch._C._get_cudnn_benchmark()
    torch._C._set_cudnn_benchmark(True)
    try:
        yield
    finally:
        torch._C._set_cudnn_benchmark(before)
