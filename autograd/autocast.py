"""Autocast's rules, for operators that PyTorch's dispatcher does not see."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, reduce
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from tilewise.kernels.activation import Activation
from tilewise.kernels.protocol.attributes import in_place_of
from tilewise.kernels.protocol.op import Op, Tensors
from tilewise.kernels.protocol.reference import as_tuple, copied
from tilewise.kernels.runtime import internals, uses_kernels
from tilewise.kernels.runtime.introspection import tensors_in
from tilewise.kernels.runtime.launch import local
from tilewise.kernels.runtime.settings import settings

# By a weight's id.
_copies: WeakValueDictionary[int, torch.UntypedStorage] = WeakValueDictionary()
_recurrent: WeakValueDictionary[int, Tensor] = WeakValueDictionary()


def dtype_for(inputs: Sequence[object]) -> torch.dtype | None:
    """The dtype that autocast gives products on the inputs' device, or None while it is off there."""
    for x in inputs:
        if isinstance(x, Tensor):
            device = _device_type(x)
            return torch.get_autocast_dtype(device) if device != "meta" and torch.is_autocast_enabled(device) else None
    return None


def _device_type(x: Tensor) -> str:
    return settings.meta_as if x.is_meta else x.device.type


def cast(dtype: torch.dtype, *tensors: Tensor | None) -> list[Any]:
    """The tensors as autocast casts an operator's inputs: float64 and integers stay."""
    return [
        x if x is None or x.dtype in (dtype, torch.float64) or not x.is_floating_point() else _through_cache(x, dtype)
        for x in tensors
    ]


def cast_each(dtypes: Sequence[torch.dtype | None], tensors: Tensors) -> tuple[Any, ...]:
    pairs = zip(dtypes, tensors, strict=True)
    return tuple([x if x is None or dtype is None else in_place_of(x, cast(dtype, x)[0]) for dtype, x in pairs])


def is_cached(x: Tensor, dtype: torch.dtype) -> bool:
    """Autocast casts a weight once a region, so that a recurrent layer does not save a copy at each step."""
    return x.is_cuda and x.requires_grad and dtype.itemsize == 2 and not torch.compiler.is_compiling() and x.is_leaf


def _through_cache(x: Tensor, dtype: torch.dtype) -> Tensor:
    """PyTorch has no call for its cache, but on CUDA it casts einsum's operands, and this einsum is only a view."""
    if not torch.compiler.is_compiling() and local.watcher is not None:
        return local.watcher.cast(x, dtype)
    if not is_cached(x, dtype):
        return x.to(dtype)
    copy = torch.einsum("...", x).to(dtype)
    if torch.is_grad_enabled() and uses_kernels(x):
        if _copies.get(id(x)) is copy.untyped_storage():
            _recurrent[id(x)] = x
        note_copy(x, copy)
    return copy


def note_copy(weight: Tensor, copy: Tensor) -> None:
    _copies[id(weight)] = copy.untyped_storage()


def needs_cache(weight: Tensor) -> bool:
    """Whether a copy of the weight is still held, or it is known to serve several times a region."""
    return id(weight) in _copies or id(weight) in _recurrent


def activation_dtype(activation: Activation | None, dtype: torch.dtype, like: Tensor) -> torch.dtype:
    """What `activation` returns for `dtype` while autocast is on.

    PReLU is lowered as a product is, and on CUDA softplus and squares give float32.
    """
    if activation is None or activation.learns:
        is_lowered = activation is not None and activation.is_prelu and dtype != torch.float64
        return (dtype_for([like]) or dtype) if is_lowered else dtype
    if torch.compiler.is_compiling():
        return activation.reference(like.new_empty(0, dtype=dtype)).dtype
    return _activation_dtype(activation.definition.reference, activation.values, dtype, like.device)


@lru_cache(1024)
def _activation_dtype(
    reference: Callable[..., Tensor], values: tuple[float, ...], dtype: torch.dtype, device: torch.device
) -> torch.dtype:
    with internals.unwatched():
        return reference(torch.empty(0, dtype=dtype, device=device), *values).dtype


class Rule(NamedTuple):
    inputs: tuple[torch.dtype | None, ...]  # None leaves one as it is
    results: tuple[torch.dtype, ...] | None


def rule_of(op: Op, lower: torch.dtype, inputs: Tensors, numbers: dict[str, Any]) -> Rule:
    """The casts round an Op that stand for those which autocast makes inside its reference."""
    key = lower, *[None if x is None else (x.is_cpu, x.dtype, x.dim()) for x in inputs]
    rules = op.launchers.autocast_rules
    if key in rules:
        return rules[key]
    numbers = {name: internals.hint_of(number) for name, number in numbers.items()}
    try:
        with internals.as_fresh_thread(), internals.fake_mode():
            fakes = [
                None if x is None else internals.fake_like(x, _device_type(x) if x.is_meta else x.device)
                for x in inputs
            ]
            return rules.setdefault(key, _probe(op, lower, fakes, numbers))
    except Exception as error:  # it decides by its tensors' values, or else it raises again
        if any(x is not None and (internals.is_fake(x) or x.is_meta) for x in inputs):
            raise TypeError(
                f"{type(op).__name__}.reference cannot run without its tensors' values, so a trace cannot learn "
                "what autocast does to it. Call the Op once before compiling, or define autocast(self, dtype, *inputs)"
            ) from error
    with internals.as_fresh_thread(), internals.without_torch_function(), torch.no_grad():
        rule = _probe(op, lower, copied(torch.detach, inputs), numbers)
    if all(x is None or x.numel() for x in inputs):  # it may have skipped the products of an empty batch
        rules[key] = rule
    return rule


def _probe(op: Op, lower: torch.dtype, inputs: Tensors, numbers: dict[str, Any]) -> Rule:
    def results(tensors: Tensors) -> tuple[torch.dtype, ...]:
        return tuple(y.dtype for y in as_tuple(op.reference(*tensors, **numbers)))

    device = next(x for x in inputs if x is not None).device.type
    with torch.autocast(device, lower), _Uses(inputs) as uses:
        wanted = results(inputs)
    lowered = tuple(lower if uses.casts[i] == {lower} else None for i in range(len(inputs)))
    with suppress(RuntimeError):  # a product inside it has operands of two dtypes
        if results(cast_each(lowered, inputs)) == wanted:
            return Rule(lowered, None)
    # The kernels cannot round where autocast would, so they compute in the widest dtype.
    dtypes = [dtype for dtype in (*wanted, *(x.dtype for x in inputs if x is not None)) if dtype.is_floating_point]
    widest = reduce(torch.promote_types, dtypes, lower)
    return Rule(tuple(None if x is None else widest for x in inputs), wanted)


class _Uses(internals.Observer):
    """For each input, the dtypes that it or a view of it is cast to, and None for any other use."""

    def __init__(self, inputs: Tensors) -> None:
        super().__init__()
        self.origins = {x: i for i, x in enumerate(inputs) if x is not None}
        self.casts: dict[int, set[torch.dtype | None]] = defaultdict(set)

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        result = func(*args, **(kwargs or {}))
        for i in [self.origins[x] for x in tensors_in((args, kwargs)) if x in self.origins]:
            if func.is_view:
                self.origins |= dict.fromkeys(tensors_in(result), i)
            elif tensors_in(result):
                self.casts[i].add(result.dtype if func is internals.cast_operator else None)
        return result
