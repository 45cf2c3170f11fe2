"""A run: plan the rows, measure them one case at a time, and keep the result file up to date."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tilewise.benchmarks.declare import Suite
from tilewise.benchmarks.report import terminal
from tilewise.benchmarks.report.publishing import Figures, publish
from tilewise.benchmarks.report.report import Report
from tilewise.benchmarks.report.results import BenchmarkError, Results
from tilewise.benchmarks.run import folder, provenance
from tilewise.benchmarks.run.ahead import compile_ahead
from tilewise.benchmarks.run.measure import Measurement, Step
from tilewise.benchmarks.run.plan import Selection, Task, in_turns, plan
from tilewise.benchmarks.run.processes import CORES, Failure
from tilewise.benchmarks.run.supervisor import TIMEOUT, DeviceLostError, Watch, supervise
from tilewise.benchmarks.run.timing import Timer
from tilewise.benchmarks.suites import load_usable
from tilewise.kernels.runtime import INTERPRETING, introspection
from tilewise.kernels.runtime.settings import settings

_CEILINGS = Step("", "the ceilings", "", "", None)
_FIRST_COMPILE = 30.0  # seconds that torch.compile is expected to take, until it has run


def run(
    *wanted: Suite | Path | str,
    out: Path | str | None = None,
    resume: bool = False,
    budget: float | None = None,
    jobs: int = CORES,
    formats: str | Sequence[str] = (),
    plots: str | Sequence[str] = (),
    timer: Timer | None = None,
    watch: Watch[Step, Path] | None = None,
    **selection: Any,
) -> Report:
    """Measure the suites, print the closing table, and write the result file, the report and the plots.

    A suite may be given by its name or its file, as on the command line. `out` is a folder without a run in it, by
    default a new one under results/. No case starts that is likely to end more than `budget` seconds in, and `resume`
    continues the run in `out`. On a GPU, `jobs` processes compile the kernels first. `formats` and `plots` ask for
    figures. Other keywords are a `Selection`'s.
    """
    deadline = math.inf if budget is None else time.monotonic() + budget
    chosen, watch = Selection(**selection), watch or Watch()
    suites = [suite for one in wanted for suite in ([one] if isinstance(one, Suite) else load_usable([str(one)]))]
    if not suites or len({suite.name for suite in suites}) < len(suites):
        raise BenchmarkError("give at least one suite, and no two of the same name")
    if timer is None and not INTERPRETING and torch.cuda.is_available():
        timer = Timer(seconds=0.05 if chosen.quick else 0.2)
    figures = Figures(formats, plots, is_timed=timer is not None)
    tasks, records = plan(suites, chosen, on_gpu=timer is not None)
    if not INTERPRETING and any(task.case.role == "small" for task in tasks):
        if settings.pins or any(isinstance(one, Suite) for one in wanted):  # neither would reach another process
            raise BenchmarkError(
                "there is no GPU, so small cases must be interpreted: set TRITON_INTERPRET=1 before importing "
                "tilewise or triton, or give the suite's name or file, as in run('FILE.py'), outside `pinned`"
            )
        options = {"out": out, "resume": resume, "formats": formats, "plots": plots, **selection}
        return run_in_child(list(map(str, wanted)), budget, options, TIMEOUT, interpreting=True)
    rows = [row for task in tasks for row in task.rows]
    results = Report(provenance.environment(timer, chosen.quick, chosen.tuning), rows, records)

    is_restart = watch.state is not None  # an earlier process was lost, and the state is its folder
    with folder.opened(results, watch.state or out, resume or is_restart) as path, introspection.cudnn_benchmark():
        watch.state, save = path.parent, partial(_save, results, path, watch)
        save()
        try:
            if timer is not None and timer.device == "cuda" and jobs > 1 and not is_restart:
                halfway = (time.monotonic() + deadline) / 2
                compile_ahead(_pending(tasks), timer, jobs, watch.timeout, halfway)
            if timer is not None and results.environment.ceilings is None:
                with suppress(Failure), watch.step(_CEILINGS, timer):
                    results.environment.ceilings = timer.ceilings()
            _measure_all(_pending(tasks), timer, watch, deadline, save, must_start=not is_restart)
        except DeviceLostError:
            if watch.supervisor is not None:
                raise
            terminal.say("The GPU takes no more work from this process.")
        finally:
            save()
        publish(results, path, figures)
    return results


def run_in_child(
    names: list[str], budget: float | None, options: dict[str, Any], timeout: float, *, interpreting: bool
) -> Report:
    """`run`, in a new process, and in another whenever one is lost. All of them share the monotonic clock."""
    deadline = math.inf if budget is None else time.monotonic() + budget
    return supervise(partial(_run_until, names, deadline, options), timeout, interpreting=interpreting)


def _run_until(names: list[str], deadline: float, options: dict[str, Any], watch: Watch[Step, Path]) -> Report:
    return run(*load_usable(names), budget=deadline - time.monotonic(), watch=watch, **options)


def _save(results: Results, path: Path, watch: Watch[Step, Path]) -> None:
    """Write the result file, with the steps that have hung, crashed or faulted, and the modules imported so far."""
    for step, failure in watch.lost.items():
        for row in results.rows:
            if row.status == "not run" and step.covers(row):
                row.status, row.message = failure.status, f"in the {step.pass_} pass: {failure.why}"
    provenance.note_modules(results.environment.modules)
    results.save(path)


def _pending(tasks: Sequence[Task]) -> list[Task]:
    """The suites take turns, so that a budget reaches all of them. `torch.compile`, which is slow, comes last."""
    first, last = [], []
    for task in tasks:
        rows = [row for row in task.rows if row.status == "not run"]
        if others := [row for row in rows if row.provider != "compile"]:
            first.append(task._replace(rows=others))
        if len(others) < len(rows):
            last.append(task)  # the others run again beside it, since rivals are timed in turns
    return [task for tasks in (first, last) for task in in_turns(tasks, lambda task: task.suite.name)]


def _measure_all(
    tasks: Sequence[Task],
    timer: Timer | None,
    watch: Watch[Step, Path],
    deadline: float,
    save: Callable[[], None],
    must_start: bool,
) -> None:
    """Skips a task that is likely to end after `deadline`. With `must_start` the first runs anyway."""
    # A task is expected to take as long as the longest so far in its group: its suite, or all that run torch.compile.
    longest: dict[str | None, float] = {}
    with terminal.progress_bar() as bar:
        progress = bar.add_task("", total=len(tasks))
        for done, (suite, case, pass_, rows) in enumerate(tasks):
            group, start = None if rows[-1].provider == "compile" else suite.name, time.monotonic()
            watch.deadline = math.inf if must_start and not done else deadline
            if start + longest.get(group, 0.0 if group else _FIRST_COMPILE) > watch.deadline:
                continue
            bar.update(progress, completed=done, description=f"{suite.name}: {case.name}, {pass_}", refresh=True)
            unbroken = [row for row in rows if row.status in ("not run", "ok")]
            Measurement(Task(suite, case, pass_, unbroken), timer, watch).run()
            if not rows[0].counted:  # counting again takes less time than saving
                save()
            longest[group] = max(longest.get(group, 0.0), time.monotonic() - start)
