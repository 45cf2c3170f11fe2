"""Turning a declaration into calls: the same ones are checked, counted, timed and compiled offline."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from tilewise.benchmarks.declare import Case, Pass, Provider, Suite
from tilewise.kernels.protocol.attributes import in_place_of
from tilewise.kernels.runtime.introspection import is_plain, map_tensors, tensors_in

Outputs = Sequence[Tensor | None]  # a pass's results, and then its gradients


def flatten(found: object) -> Outputs:
    """The (results, gradients) of a prepared call, as one list."""
    result, gradients = found  # type: ignore[misc]
    return [None if x is None else x.detach() for x in (*tensors_in(result), *gradients)]  # type: ignore[has-type]


class Inputs(NamedTuple):
    arguments: tuple[object, ...]
    grad_outputs: tuple[Tensor, ...] = ()  # one for each result that requires a gradient

    @property
    def nbytes(self) -> int:
        return sum(x.untyped_storage().nbytes() for x in tensors_in(self) if is_plain(x))

    @property
    def leaves(self) -> list[Tensor]:
        return [x for x in dict.fromkeys(tensors_in(self.arguments)) if x.requires_grad]

    def copy(self) -> "Inputs":
        """The same values, strides and alignment in other memory."""

        def clone(x: Tensor) -> Tensor:
            if not is_plain(x):
                return x
            return x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())

        return self.mapped(clone)

    def double(self) -> "Inputs":
        return self.mapped(lambda x: x.to(torch.float64 if x.is_floating_point() else x.dtype, copy=True))

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Inputs":
        """Each tensor changed and made a leaf. One that appears twice, such as a tied weight, stays one."""

        def leaf(x: Tensor) -> Tensor:
            kind = torch.nn.Parameter if type(x) is torch.nn.Parameter else Tensor.requires_grad_
            return in_place_of(x, kind(change(x.detach()), x.requires_grad))

        return map_tensors(cache(leaf), self)


class Contender:
    """One provider, ready for one case on one device."""

    def __init__(self, suite: Suite, case: Case, provider: Provider, device: str) -> None:
        self.suite, self.case, self.provider, self.device = suite, case, provider, device
        with _seeded(device):
            self.function = provider.function_for(case)

    @contextmanager
    def active(self, pass_: Pass) -> Iterator[None]:
        """Calls are made inside this block, so that entering it is not timed."""
        with self.suite.context(self.case), self.provider.context(), torch.set_grad_enabled(pass_ != "forward"):
            yield

    def make_inputs(self) -> Inputs:
        """The case's inputs and random upstream gradients. To learn their shapes, the provider runs forward once."""
        suite, case = self.suite, self.case
        with _seeded(self.device):
            arguments = suite.inputs(case)
        inputs = Inputs((arguments,) if isinstance(arguments, Tensor) else tuple(arguments)).mapped(lambda x: x)
        if suite.passes_of(case) == ("forward",):
            return inputs
        with self.active("backward"):
            results = differentiable(self.function(*inputs.copy().arguments))
        if not results:
            raise ValueError("a backward pass needs a result that depends on an input which requires gradients")
        # A gradient has its result's layout only if some input is not contiguous. Eager attention transposes its
        # result, and every other provider would pay for a copy of such a gradient.
        is_contiguous = all(x.is_contiguous() for x in tensors_in(inputs) if is_plain(x))
        layout = torch.contiguous_format if is_contiguous else torch.preserve_format
        grads = [torch.empty_like(y, memory_format=layout) for y in results]
        if self.device != "meta":
            with _seeded(self.device, seed=1):
                grads = [dy.normal_() for dy in grads]
                grads = [suite.grad_output(case, dy) for dy in grads] if suite.grad_output else grads
        return inputs._replace(grad_outputs=tuple(grads))

    def prepare(self, pass_: Pass, inputs: Inputs) -> Callable[[], object]:
        """A call that does the pass once and returns (results, gradients). For "backward", forward runs now."""
        function, (arguments, grad_outputs) = self.function, inputs
        if pass_ == "forward":
            return lambda: (function(*arguments), ())
        if self.provider.by_hand:
            return lambda: function(*arguments, grad_output=grad_outputs[0])
        leaves = inputs.leaves

        def backward(result: object) -> object:
            ys = [result] if type(result) is Tensor else differentiable(result)
            retain = pass_ == "backward"
            return result, torch.autograd.grad(ys, leaves, grad_outputs, retain_graph=retain, allow_unused=True)

        if pass_ == "backward":
            result = function(*arguments)
            return lambda: backward(result)
        return lambda: backward(function(*arguments))


def run_ours(
    suite: Suite, case: Case, device: str, passes: Sequence[Pass] = (), names: Sequence[str] | None = None
) -> None:
    """Each pass of a full-size case once, by the provider under test and its variants, or by those in `names`."""
    inputs = None
    for provider in map(suite.provider, suite.ours if names is None else names):
        if its := [pass_ for pass_ in passes or suite.passes_of(case) if provider.runs(case, pass_, on_gpu=True)]:
            contender = Contender(suite, case, provider, device)
            inputs = inputs or contender.make_inputs()
            for pass_ in its:
                with contender.active(pass_):
                    contender.prepare(pass_, inputs)()


def differentiable(result: object) -> list[Tensor]:
    return [y for y in tensors_in(result) if y.requires_grad]


@contextmanager
def _seeded(device: str, seed: int = 0) -> Iterator[None]:
    """Make `device` the default, with fixed random numbers, and leave the caller's generators as they were."""
    gpus = [torch.cuda.current_device()] if device == "cuda" else []
    with torch.random.fork_rng(gpus), torch.device(device):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[i] for i in gpus)):
            generator.manual_seed(seed)
        yield
