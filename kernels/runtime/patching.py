"""Wrapping Triton's and PyTorch's own functions."""

import functools
from collections.abc import Callable


def wraps(owner: object, name: str) -> Callable[[Callable[..., object]], None]:
    """Replace `owner.name` by a function that takes the original as its first argument."""

    def install(replacement: Callable[..., object]) -> None:
        original = getattr(owner, name)
        setattr(owner, name, functools.wraps(original)(lambda *args, **named: replacement(original, *args, **named)))

    return install
