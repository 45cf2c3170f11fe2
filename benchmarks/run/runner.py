"""A run: plan the rows, measure them one case at a time, and keep the result file up to date."""

import itertools
import platform
import subprocess
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch
import triton

import tilewise
from tilewise.benchmarks.declare import Suite
from tilewise.benchmarks.report import pages, terminal
from tilewise.benchmarks.report.results import FILE_NAME, BenchmarkError, Environment, Results, load
from tilewise.benchmarks.run.measure import DeviceLostError, measure
from tilewise.benchmarks.run.plan import Selection, Task, plan
from tilewise.benchmarks.run.timing import Timer
from tilewise.kernels.linear.tiles import tf32_allowed
from tilewise.kernels.runtime import INTERPRETING, table


def run(
    *suites: Suite,
    out: Path | str | None = None,
    resume: bool = False,
    budget: float | None = None,
    timer: Timer | None = None,
    **selection: Any,
) -> Results:
    """Measure the suites, print the closing table, and write the result file, the report and the plots.

    `out` is a folder without a run in it, by default a new one under results/. No case starts that is likely to
    end more than `budget` seconds in, and `resume` continues the run in `out`. Other keywords are a `Selection`'s.
    Without a GPU, TRITON_INTERPRET=1 must have been set before Triton was imported.
    """
    started = time.monotonic()
    chosen = Selection(**selection)
    if not suites or len({suite.name for suite in suites}) < len(suites):
        raise BenchmarkError("give at least one suite, and no two of the same name")
    if timer is None and not INTERPRETING:
        if not torch.cuda.is_available():
            raise BenchmarkError(
                "there is no GPU, so kernels must be interpreted: set TRITON_INTERPRET=1 before importing tilewise "
                "or triton, or use `tilewise bench FILE.py`, which does"
            )
        timer = Timer(seconds=0.05 if chosen.quick else 0.2)
    tasks, records = plan(suites, chosen, on_gpu=timer is not None)
    results = Results(_environment(timer, chosen), [row for task in tasks for row in task.rows], records)
    if resume:
        if out is None:
            raise BenchmarkError("resuming needs the folder of the run: give --out")
        path = Path(out, FILE_NAME)
        _continue(results, load(path), path)
    else:
        path = _claim(out)
    results.save(path)

    benchmark, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        if timer is not None and results.environment.ceilings is None:
            results.environment.ceilings = timer.ceilings()
        _measure_all(tasks, results, path, timer, None if budget is None else started + budget)
    except DeviceLostError as error:
        terminal.console().print(f"The GPU takes no more work from this process: {error}")
    finally:
        torch.backends.cudnn.benchmark = benchmark
        results.save(path)
        terminal.show_results(results, path)
    terminal.console().print(f"Report: {pages.write(results, path)}", soft_wrap=True)
    return results


def _measure_all(
    tasks: Sequence[Task], results: Results, path: Path, timer: Timer | None, deadline: float | None
) -> None:
    tasks = [task._replace(rows=rows) for task in tasks if (rows := [r for r in task.rows if r.status == "not run"])]
    if deadline is not None:  # the suites take turns, so that the budget reaches all of them
        turns = {task.suite.name: itertools.count() for task in tasks}
        tasks = sorted(tasks, key=lambda task: next(turns[task.suite.name]))
    # A case cannot be stopped halfway, so the longest so far stands for the next: of all that compile, which take
    # far longer, or else of its suite.
    longest: dict[str | None, float] = {}
    with terminal.progress_bar() as bar:
        progress = bar.add_task("", total=len(tasks))
        for done, (suite, case, pass_, rows) in enumerate(tasks):
            kind, start = None if rows[-1].provider == "compile" else suite.name, time.monotonic()
            if done and deadline is not None and start + longest.get(kind, 0.0) > deadline:
                continue
            bar.update(progress, completed=done, description=f"{suite.name}: {case.name}, {pass_}", refresh=True)
            measure(suite, case, pass_, rows, timer)
            results.save(path)
            longest[kind] = max(longest.get(kind, 0.0), time.monotonic() - start)


def _claim(out: Path | str | None) -> Path:
    """Create an empty result file where there is no run. Of two runs that start at once, only one can."""
    stamp = Path("results", datetime.now().strftime("%Y-%m-%d-%H%M%S"))
    numbered = (Path(f"{stamp}-{n}") if n > 1 else stamp for n in itertools.count(1))
    for folder in numbered if out is None else [Path(out)]:
        path = folder / FILE_NAME
        folder.mkdir(parents=True, exist_ok=True)
        try:
            if not pages.page_of(path).exists():
                path.touch(exist_ok=False)
                return path
        except FileExistsError:
            continue
    raise BenchmarkError(f"{out} already holds a run: choose another folder, or continue it with --resume")


def _continue(results: Results, earlier: Results, path: Path) -> None:
    """Take over the earlier run's rows. Only figures from one set-up may share a file."""
    for name in ("gpu", "versions", "commit", "flags"):
        then, now = getattr(earlier.environment, name), getattr(results.environment, name)
        if then != now:
            raise BenchmarkError(f"cannot resume {path}: {name} was {then}, and is now {now}")
    results.environment = earlier.environment
    rows = {row.identity: row for row in earlier.rows}
    for row in results.rows:
        before = rows.get(row.identity, row)
        if before.parameters != row.parameters:
            raise BenchmarkError(f"cannot resume {path}: the parameters of case {row.case!r} have changed")
        if before.status != "not run":
            vars(row).update(vars(before))
        rows[row.identity] = row
    results.rows = list(rows.values())
    results.suites = list({suite.name: suite for suite in (*earlier.suites, *results.suites)}.values())


def _environment(timer: Timer | None, selection: Selection) -> Environment:
    versions = {
        "tilewise": tilewise.__version__,
        "torch": str(torch.__version__),
        "triton": triton.__version__,
        "python": platform.python_version(),
    }
    flags = {
        "cases": "small" if timer is None else "tuning" if selection.tuning else "reporting",
        "quick": selection.quick,
        "matmul_tf32": tf32_allowed(),
        "conv_tf32": torch._C._get_fp32_precision_getter("cuda", "conv") == "tf32",
    }
    if timer is not None:
        versions |= {"cuda": str(torch.version.cuda or torch.version.hip), "cudnn": str(torch.backends.cudnn.version())}
        flags |= {"cudnn_benchmark": True, "inductor_persistent_tma_matmul": True}
        flags |= {"tuned_winners": table.fingerprint(timer.name)}
    date = datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC")
    return Environment(timer.name if timer else None, versions, _commit(), flags, date=date)


def _commit() -> str | None:
    """Of Tilewise's own checkout. An installed copy has none, even inside another project's repository."""
    root = Path(__file__).resolve().parents[1]
    command = ["git", "-C", str(root), "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
    try:
        done = subprocess.run(command, capture_output=True, text=True) if (root / ".git").exists() else None
    except OSError:
        return None
    return (done.stdout.strip() or None) if done else None
