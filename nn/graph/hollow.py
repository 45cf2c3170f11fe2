"""A copy of a model and its inputs on the meta device, where a step of any size takes no memory.

Models ask about values, such as whether a mask hides anything. So small tensors that follow from the inputs and
the buffers alone are also computed on the CPU, to answer with.
"""

import copy
import random
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tilewise.kernels.runtime import internals
from tilewise.kernels.runtime.introspection import OperatorCall, is_plain, map_tensors, tensors_in
from tilewise.nn.registration import BOOKKEEPING

T = TypeVar("T")

_SMALL = 2**22  # elements


class Values:
    """What is known of the values of meta tensors. It is kept by storage, so that views share it."""

    def __init__(self) -> None:
        self._memory: WeakKeyDictionary[torch.UntypedStorage, torch.UntypedStorage] = WeakKeyDictionary()
        self.originals: set[int] = set()  # the ids of the copied model's tensors

    def hollowed(self, x: Tensor) -> Tensor:
        """A meta tensor like x."""
        if not is_plain(x):
            raise TypeError(f"only plain, dense tensors can be counted, but there is a {type(x).__name__} ({x.layout})")
        twin = torch.empty_like(x, device="meta").requires_grad_(x.requires_grad)
        if isinstance(x, torch.nn.Parameter):
            return torch.nn.Parameter(twin, x.requires_grad)
        if not x.is_meta and x.numel() <= _SMALL:
            self._learn(twin, x)
        return twin

    def refuse_originals(self, call: OperatorCall) -> None:
        if any(id(x) in self.originals for x in tensors_in(call.arguments)):
            raise RuntimeError("a wrapper or a closure in the copy calls the model itself")

    def run(self, call: OperatorCall) -> object:
        """The call on meta tensors, and on the CPU too if its operands are known."""
        self.refuse_originals(call)
        operands = [x for x in tensors_in(call.arguments) if x.is_meta]
        is_known = "empty" not in call.name and all(x.untyped_storage() in self._memory for x in operands)
        try:
            result = call.run()
        except RuntimeError:  # its result is a number, is on another device, or has a shape that depends on values
            if not is_known or not operands:
                raise
            answer = self._on_cpu(call)
            return answer if call.kwargs.get("device") else map_tensors(self.hollowed, answer)
        results = tensors_in(result)
        new = [y for y in results if y.is_meta and y.untyped_storage() not in self._memory]
        if not is_known or any(y.numel() > _SMALL for y in new):
            for x in call.written:
                self._memory.pop(x.untyped_storage(), None)
        elif new or any(x.is_meta for x in call.written):
            for y, value in zip(results, tensors_in(self._on_cpu(call)), strict=True):
                if y.untyped_storage() not in self._memory:
                    self._learn(y, value)
        return result

    def _learn(self, x: Tensor, value: Tensor) -> None:
        self._memory[x.untyped_storage()] = torch.UntypedStorage(x.untyped_storage().nbytes(), device="cpu")
        self._value(x).copy_(value.detach())

    def _value(self, x: Tensor) -> Tensor:
        if not x.is_meta:
            return x.clone()  # the call on meta tensors has already had its turn to write
        view = torch.empty(0, dtype=x.dtype, device="cpu")
        return view.set_(self._memory[x.untyped_storage()], x.storage_offset(), x.shape, x.stride())

    def _on_cpu(self, call: OperatorCall) -> object:
        args, kwargs = map_tensors(self._value, (call.args, dict(call.kwargs)))
        if kwargs.get("device"):
            kwargs["device"] = torch.device("cpu")
        return call.operator(*args, **kwargs)


@contextmanager
def in_isolation(device: torch.device) -> Iterator[None]:
    """No random stream moves, and the caller's modes do not count."""
    state, numpy_state = random.getstate(), numpy.random.get_state()
    with (
        internals.unwatched_by_modes(),
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        warnings.catch_warnings(action="ignore"),
    ):
        try:
            yield
        finally:
            random.setstate(state)
            numpy.random.set_state(numpy_state)


def hollow_copy(model: torch.nn.Module, inputs: T, values: Values) -> tuple[torch.nn.Module, T]:
    """Its hooks do nothing, but are there to keep layers from fusing."""
    values.originals |= {id(x) for x in (*model.parameters(), *model.buffers())}
    replaced: dict[int, object] = {id(x): values.hollowed(x) for x in (*model.parameters(), *tensors_in(inputs))}
    for module in model.modules():
        for name, hooks in vars(module).items():
            if name in BOOKKEEPING and name.endswith("hooks"):
                replaced[id(hooks)] = type(hooks)(dict.fromkeys(hooks, _do_nothing))
    with _Hollowing(values):
        return copy.deepcopy((model, inputs), replaced)


def _do_nothing(*_: object, **__: object) -> None:
    pass


class _Hollowing(TorchFunctionMode):
    """Reaches the tensors that `deepcopy` finds, wherever they are kept."""

    def __init__(self, values: Values) -> None:
        self.values = values

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> object:
        return self.values.hollowed(args[0]) if func is Tensor.__deepcopy__ else func(*args, **(kwargs or {}))
