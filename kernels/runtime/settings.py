"""The process-wide switches that change what a launcher does.

They are not thread-local, because autograd runs a GPU's backward pass on a thread of its own.
"""

import difflib
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import triton

# Triton reads TRITON_INTERPRET whenever it defines a kernel, first for the functions of its own language.
INTERPRETING: bool = triton.knobs.runtime.interpret and not isinstance(triton.language.cdiv, triton.JITFunction)


def check_interpreter() -> None:
    """Otherwise kernels would fail inside `tl.sum`, or CPU tensors would silently run PyTorch's operators."""
    if triton.knobs.runtime.interpret and not INTERPRETING:
        raise RuntimeError(
            "TRITON_INTERPRET was set too late: Triton reads it when it is imported, which tilewise, torch.compile "
            "and transformers all do. Set it in the shell or at the top of the program, and restart any notebook"
        )


check_interpreter()


class Settings:
    target: Any = None  # a Target that stands in for the device's own
    disabled = False  # every operator runs its PyTorch reference
    offline = False  # launches are recorded for compiling, and do not run
    meta_as = "meta"  # the type of device whose autocast our operators apply to meta tensors
    # In the interpreter, an access outside the kernel's tensors raises, and a masked load without `other=` gives NaN,
    # where a GPU gives whatever the register held.
    checks_bounds = os.environ.get("TILEWISE_CHECK_BOUNDS") == "1"
    pins: dict[str, dict[str, Any]] = {}  # noqa: RUF012 - replaced, never changed in place
    # For the tuner.
    card: str | None = None  # whose table of winners applies, in the place of the device's own
    on_call: Callable[[Any, tuple[Any, ...]], None] | None = None  # sees a replayed launcher and its arguments
    on_lookup: Callable[[Any, Any, Any], Any] | None = None  # sees (family, problem, winner), and gives the answer
    generation = 0  # rises with every change, which retires the recorded launch sequences


settings = Settings()
_open: list[dict[str, object]] = []  # the values of each open `changed` block
before_change: list[Callable[[], object]] = []  # called as a `changed` block opens


def invalidate() -> None:
    """Declare that launchers may now decide differently for the same arguments."""
    settings.generation += 1


@contextmanager
def changed(**values: Any) -> Iterator[None]:
    """Change settings for a block. Threads may end theirs in any order, so the latest that is still open decides."""
    for callback in before_change:
        callback()
    _open.append(values)
    vars(settings).update(values)
    invalidate()
    try:
        yield
    finally:
        _open[:] = [block for block in _open if block is not values]
        for name in values:
            setattr(settings, name, next((b[name] for b in reversed(_open) if name in b), getattr(Settings, name)))
        invalidate()


def disabled() -> AbstractContextManager[None]:
    """Inside the block, every operator runs its PyTorch reference, forward and backward, on every thread."""
    return changed(disabled=True)


# By family and field: the type of its values, or a collection of them all.
PINNABLE: dict[str, dict[str, type | Collection[object]]] = {}
_MAY_BE_ZERO = ("stages", "most")  # any other whole number is a size or a count


def pinnable(family: str, **fields: type | Collection[object]) -> None:
    """Declare the fields that a family's launchers read from `pins`."""
    PINNABLE[family] = PINNABLE.get(family, {}) | fields


def pinned(family: str, **fields: object) -> AbstractContextManager[None]:
    """Override fields of a kernel family's tile choice: `with pinned("matmul", algorithm="pointer"):`."""
    _check_among("pinned(): the family", family, PINNABLE)
    for name, value in fields.items():
        _check_among(f"pinned({family!r}): the field", name, PINNABLE[family])
        allowed = PINNABLE[family][name]
        if not isinstance(allowed, type):
            _check_among(f"pinned({family!r}): the {name}", value, allowed)
        elif not isinstance(value, allowed):
            raise TypeError(f"pinned({family!r}): {name} must be {allowed.__name__}, but got {value!r}")
        elif type(value) is int and allowed is int and value < (least := 0 if name in _MAY_BE_ZERO else 1):
            raise ValueError(f"pinned({family!r}): {name} must be {least} or more, but got {value}")
    return _pinning(family, fields)


@contextmanager
def _pinning(family: str, fields: dict[str, object]) -> Iterator[None]:
    with changed(pins={**settings.pins, family: pins(family) | fields}):
        yield


def pins(family: str) -> dict[str, Any]:
    """The fields that `pinned` holds for `family`. Launchers hand them to their tile choice."""
    return settings.pins.get(family, {})


def _check_among(what: str, value: object, known: Collection[object]) -> None:
    if value not in known:
        names = [str(name) for name in known]
        close = difflib.get_close_matches(str(value), names, n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise ValueError(f"{what} {value!r} does not exist.{hint} There are: {', '.join(names)}")
