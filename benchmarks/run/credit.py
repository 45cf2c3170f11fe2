"""Whose code a row measures. An Op falls back to its reference in silence, and its kernels must not get the credit."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from types import SimpleNamespace

from tilewise.autograd.op import Op
from tilewise.benchmarks.declare import Suite
from tilewise.benchmarks.report.results import Row
from tilewise.kernels.runtime import fallbacks, recording
from tilewise.kernels.runtime.guard import is_builtin

_NOT_MEASURED = ("message", "large", "comparable", "by_pytorch", "parameters", "flops", "bytes", "counted")


def claims_kernels(row: Row, suite: Suite) -> bool:
    """Whether the provider is meant to run kernels of its own: it is one of ours, or a rival that is an Op."""
    return row.provider in suite.ours or (row.provider != "eager" and isinstance(suite.providers.get(row.provider), Op))


@contextmanager
def crediting(row: Row, suite: Suite, tests_users_ops: bool) -> Iterator[None]:
    """Watch the row's pass in the block, and clear its figures if an Op under test fell back, or no kernel ran.

    Under test are the provider itself, and with `tests_users_ops` every Op that is not built in. Any other fallback is
    only named in the row's message. So is a product or convolution that tuning gave to PyTorch: leaving out the rows
    in which PyTorch wins would flatter our means.
    """
    launched: set[str] = set()  # a list of the launches would keep their tensors alive
    observer = SimpleNamespace(append=lambda call: launched.add(call.name))
    with recording(observer), fallbacks.recording() as classes:  # type: ignore[arg-type]
        yield
    if not claims_kernels(row, suite):
        return
    if fallbacks.PyTorchAlgorithm in classes:
        row.by_pytorch, row.message = True, "a product or convolution was PyTorch's"
        classes = [cls for cls in classes if cls is not fallbacks.PyTorchAlgorithm]
    if not classes:
        return
    names = ", ".join(dict.fromkeys(cls.__name__ for cls in classes))
    is_tested = type(suite.provider(row.provider).function) in classes
    is_tested |= tests_users_ops and not all(map(is_builtin, classes))
    if is_tested or not launched:
        row.status, row.message = "reference", f"the reference of {names} ran in the place of the kernels"
        vars(row).update({item.name: None for item in fields(Row) if item.kw_only and item.name not in _NOT_MEASURED})
    else:
        row.message = f"the reference of {names} did a part of the work"
