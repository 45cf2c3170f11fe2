"""Where measured winners enter a launcher: `lookup(family, problem, tensor) or choose(problem, target, pins)`."""

import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch

from tilewise.kernels.runtime import table
from tilewise.kernels.runtime.general.sizes import choice
from tilewise.kernels.runtime.settings import INTERPRETING, pins, settings
from tilewise.kernels.runtime.target import Target, target_of

_REACH = 2  # a winner serves batches from half the size that it was measured at to twice that


class Outside(NamedTuple):
    """A choice that leaves a problem to another library."""

    algorithm: str


PYTORCH = Outside("pytorch")
_device_name = cache(torch.cuda.get_device_name)


class Family(NamedTuple):
    """A tunable choice. Problems and alternatives are NamedTuples; a problem has `dtype`, and may have `tf32`."""

    name: str  # as for `pinned`
    # A pure function. Each alternative must be right for the problem and fit the target.
    alternatives: Callable[[Any, Target], Sequence[Any]]
    # Names the problem's field that grows with the batch: a number, or a shape that starts with it.
    batch_field: Callable[[Any], str] | None = None
    races_pytorch: bool = False  # then `lookup` may answer PYTORCH
    # If the alternatives are a shortlist, the full list. A stored winner then stays valid when it leaves the shortlist.
    menu: Callable[[Any, Target], Sequence[Any]] | None = None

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
    winner = stored_winner(card, family, problem, target_of(tensor)) if card and table.entries(card) else None
    return settings.on_lookup(family, problem, winner) if settings.on_lookup else winner


def may_answer(tensor: torch.Tensor) -> bool:
    """Whether `lookup` may give anything but None. If not, a launcher can spare itself describing the problem."""
    card = settings.card or card_of(tensor)
    return bool(settings.on_lookup or (card and table.entries(card)))


@choice
def stored_winner(card: str, family: Family, problem: Any, target: Target) -> Any:
    """From the problem's own entry in the card's table, or else from that of the nearest batch size."""
    entries, key = table.entries(card), family.key(problem)
    entry = entries.get(key)
    is_own = entry is not None
    if not is_own and family.batch_field is not None:
        entry = _nearest(entries, key, family.batch_field(problem))
    if entry is None or entry["choice"] is None:
        return None
    pinned = pins(family.name)
    wanted = {**entry["choice"], **pinned}
    if family.races_pytorch and wanted == PYTORCH._asdict():
        return PYTORCH
    options = alternatives(family, problem, target)
    winner = _first_like(options, wanted)
    if winner is None and is_own and family.menu is not None:
        winner = _first_like(family.menu(problem, target), wanted)
    if winner is None and not is_own and "splits" not in pinned:  # how a reduction is cut follows from its sizes
        winner = _first_like(options, wanted, apart_from="splits")
    if winner is None and is_own and not pinned:
        warnings.warn(
            f"the stored winner for {key} on {card} is invalid or does not fit, and is ignored: "
            f"{entry['choice']}. `tilewise tune --again` replaces it",
            stacklevel=1,
        )
    return winner


def _nearest(entries: table.Table, key: str, field: str) -> table.Entry | None:
    """Among the entries whose key differs from `key` only in the first number of `field`."""
    number = re.search(rf" {field}=\(?(\d+)", key)
    assert number is not None
    size, measured = int(number[1]), entries.by_number(key[: number.start(1)], key[number.end(1) :])
    ratios = [(max(other / size, size / other), other) for other in measured if other and size]
    ratio, nearest = min(ratios, default=(_REACH + 1, 0))
    return measured[nearest] if ratio <= _REACH else None


def _first_like(options: Sequence[Any], wanted: Mapping[str, Any], apart_from: str = "") -> Any:
    """The first option with the wanted fields. A field that is newer than the table must have its default."""
    for option in options:
        if option._asdict() | {apart_from: None} == {**option._field_defaults, **wanted, apart_from: None}:
            return option
    return None


@lru_cache(4096)
def alternatives(family: Family, problem: Any, target: Target) -> tuple[Any, ...]:
    """PyTorch comes first, so that a search which is cut short has met it."""
    ours = tuple(family.alternatives(problem, target))
    return (PYTORCH, *ours) if family.races_pytorch else ours


def card_of(tensor: torch.Tensor) -> str | None:
    """The name of the tensor's GPU. None in the interpreter, and where tiles are chosen for another target."""
    return _device_name(tensor.get_device()) if tensor.is_cuda and not (INTERPRETING or settings.target) else None
