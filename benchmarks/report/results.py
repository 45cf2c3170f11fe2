"""The result file: everything that a report needs, and nothing that needs the code that measured it."""

import json
import os
from collections import Counter
from dataclasses import KW_ONLY, MISSING, dataclass, field, fields, is_dataclass
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

from tilewise.benchmarks.declare import Measure, Metric, Pass

# A format only adds to the one before. 2 adds the wall clock, the code's digests and statuses, and 3 counted rows.
FORMAT = 3
FILE_NAME = "results.json"

FailedStatus = Literal["failed", "out of memory", "hung", "crashed", "GPU fault"]
Status = Literal["ok", "wrong", "reference", FailedStatus, "not run"]
Timing = Literal["graph", "events", "empty"]  # "empty" is a graph without a launch, which has no device time
Key = tuple[str, str, str]  # within a suite: case, dtype, pass
IDENTITY = ("suite", "case", "dtype", "pass", "provider")  # the headings of `Row.identity`

# Where a row keeps each quantity. A time has its 20th percentile, its median and its 80th percentile.
_FIELDS = {
    "time": ("p20_ms", "median_ms", "p80_ms"),
    "wall": ("wall_p20_ms", "wall_ms", "wall_p80_ms"),
    "host": ("host_p20_us", "host_us", "host_p80_us"),
    **{name: (f"{name}_bytes",) * 3 for name in ("peak", "saved")},
    "moved": ("bytes_moved",) * 3,
    "busy": ("busy_sms",) * 3,
}


class Reading(NamedTuple):
    """A median between its 20th and 80th percentiles. A count has the same value three times."""

    low: float
    value: float
    high: float


class BenchmarkError(ValueError):
    """A request or a file that cannot be served. The message is for the user."""


@dataclass
class Row:
    """One provider on one pass of one case. A figure that was not measured is None."""

    suite: str
    case: str
    dtype: str
    pass_: Pass
    provider: str
    status: Status
    _: KW_ONLY
    message: str = ""
    large: bool = True
    comparable: bool = True  # False for a provider that is allowed more error than eager, such as with TF32
    by_pytorch: bool = False  # a product or convolution under our layers was PyTorch's
    parameters: dict = field(default_factory=dict)
    flops: float | None = None  # as declared
    bytes: float | None = None
    error: float | None = None
    peak_bytes: int | None = None
    saved_bytes: int | None = None
    # On a GPU.
    timing: Timing | None = None
    median_ms: float | None = None
    p20_ms: float | None = None
    p80_ms: float | None = None
    host_us: float | None = None
    host_p20_us: float | None = None
    host_p80_us: float | None = None
    wall_ms: float | None = None
    wall_p20_ms: float | None = None
    wall_p80_ms: float | None = None
    # Without one. Before format 3, small cases had counts, by the interpreter.
    counted: bool = False  # on meta tensors. It has an error only if it is also small enough to interpret
    launches: int | None = None
    multiplies: int | None = None  # of matrix products
    bytes_moved: int | None = None
    least_multiplies: int | None = None  # the fewest that the job needs
    least_bytes: int | None = None
    busy_sms: float | None = None  # the share of the SMs that our products keep busy

    @property
    def key(self) -> Key:
        return self.case, self.dtype, self.pass_

    @property
    def identity(self) -> tuple[str, ...]:
        return self.suite, *self.key, self.provider

    @property
    def is_broken(self) -> bool:
        return self.status not in ("ok", "reference", "out of memory", "not run")

    def reading(self, name: str) -> Reading | None:
        """The value of a quantity, such as "wall" or "launches". None if it was not measured, or the row is not ok."""
        low, value, high = (getattr(self, item) for item in _FIELDS.get(name, [name] * 3))
        return None if self.status != "ok" or value is None else Reading(low or value, value, high or value)


@dataclass
class GoalRecord:
    """A `Goal`, with the cases that it covers spelled out."""

    text: str
    at_least: float
    against: str
    of: Measure
    each: bool
    slack_us: float
    provider: str
    keys: list[list[str]]
    left_out: int = 0  # the cases that it also covers, but a quick run does not measure


@dataclass
class SuiteRecord:
    name: str
    subject: str = "tilewise"
    description: str = ""
    metric: Metric = "time"
    sweep: str = ""
    goals: list[GoalRecord] = field(default_factory=list)
    code: str = ""  # a digest of its functions
    second_sweep: str = ""
    plotted: list[str] = field(default_factory=list)  # the quantities to plot, if not the usual ones


@dataclass
class Ceilings:
    copy_gb_per_s: float
    bf16_tflop_per_s: float

    def in_words(self) -> str:
        copy, product = self.copy_gb_per_s, self.bf16_tflop_per_s
        return f"{copy:,.0f} GB/s for a copy, and {product:,.0f} TFLOP/s for a large bfloat16 product"


@dataclass
class Environment:
    gpu: str | None
    versions: dict = field(default_factory=dict)
    commit: str | None = None
    flags: dict = field(default_factory=dict)
    ceilings: Ceilings | None = None
    date: str = ""
    modules: dict = field(default_factory=dict)  # digests of those that are not installed, by name


