"""Where measured winners enter a launcher: `lookup(family, problem, tensor) or choose(problem, target, pins)`."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch

from tilewise.kernels.runtime import table
from tilewise.kernels.runtime.settings import INTERPRETING, pins, settings
from tilewise.kernels.runtime.target import Target, target_of


class Family(NamedTuple):
    """A tunable choice. Problems and alternatives are NamedTuples; a problem has `dtype`, and may have `tf32`."""

    name: str  # as for `pinned`
    # A pure function. Each alternative must be right for the problem and fit the target.
    alternatives: Callable[[Any, Target], Sequence[Any]]

    def key(self, problem: Any) -> str:
        """The problem's name in a table."""
        fields = {name: str(value).removeprefix("torch.").replace(" ", "") for name, value in problem._asdict().items()}
        words = (name if text == "True" else f"{name}={text}" for name, text in fields.items() if text != "False")
        return " ".join((self.name, *words))


def lookup(family: Family, problem: Any, tensor: torch.Tensor) -> Any:
    """The measured winner for `problem` on the card of `tensor`, with the family's pins laid over it, or None.

    Only one of the family's alternatives is ever returned, so a table cannot cause an invalid launch.
    """
    card = settings.card or card_of(tensor)
    entries = table.entries(card) if card else None
    entry = entries.get(family.key(problem)) if entries else None
    winner = None
    if entry and entry["choice"] is not None:
        pinned = pins(family.name)
        wanted = {**entry["choice"], **pinned}
        winner = next((c for c in alternatives(family, problem, target_of(tensor)) if c._asdict() == wanted), None)
        if winner is None and not pinned:
            warnings.warn(
                f"the stored winner for {family.key(problem)} on {card} is invalid or does not fit, and is ignored: "
                f"{entry['choice']}. `tilewise tune --again` replaces it",
                stacklevel=1,
            )
    return settings.on_lookup(family, problem, winner) if settings.on_lookup else winner


@lru_cache(4096)
def alternatives(family: Family, problem: Any, target: Target) -> tuple[Any, ...]:
    return tuple(family.alternatives(problem, target))


def card_of(tensor: torch.Tensor) -> str | None:
    """None where kernels do not run on the card that their tiles are chosen for."""
    return _name(tensor.get_device()) if tensor.is_cuda and not (INTERPRETING or settings.target) else None


@cache
def _name(index: int) -> str:
    return torch.cuda.get_device_name(index)
