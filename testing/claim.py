"""The claim `replays = True`: an Op's methods read only its settings and its tensors' layouts.

The methods are run as written and watched. A read of values or of a tensor's Python attribute is seen as it happens.
Any other state shows when it changes, since two calls then launch different things.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import zip_longest
from typing import Any
from unittest import mock

from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from tilewise.kernels.runtime import Launch, recording
from tilewise.kernels.runtime.introspection import OperatorCall, OperatorMode
from tilewise.kernels.runtime.launch import local, replace_in
from tilewise.kernels.runtime.recorder import READS_VALUES
from tilewise.testing.memory import copied
from tilewise.testing.trial import Trial

_REMEDY = "A replay would not notice a change. Make it an input or a setting, or drop the claim"


def assert_replayable(trial: Trial) -> None:
    if not trial.op.replays:
        return
    first, second, third = _Watcher(), _Watcher(), _Watcher()  # the first call may set something up
    with suppress(Exception):  # the next promise reports a method that raises
        for watcher in (first, second, third):
            watcher.run(trial)
    if first.reads:
        raise AssertionError(f"a method reads {first.reads[0]}. {_REMEDY}")
    for before, after in zip_longest(second.steps, third.steps, fillvalue="nothing"):
        if before != after:
            raise AssertionError(
                f"a method reads something that changes, such as a global. On the same inputs, one call ran {before} "
                f"and the next {after}. {_REMEDY}"
            )


class _Watcher(OperatorMode):
    def __init__(self) -> None:
        super().__init__()
        self.reads: list[str] = []  # what the methods should not have read
        self.steps: list[str] = []  # their operator calls and launches

    def handle(self, call: OperatorCall) -> object:
        if local.in_launcher:
            self.steps.append(_step(call.name, call.arguments))
            if not READS_VALUES.isdisjoint(call.operator.tags):
                self.reads.append("a tensor's values")
        return call.run()

    @contextmanager
    def noting(self, name: str, what: str) -> Iterator[None]:
        """Notes each look-up of a tensor's attribute or method by a launcher."""
        inherited = getattr(Tensor, name, None)

        def get(x: Tensor) -> Any:
            if local.in_launcher:
                self.reads.append(what)
            if name not in vars(x) and inherited is None:
                raise AttributeError(f"'Tensor' object has no attribute {name!r}")
            return vars(x)[name] if name in vars(x) else inherited.__get__(x)  # type: ignore[union-attr]

        with mock.patch.object(Tensor, name, property(get, lambda x, to: vars(x).update({name: to})), create=True):
            yield

    def run(self, trial: Trial) -> None:
        with recording() as launches, self, ExitStack() as stack:
            for name in ("tolist", "numpy"):  # on a CPU, these call no operator
                stack.enter_context(self.noting(name, "a tensor's values"))
            for name in {name for attributes in trial.attributes for name in attributes}:
                stack.enter_context(self.noting(name, f"a tensor's Python attribute .{name}"))
            trial.run(trial.op, copied)
        self.steps += map(_launch_step, launches)


def _launch_step(launch: Launch) -> str:
    arguments = replace_in(launch.arguments, TensorDescriptor, vars)
    return _step(f"{launch.name}[{launch.grid}]", arguments | launch.options)


def _step(name: str, arguments: dict[str, Any]) -> str:
    layouts = replace_in(arguments, Tensor, lambda x: f"{list(x.shape)}:{list(x.stride())}")
    return f"{name}({', '.join(f'{key}={value}' for key, value in layouts.items())})"
