"""A run's folder. One process writes it at a time, and a run is resumed only with the same set-up and code."""

import fcntl
import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

from tilewise.benchmarks.report import files
from tilewise.benchmarks.report.results import FILE_NAME, BenchmarkError, Results, load
from tilewise.benchmarks.run import provenance


@contextmanager
def opened(results: Results, out: Path | str | None, resume: bool) -> Iterator[Path]:
    """The path of the result file, which nobody else writes during the block. `resume` adds its rows to `results`."""
    if resume and out is None:
        raise BenchmarkError("resuming needs the folder of the run: give --out")
    path = Path(_new_folder() if out is None else out, FILE_NAME)
    if resume:
        load(path)  # so that a folder without a run is named, and left alone
    path.parent.mkdir(parents=True, exist_ok=True)
    with _locked(path):
        if resume:
            _continue(results, load(path), path)
        elif path.exists():
            raise BenchmarkError(f"{out} already holds a run: choose another folder, or continue it with --resume")
        elif files.page_of(path).exists():
            raise BenchmarkError(f"{out} already holds a report: choose another folder")
        yield path


def _new_folder() -> Path:
    stamp = datetime.now().strftime("results/%Y-%m-%d-%H%M%S")
    for count in itertools.count(1):
        with suppress(FileExistsError):
            (folder := Path(f"{stamp}-{count}" if count > 1 else stamp)).mkdir(parents=True)
            break
    return folder


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Raises if another process holds the lock. The system releases the lock of one that dies."""
    name = path.with_name(f".{path.name}.lock")
    busy = BenchmarkError(f"another process is running in {path.parent}: wait for it, or choose another folder")
    with name.open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise busy from None
        if not os.fstat(lock.fileno()).st_nlink:  # its holder removed it just now
            raise busy
        try:
            yield
        finally:
            name.unlink(missing_ok=True)


def _continue(results: Results, earlier: Results, path: Path) -> None:
    def refusal(reason: str) -> BenchmarkError:
        return BenchmarkError(f"cannot resume {path}: {reason}. Start a new run in another folder")

    for name in ("gpu", "versions", "commit", "flags"):
        then, now = getattr(earlier.environment, name), getattr(results.environment, name)
        if then != now:
            raise refusal(f"{name} was {then}, and is now {now}")
    if place := provenance.changed_module(earlier.environment.modules):
        raise refusal(f"the code in {place} has changed")
    suites = {suite.name: suite for suite in earlier.suites}
    for suite in results.suites:
        if (code := suites.get(suite.name, suite).code) != suite.code:
            raise refusal(f"the code of suite {suite.name!r} {'has changed' if code else 'was not recorded'}")
        suites[suite.name] = suite
    rows = {row.identity: row for row in earlier.rows}
    for row in results.rows:
        before = rows.get(row.identity, row)
        if before.parameters != row.parameters:
            raise refusal(f"the parameters of case {row.case!r} have changed")
        if before.status != "not run":
            vars(row).update(vars(before))
        rows[row.identity] = row
    results.environment, results.suites, results.rows = earlier.environment, list(suites.values()), list(rows.values())
