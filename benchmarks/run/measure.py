"""Measuring one pass of one case: check every provider against float64, then time those that are right."""

import importlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewise.benchmarks.declare import Case, Pass, Provider, Suite
from tilewise.benchmarks.report.results import Row
from tilewise.benchmarks.run import counting
from tilewise.benchmarks.run.timing import WARM_UP, Call, Entry, Timer
from tilewise.benchmarks.run.workload import Contender, Inputs, cause_of, tensors_in
from tilewise.kernels.runtime import recording


class DeviceLostError(RuntimeError):
    """The GPU takes no more work from this process."""


def compiled(eager: Provider, pass_: Pass) -> Provider:
    """`torch.compile(mode="max-autotune")`, less its own CUDA graphs: the timer captures every provider alike."""
    from torch._inductor import list_mode_options

    config = importlib.import_module("torch._functorch.config")

    def build(case: Case) -> Any:
        torch.compiler.reset()  # or the ninth shape of one function would silently run eagerly
        function: Any = eager.build(case) if eager.build else eager.function
        options = {**list_mode_options("max-autotune-no-cudagraphs"), "triton.enable_persistent_tma_matmul": True}
        options["triton.cudagraphs"] = False  # the environment could turn them on, and graphs do not nest
        return torch.compile(lambda *arguments: function(*arguments), dynamic=False, options=options)

    @contextmanager
    def context() -> Iterator[None]:
        # A backward that reuses the saved tensors' memory could not run twice on one graph.
        with eager.context(), config.patch(donated_buffer=False) if pass_ == "backward" else nullcontext():
            yield

    return Provider(build=build, context=context, tolerance=eager.tolerance)


def measure(suite: Suite, case: Case, pass_: Pass, rows: Sequence[Row], timer: Timer | None) -> None:
    """Fill in `rows`, one for each provider. Whatever goes wrong becomes a row's status."""
    device = timer.device if timer else "cpu"
    inputs = judge = None
    with _attempt(rows, timer, "the inputs or the reference: "):
        eager = Contender(suite, case, suite.provider("eager"), device)
        inputs = eager.make_inputs()
        judge = _Judge(eager, pass_, inputs)
    if inputs is None or judge is None:
        return

    right = []
    for row in rows:
        with _attempt([row], timer):
            declared = row.provider in suite.providers
            provider = suite.provider(row.provider) if declared else compiled(eager.provider, pass_)
            contender = eager if row.provider == "eager" else Contender(suite, case, provider, device)
            if judge.accepts(row, _observe(row, contender, pass_, inputs.copy(), timer), provider):
                right.append((row, contender))
    del judge  # the float64 results are the largest tensors here
    if timer is not None:
        _time(right, pass_, inputs, timer)
    for row in rows:
        if row.status == "not run":
            row.status = "ok"


class _Judge:
    """Tells a wrong result from a rounded one. How accurate a right one is, the report shows."""

    def __init__(self, eager: Contender, pass_: Pass, inputs: Inputs) -> None:
        suite, self.case = eager.suite, eager.case
        oracle = Contender(suite, self.case, Provider(suite.reference), eager.device) if suite.reference else eager
        with oracle.active(pass_):
            self.exact = _flat(oracle.prepare(pass_, inputs.double())())
        with eager.active(pass_):
            found = _flat(eager.prepare(pass_, inputs.copy())())
        dtypes = [(self.case.dtype, self.case.dtype if y is None else y.dtype) for y in found]
        units = [max((torch.finfo(d).eps / 2 for d in pair if d.is_floating_point), default=0.0) for pair in dtypes]
        # Right is within four times eager's error, or with 60% of the format's bits. TF32 for float32 is neither.
        errors = [error if error < torch.inf else 0.0 for error in counting.errors(found, self.exact)]
        self.limits = [max(4 * error, unit**0.6) for error, unit in zip(errors, units, strict=True)]

    def accepts(self, row: Row, found: list[Tensor | None], provider: Provider) -> bool:
        try:
            errors = counting.errors(found, self.exact)
        except ValueError as error:
            row.status, row.message = "wrong", str(error)
            return False
        worst = max(errors, default=0.0)
        row.error = float(f"{worst:.4g}") if worst < 1e50 else None
        for i, (distance, limit) in enumerate(zip(errors, self.limits, strict=True)):
            limit = max(limit, self.case.tolerance, provider.tolerance)
            if distance > limit:
                problem = f"an error of {distance:.2g}, over {limit:.2g}" if distance < torch.inf else "NaN or inf"
                row.status, row.message = "wrong", f"tensor {i} of the results and gradients has {problem}"
                return False
        return True


def _observe(row: Row, contender: Contender, pass_: Pass, inputs: Inputs, timer: Timer | None) -> list[Tensor | None]:
    """Run the pass, note its memory and work in `row`, and return its results and gradients."""
    with contender.active(pass_):
        if timer is None:
            with counting.saved_storages(inputs) as saved:
                call = contender.prepare(pass_, inputs)
                with recording() as launches, counting.Tally(launches) as tally:
                    found = call()
            row.peak_bytes, (row.launches, row.multiplies, row.bytes_moved) = tally.peak_bytes, tally.totals()
        else:
            # Early calls compile, search and record, with memory and code that later ones do not use. What is
            # checked must be what is timed.
            for _ in range(WARM_UP - 1):
                contender.prepare(pass_, inputs.copy())()
            with counting.saved_storages(inputs) as saved:
                found, row.peak_bytes = timer.with_peak_bytes(contender.prepare(pass_, inputs))
    if pass_ != "forward" and not contender.provider.by_hand:
        row.saved_bytes = sum(saved.values())
    return _flat(found)


def _time(right: Sequence[tuple[Row, Contender]], pass_: Pass, inputs: Inputs, timer: Timer) -> None:
    footprint = inputs.nbytes + min((row.peak_bytes or 0 for row, _ in right), default=0)

    def on_a_copy(contender: Contender) -> Call:
        return contender.prepare(pass_, inputs.copy())

    rows: list[Row] = []
    entries: list[Entry] = []
    for row, contender in right:
        with _attempt([row], timer):
            entries.append(timer.enter(partial(on_a_copy, contender), footprint, partial(contender.active, pass_)))
            rows.append(row)
    if not rows:
        return
    with _attempt(rows, timer, "while the providers took turns: "):
        device = timer.device_ms(entries)
        host = timer.host_us(entries, [spread.median for spread in device])
        for row, entry, on_device, on_host in zip(rows, entries, device, host, strict=True):
            row.timing = "events" if entry.graph is None else "graph"
            row.p20_ms, row.median_ms, row.p80_ms = on_device
            row.host_p20_us, row.host_us, row.host_p80_us = on_host


def _flat(found: tuple[Any, Any]) -> list[Tensor | None]:
    result, gradients = found
    return [None if x is None else x.detach() for x in (*tensors_in(result), *gradients)]


@contextmanager
def _attempt(rows: Sequence[Row], timer: Timer | None, prefix: str = "") -> Iterator[None]:
    try:
        yield
        if timer is not None:
            timer.cuda.synchronize()  # a kernel's fault belongs to the provider that launched it
    except Exception as error:
        for row in rows:
            row.status = "out of memory" if isinstance(error, torch.OutOfMemoryError | MemoryError) else "failed"
            row.message = prefix + cause_of(error)
        if timer is not None and not (timer.is_alive() and timer.can_draw()):
            raise DeviceLostError(cause_of(error)) from error
