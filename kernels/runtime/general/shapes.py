"""Noticing which numbers of a launcher's arguments change, and finding the recording that serves them."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tilewise.kernels.runtime.general.recorder import GeneralRecorder
from tilewise.kernels.runtime.general.sizes import map_sizes
from tilewise.kernels.runtime.general.views import Layout
from tilewise.kernels.runtime.recorder import Recording
from tilewise.kernels.runtime.variable import Variable

_STEADY_SHAPES = 3  # a model whose shapes are fixed has about so many: training, a short last batch and evaluation
_STEADY_WIDTHS = 16
_FAILURES = 3  # after which a kind of arguments is taken to be beyond this
_RECORDINGS, _CALLS_A_RECORDING = 32, 4  # a launcher may have so many, and one more for so many calls that they serve
_MOST_RECORDINGS = 1024
OFTEN = 100  # calls with one shape. Its own recording is quicker, and by then has paid for the making
_CAPACITY = 16384  # sizes that are counted


@dataclass
class _Kind:
    """Arguments that differ only in their integers."""

    first: dict[str, int]  # by the code that reads each
    changing: set[str] = field(default_factory=set)
    shapes: int = 0
    failures: int = 0


class General:
    """One launcher's recordings for shapes never seen."""

    def __init__(self) -> None:
        self.kinds: dict[Hashable, _Kind] = {}
        self.recordings: dict[Hashable, dict[Recording, int]] = {}  # by `_group`, with the size of each
        self.near: dict[Hashable, list[Recording]] = {}  # those that have served about the same size
        self.calls: Counter[Hashable] = Counter()
        self.widths: set[torch.Size] = set()
        self.served = 0

    def find(self, arguments: tuple[Any, ...]) -> Recording | None:
        if type(arguments[0]) is not Tensor or arguments[0].is_nested:
            return None
        group, size = self._group(arguments), arguments[0].numel()
        if group not in self.recordings:
            return None
        if len(self.calls) > _CAPACITY:
            self.calls, self.near = Counter(), {}
        self.calls[group, size] += 1
        recording = None if self.calls[group, size] > OFTEN else self._search(arguments)
        self.served += recording is not None
        return recording

    def _search(self, arguments: tuple[Any, ...]) -> Recording | None:
        group, size = self._group(arguments), arguments[0].numel()
        scale = max(size.bit_length() - 7, 0)
        near = self.near.setdefault((group, scale, size >> scale), [])
        for recording in near:
            if recording.matches(arguments):
                return recording
        sizes = self.recordings.get(group, {})
        for recording in sorted(sizes, key=lambda recording: abs(sizes[recording] - size)):
            if recording not in near and recording.matches(arguments):
                near.append(recording)
                return recording
        return None

    def learn(self, launcher: Callable[[list[Any]], object], values: list[Any], name: str) -> None:
        """Before a call with a new signature, whose results then need no room beside those of `launcher(values)`."""
        if len(self.widths) < _STEADY_WIDTHS:
            self.widths.add(values[0].shape[-1:])
        numbers: dict[str, int] = {}
        blanks = tuple(_walk(x, f"b{i}", numbers.__setitem__) for i, x in enumerate(values))
        kind = self.kinds.setdefault((self._group(values), blanks, tuple(numbers)), _Kind(numbers))
        kind.changing.update(place for place, number in numbers.items() if number != kind.first[place])
        kind.shapes += 1
        if kind.shapes <= _STEADY_SHAPES or not kind.changing or kind.failures >= _FAILURES:
            return
        arguments = tuple(x.number if type(x) is Variable else x for x in values)
        allowed = min(_RECORDINGS + self.served // _CALLS_A_RECORDING, _MOST_RECORDINGS)
        if sum(map(len, self.recordings.values())) < allowed and not self._search(arguments):
            recording = _record(launcher, values, kind, name)
            kind.failures += recording is None
            if recording is not None:
                self.recordings.setdefault(self._group(values), {})[recording] = values[0].numel()

    def _group(self, arguments: Sequence[Any]) -> Hashable:
        """The first few widths are taken to be those of a model's layers, and any others to be lengths."""
        width = arguments[0].shape[-1:]
        return width if width in self.widths else None, arguments[0].dim()


def _walk(value: Any, code: str, change: Callable[[str, int], Any]) -> Any:
    """`value` with `change(code, number)` for each integer, and a `Layout` among other facts for each tensor."""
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
