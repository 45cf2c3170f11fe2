"""Noticing which numbers of a launcher's arguments change, and finding the recording that serves them."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tilewise.kernels.runtime import policy
from tilewise.kernels.runtime.general.recorder import GeneralRecorder
from tilewise.kernels.runtime.general.sizes import map_sizes
from tilewise.kernels.runtime.general.views import Layout
from tilewise.kernels.runtime.policy import Recording
from tilewise.kernels.runtime.variable import Variable

_LAYER_WIDTHS = 16  # the first so many last dimensions are taken to be layers' widths, and any others to be lengths
_NEARBY_BITS = 7  # sizes that agree in so many leading bits, about 1%, tend to have the same recording


@dataclass
class _Kind:
    """Calls whose arguments differ only in their integers. Each integer is known by the code that reads it."""

    first: dict[str, int]  # as they were at the first call
    changing: set[str] = field(default_factory=set)
    shapes: int = 0  # that have been seen
    failures: int = 0  # to record it


class _Group:
    """The recordings for first arguments of one rank and width. A size is that argument's number of elements."""

    def __init__(self) -> None:
        self.recorded_at: dict[Recording, int] = {}
        self.nearby: dict[int, list[Recording]] = {}  # by rounded size: those that have served it
        self.calls: Counter[int] = Counter()  # by size

    def search(self, arguments: tuple[Any, ...], size: int) -> Recording | None:
        dropped = max(size.bit_length() - _NEARBY_BITS, 0)
        nearby = self.nearby.setdefault(size >> dropped << dropped, [])
        for recording in nearby:
            if recording.matches(arguments):
                return recording
        for recording in sorted(self.recorded_at, key=lambda recording: abs(self.recorded_at[recording] - size)):
            if recording not in nearby and recording.matches(arguments):
                nearby.append(recording)
                return recording
        return None


class General:
    """One launcher's recordings for shapes never seen."""

    def __init__(self) -> None:
        self.kinds: dict[Hashable, _Kind] = {}
        self.groups: dict[Hashable, _Group] = {}
        self.widths: set[torch.Size] = set()
        self.calls_served = 0

    def find(self, arguments: tuple[Any, ...]) -> Recording | None:
        """None also for a frequent size, so that it gets a recording of its own."""
        x = arguments[0]
        if type(x) is not Tensor or x.is_nested or (group := self.groups.get(self._key(x))) is None:
            return None
        if len(group.calls) >= policy.MOST_SIGNATURES:
            group.calls.clear()
        size = x.numel()
        group.calls[size] += 1
        recording = None if group.calls[size] > policy.FREQUENT_CALLS else group.search(arguments, size)
        self.calls_served += recording is not None
        return recording

    def learn(self, launcher: Callable[[list[Any]], object], values: list[Any], name: str) -> None:
        """Note a new signature, and perhaps record it. Do this before the real call, whose results take memory too."""
        if len(self.widths) < _LAYER_WIDTHS:
            self.widths.add(values[0].shape[-1:])
        key, size, numbers = self._key(values[0]), values[0].numel(), dict[str, int]()
        without_numbers = tuple(_walk(x, f"b{i}", numbers.__setitem__) for i, x in enumerate(values))
        kind = self.kinds.setdefault((key, without_numbers, tuple(numbers)), _Kind(numbers))
        kind.changing.update(place for place, number in numbers.items() if number != kind.first[place])
        kind.shapes += 1
        if kind.shapes <= policy.FIXED_SHAPES_OF_A_LAUNCHER or not kind.changing:
            return
        count = sum(len(group.recorded_at) for group in self.groups.values())
        if kind.failures >= policy.GENERAL_ATTEMPTS or count >= policy.general_recordings_allowed(self.calls_served):
            return
        group = self.groups.get(key) or _Group()
        if not group.search(tuple(x.number if type(x) is Variable else x for x in values), size):
            if recording := _record(launcher, values, kind, name):
                self.groups.setdefault(key, group).recorded_at[recording] = size
            else:
                kind.failures += 1

    def _key(self, x: Tensor) -> Hashable:
        width = x.shape[-1:]
        return width if width in self.widths else None, x.dim()


def _walk(value: Any, code: str, change: Callable[[str, int], Any]) -> Any:
    """`value` with `change(code, number)` for each integer. A tensor becomes (dtype, requires_grad, `Layout`)."""
    if type(value) is int:
        return change(code, value)
    if isinstance(value, Tensor):
        if isinstance(value, torch.nn.Parameter):
            return value.dtype, value.requires_grad, Layout(tuple(value.shape), value.stride())
        shape, strides = _walk(value.shape, f"{code}.shape", change), _walk(value.stride(), f"{code}.stride()", change)
        return value.dtype, value.requires_grad, Layout(shape, strides)
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)([_walk(x, f"{code}[{i}]", change) for i, x in enumerate(value)])
    return type(value.number) if type(value) is Variable else value


def _record(launcher: Callable[[list[Any]], object], values: list[Any], kind: _Kind, name: str) -> Recording | None:
    try:
        recorder, recording = _run(launcher, values, kind, name)
        if recording and recorder.guard.has_users_code:  # which may tell a `Size` from an integer, as `type` does
            with_integers, _ = _run(launcher, values, _Kind(kind.first), name)
            return recording if with_integers.launched == recorder.launched else None
    except Exception:  # something that a `Size` cannot do, or an error that the call itself is about to raise
        return None
    return recording


def _run(
    launcher: Callable[[list[Any]], object], values: list[Any], kind: _Kind, name: str
) -> tuple[GeneralRecorder, Recording | None]:
    """Run the launcher with a `Size` for each of the kind's changing integers."""
    recorder = GeneralRecorder(values, values[0].device)
    arithmetic, sizes = recorder.arithmetic, dict[tuple[int, int], Any]()

    def as_size(place: str, number: int) -> int:
        """Numbers that were equal at first and are equal now are taken to be one."""
        if place not in kind.changing or number < 2:
            return number
        if (key := (number, kind.first[place])) not in sizes:
            sizes[key] = arithmetic.size(place, number, is_input=True)
            arithmetic.require(f"{sizes[key].name} > 1")
        elif "." in place:
            arithmetic.require(f"{place} == {sizes[key].name}")
        return sizes[key]

    general = list(values)
    for i, value in enumerate(values):
        if isinstance(value, Tensor) and i in recorder.guard.tensors:
            *_, layout = _walk(value, f"b{i}", as_size)
            recorder.place(value, i, layout)
            recorder.guard.loosen(i, *map_sizes((layout.shape, layout.strides), lambda _: None))
        elif isinstance(value, tuple):
            general[i] = _walk(value, f"b{i}", as_size)
            arithmetic.require(f"b{i} == {arithmetic.source.expression(arithmetic.code(general[i]))}", is_slow=True)
            recorder.guard.loosen(i)
    return recorder, recorder.run(lambda: launcher(general), name)
