"""Changing what a whole process or thread shares: a library's function for good, or some state for one block."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")


def wraps(owner: object, name: str) -> Callable[[Callable[..., object]], None]:
    """Replace `owner.name` by a function that takes the original as its first argument."""

    def install(replacement: Callable[..., object]) -> None:
        original = getattr(owner, name)
        setattr(owner, name, functools.wraps(original)(lambda *args, **named: replacement(original, *args, **named)))

    return install


@contextmanager
def assigned(owner: object, name: str, value: object) -> Iterator[None]:
    """`owner.name` is `value` inside the block."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def appended(items: list[T], item: T) -> Iterator[T]:
    """The list holds `item` inside the block. Blocks on several threads may end in any order."""
    items.append(item)
    try:
        yield item
    finally:
        items[:] = [other for other in items if other is not item]
