"""When a user's Op is replayed, and that a replay does what its Python would."""

import dataclasses
import functools
import math
import random
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from torch.testing import assert_close

import tilewise
from helpers import DEVICE, randn
from tilewise.benchmarks.suites import import_file
from tilewise.kernels.runtime.settings import settings
from tilewise.nn import functional as F
from wave_op import Wave, op_with, scale, scale_kernel


def is_replayed(op, *arguments):
    for _ in range(3):
        op.apply(*arguments)
    return op.launchers.infer.find(arguments) is not None


def test_a_repeated_call_is_replayed(runs_kernels):
    assert is_replayed(Wave(), randn(70), randn(70))


config, table = SimpleNamespace(factor=2.0), {"factor": 2.0}


class Defaults:
    factor = 2.0


class Inherited(Defaults):
    pass


@dataclasses.dataclass
class Plan:
    factor: float = dataclasses.field(default_factory=lambda: config.factor)


@functools.cache
def cached():
    return table


@pytest.mark.parametrize(
    ("read", "replays"),
    [
        (lambda: config.factor, True),
        (lambda: 2.0 + torch.backends.cudnn.allow_tf32, True),
        (lambda: math.sqrt(max(config.factor, 1)), True),
        (lambda: (lambda holder: holder.factor)(Inherited), True),
        (lambda: Plan().factor, True),
        (lambda: table["factor"], False),
        (lambda: cached()["factor"], False),
        (lambda: getattr(config, "fac" + "tor"), False),
        (lambda: 2.0 + torch.initial_seed(), False),
    ],
)
def test_replay_follows_whatever_forward_reads(read, replays, monkeypatch):
    op, x = op_with(forward=lambda self, x, out: scale(x, out, read()))(), randn(3)
    assert is_replayed(op, x) == replays
    monkeypatch.setattr(config, "factor", 9.0)
    monkeypatch.setattr(Inherited, "factor", 9.0, raising=False)
    monkeypatch.setitem(table, "factor", 9.0)
    torch.manual_seed(7)
    with torch.backends.cudnn.flags(allow_tf32=False):
        assert_close(op(x), x * read())


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x, out: scale(x, out, random.random()),
        lambda self, x, out: scale(x, out, x.tolist()[0]),
        lambda self, x, out: scale(x, out, float(x[0])),
        lambda self, x, out: out.copy_(torch.fft.ifft(torch.fft.fft(x) * torch.fft.fft(x).conj()).real),
        lambda self, x, out: out.normal_(generator=torch.Generator(DEVICE).manual_seed(1)),
        lambda self, x, out: scale_kernel[(1,)](triton.reinterpret(x, tl.int32), out, 8, 1.0),
        lambda self, x, out: out.copy_(F.dropout(x, 0.5)),
        lambda self, x, out: out.copy_(tilewise.multiply(x, 5.0)),
    ],
)
def test_later_calls_do_what_the_python_would(forward, monkeypatch):
    monkeypatch.setattr(settings, "checks_bounds", False)  # which does not know a reinterpreted tensor
    op = op_with(forward=forward)()
    for seed in range(5):
        x, expected, results = randn(8), torch.empty(8, device=DEVICE), []
        for call in (lambda: forward(op, x, expected), lambda: results.append(op(x))):  # noqa: B023
            random.seed(seed)
            torch.manual_seed(seed)
            call()
        assert_close(results[0], expected)


@triton.jit
def constant_kernel(out_ptr, VALUE: tl.constexpr):
    tl.store(out_ptr, VALUE)


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (lambda self, x, out, *, n: scale(x, out, n), [0, 1, 2, 3]),
        (lambda self, x, out, *, n: scale(x, out, 1 - n), [1, 0, -1, -2]),
        (lambda self, x, out, *, n: scale(x, out, 7 if n else 8), [8, 7, 7, 7]),
        (lambda self, x, out, *, n: constant_kernel[(1,)](out, n), [0, 1, 2, 3]),
        (lambda self, x, out, *, n: scale(x, out, int(f"{1 << n}") if isinstance(n, int) else 0), [1, 2, 4, 8]),
        (lambda self, x, out, *, n: torch.mul(x, n, out=out), [0, 1, 2, 3]),
        (lambda self, x, out, *, n: out.copy_(tilewise.add(tilewise.multiply(x, 5), n * x)), [5, 6, 7, 8]),
    ],
)
def test_a_number_is_right_however_it_is_used(forward, expected):
    outputs = lambda self, x: tilewise.Spec(x.shape, x.dtype)  # noqa: E731
    op, x = op_with(reference=lambda self, x, *, n: x, forward=forward, outputs=outputs)(), torch.ones(1, device=DEVICE)
    for n in (2, 2, 2, 3, 0, 1, 3, 2):
        assert float(op(x, n=n)) == expected[n]


def test_an_output_that_is_never_written_is_named():
    op = op_with(forward=lambda self, x, out: None)()
    with pytest.warns(UserWarning, match="no kernel or operator has written"):
        is_replayed(op, randn(3))


CELL = """
import triton
import triton.language as tl

@triton.jit
def kernel(x_ptr, out_ptr):
    tl.store(out_ptr, tl.load(x_ptr) * {})
"""


def test_replay_never_hides_an_edit(tmp_path, runs_kernels):
    def run_cell(factor):
        (tmp_path / f"cell_{factor}.py").write_text(CELL.format(factor))
        return import_file(tmp_path / f"cell_{factor}.py").kernel

    notebook = {"tilewise": tilewise, "kernel": run_cell(2), "OFFSET": 0, "__name__": "notebook"}
    source = "class Edited(tilewise.Op):\n def reference(self, x): return x + 0\n"
    exec(source + " def forward(self, x, out): kernel[(1,)](x, out); out.add_(OFFSET)", notebook)
    op, x, earlier = notebook["Edited"](), torch.ones(1, device=DEVICE), run_cell(4)

    def answers():
        return {float(op(x)) for _ in range(4)}

    assert answers() == {2}
    notebook["kernel"] = run_cell(3)
    assert answers() == {3}
    notebook["kernel"] = earlier
    assert answers() == {4}
    notebook["OFFSET"] = 1
    assert answers() == {5}
    type(op).forward = lambda self, x, out: out.fill_(6)
    assert answers() == {6}
    exec(source + " def forward(self, x, out): kernel[(1,)](x, out)", notebook)
    assert float(torch.compile(notebook["Edited"](), backend="aot_eager", fullgraph=True)(x)) == 4
