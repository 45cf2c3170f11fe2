"""`check`, and one function for each promise that it holds an Op to."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tilewise.autograd.op import Op
from tilewise.kernels.protocol.attributes import attributes_of
from tilewise.kernels.protocol.op import Tensors
from tilewise.kernels.protocol.reference import as_tuple
from tilewise.kernels.runtime import allowing_tf32, interpreter
from tilewise.kernels.runtime.settings import changed
from tilewise.testing import claim, memory, sizes
from tilewise.testing.accuracy import assert_identical
from tilewise.testing.trial import Trial


def check(
    op: Op,
    *inputs: Tensor | None,
    units: float = 4,
    skip: Collection[str] = (),
    other_sizes: Sequence[Sequence[Tensor | None]] | None = None,
    **numbers: Any,
) -> None:
    """Hold `op(*inputs)` to the promises, or raise an AssertionError that names the first one broken.

    It compares results and gradients with the reference in float64: on these inputs, on other strides and sizes, on
    empty ones, replayed and compiled. It needs a GPU or `TRITON_INTERPRET=1`, and leaves the inputs as they are.

    An error may be twice the reference's own, plus so many rounding `units`. Raise that for a kernel that is meant
    to approximate. `skip` names promises that the Op does not make. `other_sizes` holds further tuples of inputs,
    which are tried in the place of those that `check` would cut from the first.
    """
    if not isinstance(op, Op):
        hint = f"; call it: {op.__name__}()" if isinstance(op, type) else ""
        raise TypeError(f"check() takes an instance of a tilewise.Op, but got {op!r}{hint}")
    skip = [skip] if isinstance(skip, str) else skip
    if unknown := [name for name in skip if name not in _PROMISES]:
        raise ValueError(f"check(): there is no promise {unknown[0]!r}. There are: {', '.join(map(repr, _PROMISES))}")
    if not all(isinstance(other, tuple | list) for other in other_sizes or ()):
        raise TypeError("check(): other_sizes must be a list of tuples of inputs, such as [(x, weight)]")
    trial = _trial(op, inputs, numbers, units)
    promises = dict(_PROMISES)
    if other_sizes is not None:
        others = [_trial(op, other, numbers, units) for other in other_sizes]
        promises["any size"] = lambda _: _given_sizes(others)
    no_tf32 = allowing_tf32(matmul=False, conv=False)
    with changed(checks_bounds=True), no_tf32, torch.inference_mode(False), torch.enable_grad():
        _ = trial.theirs, trial.exact  # computed first, so that an error in the reference is not blamed on a promise
        for promise, holds in promises.items():
            if promise not in skip:
                with _naming(f'{op.label} breaks the promise "{promise}"'):
                    holds(trial)


def _trial(op: Op, inputs: Sequence[Tensor | None], numbers: dict[str, Any], units: float) -> Trial:
    tensors, numbers = op.signature.split(op.signature.bind(op, tuple(inputs), dict(numbers)))
    op.signature.check(op.label, tensors)
    if not op.serves(*tensors):
        others = [x.dtype for x in tensors if x is not None and x.dtype not in op.dtypes]
        hint = "Give CUDA tensors, or set TRITON_INTERPRET=1 before Triton is imported"
        hint = f"If its kernels take {others[0]}, add that to {type(op).__name__}.dtypes" if others else hint
        raise AssertionError(f"{op.label} runs its reference for these inputs, so there is nothing to check. {hint}")
    attributes = [attributes_of(x) for x in tensors]
    return Trial(op, _each(tensors, Tensor.detach), numbers, units, attributes)


def _values(trial: Trial) -> None:
    found, launches = trial.ours
    tf32 = [launch.name for launch in launches if launch.work is not None and launch.work.uses_tf32]
    hint = 'has a float32 tl.dot in TF32, Triton\'s default. Pass input_precision="ieee" or "tf32x3", or raise units='
    with _naming(hint=f"{tf32[0]} {hint}" if tf32 else ""):
        trial.judge(found)
    if not launches and any(y.numel() for y in trial.theirs.found.values()):
        raise AssertionError("no Triton kernel ran")


def _requested_gradients(trial: Trial) -> None:
    names = list(trial.op.signature.named(trial.inputs))
    with _naming("without gradients"):
        trial.compare_fenced(wanted=[])
    for i in trial.differentiable if len(trial.differentiable) > 1 else ():
        with _naming(f"with a gradient for {names[i]} alone, so that backward gets None for the others"):
            trial.compare_fenced(wanted=[i])


def _strides(trial: Trial) -> None:
    for place in (memory.transposed, memory.sliced, memory.misaligned):
        with _naming(f"on {place.__name__} tensors"):
            trial.compare_fenced(place)
    with _naming("on expanded tensors"):
        replace(trial, inputs=_each(trial.inputs, _repeated), change_douts=_repeated).compare_fenced(_expanded)


def _sizes(trial: Trial) -> None:
    hint = "If these inputs do not fit together, give check() some that do, as other_sizes=[(...), ...]"
    has_integers = any(x is not None and not x.is_floating_point() for x in trial.inputs)
    for cut in sizes.smaller(trial.inputs):
        if _is_valid(trial, cut):
            with _naming(hint=hint if has_integers else ""):
                _given_sizes([replace(trial, inputs=cut)])


def _given_sizes(trials: list[Trial]) -> None:
    for trial in trials:
        with _naming(f"on the shapes {', '.join(str(list(x.shape)) for x in trial.inputs if x is not None)}"):
            trial.compare_fenced()


def _any_order(trial: Trial) -> None:
    with _naming("with the last program first, and NaN for a load of what another program has written"):
        trial.judge(trial.ours_reversed)


def _replay(trial: Trial) -> None:
    """The second call is recorded, and later ones repeat it on other values."""
    for _ in range(2):
        trial.run(trial.op, memory.copied)
    with _naming("on other values", "Does a method keep a tensor between calls?"):
        replace(trial, inputs=_each(trial.inputs, _rolled)).compare(trial.op)


def _same_bits(trial: Trial) -> None:
    first, _ = trial.ours
    hint = 'If it is a sum by atomics, whose order a GPU does not fix, pass skip=["the same bits"]'
    for again in (trial.run(trial.op, memory.copied).found, trial.ours_reversed):
        for what, x in again.items():
            assert_identical(x, first[what], f"{what} has other bits than in the first call. {hint}")


def _second_derivatives(trial: Trial) -> None:
    if trial.op.defines("reference_backward"):  # or else they are the reference's own
        replace(trial, order=2).compare(trial.op)


def _level_1(trial: Trial) -> None:
    op, inputs = trial.op, trial.copies()
    expected = [y for what, y in trial.theirs.found.items() if "gradient" not in what]
    with memory.Fences() as fences:
        out = () if op.overwrites else [memory.sliced(torch.full_like(y, 0)) for y in expected]
        results = as_tuple(op.run(*inputs, out=out or None, **trial.numbers))
    trial.judge(trial.named(out or results))
    fences.assert_intact()


def _operator(trial: Trial) -> None:
    inputs = trial.copies(wanted=trial.differentiable)
    arguments = trial.op.operators.arguments(trial.op, inputs, list(trial.numbers.values()))
    # Its test of compiled gradients is left to `_compiled`, which judges them against float64.
    tests = ["test_autograd_registration", "test_faketensor"]
    # This one looks for writes and aliases by arithmetic that float8 lacks. `Trial.run` looks for writes too.
    if not any(x is not None and x.is_floating_point() and x.itemsize == 1 for x in inputs):
        tests.append("test_schema")
    torch.library.opcheck(trial.op.operators.forward, arguments, test_utils=tests)


def _compiled(trial: Trial) -> None:
    def call(*inputs: Tensor | None, **numbers: Any) -> Any:
        return trial.op(*inputs, **numbers)

    call.__code__ = call.__code__.replace()  # the compiler allows one function's code only a few graphs
    trial.compare(torch.compile(call, fullgraph=True, dynamic=True))


_PROMISES: dict[str, Callable[[Trial], None]] = {
    "replays = True": claim.assert_replayable,  # first, since a false claim may break the others
    "PyTorch's answer": _values,
    "only the requested gradients": _requested_gradients,
    "any strides": _strides,
    "any size": _sizes,
    "any order of programs": _any_order,
    "the same answer when replayed": _replay,
    "the same bits": _same_bits,
    "second derivatives": _second_derivatives,
    "level 1 with out=": _level_1,
    "torch.library.opcheck": _operator,
    "torch.compile(fullgraph=True)": _compiled,
}


@contextmanager
def _naming(context: str = "", hint: str = "") -> Iterator[None]:
    """Any error in the block becomes an AssertionError, with the context before its message and the hint after it."""
    try:
        yield
    except Exception as error:
        is_ours = isinstance(error, AssertionError)
        message = str(error if is_ours else interpreter.stray_access_in(error) or f"{type(error).__name__}: {error}")
        message = f"{context}: {message}" if context else message
        raise AssertionError(f"{message}\n{hint}" if hint else message) from (error.__cause__ if is_ours else error)


def _is_valid(trial: Trial, inputs: Tensors) -> bool:
    """Whether the reference takes them. It is asked on the CPU, where a bad index cannot end the process."""
    try:
        replace(trial, inputs=_each(inputs, Tensor.cpu)).run(trial.op.reference, memory.copied)
    except Exception:
        return False
    return True


def _each(inputs: Tensors, change: Callable[[Tensor], Tensor]) -> list[Any]:
    return [None if x is None else change(x) for x in inputs]


def _rolled(x: Tensor) -> Tensor:
    """Other values. Integers stay, here and in `_repeated`, since offsets and indices may have to agree."""
    return memory.copied(x).copy_(x.double().roll(1)) if x.is_floating_point() else x


def _repeated(x: Tensor) -> Tensor:
    """A matrix's first row in the place of every row."""
    return x[:1].expand(x.shape).clone() if x.dim() > 1 and x.is_floating_point() else x


def _expanded(x: Tensor) -> Tensor:
    """With a stride of 0, if its rows are all the same."""
    return memory.copied(x[:1]).expand(x.shape) if x.dim() > 1 and (x == x[:1]).all() else memory.copied(x)
