"""What can be plotted, by the name that `plot(y=...)` and `--plot` take, and how it is read from a row."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from tilewise.benchmarks.report import tables
from tilewise.benchmarks.report.analysis import Section, figure
from tilewise.benchmarks.report.results import BenchmarkError, Row


class Reading(NamedTuple):
    """A median between its 20th and 80th percentiles. What is exact has the same value three times."""

    low: float
    value: float
    high: float


Read = Callable[[Section, Row], Reading | None]


class Plottable(NamedTuple):
    title: str
    read: Read
    show: Callable[[float], str] = tables.number
    is_timed: bool = False
    is_rate: bool = False  # more is better, and its axis is linear
    is_ratio: bool = False  # to eager, which is 1
    unit: str = ""  # unless `show` writes it

    @property
    def label(self) -> str:
        return f"{self.title}, {self.unit}" if self.unit else self.title


def _exact(value: float | None) -> Reading | None:
    return None if value is None else Reading(value, value, value)


def _count(name: str, part: Section, row: Row) -> Reading | None:
    return _exact(figure(row, name))


def _time(clock: str, part: Section, row: Row) -> Reading | None:
    low, median, high = row.spreads[clock]
    return None if row.status != "ok" or median is None else Reading(low or median, median, high or median)


def _throughput(metric: str, clock: str, part: Section, row: Row) -> Reading | None:
    if (ms := _time(clock, part, row)) is None or not getattr(row, metric):
        return None
    return Reading(*(tables.throughput(row, metric, time) or 0.0 for time in reversed(ms)))


def _speedup(part: Section, row: Row) -> Reading | None:
    ratio = part.ratio(row.key, "eager", part.speed, row.provider)
    return _exact(ratio.value if ratio else None)


def _over_eager(read: Read, part: Section, row: Row) -> Reading | None:
    eager = part.groups[row.key].get("eager")
    ours, theirs = read(part, row), read(part, eager) if eager else None
    return _exact(ours.value / theirs.value if ours and theirs and theirs.value else None)


def _times(ratio: float) -> str:
    return f"{tables.number(ratio)}x"


def rate(metric: str, clock: str = "time") -> Plottable:
    """Of the declared "flops" or "bytes"."""
    title = "TFLOP/s" if metric == "flops" else "GB/s"
    return Plottable(title, partial(_throughput, metric, clock), is_timed=True, is_rate=True)


PLOTTABLE = {
    "time": Plottable("device time", partial(_time, "time"), is_timed=True, unit="ms"),
    "wall": Plottable("wall clock", partial(_time, "wall"), is_timed=True, unit="ms"),
    "host": Plottable("host time", partial(_time, "host"), is_timed=True, unit="us"),
    "tflops": rate("flops"),
    "bandwidth": rate("bytes"),
    "speedup": Plottable("speed-up over eager", _speedup, _times, is_timed=True, is_rate=True, is_ratio=True),
    "peak": Plottable("peak memory", partial(_count, "peak"), tables.size),
    "saved": Plottable("saved for backward", partial(_count, "saved"), tables.size),
    "moved": Plottable("bytes moved", partial(_count, "bytes_moved"), tables.size),
    "launches": Plottable("launches", partial(_count, "launches")),
    "multiplies": Plottable("multiplies", partial(_count, "multiplies"), tables.scaled),
    "busy": Plottable("busy SMs", partial(_count, "busy_sms"), tables.percent, is_rate=True),
    "error": Plottable("error against float64", partial(_count, "error"), tables.error),
}


def names_in(given: str | Iterable[str]) -> list[str]:
    """From "speedup,peak", or a list."""
    is_list = isinstance(given, Iterable) and not isinstance(given, str)
    return list(given) if is_list else str(given).replace(" ", "").split(",")


def plottable(name: str, is_timed: bool) -> Plottable:
    """A name of `PLOTTABLE`, or one such as "peak/eager", for a run that was or was not timed."""
    plain = str(name).removesuffix("/eager")
    if plain not in PLOTTABLE:
        raise BenchmarkError(f"cannot plot {name!r}: choose among {', '.join(PLOTTABLE)}, or a ratio, as peak/eager")
    found = PLOTTABLE[plain]
    if found.is_timed and not is_timed:
        counts = ", ".join(other for other, its in PLOTTABLE.items() if not its.is_timed)
        raise BenchmarkError(f"cannot plot {name!r}, since nothing is timed without a GPU: choose among {counts}")
    if plain == name or found.is_ratio:
        return found
    title = f"{found.title} over eager's"
    return found._replace(title=title, read=partial(_over_eager, found.read), show=_times, is_ratio=True, unit="")


def available(part: Section) -> list[str]:
    return [name for name, its in PLOTTABLE.items() if any(its.read(part, row) for row in part.rows)]


def usual(part: Section) -> list[str]:
    """What is plotted unless the user chooses. Throughput takes the place of time where work is declared."""
    if part.suite.plotted:
        return part.suite.plotted
    if not part.timed:
        names = ["moved", "peak", "launches"]
    else:
        speed = {"flops": "tflops", "bytes": "bandwidth"}.get(part.suite.metric, part.suite.metric)
        leading = [row for key in part.leading for row in part.groups[key].values()]
        is_declared = any(PLOTTABLE[speed].read(part, row) for row in leading)
        names = [speed if is_declared else "time", "speedup", "peak"]
    present = available(part)
    return [name for name in names if name in present] or present[-1:]


def ceiling(part: Section, y: Plottable) -> float:
    """The measured limit of a throughput, or 0."""
    if part.ceilings is None:
        return 0.0
    return {"TFLOP/s": part.ceilings.bf16_tflop_per_s, "GB/s": part.ceilings.copy_gb_per_s}.get(y.title, 0.0)
