"""Child processes, so that a hang or a crash costs one piece of work."""

import ctypes
import faulthandler
import gc
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable, Generator
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from types import ModuleType
from typing import Literal, TypeVar

import torch

from tilewise.benchmarks.report.results import FailedStatus

Item = TypeVar("Item")
Answer = TypeVar("Answer")

CORES = len(os.sched_getaffinity(0))
_SET_PARENT_DEATH_SIGNAL = 1  # for Linux's prctl


class Failure(Exception):
    """Why a piece of work has no result."""

    def __init__(self, status: FailedStatus, why: str) -> None:
        super().__init__(status, why)
        self.status, self.why = status, why

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        """Triton wraps an error once for each jit function on the way. The innermost says what happened."""
        is_out_of_memory = isinstance(error, torch.OutOfMemoryError | MemoryError)
        while error.__cause__ is not None:
            error = error.__cause__
        text = " ".join(str(error).split())
        text = text if len(text) < 400 else f"{text[:200]} ... {text[-200:]}"
        for raised_at in traceback.extract_tb(error.__traceback__, limit=-1):
            text += f" ({Path(raised_at.filename).name}:{raised_at.lineno})"
        return cls("out of memory" if is_out_of_memory else "failed", f"{type(error).__name__}: {text}")


class Child:
    """A process that runs `serve` on its end of a pipe, and does not outlive this one."""

    def __init__(self, method: Literal["fork", "spawn"], serve: Callable[[Connection], None]) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        context = multiprocessing.get_context(method)
        self.process = context.Process(target=_start, args=(serve, theirs))  # type: ignore[attr-defined]
        # A spawned process would first run the caller's script again, if it could find it.
        script = sys.modules["__main__"]
        sys.modules["__main__"] = ModuleType("__main__") if method == "spawn" else script
        try:
            self.process.start()
        finally:
            sys.modules["__main__"] = script
        theirs.close()

    def receive(self, timeout: float | None) -> object:
        """Its next message. Raises a `Failure` if it has died, or is silent for `timeout` seconds."""
        if not self.connection.poll(timeout):
            raise Failure("hung", "it made no progress, and was stopped")
        try:
            return self.connection.recv()
        except (EOFError, ConnectionError):
            self.stop(patience=5)
            code = self.process.exitcode
            how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            raise Failure("crashed", f"the process died: {how}") from None

    def stop(self, patience: float = 0) -> None:
        """Kill it, unless it ends by itself within `patience` seconds."""
        self.process.join(patience)
        self.process.kill()
        self.process.join(10)  # one that is stuck in the driver may never end
        self.connection.close()


def _start(serve: Callable[[Connection], None], connection: Connection) -> None:
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    faulthandler.enable(2)  # a crash prints where it happened
    serve(connection)


def in_parallel(
    function: Callable[[Item], Answer], queue: deque[Item], jobs: int, timeout: float, deadline: float = float("inf")
) -> Generator[tuple[Item, Answer | Failure], None, None]:
    """Each item of `queue` with what `function` made of it, as they finish. The queue may grow meanwhile.

    Workers are forked, so only items and answers are pickled, and `function` cannot use the GPU. An item gets
    `timeout` seconds. What is unfinished at `deadline` is dropped.
    """
    idle: list[Child] = []
    busy: dict[Child, tuple[Item, float]] = {}  # each worker's item, and the time at which it counts as hung
    try:
        while (queue or busy) and time.monotonic() < deadline:
            while queue and len(busy) < jobs:
                child = idle.pop() if idle else Child("fork", partial(_answer, function))
                busy[child] = queue[0], time.monotonic() + timeout
                child.connection.send(queue.popleft())
            until = min(deadline, *(limit for _, limit in busy.values()))
            ready = wait([child.connection for child in busy], until - time.monotonic())
            for child in [child for child in busy if child.connection in ready or time.monotonic() > busy[child][1]]:
                try:
                    answer = child.receive(timeout=0)
                    idle.append(child)
                except Failure as failure:
                    answer = failure
                    child.stop()
                item, _ = busy.pop(child)
                yield item, answer  # type: ignore[misc]
    finally:
        for child in (*idle, *busy):
            child.stop()


def _answer(function: Callable[[Item], object], connection: Connection) -> None:
    gc.freeze()  # collecting an inherited CUDA graph or tensor would call the driver
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears it too, and stops its workers
    while True:
        item = connection.recv()
        try:
            connection.send(function(item))
        except Exception as error:
            connection.send(Failure.of(error))
