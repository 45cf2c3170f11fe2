"""A module's hooks, and those that PyTorch runs for every module. It keeps them in private tables."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from torch.nn.modules import module

from tilewise.kernels.runtime import internals

_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def has_global_hooks() -> bool:
    return bool(
        module._global_forward_hooks
        or module._global_forward_pre_hooks
        or module._global_backward_hooks
        or module._global_backward_pre_hooks
    )


def has_hooks(layer: module.Module) -> bool:
    """Whether calling the layer runs more than its `forward`. `Module.compile` counts as a hook."""
    own = layer.__dict__  # a module's attributes are slow to read, and this runs for every layer at every call
    return bool(
        own["_forward_hooks"]
        or own["_forward_pre_hooks"]
        or own["_backward_hooks"]
        or own["_backward_pre_hooks"]
        or ("_compiled_call_impl" in own and own["_compiled_call_impl"] is not None)
    )


def tables_inside(layer: module.Module) -> list[dict[int, object]]:
    """The tables of the hooks that the layer's `forward` may run: its descendants' and the global ones."""
    tables = [vars(child)[name] for child in layer.modules() if child is not layer for name in _TABLES]
    return tables + [getattr(module, f"_global{name}") for name in _TABLES]


@contextmanager
def without_watchers(layer: module.Module) -> Iterator[None]:
    """Take out the hooks of `tables_inside` for a block, and any dispatch mode that expects to see every operator."""
    hidden = [(table, table.copy()) for table in tables_inside(layer) if table]
    for table, _ in hidden:
        table.clear()
    try:
        with internals.unwatched_by_modes() if internals.is_watched() else nullcontext():
            yield
    finally:
        for table, hooks in hidden:
            table.update(hooks)
