"""Remembering how arguments were parsed, so that a repeated call costs the host one lookup."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from tilewise.kernels.runtime.policy import MOST_SETTINGS

P = ParamSpec("P")
R = TypeVar("R")


def memoised(function: Callable[P, R]) -> Callable[P, R]:
    """As `functools.lru_cache`, but it also takes lists, and `torch.compile` traces the function itself."""

    @functools.wraps(function)
    def call(*args: P.args, **named: P.kwargs) -> R:
        if not torch.compiler.is_dynamo_compiling():
            try:
                return call.cached(*args, **named)  # type: ignore[attr-defined]
            except TypeError:  # an argument has no hash, or else the function raises it again
                pass
        return function(*args, **named)

    # Not in the closure, where Dynamo in torch 2.11 refuses it if this is a method of an object that the trace made.
    call.cached = functools.lru_cache(MOST_SETTINGS, typed=True)(function)  # type: ignore[attr-defined]
    return call
