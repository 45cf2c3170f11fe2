"""Writing down the Ops and the PyTorch functions that some code calls, while it runs as usual."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from tilewise.autograd import autocast
from tilewise.autograd.fork import offered
from tilewise.autograd.op import Op
from tilewise.autograd.tape.calls import Call, OpCall, Slots, TorchCall, variable
from tilewise.kernels.cast.op import Cast
from tilewise.kernels.protocol.backward import Backward
from tilewise.kernels.protocol.op import Tensors
from tilewise.kernels.protocol.reference import as_tuple
from tilewise.kernels.runtime import internals
from tilewise.kernels.runtime.guard import Guard
from tilewise.kernels.runtime.introspection import is_plain, tensors_in
from tilewise.kernels.runtime.launch import local, replace_in
from tilewise.kernels.runtime.patching import assigned
from tilewise.kernels.runtime.recorder import READS_VALUES

# What these answer follows from the shapes, strides and dtypes, which a program's guard covers.
_QUERIES = {"__get__", "__len__", "dim", "size", "stride", "numel", "element_size", "promote_types", "result_type"}
_QUERIES |= {"is_contiguous", "is_floating_point", "is_complex", "is_neg", "is_conj", "_is_zerotensor", "device"}
_MAY_BE_IDLE = (Tensor.to, Tensor.contiguous)  # when these return their input, the tape leaves them out


class Watcher(TorchFunctionMode):
    """Writes a tape, and keeps no tensor alive. Anything that a program could not repeat makes `repeatable` false."""

    def __init__(self, inputs: Tensors, guard: Guard) -> None:
        super().__init__()
        self.guard = guard
        self.values: list[Tensor] = []  # a meta tensor for each slot
        self.calls: list[Call] = []
        self.cached_casts: dict[int, int] = {}  # from a weight's slot to that of its copy, if autocast would keep it
        self.repeatable = True
        self._slots, self._modes = WeakIdKeyDictionary(), _modes()
        for x in inputs:
            self._new_slot(x if isinstance(x, Tensor) else torch.empty(0, device="meta"))

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        with _ValueReader(self):
            result = func(*args, **(kwargs or {}))
        is_query = not isinstance(result, Tensor) and getattr(func, "__name__", None) in _QUERIES
        if not is_query and not (func in _MAY_BE_IDLE and result is args[0]):
            self._note(func, args, kwargs or {}, result)
        return result

    def entering(self, op: Op) -> None:
        """Called before any of an Op's methods. Unless it `replays`, even its results' shapes may differ next time."""
        self.repeatable &= op.replays
        self.guard.follow(type(op))

    def apply(self, op: Op, arguments: tuple[Any, ...]) -> object:
        """A call of an Op whose kernels are about to run."""
        inputs, numbers = op.signature.split(arguments)
        with self._paused():
            trains = torch.is_grad_enabled() and internals.any_requires_grad(*inputs)
            if op.overwrites_first or not op.defines("backward"):
                results = op.apply(*arguments)
                self._note(op.apply, arguments, {}, results)
                return results
            plan, kept, slots, skip = None, (), self.slots(inputs), offered.skip
            if trains:
                outputs, kept, plan = ran = op.launchers.train(None, *arguments)
                results = op.attach(lambda *_: ran, arguments)
            else:
                outputs = as_tuple(results := op.launchers.infer(None, *arguments))
            passed = [] if skip is None or offered.skip is skip else [skip.passed]
            made = self._made([*outputs, *passed])
            self.calls.append(OpCall(op, slots, tuple(numbers.values()), made, plan, self.slots(kept), bool(passed)))
        return results

    def cast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """Autocast's cast, as a call of the Cast Op. Without gradients, a weight goes through autocast's cache."""
        with self._paused():
            (y,), (slot,) = autocast.cast(dtype, x), self.slots([x])
            if autocast.is_cached(x, dtype) and not torch.is_grad_enabled():
                self._note(autocast.cast, (dtype, x), {}, [y])
            elif slot in self.cached_casts:
                self._slots[y] = self.cached_casts[slot]
            else:
                op, copy = Cast.of(dtype), self._new_slot(y)
                plan = Backward.plan(op, [x], [y], [True])[0] if y.requires_grad else None
                self.calls.append(OpCall(op, (slot,), (), (copy,), plan))
                if slot is not None and autocast.is_cached(x, dtype):
                    self.cached_casts[slot] = copy
        return y

    def slots(self, tensors: Tensors) -> Slots:
        self.repeatable &= all(x is None or x in self._slots for x in tensors)
        return tuple(None if x is None else self._slots.get(x) for x in tensors)

    def as_code(self, value: Any) -> Any:
        """With the variables in the place of its tensors."""
        return replace_in(value, Tensor, lambda x: variable(*self.slots([x])))

    def _note(self, function: Callable[..., object], args: Any, kwargs: dict[str, Any], result: object) -> None:
        results = as_tuple(result)
        gives_tensors = bool(results) and all(map(is_plain, results))
        tensors = tensors_in((args, kwargs))
        self.repeatable &= gives_tensors and all(map(is_plain, tensors)) and _modes() == self._modes
        if self.repeatable:
            gives_views = all(y not in self._slots and _is_view_of(y, tensors) for y in results)
            new = [y for y in results if not any(y.untyped_storage() is x.untyped_storage() for x in tensors)]
            self.repeatable &= not any(map(internals.overlaps_itself, new))
            inputs, outputs = self.slots(tensors), self._made(results)
            args, kwargs = self.as_code((args, kwargs))
            gives = result is not results[0], gives_views, self.slots(new)
            self.calls.append(TorchCall(function, args, kwargs, inputs, outputs, *gives))

    def _made(self, tensors: Tensors) -> Slots:
        """A result that was written over an input keeps its slot."""
        return tuple(None if x is None else self._slots[x] if x in self._slots else self._new_slot(x) for x in tensors)

    def _new_slot(self, x: Tensor) -> int:
        self._slots.setdefault(x, len(self.values))
        like = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta", requires_grad=x.requires_grad)
        self.values.append(like)
        return len(self.values) - 1

    @contextmanager
    def _paused(self) -> Iterator[None]:
        self.repeatable &= torch.is_grad_enabled() == self._modes[0]
        with assigned(local, "watcher", None), internals.without_torch_function():
            yield


class _ValueReader(internals.Observer):
    """Notices a shape or a number that follows from a tensor's values, as in `x[mask]`."""

    def __init__(self, watcher: Watcher) -> None:
        super().__init__()
        self.watcher = watcher

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        self.watcher.repeatable &= READS_VALUES.isdisjoint(func.tags)
        return func(*args, **(kwargs or {}))


def _is_view_of(y: Tensor, tensors: Sequence[Tensor]) -> bool:
    base = internals.base_of(y)
    return base is not None and any(base is x or base is internals.base_of(x) for x in tensors)


def _modes() -> tuple[bool, bool]:
    return torch.is_grad_enabled(), internals.any_autocast()
