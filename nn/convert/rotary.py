"""Rotary embedding for transformers' attention layers, which call a function of their module for it.

Each family has its own version of that function, so a probe decides whether ours takes its place.
"""

import dis
import inspect
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from tilewise.autograd.ops import Rotary
from tilewise.nn.convert import attention, probe

_NAME = "apply_rotary_pos_emb"

Embed = Callable[..., tuple[Tensor, Tensor]]


class RotaryAttention(attention.Attention):
    """The base of every attention layer whose rotary embedding is ours."""


def fits(cls: type[torch.nn.Module]) -> bool:
    return _replacement(_function_of(cls)) is not None


def namespace_for(original: type[torch.nn.Module]) -> dict[str, object]:
    """What the subclass of `original` and `RotaryAttention` defines."""
    theirs = _function_of(original)
    ours = _replacement(theirs) or theirs

    def replace(value: object) -> object:
        return ours if value is theirs else value

    return attention.namespace_for(original, replace)


def _function_of(cls: type[torch.nn.Module]) -> Embed | None:
    """The function, or the module that the package `kernels` makes of it."""
    forward = inspect.unwrap(cls.forward)
    if not inspect.isfunction(forward) or _NAME not in forward.__code__.co_names:
        return None
    # The redirected copy has globals of its own, which nobody else would see it write.
    if any(
        step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL") or step.argval == "globals" for step in dis.Bytecode(forward)
    ):
        return None
    function = forward.__globals__.get(_NAME)
    # A probe really calls it, which a user's own function might notice.
    return function if str(getattr(function, "__module__", "")).startswith("transformers.models.") else None


def _replacement(theirs: Embed | None) -> Embed | None:
    return theirs and _probed(theirs, getattr(sys.modules[theirs.__module__], "rotate_half", None))


@cache
def _probed(theirs: Embed, rotate_half: object) -> Embed | None:
    """The verdict holds while the function that `theirs` calls is the same."""
    candidates = (partial(_embed, Rotary(widens), theirs) for widens in (True, False))
    return next((ours for ours in candidates if probe.refusal(_TheirCalls(theirs, ours), _OurCalls) is None), None)


def _embed(op: Rotary, theirs: Embed, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    gets_four_tensors = len(args) == 4 and not kwargs and all(isinstance(x, Tensor) for x in args)
    if not gets_four_tensors or not _is_as_probed(*args):
        return theirs(*args, **kwargs)
    query, key, cos, sin = args
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    return op(query, cos, sin), op(key, cos, sin)


def _is_as_probed(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> bool:
    """[batch, heads, length, width], and tables [batch or 1, length, width] that turn the whole width."""
    if query.dim() != 4 or query.shape[-1] % 2 or cos.shape != sin.shape:
        return False
    return all(x.shape[2:] == cos.shape[1:] and cos.shape[0] in (1, x.shape[0]) for x in (query, key))


class _TheirCalls(torch.nn.Module):
    """For the probe, which compares layers: the embedding, and the dtypes that it gives for mixed ones."""

    def __init__(self, theirs: Embed, ours: Embed) -> None:
        super().__init__()
        self.theirs, self.ours = theirs, ours

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        return self.results(self.theirs, *inputs)

    @staticmethod
    def results(embed: Embed, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
        narrow = query.bfloat16(), key.bfloat16()
        mixed = *embed(*narrow, cos, sin), *embed(*narrow, cos.bfloat16(), sin.bfloat16())
        return [*embed(query, key, cos, sin), *embed(query, key, cos[:1], sin[:1]), *map(torch.zeros_like, mixed)]


class _OurCalls(_TheirCalls):
    def forward(self, *inputs: Tensor) -> list[Tensor]:
        return self.results(self.ours, *inputs)

    @staticmethod
    def example_inputs(layer: torch.nn.Module) -> list[Tensor]:
        return [torch.randn(2, 6, 5, 16), torch.randn(2, 3, 5, 16), torch.randn(2, 5, 16), torch.randn(2, 5, 16)]
