"""Attention layers. Attention itself stays PyTorch's, and the linear layers on either side of it fuse.

Such a layer reads shapes and keeps caches, so no trace can follow it. Its real `forward` runs, as a copy in which a few
children have other names. Those that read one input become one Op, and those at its end are left to the block round it.
"""

import threading
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from tilewise.kernels.runtime import internals
from tilewise.kernels.runtime.hooks import has_global_hooks
from tilewise.nn.convert import bytecode
from tilewise.nn.convert.redirect import Replace, redirected
from tilewise.nn.fusion import is_plain_affine, project
from tilewise.nn.module import Module

_LIBRARIES = ("transformers.models.", "timm.")  # whose attention stores nothing that a block reads


class Split(NamedTuple):
    """A call of an attention layer, as a function of the same arguments and then a chain for its first result."""

    body: Callable[..., Any]
    ending: Sequence[object]


class Attention(Module):
    """The base of every converted attention layer."""

    _shared: ClassVar[Sequence[tuple[str, ...]]] = ()

    def _split(self, args: Sequence[object], kwargs: dict[str, object], count: int) -> Split | None:
        """For a call whose result is unpacked into `count` items, or not at all. One argument is still a stand-in."""
        raise NotImplementedError


def fits(layer: torch.nn.Module) -> bool:
    """Whether it is called attention, and has something to gain."""
    forward = type(layer).forward
    ending = bytecode.ending(forward)
    groups = [*bytecode.shared_calls(forward), *([] if ending is None else [ending.names])]
    return type(layer).__name__.endswith("Attention") and any(layer._modules.keys() >= set(group) for group in groups)


def namespace_for(original: type[torch.nn.Module], replace: Replace | None = None) -> dict[str, object]:
    """What the subclass of `original` and `Attention` defines. Its `forward` gets `replace` of each global."""
    known = original.forward
    shared, ending = bytecode.shared_calls(known), bytecode.ending(known)
    methods = {f"_shared_{name}": _sharing(group[i:]) for group in shared for i, name in enumerate(group)}
    whole = tuple((name, f"_shared_{name}") for group in shared for name in group)
    body = (*whole, *[(name, "_left_to_the_block") for name in (ending.names if ending else ())])

    @wraps(known, updated=())  # libraries read its signature
    def forward(self: Attention, *args: object, **kwargs: object) -> object:
        return redirected(original.forward, replace, whole if original.forward is known else ())(self, *args, **kwargs)

    def split(self: Attention, args: Sequence[object], kwargs: dict[str, object], count: int) -> Split | None:
        if ending is None or ending.items != count or original.forward is not known:
            return None
        layers = [None if name in vars(self) else self._modules.get(name) for name in ending.names]
        return None if None in layers else Split(partial(redirected(known, replace, body), self), layers)

    def calls_unknown_code() -> bool:
        return original.forward is not known or not original.__module__.startswith(_LIBRARIES)

    functions = {
        "_left_to_the_block": staticmethod(lambda x: x),
        "_calls_unknown_code": staticmethod(calls_unknown_code),
    }
    return {"forward": forward, "_split": split, "_shared": shared, **methods, **functions}


class _Early(threading.local):
    """Results that were computed with an earlier layer's, until the code asks for them."""

    x: Tensor | None = None
    state: object = None
    results: dict[torch.nn.Module, Tensor] = {}  # noqa: RUF012


_early = _Early()


def _sharing(names: Sequence[str]) -> Callable[[Attention, Any], object]:
    """The method that stands for the first of these children. The code will call the others on the same variable."""

    def call(self: Attention, x: Any) -> object:
        layer = getattr(self, names[0])
        if not (isinstance(x, Tensor) and is_plain_affine(layer)) or x.is_inference() or has_global_hooks():
            return layer(x)
        state = internals.version_of(x), torch.is_grad_enabled()
        if _early.x is not x or _early.state != state or layer not in _early.results:
            layers = list(dict.fromkeys(filter(is_plain_affine, [getattr(self, name) for name in names])))
            if len(layers) < 2:
                return layer(x)
            _early.x, _early.state, _early.results = x, state, dict(zip(layers, project(x, layers), strict=True))
        result = _early.results.pop(layer)
        if not _early.results:
            _early.x = None
        return result

    return call
