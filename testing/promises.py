"""`check`, and one function for each promise that it holds an Op to."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tilewise.autograd.op import Op
from tilewise.kernels.op import Tensors
from tilewise.kernels.reference import as_tuple
from tilewise.kernels.runtime import allowing_tf32, interpreter, recording
from tilewise.kernels.runtime.settings import changed
from tilewise.testing import memory
from tilewise.testing.trial import Place, Trial


def check(op: Op, *inputs: Tensor | None, units: float = 4, **numbers: Any) -> None:
    """Hold `op(*inputs)` to the promises, or raise an AssertionError that names the first one broken.

    It compares results and gradients with the reference in float64: on these inputs, on other strides and sizes, on
    empty ones, replayed and compiled. It needs a GPU or `TRITON_INTERPRET=1`, and leaves the inputs as they are.

    An error may be twice the reference's own, plus so many rounding `units`. Raise that for a kernel that is meant
    to approximate.
    """
    if not isinstance(op, Op):
        hint = f"; call it: {op.__name__}()" if isinstance(op, type) else ""
        raise TypeError(f"check() takes an instance of a tilewise.Op, but got {op!r}{hint}")
    tensors, numbers = op.signature.split(op.signature.bind(op, inputs, numbers))
    op.signature.check(op.label, tensors)
    if not op.serves(*tensors):
        others = [x.dtype for x in tensors if x is not None and x.dtype not in op.dtypes]
        hint = "Give CUDA tensors, or set TRITON_INTERPRET=1 before Triton is imported"
        hint = f"If its kernels take {others[0]}, add that to {type(op).__name__}.dtypes" if others else hint
        raise AssertionError(f"{op.label} runs its reference for these inputs, so there is nothing to check. {hint}")
    trial = Trial(op, [None if x is None else x.detach() for x in tensors], numbers, units)
    no_tf32 = allowing_tf32(matmul=False, conv=False)
    with changed(checks_bounds=True), no_tf32, torch.inference_mode(False), torch.enable_grad():
        _ = trial.theirs, trial.exact  # an error here is the reference's own
        for promise, holds in _PROMISES.items():
            with _naming(f'{op.label} breaks the promise "{promise}"'):
                holds(trial)


def _values(trial: Trial) -> None:
    with recording() as launches:
        _fenced(trial)
    if not launches and any(y.numel() for y in trial.theirs.found.values()):
        raise AssertionError("no Triton kernel ran")


def _requested_gradients(trial: Trial) -> None:
    names = list(trial.op.signature.named(trial.inputs))
    with _naming("without gradients"):
        _fenced(trial, wanted=[])
    for i in trial.differentiable if len(trial.differentiable) > 1 else ():
        with _naming(f"with a gradient for {names[i]} alone, so that backward gets None for the others"):
            _fenced(trial, wanted=[i])


def _strides(trial: Trial) -> None:
    for place in (memory.transposed, memory.sliced, memory.misaligned):
        with _naming(f"on {place.__name__} tensors"):
            _fenced(trial, place)
    with _naming("on expanded tensors"):
        _fenced(replace(trial, inputs=_each(trial.inputs, _repeated), change_douts=_repeated), _expanded)


def _sizes(trial: Trial) -> None:
    """Each size in turn is one less, which ends inside a tile, and the first is 0."""
    sizes = list(dict.fromkeys(size for x in trial.inputs if x is not None for size in x.shape))
    for old, new in [*((size, size - 1) for size in sizes if size > 2), *((size, 0) for size in sizes[:1])]:
        cut = _each(trial.inputs, lambda x: x[tuple(slice(new if size == old else size) for size in x.shape)])  # noqa: B023
        if _is_valid(trial, cut):
            with _naming(f"on the shapes {', '.join(str(list(x.shape)) for x in cut if x is not None)}"):
                _fenced(replace(trial, inputs=cut))


def _replay(trial: Trial) -> None:
    """The second call is recorded, and later ones repeat it on other values."""
    first, *_ = (trial.run(trial.op, memory.copied).found for _ in range(2))
    with _naming("on other values. Does a method look at its tensors' values, or keep a tensor between calls?"):
        replace(trial, inputs=_each(trial.inputs, _rolled)).compare(trial.op)
    for what, x in trial.run(trial.op, memory.copied).found.items():
        message = f"{what} has other bits than in the first call. The order of atomic sums is not fixed"
        torch.testing.assert_close(x, first[what], rtol=0, atol=0, equal_nan=True, msg=message)


def _second_derivatives(trial: Trial) -> None:
    if trial.op.defines("reference_backward"):  # or else they are the reference's own
        replace(trial, order=2).compare(trial.op)


def _level_1(trial: Trial) -> None:
    op, inputs = trial.op, _each(trial.inputs, memory.copied)
    expected = [y for what, y in trial.theirs.found.items() if "gradient" not in what]
    with memory.Fences() as fences:
        out = () if op.overwrites else [memory.sliced(torch.full_like(y, 0)) for y in expected]
        results = as_tuple(op.run(*inputs, out=out or None, **trial.numbers))
    trial.judge(trial.named(out or results))
    fences.assert_intact()


def _operator(trial: Trial) -> None:
    inputs = _each(trial.inputs, memory.copied)
    for i in trial.differentiable:
        inputs[i].requires_grad_()
    arguments = trial.op.operators.arguments(trial.op, inputs, list(trial.numbers.values()))
    # Its test of compiled gradients is left to `_compiled`, which judges them against float64.
    tests = ("test_schema", "test_autograd_registration", "test_faketensor")
    torch.library.opcheck(trial.op.operators.forward, arguments, test_utils=tests)


def _compiled(trial: Trial) -> None:
    def call(*inputs: Tensor | None, **numbers: Any) -> Any:
        return trial.op(*inputs, **numbers)

    call.__code__ = call.__code__.replace()  # the compiler allows one function's code only a few graphs
    trial.compare(torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager"))


_PROMISES: dict[str, Callable[[Trial], None]] = {
    "PyTorch's answer": _values,
    "only the requested gradients": _requested_gradients,
    "any strides": _strides,
    "any size": _sizes,
    "the same answer when replayed": _replay,
    "second derivatives": _second_derivatives,
    "level 1 with out=": _level_1,
    "torch.library.opcheck": _operator,
    "torch.compile(fullgraph=True)": _compiled,
}


def _fenced(trial: Trial, place: Place = memory.copied, wanted: list[int] | None = None) -> None:
    with memory.Fences() as fences:
        outcome = trial.run(trial.op, place, wanted)
    fences.assert_intact()
    trial.judge(outcome.found)


@contextmanager
def _naming(context: str) -> Iterator[None]:
    try:
        yield
    except AssertionError as error:
        raise AssertionError(f"{context}: {error}") from error.__cause__
    except Exception as error:
        stray = interpreter.stray_access_in(error)
        raise AssertionError(f"{context}: {stray or f'{type(error).__name__}: {error}'}") from error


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
    return memory.copied(x).copy_(x.roll(1))


def _repeated(x: Tensor) -> Tensor:
    """A matrix's first row in the place of every row."""
    return x[:1].expand(x.shape).clone() if x.dim() > 1 else x


def _expanded(x: Tensor) -> Tensor:
    """With a stride of 0, if its rows are all the same."""
    return memory.copied(x[:1]).expand(x.shape) if x.dim() > 1 and (x == x[:1]).all() else memory.copied(x)
