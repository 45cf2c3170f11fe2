"""When a user's Op is replayed, and that a replay does what its Python would."""

import pytest
import torch
import triton
import triton.language as tl
from torch.testing import assert_close

import tilewise
from helpers import DEVICE, channels_last, misaligned, randn, reversed_dims
from tilewise.autograd.ops import Softmax
from tilewise.autograd.tape import Programs
from tilewise.benchmarks.suites import import_file
from tilewise.kernels.activation import definition
from tilewise.kernels.runtime import pinned
from tilewise.kernels.runtime.settings import settings
from tilewise.nn import functional as F
from wave_op import Wave, op_with, scale, scale_kernel


def is_replayed(op, *arguments):
    for _ in range(3):
        op.apply(*arguments)
    return op.launchers.infer.find(arguments) is not None


def test_a_repeated_call_is_replayed(runs_kernels):
    assert is_replayed(Wave(), randn(70), randn(70))


def test_the_built_ins_replay():
    built_in = [cls for cls in tilewise.registered_ops().values() if cls.__module__.startswith("tilewise.")]
    assert built_in and all(cls.replays for cls in built_in)


class Config:
    factor = 2.0


def scaled(self, x, out):
    scale(x, out, Config.factor)


def scaled_backward(self, dy, *rest):
    scale(dy, rest[-1], Config.factor)


class Scaling:
    forward, backward = scaled, scaled_backward


class Overriding(Softmax):
    forward, backward = scaled, scaled_backward


class MixedIn(Scaling, Softmax):
    pass


UNCLAIMED = {
    "plain": op_with(forward=scaled, backward=scaled_backward, outputs=lambda self, x: tilewise.Spec.like(x))(),
    "overriding": Overriding(-1),
    "mixed in": MixedIn(-1),
}


@pytest.mark.parametrize("is_taped", [False, True])
@pytest.mark.parametrize("op", UNCLAIMED.values(), ids=UNCLAIMED)
def test_without_the_claim_the_methods_run_at_every_call(op, is_taped, monkeypatch):
    def function(x):
        return tilewise.add(op(tilewise.add(x, x)), x)

    programs = Programs()
    for factor, rows in enumerate([3] * 5 + list(range(4, 11))):
        monkeypatch.setattr(Config, "factor", float(factor))
        x = randn(rows, 2, grad=True)
        y = programs.run((x,), function, x) if is_taped else function(x)
        y.backward(torch.ones_like(y))
        assert_close((y, x.grad), ((2 * factor + 1) * x, torch.full_like(x, 2 * factor + 1)))
    assert op.why_not_replayed() == f"{type(op).__name__} does not say `replays = True`"


def test_a_subclass_without_methods_keeps_the_claim():
    class Faster(Wave):
        rate: float = 2.0

    class Narrower(Faster):
        dtypes = (torch.float32,)

    class Called(Narrower):
        def __call__(self, x):
            return super().__call__(x, Config.factor * x)

    assert is_replayed(Narrower(), randn(70), randn(70)) and not Called.replays


def test_a_tape_notices_an_edited_method():
    cls, programs, x = op_with(replays=True, backward=scaled_backward), Programs(), randn(3)
    for _ in range(4):
        assert_close(programs.run((x,), cls(), x), 2 * x)
    cls.serves, cls.reference = lambda self, x: False, lambda self, x: 3 * x
    assert_close(programs.run((x,), cls(), x), 3 * x)


@pytest.mark.parametrize("replays", [False, True])
def test_an_algorithm_and_an_activations_slopes_replay_only_if_they_say_so(replays, monkeypatch):
    calls, x, relu = [], randn(4, 4), tilewise.activations.relu.definition
    monkeypatch.setattr(definition, "_definitions", dict(definition._definitions))
    monkeypatch.setattr(definition, "_defaults", dict(definition._defaults))
    tilewise.Activation("noted", *relu[:3], saves="mask", slopes=lambda: calls.append(0) or (0, 1), replays=replays)
    tilewise.register_algorithm(
        "matmul", "noted", lambda a, b, out: calls.append(0) or out.copy_(a @ b), replays=replays
    )
    with pinned("matmul", algorithm="noted"):
        for function in (lambda: F.linear(x, x), lambda: F.activate(x, "noted")):
            programs = Programs()
            for _ in range(6):
                calls.clear()
                programs.run((x,), function)
            assert bool(calls) != replays


