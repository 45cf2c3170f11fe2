"""All that an operator can say about itself, with the defaults. docs/ops.md shows each of these in use."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from tilewise.kernels.protocol.reference import Tensors, copied
from tilewise.kernels.protocol.signature import Signature
from tilewise.kernels.protocol.spec import Spec, Specs
from tilewise.kernels.runtime import FLOATS, uses_kernels
from tilewise.kernels.runtime.variable import fixed

Shapes = Sequence[Sequence[int] | None]


class OnlyInput(NamedTuple):
    """`Op.Gradients` where only the first input has one. `run_backward` then takes and gives a bare tensor."""

    input: Tensor | None


class Declarations:
    """A subclass writes `reference`, `forward` and `backward`. Every other declaration has a default."""

    name: ClassVar[str]  # the class's name in snake case
    signature: ClassVar[Signature]

    # The methods read only the settings, the numbers and their tensors' shapes, strides and dtypes, so later calls may
    # repeat their launches without running them. A subclass with methods of its own must say so again.
    replays: ClassVar[bool] = False
    strided: ClassVar[bool] = False  # the methods take any strides. Otherwise their tensors are contiguous
    dtypes: ClassVar[Collection[torch.dtype]] = FLOATS  # that the kernels take. Others run the reference
    input_dtypes: ClassVar[Mapping[str, Collection[torch.dtype]]] = {}  # by name, for inputs that take others
    may_overwrite: ClassVar[tuple[str, ...]] = ()  # inputs that `out=` may be, and "grad_output" for backward
    # What `run_backward` takes as `out=` and returns: a named tuple for the first few inputs. By default, for all.
    Gradients: ClassVar[type | None] = None
    # For `tilewise bench`, `inspect` and `tune`: the inputs' shapes, or dicts of the dimensions that `input_shapes`
    # takes. The first case is small enough to interpret.
    cases: ClassVar[Sequence[Shapes | Mapping[str, Any]]] = ()

    # What a subclass writes.

    def reference(self, *inputs: Any, **numbers: Any) -> Any:
        """The result, or a tuple of results, in PyTorch. The inputs are tensors or None, and are not changed."""
        raise NotImplementedError(f"{type(self).__name__} must define reference(self, *inputs), in PyTorch")

    def forward(self, *tensors: Any, **named: Any) -> None:
        """Given the inputs and then the `outputs`, launch kernels that fill the outputs.

        With a keyword-only parameter `workspace`, it gets a `Workspace` to take scratch from.
        """
        raise NotImplementedError(f"{type(self).__name__} must define forward(self, *inputs, out), which fills out")

    def backward(self, *tensors: Any, **named: Any) -> None:
        """Given each floating-point result's gradient, what `keep` chose, and a gradient for each input: fill those.

        A gradient that is not wanted is None. It may ask for `workspace`; for `accumulate` if it can add to the
        gradients; and for `skip`, which is None or a skip connection's gradient, to be added to the first input's.
        Without this method, PyTorch differentiates the reference.
        """

    # What a subclass may write.

    def outputs(self, *inputs: Any, **numbers: Any) -> Spec | Specs:
        """Check the inputs, and describe the results and then the `saves`. By default the reference does both."""
        tensors = copied(lambda x: x.detach().to("meta"), inputs)
        try:
            results = self.reference(*tensors, **{name: fixed(number) for name, number in numbers.items()})
        except RuntimeError as error:
            if not self.defines("reference") or not (isinstance(error, NotImplementedError) or "meta" in str(error)):
                raise
            raise TypeError(
                f"{type(self).__name__}.reference cannot run on meta tensors, so it cannot give the results' shapes. "
                "Define outputs(self, *inputs), which returns a tilewise.Spec for each"
            ) from error
        results = results if isinstance(results, tuple) else (results,)
        if not all(isinstance(x, Tensor) for x in results):
            kinds = ", ".join(type(x).__name__ for x in results)
            raise TypeError(
                f"{type(self).__name__}.reference must return a tensor or a tuple of them, but gave {kinds}"
            )
        return [self._spec_of(x) for x in results]

    @property
    def saves(self) -> int:
        """How many of the last `outputs` only serve backward. `forward` gets None for them when that will not run."""
        return 0

    def keep(self, wanted: Sequence[bool], *tensors: Any) -> Tensors:
        """Of the inputs and outputs, those that backward needs for the `wanted` gradients. None fills a place."""
        return *tensors[: len(wanted)], *tensors[len(tensors) - self.saves :]

    def snapshots(self, *kept: Any) -> Sequence[int]:
        """The positions of kept inputs that backward gets as they were, even if their `.data` has been replaced."""
        return ()

    def gradients(self, *inputs: Any) -> Specs:
        """Each input's gradient, or None if it has none."""
        return [
            self._spec_of(x) if x is not None and (x.is_floating_point() or x.is_complex()) else None for x in inputs
        ]

    def reference_backward(self, *groups: Any, **numbers: Any) -> Tensors:
        """Given the sequences `douts`, `kept` and `specs`: the gradients that have a spec, in PyTorch.

        Second derivatives need it if an input is not kept.
        """
        raise NotImplementedError

    def reference_saved(self, *inputs: Any) -> Tensors:
        """The `saves` in PyTorch, if `reference_backward` reads them. Only level 1 on a CPU needs it."""
        return [None] * self.saves

    @property
    def overwrites(self) -> tuple[str | None, ...]:
        """For each result, the input that it is written over, or None.

        The first result may be one. Any others are state, such as running statistics: they come last, and have no
        gradient.
        """
        return ()

    @property
    def passes(self) -> tuple[str, ...]:
        """The inputs whose gradient is the result's, if they have its shape. `backward` is not asked for those."""
        return ()

    def feeds(self, input: int) -> int | None:
        """The one result that depends on an input, by their positions. If that gets no gradient, the input has none."""
        return None

    @property
    def differentiates_saved(self) -> bool:
        """Whether `reference_backward` differentiates the one saved tensor, and takes its gradient second."""
        return False

    def input_shapes(self, *dimensions: Any, **named: Any) -> Shapes:
        """Each input's shape, for one of the `cases`. Its parameters name the dimensions, which can then be swept."""
        raise NotImplementedError

    @property
    def label(self) -> str:
        """What errors call the operator."""
        return self.name

    def serves(self, *inputs: Any) -> bool:
        """Whether the kernels take these inputs, which may be fake.

        A subclass's method can only narrow this: it is asked once the devices, layouts and dtypes have passed.
        """
        if not self.signature.input_dtypes:
            return uses_kernels(*inputs, dtypes=self.dtypes)
        others = list(inputs)
        for i, dtypes in self.signature.input_dtypes:
            if i < len(inputs) and inputs[i] is not None:
                if not uses_kernels(inputs[i], dtypes=dtypes):
                    return False
                others[i] = None
        return uses_kernels(*others, dtypes=self.dtypes)

    # What follows from those.

    @property
    def overwrites_first(self) -> bool:
        """Whether the first result is written over an input."""
        return any(self.overwrites[:1])

    @property
    def updated(self) -> tuple[str, ...]:
        """The inputs that the last results are written over."""
        names = tuple([name for name in self.overwrites[1:] if name is not None])
        if names and self.overwrites[-len(names) :] != names:
            raise TypeError(f"{type(self).__name__}.overwrites: after the first result, new tensors must come first")
        return names

    @classmethod
    def defines(cls, method: str) -> bool:
        return getattr(cls, method) is not getattr(Declarations, method)

    def _spec_of(self, x: Tensor) -> Spec:
        return Spec.like(x) if self.strided else Spec(x.shape, x.dtype)
