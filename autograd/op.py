"""`tilewise.Op`: level 1's Op, made callable.

A call takes the first of these ways that fits:

1. a replay, if an earlier call with the same layouts was recorded (`_replay_or_run`). That is the usual one;
2. the PyTorch reference, if the kernels do not serve the tensors, or the Op's `shortcut` (`_run`);
3. the Op's `torch.library` operator, while a compiler, a tracer or a dispatch mode is watching (`_run`);
4. the launchers, which record for the next call (`_launch`).

If a gradient is wanted, ways 1, 3 and 4 run inside the Op's `torch.autograd.Function` (`attach`).
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from tilewise.autograd import autocast
from tilewise.autograd.fork import ForkFunction, offered
from tilewise.autograd.function import OpFunction
from tilewise.autograd.library import Operators, count_flops
from tilewise.kernels.protocol import op as level_1
from tilewise.kernels.protocol.attributes import in_place_of
from tilewise.kernels.protocol.backward import Backward
from tilewise.kernels.protocol.launchers import readable
from tilewise.kernels.protocol.op import Specs, Tensors
from tilewise.kernels.protocol.reference import as_tuple
from tilewise.kernels.runtime import checkpoints, fallbacks, internals
from tilewise.kernels.runtime.guard import is_builtin
from tilewise.kernels.runtime.launch import local

_registry: dict[str, type["Op"]] = {}


class Op(level_1.Op):
    """An operator of your own: a frozen dataclass of settings, with three methods.

        class Wave(tilewise.Op):
            rate: float = 1.0

            def reference(self, x, y):
                return y * torch.sin(self.rate * x)

            def forward(self, x, y, out):
                wave_kernel[grid](x, y, out, x.numel(), self.rate)

            def backward(self, dout, x, y, dx, dy):
                wave_backward_kernel[grid](dout, x, y, dx, dy, x.numel(), self.rate)

    `Wave(rate=0.5)(x, y)` then works with autograd, autocast, `torch.compile`, export and `torch.func`, and on CPU
    and meta tensors. `help(tilewise.Op)` lists the optional declarations.
    """

    operators: ClassVar[Operators]
    differentiate: ClassVar[Callable[..., Any]]  # its Function's `apply`
    differentiate_fork: ClassVar[Callable[..., Any]]  # the same, with the first input as one more result

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if not cls.defines("reference") or not cls.defines("forward"):
            return  # a base of other Ops
        earlier = _registry.get(cls.name)
        if earlier is not None and earlier.__module__ != cls.__module__:
            cls.name = f"{cls.__module__.replace('.', '_').strip('_')}_{cls.name}"
        cls.differentiate = staticmethod(internals.direct_apply(type(cls.__name__, (OpFunction,), {})))
        cls.differentiate_fork = staticmethod(internals.direct_apply(type(cls.__name__, (ForkFunction,), {})))
        cls.operators = Operators(cls, cls.differentiate, applies_autocast=cls.autocast is Op.autocast)
        _registry[cls.name] = cls

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        if named or len(inputs) != self.signature.arity:
            inputs = self.signature.bind(self, inputs, named)
        if internals.any_autocast() and (dtype := autocast.dtype_for(inputs)) is not None:
            self._tell_watcher()
            tensors, numbers = self.signature.split(inputs)
            # Dynamo cannot trace the default rule, which the library's operator then applies.
            is_deferred = torch.compiler.is_dynamo_compiling() and self.operators.applies_autocast
            if self.serves(*tensors) and not is_deferred:
                return self.autocast(dtype, *tensors, **numbers)
        return self._replay_or_run(inputs)

    def apply(self, *arguments: Any) -> Any:
        """The call without autocast's rule, for all the inputs and then the numbers."""
        return self._replay_or_run(arguments)

    # What a subclass may write.

    def autocast(self, dtype: torch.dtype, *inputs: Any, **numbers: Any) -> Any:
        """The call while autocast lowers products to `dtype`: cast the inputs, and hand them to `apply`.

        By default, an input is lowered if the reference hands it straight to a product, and the results get the
        dtypes that the reference's would have. As in PyTorch, an Op that overwrites an input is left alone.
        """
        rule = None if self.overwrites else autocast.rule_of(self, dtype, inputs, numbers)
        if rule is not None:
            inputs = autocast.cast_each(rule.inputs, inputs)
        with internals.without_autocast():
            results = self.apply(*inputs, *numbers.values())
        if rule is None or rule.results is None:
            return results
        results = tuple([y.to(to) for y, to in zip(as_tuple(results), rule.results, strict=True)])
        return results[0] if len(results) == 1 else results

    def shortcut(self, *inputs: Any) -> Tensor | None:
        """The result by other differentiable calls, for inputs that this Op's kernels should not get. Or else None."""
        return None

    def flops(self, inputs: Specs, wanted: Sequence[bool]) -> int:
        """For `FlopCounterMode`: forward, and backward for the `wanted` gradients. By default, as the reference."""
        numbers = {name: self.signature.defaults.get(name, 1) for name in self.signature.numbers}
        with internals.unwatched_by_modes():
            return count_flops(self, [spec and spec.empty("meta") for spec in inputs], wanted, numbers)

    # For the machinery.

    def _replay_or_run(self, arguments: tuple[Any, ...]) -> Any:
        if torch.compiler.is_dynamo_compiling() or local.watcher is not None:
            return self._run(arguments)
        if not (torch.is_grad_enabled() and internals.any_requires_grad(*arguments)):
            recording = self.launchers.infer.find(arguments)
            return recording.run(None, arguments) if recording else self._run(arguments)
        checkpoints.notice()
        recording = self.launchers.train.find(arguments)
        return self.attach(recording.run, arguments) if recording else self._run(arguments)

    def _run(self, arguments: tuple[Any, ...]) -> Any:
        """A call that no recording matches."""
        self._tell_watcher()
        inputs, numbers = self.signature.split(arguments)
        self.signature.check(self.label, inputs)
        self.signature.check_numbers(self.label, numbers)
        if not self.serves(*inputs):
            return self._overwrite(inputs, fallbacks.reference(self, *self._with_target_cloned(inputs), **numbers))
        if (result := self.shortcut(*inputs)) is not None:
            if not is_builtin(type(self)):  # a benchmark must not credit a user's kernels with this call
                fallbacks.note(self)
            return result
        if not self.defines("forward") or not self.defines("reference"):
            missing = "reference(self, *inputs)" if self.defines("forward") else "forward(self, *inputs, out)"
            raise NotImplementedError(f"{type(self).__name__} must define {missing}")
        if torch.compiler.is_dynamo_compiling():
            return self._overwrite(inputs, self.operators.call(self, inputs, arguments[len(inputs) :]))
        tensors = readable(self, inputs)
        if internals.is_watched() or any(internals.is_fake(x) for x in tensors):
            return self._overwrite(inputs, self.operators.call(self, tensors, arguments[len(inputs) :]))
        if local.watcher is not None:
            return local.watcher.apply(self, (*tensors, *numbers.values()))
        results = self._launch((*tensors, *numbers.values()))
        # `readable` may have swapped a lazy constant for its memory. In place, the caller gets its own object back.
        return self._target(inputs, 0) if self.overwrites_first and isinstance(results, Tensor) else results

    def _launch(self, arguments: tuple[Any, ...]) -> Any:
        if torch.is_grad_enabled() and internals.any_requires_grad(*arguments):
            return self.attach(lambda workspace, _: self.launchers.train(workspace, *arguments), arguments)
        return self.launchers.infer(None, *arguments)

    def _tell_watcher(self) -> None:
        """A watcher writes a block's calls on a tape: see autograd/tape/."""
        if not torch.compiler.is_dynamo_compiling() and local.watcher is not None:
            local.watcher.entering(self)

    def attach(self, run: Callable[..., object], arguments: tuple[Any, ...]) -> Any:
        """Call `run` inside the Op's autograd Function, and return the results that the caller is to see."""
        launchers = self.launchers
        if launchers.in_place:
            _check_in_place(self.label, self._target(arguments, 0))
        inputs, skip = arguments[launchers.input_slice], offered.skip
        if skip is not None and skip.x is inputs[0] and self.signature.takes_skip and not launchers.in_place:
            results = skip.take(self.differentiate_fork(run, arguments, *inputs))  # it starts a branch: see fork.py
        else:
            results = self.differentiate(run, arguments, *inputs)
        if type(results) is tuple and self.differentiates_saved:  # the saved tensor is a result only for autograd
            return results[0]
        # State that the Op has updated, such as running statistics, follows the results.
        return (*as_tuple(results), *[arguments[i] for i in launchers.updated]) if launchers.updated else results

    def backward_by_reference(self, plan: Backward, douts: Tensors, kept: Tensors, numbers: Sequence[Any]) -> Tensors:
        fallbacks.note(self)
        named = dict(zip(self.signature.numbers, numbers, strict=True))
        with internals.without_autocast():  # as in PyTorch, the forward call has settled the precision
            return self.launchers.gradients_by_reference(plan, douts, kept, named)

    def backward_by_library(self, plan: Backward, douts: Tensors, kept: Tensors, numbers: Sequence[Any]) -> Tensors:
        return plan.with_passed(self.operators.call_backward(plan, [*douts, *kept], numbers), douts[0])

    def _target(self, inputs: Sequence[Any], result: int) -> Tensor:
        """The input that a result is written over."""
        return inputs[self.signature.inputs.index(self.overwrites[result])]

    def _with_target_cloned(self, inputs: Tensors) -> Tensors:
        """The reference may save the input that is about to be overwritten, so it gets a copy of that one."""
        if not self.overwrites_first or not torch.is_grad_enabled():
            return inputs
        target = self._target(inputs, 0)
        return [in_place_of(x, x.clone()) if x is not None and x is target and x.requires_grad else x for x in inputs]

    def _overwrite(self, inputs: Tensors, values: Any) -> Any:
        """The results, for the `values` of a reference or of a library operator, which change no input."""
        if isinstance(values, Tensor) and not self.overwrites:
            return values
        results = list(as_tuple(values))
        for i, name in enumerate(self.overwrites):
            if name is not None:
                target = self._target(inputs, i)
                if results[i].is_floating_point() and not target.is_floating_point():
                    raise RuntimeError(
                        f"{self.label}(): result type {results[i].dtype} can't be cast to {target.dtype}"
                    )
                results[i] = target.copy_(results[i].detach() if i else results[i])
        return results[0] if len(results) == 1 else tuple(results)


def registered() -> dict[str, type[Op]]:
    """Every Op by name, the built-in ones first."""
    return dict(_registry)


def _check_in_place(op: str, x: Tensor) -> None:
    """Autograd refuses these writes too, but only once the Function has made them."""
    base = internals.base_of(x)
    if x.requires_grad and (x.is_leaf or (base is not None and base.is_leaf and base.requires_grad)):
        kind = "a leaf Variable" if x.is_leaf else "a view of a leaf Variable"
        raise RuntimeError(f"{op}(): {kind} that requires grad is being used in an in-place operation")
    if internals.is_read_only_view(x):
        raise RuntimeError(
            f"{op}(): input is a view that autograd does not allow to be modified inplace, such as one of the "
            "results of split() or chunk(); use inplace=False"
        )
