"""Compiling a run's kernels before it starts, on every core. Left to their first launches, they would take turns."""

import importlib
import logging
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from tilewise.benchmarks.run.plan import Task
from tilewise.benchmarks.run.processes import Failure, in_parallel
from tilewise.benchmarks.run.timing import Timer
from tilewise.benchmarks.run.workload import run_ours
from tilewise.kernels.runtime import Launch, ahead, compiling_for, offline
from tilewise.kernels.runtime.settings import changed


class _Job(NamedTuple):
    task: int
    variant: str = ""  # the one to compile. Without it, the job is to list the task's variants


def compile_ahead(tasks: Sequence[Task], timer: Timer, jobs: int, timeout: float, deadline: float) -> None:
    """Workers run our providers on meta tensors to find the launches. What fails here is left for the run to meet."""
    target = timer.target

    @cache
    def launches(index: int) -> dict[str, Launch]:
        suite, case, pass_, rows = tasks[index]
        ours = [row.provider for row in rows if row.provider in suite.ours]
        with changed(card=timer.name), compiling_for(target) as found, suppress(Exception):
            for each in dict.fromkeys((suite.checked(case), case)):
                run_ours(suite, each, "meta", [pass_], ours)
        return {repr(offline.variant(call, target)): call for call in found}

    def work(job: _Job) -> list[str]:
        logging.disable()  # Dynamo logs at length that a forked process has no GPU
        if not job.variant:
            return list(launches(job.task))
        ahead.prepare(launches(job.task)[job.variant], target)
        return []

    for name in {name for task in tasks for name in task.suite.needs}:
        importlib.import_module(name)  # once, and not in every worker
    queue = deque(_Job(index) for index in range(len(tasks)))
    seen: set[str] = set()
    for job, variants in in_parallel(work, queue, jobs, timeout, deadline):
        if not isinstance(variants, Failure):
            queue.extend(_Job(job.task, variant) for variant in variants if variant not in seen)
            seen.update(variants)
