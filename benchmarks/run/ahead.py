"""Compiling the kernels of a run or of a model beforehand, on every core. Left alone, they compile one by one.

The launches are found on meta tensors. Forked workers compile them into Triton's cache on disk, and never use the GPU.
"""

import importlib
import logging
import multiprocessing
import os
import warnings
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import NamedTuple

import torch

from tilewise.autograd import autocast
from tilewise.benchmarks.report import terminal
from tilewise.benchmarks.run.plan import Task
from tilewise.benchmarks.run.processes import CORES, Failure, in_parallel
from tilewise.benchmarks.run.supervisor import QUICK_TIMEOUT
from tilewise.benchmarks.run.timing import Timer
from tilewise.benchmarks.run.workload import run_ours
from tilewise.kernels.runtime import INTERPRETING, Launch, Target, ahead, compiling_for, offline, recording, target_of
from tilewise.kernels.runtime.settings import changed
from tilewise.kernels.runtime.tuning import card_of
from tilewise.nn.graph.conversion import check_model
from tilewise.nn.graph.counting import count_step

_MOST_JOBS = 32  # each compiler takes a few hundred MB


def precompile(model: torch.nn.Module, /, *inputs: object, **named: object) -> int:
    """Compile what `model(*inputs, **named)` and its backward pass will launch. Returns how many kernels are ready.

    Call it as you will call the model: under the same autocast or `no_grad`, and after `train()` or `eval()`. It
    runs a copy without data, so nothing changes. For a model that is not on a GPU it does nothing.
    """
    check_model("precompile", model)
    on_gpu = next((x for x in (*model.parameters(), *model.buffers()) if x.is_cuda), None)
    if on_gpu is None or INTERPRETING or multiprocessing.current_process().daemon:  # a daemon may have no children
        return 0
    target = target_of(on_gpu)
    return compile_all(launches_of_step(model, inputs, named, on_gpu, target), target)


def launches_of_step(
    model: torch.nn.Module, inputs: Sequence[object], named: Mapping[str, object], like: torch.Tensor, target: Target
) -> list[Launch]:
    """What the step would launch on the device of `like`. If it fails on meta tensors, the launches until then."""
    device, card = like.device.type, card_of(like)
    dtype, has_gradients = autocast.dtype_for([like]), torch.is_grad_enabled()

    @contextmanager
    def as_called() -> Iterator[None]:
        with changed(target=target, card=card, meta_as=device), torch.set_grad_enabled(has_gradients):
            with torch.autocast(device, dtype, enabled=dtype is not None):
                yield

    with recording() as launches:
        try:
            count_step(model, inputs, named, as_called)
        except RuntimeError as error:
            why = Failure.of(error).why
            warnings.warn(
                f"precompile(): the step stopped on meta tensors ({why}). Later kernels compile at their first launch",
                stacklevel=3,
            )
    return [call for call in launches if not any(x.is_cuda for x in call.tensors)]


def compile_all(launches: Sequence[Launch], target: Target) -> int:
    """Returns how many variants compiled. One that fails here will raise its error at its first launch.

    The ranks of a job on one machine share its cores and Triton's cache, so each starts at a place of its own.
    """
    calls = list({offline.variant(call, target): call for call in launches}.values())
    rank, ranks = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    queue = deque(range(len(calls)))
    queue.rotate(rank * len(calls) // ranks)
    jobs = max(min(CORES, _MOST_JOBS) // ranks, 1)
    done: Iterator[tuple[int, Failure | None]]
    done = in_parallel(lambda index: ahead.prepare(calls[index], target), queue, jobs, QUICK_TIMEOUT)
    if rank == 0:
        done = terminal.track(done, len(calls), "compiling kernels")
    return sum(not isinstance(answer, Failure) for _, answer in done)


class _Job(NamedTuple):
    task: int
    variant: str = ""  # the one to compile. Without it, the job is to list the task's variants


def compile_ahead(tasks: Sequence[Task], timer: Timer, jobs: int, timeout: float, deadline: float) -> None:
    """Compile a run's kernels. Workers also find the launches, on meta tensors. The run reports any errors later."""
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