def test_it_says_why_it_was_not_replayed():
    def backward(self, dy, x, dx):
        scale(dy, dx, float(x[0]))

    op, x = op_with(replays=True, backward=backward)(), randn(3, grad=True)
    assert op.why_not_replayed() == "no call has reached its kernels"
    op(x)
    assert "the first with its shapes" in op.why_not_replayed()
    op(x)
    assert op.why_not_replayed() is None
    for _ in range(3):
        op(x).sum().backward()
    assert "mine_backward: it calls aten._local_scalar_dense" in op.why_not_replayed()


@pytest.mark.parametrize(
    "forward",
    [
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
    op = op_with(forward=forward, replays=True)()
    for seed in range(5):
        x, expected, results = randn(8), torch.empty(8, device=DEVICE), []
        for call in (lambda: forward(op, x, expected), lambda: results.append(op(x))):  # noqa: B023
            torch.manual_seed(seed)
            call()
        assert_close(results[0], expected)


@pytest.mark.parametrize("convolves", ["inside an Op", "between Ops"])
def test_a_replay_does_not_trust_the_layout_of_pytorchs_result(convolves, runs_kernels):
    def function(x, weight):
        if convolves == "inside an Op":
            return F.conv3d(x, weight, activation="relu", algorithm="pytorch")
        return F.relu(torch.conv3d(x, weight).movedim(1, -1).contiguous()).view(-1)

    programs, x, weight = (
        Programs(),
        channels_last(randn(2, 4, 3, 4, 5)),
        channels_last(randn(8, 4, 2, 2, 2, grad=True)),
    )
    results = []
    for enabled in (True, True, True, True, False):
        with torch.backends.mkldnn.flags(enabled=enabled), torch.backends.cudnn.flags(enabled=enabled):
            y = programs.run((x, weight), function, x, weight)
            results.append((y, torch.autograd.grad(y, weight, y.detach().cos())))
    assert_close(results[-1], results[0], rtol=1e-2, atol=1e-2)  # cuDNN may use TF32


@torch.library.custom_op("tests::in_any_layout", mutates_args=())
def in_any_layout(x: torch.Tensor) -> torch.Tensor:
    return Config.change(x.clone())


@pytest.mark.parametrize("change", [reversed_dims, misaligned, torch.Tensor.double])
def test_nor_its_strides_alignment_or_dtype(change, monkeypatch):
    op = op_with(replays=True, forward=lambda self, x, out: scale(in_any_layout(x).contiguous(), out, 2.0))()
    monkeypatch.setattr(Config, "change", torch.clone, raising=False)
    x = randn(3, 4)
    assert is_replayed(op, x)
    Config.change = change
    assert_close(op(x), 2 * x)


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
    op = op_with(reference=lambda self, x, *, n: x, forward=forward, outputs=outputs, replays=True)()
    x = torch.ones(1, device=DEVICE)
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

    notebook = {"tilewise": tilewise, "kernel": run_cell(2), "__name__": "notebook"}
    source = "class Edited(tilewise.Op):\n replays, offset = True, 0\n def reference(self, x): return x + 0\n"
    exec(source + " def forward(self, x, out): kernel[(1,)](x, out); out.add_(self.offset)", notebook)
    op, x = notebook["Edited"](), torch.ones(1, device=DEVICE)

    def answers():
        return {float(op(x)) for _ in range(4)}

    assert answers() == {2}
    notebook["kernel"] = run_cell(3)
    assert answers() == {3}
    type(op).offset = 1
    assert answers() == {4}
    type(op).forward.__code__ = (lambda self, x, out: out.fill_(5)).__code__  # as IPython's autoreload does
    assert answers() == {5}
    type(op).forward = lambda self, x, out: out.fill_(6)
    assert answers() == {6}
    exec(source + " def forward(self, x, out): kernel[(1,)](x, out)", notebook)
    assert float(torch.compile(notebook["Edited"](), backend="aot_eager", fullgraph=True)(x)) == 3
