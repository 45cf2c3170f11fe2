"""When a call is recorded, and how long recordings are kept: one policy for all the caches of the replayed path.

A signature (shapes, strides, dtypes) runs as written at first, and is recorded once it has come again. A cache forgets
everything when it is full, so that shapes which never repeat cannot leak memory, and when `settings.generation` rises.
Evicting entries one by one would need bookkeeping at every replay. The numbers are estimates, not measured on a GPU.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewise.kernels.runtime.settings import settings

MOST_SIGNATURES = 4096  # that one launcher or tape remembers
MOST_SETTINGS = 1024  # distinct Ops in the table of launchers, and distinct arguments of a `memoised` function
ATTEMPTS = 8  # recordings of one signature. If they all stop holding, it runs as written from then on

# A model with fixed shapes meets only a few: training, a short last batch and evaluation. With more than these, a
# launcher is recorded for shapes never seen, and a shape gets a recording or a tape of its own only if it is frequent.
FIXED_SHAPES_OF_A_LAUNCHER = 3
FIXED_SHAPES_OF_A_TAPE = 8
FREQUENT_CALLS = 100  # with one shape. A recording of its own is quicker, and by then is worth the making

GENERAL_ATTEMPTS = 3  # failures to record one kind of arguments for shapes never seen


def general_recordings_allowed(calls_served: int) -> int:
    """For one launcher: a few to begin with, and more only as they prove to be of use."""
    return min(32 + calls_served // 4, 1024)


class Recording(NamedTuple):
    matches: Callable[[tuple[Any, ...]], bool]  # whether it holds for these arguments
    run: Callable[..., Any]


@dataclass
class History:
    """What has happened to one signature."""

    calls: int = 0  # that no recording has served
    wait: int = 1  # calls that run as written, before one is recorded
    attempts: int = ATTEMPTS  # that are left
    refusal: str = f"{ATTEMPTS} recordings have stopped holding, for changed flags, numbers or code"  # once none are
    scratch_bytes: int = 0  # that a launcher takes from its workspace

    @property
    def is_due(self) -> bool:
        return self.calls >= self.wait and self.attempts > 0


class Cache:
    """The base of `Replayed` and of a tape's `Programs`. They look a call up in `recordings`, by a cheap key."""

    def forget(self) -> None:
        """Start empty. A subclass's constructor calls this."""
        self.generation = settings.generation
        self.seen: dict[Hashable, History] = {}  # by signature
        self.recordings: dict[Hashable, list[Recording]] = {}

    def history_of(self, signature: Hashable) -> History:
        """For a call that has found no recording."""
        if self.generation != settings.generation or len(self.seen) >= MOST_SIGNATURES:
            self.forget()
        return self.seen.setdefault(signature, History())

    def add(self, key: Hashable, recording: Recording, history: History) -> None:
        self.recordings.setdefault(key, []).append(recording)
        history.attempts -= 1