@dataclass
class Results:
    environment: Environment
    rows: list[Row]
    suites: list[SuiteRecord] = field(default_factory=list)

    def save(self, path: Path | str) -> None:
        """Writes JSON with one row a line."""
        encoder = json.JSONEncoder(default=_stored)
        suites, rows = (",\n".join(map(encoder.encode, records)) for records in (self.suites, self.rows))
        head = f'"format": {FORMAT},\n"environment": {encoder.encode(self.environment)}'
        replace_file(Path(path), f'{{{head},\n"suites": [\n{suites}\n],\n"rows": [\n{rows}\n]}}\n'.encode())


def _stored(record: object) -> dict[str, object]:
    """A record as JSON holds it. Format 3 has a fixed set of statuses, so "reference" is a kind of "not run"."""
    values = {name.removesuffix("_"): value for name, value in vars(record).items()}
    return values | {"status": "not run", "reference": True} if values.get("status") == "reference" else values


def replace_file(path: Path, content: bytes) -> None:
    """Writes atomically, so that an interruption or a full disk leaves the old file, and no other."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.part")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        draft.write_bytes(content)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def file_of(path: Path) -> Path:
    """The result file, given either it or the folder of its run."""
    return path / FILE_NAME if path.is_dir() else path


def load(path: Path) -> Results:
    """Read a result file, or raise a `BenchmarkError` that says what is wrong with it."""
    try:
        data = json.loads(path.read_bytes())
    except OSError as error:
        raise BenchmarkError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise BenchmarkError(f"{path} is damaged, or is not a result file: {error}") from None
    version = data.get("format") if isinstance(data, dict) else None
    if not isinstance(version, int | float) or not version >= 1:
        found = "" if version is None else f", only {json.dumps(version)[:20]}"
        raise BenchmarkError(f'{path} is not a result file: it has no "format" number{found}')
    if version > FORMAT:
        raise BenchmarkError(f"{path} has format {version}, but this version reads format {FORMAT}: upgrade tilewise")
    try:
        results: Results = _typed(data, Results, "")
        _check(results)
    except BenchmarkError as error:
        raise BenchmarkError(f"{path} is damaged: {error}") from None
    for row, stored in zip(results.rows, data["rows"], strict=True):
        if row.status == "not run" and stored.get("reference") is True:
            row.status = "reference"
    described = {suite.name for suite in results.suites}
    results.suites += [SuiteRecord(name) for name in Counter(r.suite for r in results.rows) if name not in described]
    return results


def _check(results: Results) -> None:
    if not results.rows:
        raise BenchmarkError("it has no rows")
    if any(len(key) != 3 for suite in results.suites for goal in suite.goals for key in goal.keys):
        raise BenchmarkError("each of a goal's keys must be [case, dtype, pass]")
    counts = Counter(row.identity for row in results.rows)
    for i, row in enumerate(results.rows):
        if counts[row.identity] > 1:
            raise BenchmarkError(f"rows[{i}] ({', '.join(row.identity)}) appears more than once")
        if results.environment.gpu is None and (row.median_ms, row.wall_ms, row.host_us) != (None, None, None):
            raise BenchmarkError(f"rows[{i}] has a time, but environment.gpu is null")
        for clock in ("time", "wall", "host"):
            times = [time for item in _FIELDS[clock] if (time := getattr(row, item)) is not None]
            if times != sorted(times) or 0 in times:
                raise BenchmarkError(f"rows[{i}] has times that are zero, or percentiles out of order: {times}")


_hints = cache(get_type_hints)


def _typed(value: object, kind: Any, where: str) -> Any:
    """`value` from JSON as the annotated type `kind`. Fields that we do not know are ignored."""
    options = get_args(kind)
    if type(None) in options and (get_origin(kind) is UnionType or len(options) == 2):
        return None if value is None else _typed(value, options[0], where)
    if isinstance(kind, type) and is_dataclass(kind) and type(value) is dict:
        found = {}
        for item in fields(kind):
            name = item.name.removesuffix("_")
            if name in value:
                found[item.name] = _typed(value[name], _hints(kind)[item.name], f"{where}.{name}".lstrip("."))
            elif item.default is MISSING and item.default_factory is MISSING:
                raise BenchmarkError(f'{where or "it"} has no "{name}"')
        return kind(**found)
    if get_origin(kind) is list and type(value) is list:
        return [_typed(item, options[0], f"{where}[{i}]") for i, item in enumerate(value)]
    if kind in (int, float):
        if isinstance(value, int | float) and type(value) is not bool and 0 <= value < 2**200:  # NaN fails too
            return value
        expected = "a finite number that is not negative"
    elif type(value) is kind or (get_origin(kind) is Literal and value in options):
        return value
    elif get_origin(kind) is Literal:
        expected = f"one of {', '.join(options)}"
    else:
        expected = {str: "text", bool: "true or false", list: "a list"}.get(get_origin(kind) or kind, "an object")
    raise BenchmarkError(f"{where} must be {expected}, but is {json.dumps(value)[:60]}")
