"""One set of inputs, what the reference makes of them, and the comparison of any other way to compute that."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewise.autograd.op import Op
from tilewise.kernels.op import Tensors
from tilewise.kernels.reference import as_tuple
from tilewise.testing.accuracy import assert_accurate
from tilewise.testing.memory import copied

Place = Callable[[Tensor], Tensor]  # gives a copy


class Outcome(NamedTuple):
    found: dict[str, Tensor]  # the results and gradients, by what an error calls them
    given: list[Tensor]  # the inputs and the results' gradients that they were computed from


@dataclass
class Trial:
    op: Op
    inputs: Tensors
    numbers: dict[str, Any]
    units: float
    order: int = 1  # of the derivatives
    change_douts: Place = copied

    @cached_property
    def differentiable(self) -> list[int]:
        """The positions of the inputs that have a gradient."""
        specs = self.op.gradients(*self.inputs)
        return [i for i, x in enumerate(self.inputs) if x is not None and specs[i] is not None]

    def compare(self, function: Callable[..., Any], place: Place = copied, wanted: Sequence[int] | None = None) -> None:
        """`function` gives the reference's results, and its gradients for the inputs at the `wanted` positions."""
        self.judge(self.run(function, place, wanted).found)

    def judge(self, found: dict[str, Tensor]) -> None:
        for what, ours in found.items():
            if what not in self.theirs.found:
                raise AssertionError(f"the reference does not give {what}")
            terms = partial(self._terms, what)
            assert_accurate(what, ours, self.theirs.found[what], self.exact.found[what], terms, self.units)

    def run(
        self, function: Callable[..., Any], place: Place, wanted: Sequence[int] | None = None, keeps_graph: bool = False
    ) -> Outcome:
        names, wanted = list(self.op.signature.named(self.inputs)), self.differentiable if wanted is None else wanted
        inputs = [
            None if x is None else place(x).detach().requires_grad_(i in wanted) for i, x in enumerate(self.inputs)
        ]
        leaves = {names[i]: x for i, x in enumerate(inputs) if x is not None and i in wanted}
        read = {name: x for name, x in zip(names, inputs, strict=True) if x is not None}
        before = {name: x.detach().clone() for name, x in read.items() if name not in self.op.overwrites}
        # Autograd forbids writing to a leaf.
        inputs = [read[name].clone() if name in self.op.overwrites else read.get(name) for name in names]

        found = self.named(function(*inputs, **self.numbers))
        given, results = list(leaves.values()), list(found.values())
        results = results[:1] if self.op.overwrites else results
        for order in range(1, self.order + 1):
            results = [y for y in results if y.requires_grad]
            douts = [place(self.change_douts(_noise(y))).detach().requires_grad_(keeps_graph) for y in results]
            create_graph = keeps_graph or order < self.order
            grads = _gradients(results, list(leaves.values()), douts, create_graph) if leaves else []
            kind = "gradient" if order == 1 else "second derivative"
            found |= {f"the {kind} of {name}": grad for name, grad in zip(leaves, grads, strict=True)}
            given, results = given + douts, grads
        for name, x in before.items():
            torch.testing.assert_close(read[name], x, rtol=0, atol=0, equal_nan=True, msg=f"{name} was written to")
        return Outcome(found, given)

    def named(self, results: object) -> dict[str, Tensor]:
        results = as_tuple(results)
        return {"the result" if len(results) == 1 else f"result {i}": y for i, y in enumerate(results)}

    @cached_property
    def theirs(self) -> Outcome:
        return self.run(self.op.reference, copied)

    @cached_property
    def exact(self) -> Outcome:
        return self.run(self.op.reference, _widened, keeps_graph=True)

    def _terms(self, what: str, at: tuple[int, ...]) -> list[Tensor]:
        entry, given = self.exact.found[what][at], self.exact.given
        slopes = _gradients([entry] if entry.requires_grad else [], given, [torch.ones_like(entry)], False)
        return [entry.detach(), *(x.detach() * slope for x, slope in zip(given, slopes, strict=True))]


def _gradients(results: list[Tensor], inputs: list[Tensor], douts: list[Tensor], create_graph: bool) -> list[Tensor]:
    if not results:
        return [torch.zeros_like(x) for x in inputs]
    options = {"retain_graph": create_graph or results[0].dtype == torch.float64, "create_graph": create_graph}
    return list(torch.autograd.grad(results, inputs, douts, materialize_grads=True, **options))


def _noise(like: Tensor) -> Tensor:
    """The same numbers for every way, which every dtype holds exactly."""
    generator = torch.Generator().manual_seed(like.numel())
    return (torch.randn(like.shape, generator=generator) * 16).round().div(16).to(like)


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.float64 if x.is_floating_point() else x.dtype, copy=True)
