"""Surviving a hang, a crash or a fault of the GPU.

A job tells its `Watch` of each risky step. `supervise` runs the job in a child process. If that is lost in a step,
the job starts again in a new one, whose watch knows the step as lost. The job stores the loss with its results, so
that a later run knows it too.
"""

import faulthandler
import math
import signal
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection
from typing import Generic, NamedTuple, TypeVar

import triton

from tilewise.benchmarks.report.results import BenchmarkError
from tilewise.benchmarks.run.processes import Child, Failure
from tilewise.benchmarks.run.timing import Timer

Name = TypeVar("Name", bound=Hashable)
State = TypeVar("State")
Result = TypeVar("Result")

TIMEOUT = 600.0  # seconds without progress, after which a step has hung
QUICK_TIMEOUT = 60.0


class DeviceLostError(RuntimeError):
    """The GPU takes no more work from this process."""


class _Status(NamedTuple):
    """What the child is doing. Sending it again shows progress."""

    state: object
    step: Hashable | None = None
    timeout: float = math.inf
    deadline: float = math.inf

    @property
    def seconds_left(self) -> float | None:
        return None if self.step is None else max(min(self.timeout, self.deadline - time.monotonic()), 0)


@dataclass
class Watch(Generic[Name, State]):
    """A job's link to its supervisor. Even without one it turns errors into `Failure`s, and notices GPU faults."""

    timeout: float = TIMEOUT
    deadline: float = math.inf  # a step that is still running then is dropped, and is not to blame
    lost: dict[Name, Failure] = field(default_factory=dict)  # the steps that have ended a process
    state: State | None = None  # what the job's next process needs to carry on. It is sent with each step
    supervisor: Connection | None = None

    @contextmanager
    def step(self, name: Name, timer: Timer | None, patience: float = 1.0) -> Iterator[None]:
        """Raises a `Failure` if the block fails. If this step has ended an earlier process, the block does not run.

        The step has hung if it neither ends nor compiles a kernel within `patience` times the timeout.
        """
        if name in self.lost:
            raise Failure(*self.lost[name].args)
        report = partial(self._tell, _Status(self.state, name, patience * self.timeout, self.deadline))
        listener = triton.knobs.compilation.listener
        triton.knobs.compilation.listener = listener or (lambda **_: report())
        report()
        try:
            yield
            if timer is not None:
                timer.cuda.synchronize()  # a kernel's fault belongs to the step that launched it
        except Exception as error:
            if timer is None or timer.is_usable():
                raise Failure.of(error) from None
            self.lost[name] = Failure("GPU fault", Failure.of(error).why)
            raise DeviceLostError(name, self.lost[name]) from None
        finally:
            triton.knobs.compilation.listener = listener
            self._tell(_Status(self.state))

    def _tell(self, status: _Status) -> None:
        if self.supervisor is not None:
            self.supervisor.send(status)


def supervise(job: Callable[[Watch], Result], timeout: float = TIMEOUT, *, interpreting: bool) -> Result:
    """What `job` returns in the first child process that survives it. The job and its result are pickled."""
    watch: Watch = Watch(timeout)
    while True:
        with triton.knobs.runtime.scope():
            triton.knobs.runtime.interpret = interpreting  # it sets TRITON_INTERPRET, for the child alone
            child, status = Child("spawn", partial(_serve, job, watch)), _Status(watch.state)
        try:
            while isinstance(message := child.receive(status.seconds_left), _Status):
                status = message
            if isinstance(message, BaseException):
                raise message
            return message  # type: ignore[return-value]
        except DeviceLostError as error:
            name, failure = error.args
            watch.lost[name] = failure
        except Failure as error:
            if status.step is None:
                raise BenchmarkError(error.why) from None
            if time.monotonic() < status.deadline:
                watch.lost[status.step] = error
                child.process.terminate()
            else:
                child.stop()
        finally:
            child.stop(patience=5)  # after Ctrl-C, it saves its results
        watch.state = status.state


def _serve(job: Callable[[Watch], object], watch: Watch, connection: Connection) -> None:
    faulthandler.register(signal.SIGTERM, chain=True)  # a hang prints where it happened
    watch.supervisor = connection
    try:
        connection.send(job(watch))
    except (BenchmarkError, DeviceLostError, OSError, KeyboardInterrupt) as error:
        connection.send(error)  # any other is a mistake in some code, and prints its traceback here
