"""Launcher calls without their tensors, so that they can be repeated on others."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from tilewise.kernels.runtime import Launch, Target, compiling_for
from tilewise.kernels.runtime.settings import changed, settings
from tilewise.kernels.runtime.tuning import Family


class Fields(Hashable, Protocol):
    """A problem or a choice, as its family's NamedTuple."""

    @property
    def _field_defaults(self) -> Mapping[str, object]: ...

    def _asdict(self) -> dict[str, Any]: ...


class Layout(NamedTuple):
    """All that a launcher may know of a tensor."""

    slot: int  # numbers the call's distinct tensors, so that one which is passed twice stays one
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    offset: int  # elements past a 16-byte boundary
    requires_grad: bool

    @property
    def elements(self) -> int:
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.offset + (last + 1 if all(self.shape) else 0)

    def make(self, device: str, generator: torch.Generator | None, zero_rows: float) -> Tensor:
        """A tensor of this layout, which with a generator is random. The call's first gets `zero_rows`."""
        flat = torch.empty(self.elements, dtype=self.dtype, device=device)
        x = flat.as_strided(self.shape, self.strides, self.offset)
        if generator is not None and self.dtype.is_floating_point:
            flat.normal_(std=1 / 8, generator=generator)  # sums of thousands of products stay near 1
            if zero_rows and self.slot == 0:
                x.masked_fill_(torch.rand(*self.shape[:-1], 1, device=device, generator=generator) < zero_rows, 0)
        elif generator is not None:  # a saved mask
            flat.view(torch.uint8).random_(256 if self.dtype.itemsize > 1 else 2, generator=generator)
        return x.requires_grad_(self.requires_grad)


class Call(NamedTuple):
    """A launcher, with the layouts and pins that it was called with."""

    launcher: Callable[..., object]
    arguments: tuple[object, ...]  # with a Layout for each tensor
    pins: tuple[tuple[str, tuple[tuple[str, object], ...]], ...]
    zero_rows: float = 0.0  # the share of its first tensor's rows that were all zeros

    @property
    def nbytes(self) -> int:
        return sum(layout.elements * layout.dtype.itemsize for layout in self._layouts)

    @property
    def _layouts(self) -> list[Layout]:
        return list(dict.fromkeys(value for value in self.arguments if type(value) is Layout))

    def make_arguments(self, device: str) -> list[object]:
        """With the same random values every time, from a generator of their own."""
        generator = None if device == "meta" else torch.Generator(device).manual_seed(0)
        made = {layout: layout.make(device, generator, self.zero_rows) for layout in self._layouts}
        return [made[value] if type(value) is Layout else value for value in self.arguments]

    def launches(self, target: Target) -> list[Launch]:
        """What it would launch on `target`. Nothing runs."""
        with compiling_for(target) as launches:
            self.launcher(None, *self.make_arguments("meta"))
        return launches

    @contextmanager
    def answering(self, on_lookup: Callable[[Family, Fields, Fields | None], Fields | None]) -> Iterator[None]:
        """The pins that the call was made under, and `on_lookup` in the place of the table."""
        with changed(pins={family: dict(fields) for family, fields in self.pins}, on_lookup=on_lookup):
            yield


@contextmanager
def watching() -> Iterator[list[Call]]:
    """When the block ends, the list holds the distinct calls that it made, those that move the most bytes first."""
    counts: Counter[Call] = Counter()
    zero_rows: dict[Call, float] = {}

    def note(launcher: Callable[..., object], arguments: tuple[object, ...]) -> None:
        tensors = {id(x): x for x in arguments if isinstance(x, Tensor)}
        layouts = {}
        for slot, (key, x) in enumerate(tensors.items()):
            offset = x.data_ptr() % 16 // x.element_size()
            layouts[key] = Layout(slot, tuple(x.shape), x.stride(), x.dtype, offset, x.requires_grad)
        pins = tuple((family, tuple(fields.items())) for family, fields in settings.pins.items())
        call = Call(launcher, tuple(layouts.get(id(value), value) for value in arguments), pins)
        counts[call] += 1
        if call not in zero_rows and not settings.offline:
            zero_rows[call] = _share_of_zero_rows(next(iter(tensors.values())))

    calls: list[Call] = []
    with changed(on_call=note):
        yield calls
    by_weight = sorted(counts, key=lambda call: -counts[call] * call.nbytes)
    calls += [call._replace(zero_rows=zero_rows.get(call, 0.0)) for call in by_weight]


def _share_of_zero_rows(x: Tensor) -> float:
    """In a backward pass a launcher's first tensor is the gradient, whose zero rows change what is fastest."""
    if x.dim() < 2 or not x.numel() or not x.is_contiguous() or not x.is_floating_point():
        return 0.0
    share = 1 - int(x.detach().any(-1).count_nonzero()) / math.prod(x.shape[:-1])
    return min(share, 0.95)  # some must be left to check
