"""The Python attributes of an Op's inputs, such as `w.scale`.

An Op that does not replay may read them. PyTorch leaves them behind at every copy, cast and alias, and a method that
says `getattr(w, "scale", 1.0)` would not notice. So a tensor that we put in an input's place gets its attributes.
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from tilewise.kernels.runtime import internals
from tilewise.kernels.runtime.introspection import is_plain

Attributes = dict[str, Any]


def attributes_of(x: Tensor | None) -> Attributes:
    """A copy. Those of a subclass or of a tracer's tensor are its own machinery, and do not count."""
    return dict(vars(x)) if x is not None and not torch.compiler.is_dynamo_compiling() and is_plain(x) else {}


def in_place_of(x: Tensor, copy: Tensor) -> Tensor:
    """`copy`, with x's attributes."""
    if copy is not x and (attributes := attributes_of(x)):
        vars(copy).update(attributes)
    return copy


def with_attributes(x: Tensor | None, attributes: Attributes) -> Tensor | None:
    """x if it has just these, and otherwise an alias that has."""
    present = attributes_of(x)
    if x is None or (present.keys() == attributes.keys() and all(present[key] is attributes[key] for key in present)):
        return x
    alias = x.view_as(x)
    vars(alias).update(attributes)
    return alias


def first_read(function: Callable[..., object], inputs: Sequence[Tensor | None]) -> str | None:
    """The first attribute that `function` looks for, when it runs on meta tensors like the `inputs`."""
    names = []

    class Watched(Tensor):
        __torch_function__ = torch.nn.Parameter.__torch_function__  # which is switched off

        def __getattr__(self, name: str) -> Any:
            caller = sys._getframe(1).f_globals.get("__name__", "")
            if not name.startswith("__") and not caller.startswith(("torch.", "tilewise.")):
                names.append(name)
            raise AttributeError(name)

    with internals.as_fresh_thread(), suppress(Exception):  # it may need that attribute, or values
        function(*(None if x is None else internals.fake_like(x, "meta").as_subclass(Watched) for x in inputs))
    return names[0] if names else None
