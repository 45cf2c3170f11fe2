"""Attention layers. Attention itself stays PyTorch's, and the linear layers on either side of it fuse.

Such a layer reads shapes and keeps caches, so no trace can follow it. Its real `forward` runs, as a copy in which a few
children have other names. Those that read one input become one Op, and those at its end are left to the block round it.
"""

import inspect
import threading
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from tilewise.kernels.runtime import internals
from tilewise.nn.convert import bytecode
from tilewise.nn.convert.redirect import Replace, redirected
from tilewise.nn.fusion import is_plain_affine, project
from tilewise.nn.module import Module
from tilewise.nn.replay import has_global_hooks

_LIBRARIES = ("transformers.models.", "timm.")  # whose attention stores nothing that a block reads


class Split(NamedTuple):
    """A call of an attention layer, as a function of the same arguments and then a chain for its first result."""

    body: Callable[..., Any]
    ending: Sequence[object]


class Attention(Module):
    """The base of every converted attention layer."""

    _projection_groups: ClassVar[Sequence[tuple[str, ...]]] = ()

    def _body_and_ending(self, args: Sequence[object], kwargs: dict[str, object], count: int) -> Split | None:
        """For a call whose result is unpacked into `count` items, or not at all. Only its constants are real yet."""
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
    inner = inspect.unwrap(known)
    code, groups, ending = getattr(inner, "__code__", None), bytecode.shared_calls(known), bytecode.ending(known)
    renames = {name: f"_projection_of_{name}" for group in groups for name in group}
    methods = {renames[name]: _sharing(group[i:], i == 0) for group in groups for i, name in enumerate(group)}
    whole = tuple(renames.items())
    body = (*whole, *[(name, "_left_to_the_block") for name in (ending.names if ending else ())])

    def is_unchanged() -> bool:
        """A notebook's autoreload gives the same function new code."""
        return original.forward is known and getattr(inner, "__code__", None) is code

    @wraps(known, updated=())  # libraries read its signature
    def forward(self: Attention, *args: object, **kwargs: object) -> object:
        return redirected(original.forward, replace, whole if is_unchanged() else ())(self, *args, **kwargs)

    def split(self: Attention, args: Sequence[object], kwargs: dict[str, object], count: int) -> Split | None:
        if ending is None or ending.items != count or not is_unchanged():
            return None
        layers = [None if name in vars(self) else self._modules.get(name) for name in ending.names]
        return None if None in layers else Split(partial(redirected(known, replace, body), self), layers)

    def calls_unknown_code() -> bool:
        return not is_unchanged() or not original.__module__.startswith(_LIBRARIES)

    functions = {
        "_left_to_the_block": staticmethod(lambda x: x),
        "_calls_unknown_code": staticmethod(calls_unknown_code),
    }
    return {"forward": forward, "_body_and_ending": split, "_projection_groups": groups, **methods, **functions}


class _Early(NamedTuple):
    """Children's results, from when they were computed together until the code asks for each."""

    layer: Attention
    x: Tensor
    state: object
    results: dict[str, Tensor]


class _Local(threading.local):
    early: _Early | None = None


_local = _Local()


def _sharing(names: Sequence[str], starts: bool) -> Callable[[Attention, Any], object]:
    """The method that stands for the first of these children. The code will call the others on the same variable."""

    def call(self: Attention, x: Any) -> object:
        if torch.compiler.is_dynamo_compiling():  # the forward's own decorator compiles it
            return getattr(self, names[0])(x)
        early, _local.early = None if starts else _local.early, None  # an error may have left some behind
        if early is None or early.layer is not self or early.x is not x or early.state != _state_of(x):
            early = _compute(self, names, x)
        result = None if early is None else early.results.pop(names[0], None)
        if early is not None and early.results:
            _local.early = early
        return getattr(self, names[0])(x) if result is None else result

    return call


def _compute(layer: Attention, names: Sequence[str], x: Any) -> _Early | None:
    if not isinstance(x, Tensor) or x.is_inference():  # nothing tells of a write to an inference tensor
        return None
    children = side_by_side(layer, names)
    if not children:
        return None
    return _Early(layer, x, _state_of(x), dict(zip(children, project(x, children.values()), strict=True)))


def side_by_side(layer: Attention, names: Sequence[str]) -> dict[str, Any]:
    """Those of the children that can be one Op, if there are several."""
    children, hiding = layer._modules, vars(layer)
    found = {name: children[name] for name in names if name not in hiding and is_plain_affine(children.get(name))}
    return found if len(found) > 1 and not has_global_hooks() else {}


def _state_of(x: Tensor) -> object:
    return internals.version_of(x), torch.is_grad_enabled()
