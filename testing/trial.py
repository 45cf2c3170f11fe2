"""One set of inputs, the reference's results and gradients for them, and the comparison of the Op's with those.

`ours` are the Op's, `theirs` the reference's in the same dtypes, and `exact` the reference's in float64.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tilewise.autograd.op import Op
from tilewise.kernels.protocol.op import Tensors
from tilewise.kernels.protocol.reference import as_tuple
from tilewise.kernels.runtime import Launch, interpreter, recording
from tilewise.testing.accuracy import assert_accurate, assert_identical
from tilewise.testing.memory import Fences, copied

Copy = Callable[[Tensor], Tensor]  # copies a tensor into some layout, as the functions in memory.py do


class Outcome(NamedTuple):
    found: dict[str, Tensor]  # the results and gradients, by what an error calls them
    given: list[Tensor]  # the inputs and the results' gradients that they were computed from


@dataclass
class Trial:
    op: Op
    inputs: Tensors
    numbers: dict[str, Any]
    units: float
    attributes: Sequence[dict[str, Any]] = ()  # the inputs' Python attributes, which every copy gets
    order: int = 1  # of the derivatives
    change_douts: Copy = copied  # applied to the random gradients that are given to the results

    @cached_property
    def differentiable(self) -> list[int]:
        """The positions of the inputs that have a gradient."""
        specs = self.op.gradients(*self.inputs)
        return [i for i, x in enumerate(self.inputs) if x is not None and specs[i] is not None]

    def copies(self, copy: Copy = copied, wanted: Sequence[int] = ()) -> list[Any]:
        """Of the inputs. Those at the `wanted` positions require gradients."""
        copies = [
            None if x is None else copy(x).detach().requires_grad_(i in wanted) for i, x in enumerate(self.inputs)
        ]
        for x, attributes in zip(copies, self.attributes, strict=False):
            if x is not None:
                vars(x).update(attributes)
        return copies

    def fenced(self, copy: Copy = copied, wanted: Sequence[int] | None = None) -> dict[str, Tensor]:
        """The Op's results and gradients when its methods run, without a replay, and new memory is NaN."""
        with Fences() as fences:
            found = self.run(self.op, copy, wanted).found
        fences.assert_intact()
        return found

    @cached_property
    def ours(self) -> tuple[dict[str, Tensor], list[Launch]]:
        with recording() as launches:
            return self.fenced(), launches

    @cached_property
    def ours_reversed(self) -> dict[str, Tensor]:
        """With each grid's last program first, unless that might wait for ever for an earlier one."""
        found, launches = self.ours
        if any(launch.work is not None and launch.work.may_wait for launch in launches):
            return found
        with interpreter.programs_reversed():
            return self.fenced()

    def compare(self, function: Callable[..., Any]) -> None:
        """`function` gives the reference's results and gradients."""
        self.judge(self.run(function, copied).found)

    def compare_fenced(self, copy: Copy = copied, wanted: Sequence[int] | None = None) -> None:
        self.judge(self.fenced(copy, wanted))

    def judge(self, found: dict[str, Tensor]) -> None:
        for what, ours in found.items():
            if what not in self.theirs.found:
                raise AssertionError(f"the reference does not give {what}")
            terms = partial(self._terms, what)
            assert_accurate(what, ours, self.theirs.found[what], self.exact.found[what], terms, self._units(ours))

    def run(
        self, function: Callable[..., Any], copy: Copy, wanted: Sequence[int] | None = None, keeps_graph: bool = False
    ) -> Outcome:
        """Call `function` on copies of the inputs, and differentiate it by those at the `wanted` positions."""
        names, wanted = list(self.op.signature.named(self.inputs)), self.differentiable if wanted is None else wanted
        inputs = self.copies(copy, wanted)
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
            douts = [copy(self.change_douts(self._noise(y))).detach().requires_grad_(keeps_graph) for y in results]
            create_graph = keeps_graph or order < self.order
            grads = _gradients(results, list(leaves.values()), douts, create_graph=create_graph) if leaves else []
            kind = "gradient" if order == 1 else "second derivative"
            found |= {f"the {kind} of {name}": grad for name, grad in zip(leaves, grads, strict=True)}
            given, results = given + douts, grads
        for name, x in before.items():
            assert_identical(read[name], x, f"{name} was written to")
        return Outcome(found, given)

    def named(self, results: object) -> dict[str, Tensor]:
        results = as_tuple(results)
        return {"the result" if len(results) == 1 else f"result {i}": y for i, y in enumerate(results)}

    @cached_property
    def theirs(self) -> Outcome:
        return self.run(self.op.reference, copied)

    @cached_property
    def exact(self) -> Outcome:
        with sdpa_kernel(SDPBackend.MATH):  # `_terms` differentiates the gradients, which fused attention refuses
            try:
                return self.run(self.op.reference, _widened, keeps_graph=True)
            except RuntimeError:  # it names a dtype, as in `weight.bfloat16() @ x`, and so is its own oracle
                return self.run(self.op.reference, copied, keeps_graph=True)

    def _noise(self, like: Tensor) -> Tensor:
        """A result's gradient. It is the same in every run, so it has few enough bits for the narrowest input."""
        noise = torch.randn(like.shape, generator=torch.Generator().manual_seed(like.numel()), dtype=torch.float32)
        is_narrow = any(x is not None and x.is_floating_point() and x.itemsize < 4 for x in self.inputs)
        return ((noise * 16).round() / 16 if is_narrow else noise).to(like)

    def _units(self, ours: Tensor) -> float:
        """The rounding units allowed: more, if `exact` has itself computed in a coarser dtype than the result's."""
        dtypes = [x.dtype for x in self.exact.given if x.itemsize > 1]
        if not ours.is_floating_point() or not dtypes:
            return self.units
        return self.units * max(1, max(torch.finfo(dtype).eps for dtype in dtypes) / torch.finfo(ours.dtype).eps)

    def _terms(self, what: str, at: tuple[int, ...]) -> list[Tensor]:
        """What an entry is a sum of, to first order: each input's elements, times the entry's derivatives by them."""
        entry, given = self.exact.found[what][at], self.exact.given
        slopes = _gradients([entry] if entry.requires_grad else [], given, [torch.ones_like(entry)], retain_graph=True)
        return [
            entry.detach().double(),
            *(x.detach().double() * slope.double() for x, slope in zip(given, slopes, strict=True)),
        ]


def _gradients(results: list[Tensor], inputs: list[Tensor], douts: list[Tensor], **options: Any) -> list[Tensor]:
    if not results:
        return [torch.zeros_like(x) for x in inputs]
    return list(torch.autograd.grad(results, inputs, douts, materialize_grads=True, **options))


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.float64 if x.is_floating_point() else x.dtype, copy=True)
