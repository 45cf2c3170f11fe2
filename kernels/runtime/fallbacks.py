"""Telling whoever measures an Op that PyTorch did its work in the place of its kernels."""

from contextlib import AbstractContextManager
from typing import Any

from tilewise.kernels.runtime.patching import appended

_listeners: list[list[type]] = []


class PyTorchAlgorithm:
    """Stands in for the Op when a pin, a tuned winner or an old card has left a product or convolution to PyTorch."""


def recording() -> AbstractContextManager[list[type]]:
    """The classes of the Ops that fall back inside the block, on any thread. A replayed call adds nothing."""
    return appended(_listeners, [])


def note(op: object) -> None:
    for classes in _listeners:
        classes.append(type(op))


def reference(op: Any, *inputs: object, **numbers: object) -> Any:
    """The Op's reference, as the result of a call."""
    note(op)
    return op.reference(*inputs, **numbers)
