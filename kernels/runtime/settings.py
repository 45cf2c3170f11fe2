"""The process-wide switches that change what a launcher does.

They are not thread-local, because autograd runs a GPU's backward pass on a thread of its own.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import triton

INTERPRETING: bool = triton.knobs.runtime.interpret


class Settings:
    target: Any = None  # a Target that stands in for the device's own
    offline = False  # launches are recorded for compiling, and do not run
    pins: dict[str, dict[str, Any]] = {}  # noqa: RUF012 - replaced, never changed in place
    # For the tuner.
    card: str | None = None  # whose table of winners applies, in the place of the device's own
    on_call: Callable[[Any, tuple[Any, ...]], None] | None = None  # sees a replayed launcher and its arguments
    on_lookup: Callable[[Any, Any, Any], Any] | None = None  # sees (family, problem, winner), and gives the answer
    generation = 0  # rises with every change, which retires the recorded launch sequences


settings = Settings()


def invalidate() -> None:
    """Declare that launchers may now decide differently for the same arguments."""
    settings.generation += 1


@contextmanager
def changed(**values: Any) -> Iterator[None]:
    before = {name: getattr(settings, name) for name in values}
    vars(settings).update(values)
    invalidate()
    try:
        yield
    finally:
        vars(settings).update(before)
        invalidate()


def pinned(family: str, **fields: Any) -> AbstractContextManager[None]:
    """Override fields of a kernel family's tile choice: `with pinned("matmul", algorithm="pointer"):`."""
    return changed(pins={**settings.pins, family: {**pins(family), **fields}})


def pins(family: str) -> dict[str, Any]:
    """The fields that `pinned` holds for `family`. Launchers hand them to their tile choice."""
    return settings.pins.get(family, {})
