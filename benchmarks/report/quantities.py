"""What tables and plots can show, by the name that `plot(y=...)` and `--plot` take, and how it is read from a row."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from tilewise.benchmarks.report import text
from tilewise.benchmarks.report.analysis import Section
from tilewise.benchmarks.report.results import BenchmarkError, Reading, Row

Read = Callable[[Section, Row], Reading | None]


class Quantity(NamedTuple):
    title: str
    read: Read
    show: Callable[[float], str] = text.number
    unit: str = ""  # unless `show` writes it
    is_timed: bool = False
    is_rate: bool = False  # more is better, and its axis is linear
    is_ratio: bool = False  # to eager, which is 1

    @property
    def label(self) -> str:
        return f"{self.title}, {self.unit}" if self.unit else self.title

    def with_unit(self, value: float) -> str:
        return f"{self.show(value)} {self.unit}".strip()

    def values(self, section: Section, rows: Iterable[Row]) -> list[float]:
        """The value of each row that has one. A ratio has none for eager."""
        wanted = [row for row in rows if row.provider != "eager" or not self.is_ratio]
        return [reading.value for row in wanted if (reading := self.read(section, row))]

    def cell(self, section: Section, row: Row | None) -> str:
        reading = self.read(section, row) if row else None
        return self.show(reading.value) if reading else "-"


def _stored(name: str) -> Read:
    return lambda section, row: row.reading(name)


def _throughput(work: str, per_ms: float, section: Section, row: Row) -> Reading | None:
    """`work` is the row's "flops" or "bytes". `per_ms` of them in a millisecond are one TFLOP/s or one GB/s."""
    amount, ms = getattr(row, work), row.reading("time")
    return Reading(*(amount / time / per_ms for time in reversed(ms))) if amount and ms else None


def _speedup(section: Section, row: Row) -> Reading | None:
    ratio = section.ratio(row.key, "eager", section.clock, row.provider)
    return Reading(*[ratio.value] * 3) if ratio else None


def _over_eager(read: Read, section: Section, row: Row) -> Reading | None:
    eager = section.groups[row.key].get("eager")
    ours, theirs = read(section, row), read(section, eager) if eager else None
    return Reading(*[ours.value / theirs.value] * 3) if ours and theirs and theirs.value else None


def _times(ratio: float) -> str:
    return f"{text.number(ratio)}x"


QUANTITIES = {
    "time": Quantity("device time", _stored("time"), unit="ms", is_timed=True),
    "wall": Quantity("wall clock", _stored("wall"), unit="ms", is_timed=True),
    "host": Quantity("host time", _stored("host"), unit="us", is_timed=True),
    "tflops": Quantity("TFLOP/s", partial(_throughput, "flops", 1e9), is_timed=True, is_rate=True),
    "bandwidth": Quantity("GB/s", partial(_throughput, "bytes", 1e6), is_timed=True, is_rate=True),
    "speedup": Quantity("speed-up over eager", _speedup, _times, is_timed=True, is_rate=True, is_ratio=True),
    "peak": Quantity("peak memory", _stored("peak"), text.size),
    "saved": Quantity("saved for backward", _stored("saved"), text.size),
    "moved": Quantity("bytes moved", _stored("moved"), text.size),
    "launches": Quantity("launches", _stored("launches")),
    "multiplies": Quantity("multiplies", _stored("multiplies"), text.scaled),
    "busy": Quantity("busy SMs", _stored("busy"), "{:.0%}".format, is_rate=True),
    "error": Quantity("error", _stored("error"), text.error),
}


def quantity(name: str, is_timed: bool) -> Quantity:
    """One of `QUANTITIES`, or a ratio such as "peak/eager", for a run that was or was not timed."""
    plain = str(name).removesuffix("/eager")
    if plain not in QUANTITIES:
        raise BenchmarkError(f"cannot plot {name!r}: choose among {', '.join(QUANTITIES)}, or a ratio, as peak/eager")
    found = QUANTITIES[plain]
    if found.is_timed and not is_timed:
        counts = ", ".join(other for other, its in QUANTITIES.items() if not its.is_timed)
        raise BenchmarkError(f"cannot plot {name!r}, since nothing is timed without a GPU: choose among {counts}")
    if plain == name or found.is_ratio:
        return found
    title = f"{found.title} over eager's"
    return found._replace(title=title, read=partial(_over_eager, found.read), show=_times, is_ratio=True, unit="")


def names_in(given: str | Iterable[str]) -> list[str]:
    """The names in a text such as "speedup,peak", or in a list."""
    is_list = isinstance(given, Iterable) and not isinstance(given, str)
    return list(given) if is_list else str(given).replace(" ", "").split(",")


def available(section: Section, names: Iterable[str] = QUANTITIES) -> list[str]:
    """Those of `names` that the last pass of some case has."""
    return [name for name in names if quantity(name, is_timed=True).values(section, section.last_rows)]


def costs(section: Section) -> list[str]:
    """The three quantities by which a whole training step is judged."""
    return ["time", "wall", "peak"] if section.timed else ["moved", "peak", "launches"]


def speed(section: Section) -> str:
    """The quantity that shows speed: throughput where the suite declares its work, and otherwise a time."""
    name = {"flops": "tflops", "bytes": "bandwidth"}.get(section.suite.metric, section.suite.metric)
    return name if available(section, [name]) else "time"


def usual(section: Section) -> list[str]:
    """What is plotted unless the user chooses."""
    names = [speed(section), "speedup", "peak"] if section.timed else costs(section)
    return section.suite.plotted or available(section, names) or available(section)[-1:]


def ceiling(section: Section, y: Quantity) -> float:
    """The measured limit of a throughput, or 0."""
    if section.ceilings is None:
        return 0.0
    return {"TFLOP/s": section.ceilings.bf16_tflop_per_s, "GB/s": section.ceilings.copy_gb_per_s}.get(y.title, 0.0)
