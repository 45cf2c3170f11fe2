"""Files of measured winners: one for each card and Triton version, shipped with the package or the user's own."""

import fcntl
import json
import os
import re
import warnings
import zlib
from functools import cache
from pathlib import Path
from typing import Any

import triton

from tilewise.kernels.runtime.settings import invalidate

FORMAT = 2
_RENAMED_PRECISIONS = {"six": "bf16x6", "three": "fp16x3"}  # since format 1
SHIPPED = Path(__file__).with_name("winners")

# "choice" (its fields, or None where the rules' own choice won), and what the tuner measured.
Entry = dict[str, Any]
Entries = dict[str, Entry]  # by the problem's key


class Table(Entries):
    """The entries that apply in this process."""

    def __init__(self, found: Entries) -> None:
        super().__init__(found)
        self.by_number = cache(self._by_number)

    def _by_number(self, head: str, tail: str) -> dict[int, Entry]:
        """The entries whose key is `head`, a number and `tail`."""
        keys = [key for key in self if key.startswith(head) and key.endswith(tail)]
        middles = {key.removeprefix(head).removesuffix(tail): self[key] for key in keys}
        return {int(middle): entry for middle, entry in middles.items() if middle.isdecimal()}


class TableError(ValueError):
    """A table that cannot be used, and must not be replaced. The message names it."""


def path_of(card: str) -> Path | None:
    """The user's table, or None if TILEWISE_TABLES is "off"."""
    folder = os.environ.get("TILEWISE_TABLES")
    if folder == "off":
        return None
    folder = os.path.expanduser(folder or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tilewise"))
    return Path(folder, re.sub(r"[^a-z0-9.]+", "-", f"{card} triton {triton.__version__}".lower()) + ".json")


@cache
def entries(card: str) -> Table:
    """The shipped winners, and over them the user's. They are read once, so a process keeps giving the same bits."""
    found: Entries = {}
    if own := path_of(card):
        for path in (SHIPPED / own.name, own):
            try:
                found |= read(path, card)
            except TableError as error:
                warnings.warn(f"{error}. It is ignored", stacklevel=1)
    return Table(found)


def fingerprint(card: str) -> str:
    """Equal where the same winners apply."""
    choices = {key: entry["choice"] for key, entry in entries(card).items() if entry["choice"] is not None}
    return f"{len(choices)} ({zlib.crc32(json.dumps(choices, sort_keys=True).encode()):08x})" if choices else "none"


def read(path: Path, card: str) -> Entries:
    """A file that does not exist is an empty table."""
    name = f"the tuning table {path}"
    try:
        data = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise TableError(f"{name} cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise TableError(f"{name} is damaged: {error}") from None
    version = data.get("format") if isinstance(data, dict) else None
    if type(version) is not int or version < 1:
        raise TableError(f'{name} is damaged: it has no "format" number')
    if version > FORMAT:
        raise TableError(f"{name} has format {version}, but this version of tilewise reads format {FORMAT}")
    if (data.get("card"), data.get("triton")) != (card, triton.__version__):
        raise TableError(f"{name} was measured on {data.get('card')} with Triton {data.get('triton')}")
    if not isinstance(found := data.get("entries"), dict):
        raise TableError(f'{name} is damaged: it has no "entries"')
    for key, entry in found.items():
        if not isinstance(entry, dict) or not isinstance(entry.get("choice", ""), dict | None):
            raise TableError(f'{name} is damaged: the entry {key!r} has no "choice"')
        if entry["choice"] and isinstance(precision := entry["choice"].get("precision"), str):
            entry["choice"]["precision"] = _RENAMED_PRECISIONS.get(precision, precision)
    return found


def store(card: str, new: Entries) -> Path:
    """Add entries to the user's table, keeping what other processes have added. They apply at once in this one."""
    path = path_of(card)
    if path is None:
        raise TableError('winners cannot be stored while TILEWISE_TABLES is "off"')
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.part")
    # Writers take turns. Readers need no lock, because the file is replaced in one step.
    with path.with_name(f".{path.name}.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        merged = read(path, card) | new
        head = json.dumps({"format": FORMAT, "card": card, "triton": triton.__version__})[:-1]
        lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(merged[key])}" for key in sorted(merged))
        with draft.open("w") as file:
            file.write(f'{head}, "entries": {{\n{lines}\n}}}}\n')
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    entries.cache_clear()
    invalidate()
    return path
