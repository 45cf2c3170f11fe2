"""Running a user's step for its shapes alone: whatever it does to tensors, optimisers and generators is taken back."""

import gc
import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from tilewise.kernels.runtime import internals, introspection, recording
from tilewise.kernels.runtime.introspection import OperatorCall, OperatorMode, is_plain, tensors_in


@contextmanager
def undone() -> Iterator[None]:
    """Python's own state, such as a scheduler's count or an iterator's place, is not taken back."""
    journal = _Journal()
    with ExitStack() as stack:
        _restore_on_exit(stack)
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(torch.random.fork_rng(range(torch.cuda.device_count() * torch.cuda.is_initialized())))
        stack.enter_context(introspection.uncompiled())  # compiled kernels would write unseen
        stack.callback(journal.restore)
        # `recording` appends each launch just before it runs. A kernel may write any of its tensors.
        observer = SimpleNamespace(append=lambda call: journal.keep(call.tensors))
        with recording(observer), journal:  # type: ignore[arg-type]
            yield


def _restore_on_exit(stack: ExitStack) -> None:
    """Put back every `.grad`, buffer, optimiser state and version counter. Only `gc` can find their owners."""
    tensors = []
    for value in gc.get_objects():
        kind = type(value)
        if kind in (Tensor, torch.nn.Parameter):
            # Autograd refuses questions about a view made under no_grad once its base has changed. It has no gradient.
            with suppress(RuntimeError):
                if value.requires_grad and value.is_leaf:
                    stack.callback(setattr, value, "grad", value.grad)
            if not value.is_inference():
                tensors.append(value)
        elif issubclass(kind, torch.nn.Module):
            _restore_dict_on_exit(stack, introspection.buffers_of(value))
        elif issubclass(kind, torch.optim.Optimizer) and isinstance(state := vars(value).get("state"), dict):
            for mapping in (state, *state.values(), *value.param_groups):
                _restore_dict_on_exit(stack, mapping)
    stack.enter_context(introspection.keeping_versions(tensors))


def _restore_dict_on_exit(stack: ExitStack, mapping: object) -> None:
    if isinstance(mapping, dict):
        stack.callback(mapping.update, dict(mapping))
        stack.callback(mapping.clear)


class _Journal(OperatorMode):
    """Copies memory that is older than the step to the host, just before something may write it."""

    def __init__(self) -> None:
        super().__init__()
        self.known: set[StorageWeakRef] = set()  # made by the step, or copied already
        self.copies: list[tuple[torch.UntypedStorage, Tensor]] = []
        self.generators: list[tuple[torch.Generator, Tensor]] = []

    def handle(self, call: OperatorCall) -> object:
        given = call.arguments
        self.keep(call.written)
        if (generator := given.get("generator")) is not None:
            self.generators.append((generator, generator.get_state()))
        result = call.run()
        self.known |= _storages(tensors_in(result)).keys() - _storages(tensors_in(given)).keys()
        return result

    def keep(self, tensors: Iterable[Tensor]) -> None:
        for key, storage in _storages(tensors).items():
            if key not in self.known:
                self.known.add(key)
                with internals.unwatched():
                    self.copies.append((storage, _as_bytes(storage).to("cpu", copy=True)))

    def restore(self) -> None:
        for generator, state in reversed(self.generators):
            generator.set_state(state)
        for storage, copy in self.copies:
            if storage.nbytes() < len(copy):
                continue  # the step freed it, as FSDP does
            now = _as_bytes(storage)[: len(copy)]
            if not now.is_cpu or not torch.equal(now, copy):  # a mapped file may be read-only
                now.copy_(copy)


def _storages(tensors: Iterable[Tensor]) -> dict[StorageWeakRef, torch.UntypedStorage]:
    storages = [x.untyped_storage() for x in tensors if is_plain(x) and not x.is_meta]
    return {StorageWeakRef(storage): storage for storage in storages}


def _as_bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
