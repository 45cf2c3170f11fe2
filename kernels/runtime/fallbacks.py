"""Telling whoever measures an Op that PyTorch did its work in the place of its kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_listeners: list[list[type]] = []


class PyTorchAlgorithm:
    """Is noted in the place of an Op where a product or convolution is PyTorch's: pinned, tuned or on an old card."""


@contextmanager
def recording() -> Iterator[list[type]]:
    """The classes of the Ops that fall back inside the block, on any thread. A replay skips them, and tells nothing."""
    classes: list[type] = []
    _listeners.append(classes)
    try:
        yield classes
    finally:
        _listeners[:] = [other for other in _listeners if other is not classes]


def note(op: object) -> None:
    for classes in _listeners:
        classes.append(type(op))


def reference(op: Any, *inputs: object, **numbers: object) -> Any:
    """The Op's reference, as the result of a call."""
    note(op)
    return op.reference(*inputs, **numbers)


def is_built_in(cls: type) -> bool:
    return cls.__module__.startswith("tilewise.")
