"""Recordings for shapes never seen give the bits that the launcher gives as written."""

import contextlib
import random

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewise
from helpers import DEVICE, randn, same_bits
from tilewise.kernels.protocol.launchers import Launchers
from tilewise.kernels.runtime import Replayed, pinned, recording
from tilewise.kernels.runtime.general import shapes as general_shapes
from tilewise.kernels.runtime.general.sizes import Arithmetic, concrete
from tilewise.kernels.runtime.general.views import Layout
from tilewise.kernels.runtime.settings import invalidate
from tilewise.kernels.runtime.source import Source
from tilewise.kernels.runtime.variable import Variable, fixed
from tilewise.nn import functional as F


@triton.jit
def scale_kernel(x_ptr, out_ptr, count, factor, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + i, tl.load(x_ptr + i, mask=i < count, other=0) * factor, mask=i < count)


class ByRows(tilewise.Op):
    """Its launcher decides by a size, computes with it, and compiles it in."""

    replays = True

    def reference(self, x):
        return x * (len(x) if len(x) % 2 else -1)

    def outputs(self, x):
        return tilewise.Spec(x.shape, x.dtype)

    def forward(self, x, out):
        rows = x.shape[0]
        scale_kernel[(triton.cdiv(x.numel(), 64),)](x, out, x.numel(), rows if rows % 2 else -1, BLOCK=64)

    def backward(self, dout, x, dx):
        self.forward(dout, dx)


def parameters(*shapes):
    return [torch.nn.Parameter(randn(*shape)) for shape in shapes]


HEAD = torch.linspace(-1, 1, 21 * 16, device=DEVICE).view(21, 16)
CASES = {
    "linear": (lambda x, w, b: F.linear(x, w, b, activation="gelu"), [(24, 16), (24,)]),
    "mlp": (lambda x, a, b: F.mlp(x, [(a, None, "silu"), (b, None, None)], residual=x), [(32, 16), (16, 32)]),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, (16,), w, b), [(16,), (16,)]),
    "softmax": (lambda x: F.softmax(x, -1), []),
    "dropout": (lambda x: F.dropout(x, 0.5), []),
    "gated": (lambda x: F.gated(*x.chunk(2, -1)), []),
    "transposed": (lambda x: F.gelu(x.transpose(0, 1)), []),
    "cross_entropy": (lambda x: F.cross_entropy(x.flatten(0, 1), x.flatten(0, 1).argmin(1)), []),
    "frozen head": (lambda x: F.linear_cross_entropy(x.flatten(0, 1), HEAD, x.flatten(0, 1).argmin(1)), []),
    "user": (ByRows(), []),
}


@pytest.fixture
def count_replays(monkeypatch):
    """Call a function at each shape, compare it with the same call as written, and count those that ran no Python."""
    written, fill = [], Launchers._fill
    monkeypatch.setattr(Launchers, "_fill", lambda *args: written.append(None) or fill(*args))
    invalidate()

    def count(function, weights, shapes):
        replayed = 0
        for shape in shapes:
            x, results = randn(*shape, grad=True), []
            for watcher in (contextlib.nullcontext(), recording()):
                written.clear()
                torch.manual_seed(1)
                with watcher as launches:
                    y = function(x, *weights)
                    results.append([y, *torch.autograd.grad(y, [x, *weights], y.detach())])
                replayed += launches is None and not written
            assert all(same_bits(ours, theirs) for ours, theirs in zip(*results, strict=True))
        return replayed

    return count


@pytest.mark.parametrize("name", CASES)
def test_shapes_never_seen(name, count_replays):
    function, shapes = CASES[name]
    sizes = random.Random(0).sample([(batch, length) for batch in (2, 3, 4) for length in range(2, 12)], 13)
    inputs = [(batch, length, 16) for batch, length in [*sizes, (1, 5), (3, 1), (0, 4)]]
    assert count_replays(function, parameters(*shapes), inputs) >= 3


LENGTHWISE = {
    "conv": (lambda x, w: F.conv1d(x, w, stride=2), [(8, 4, 3)]),
    "depthwise": (lambda x, w: F.conv1d(x, w, padding=1, groups=4), [(4, 1, 3)]),
    "gelu": (F.gelu, []),
}


@pytest.mark.parametrize("name", LENGTHWISE)
def test_a_last_dimension_that_keeps_changing(name, count_replays, monkeypatch):
    monkeypatch.setattr(general_shapes, "_LAYER_WIDTHS", 1)
    function, shapes = LENGTHWISE[name]
    assert count_replays(function, parameters(*shapes), [(1, 4, n) for n in (5, *range(35, 62, 4))]) >= 1


def test_a_split_convolution_at_batch_sizes_never_seen(count_replays):
    def function(x, w):
        return F.conv1d(x.half(), w.half())

    with pinned("implicit", splits=2, block_k=16):
        assert count_replays(function, parameters((8, 8, 3)), [(batch, 8, 18) for batch in range(2, 10)]) >= 3


def test_running_statistics_at_shapes_never_seen(count_replays):
    def function(x):
        mean, variance = torch.zeros(4, device=DEVICE), torch.ones(4, device=DEVICE)
        return F.batch_norm(x, mean, variance, training=True) * mean + variance

    assert count_replays(function, [], [(rows, 4) for rows in range(17, 25)]) >= 3


def test_an_integer_and_none_are_different_kinds():
    launcher = Replayed(lambda _, x, sizes: x.shape[0] + (sizes[0] or 0), generalises=True)
    for rows in range(2, 12):
        extra = rows if rows % 2 else None
        assert launcher(None, randn(rows, 4), (extra,)) == rows + (extra or 0)


FACTORS = {
    "round": lambda rows, p: round(0.3 * rows),
    "ratio": lambda rows, p: (rows / 2).as_integer_ratio()[1] + 1,
    "type": lambda rows, p: 2 if type(rows) is int else 3,
    "captured": lambda rows, p: p.map(lambda p, *, rows=rows: p / rows),
    "compared": lambda rows, p: p.map(lambda p, *, most=9.0: most if p > rows else p),
}


@pytest.mark.parametrize("factor", FACTORS.values(), ids=FACTORS)
def test_what_a_size_cannot_follow_runs_as_written(factor):
    class Scale(tilewise.Op):
        replays = True

        def reference(self, x, *, p):
            return x * fixed(factor(len(x), Variable(None, p)))

        def outputs(self, x, *, p):
            return tilewise.Spec(x.shape, x.dtype)

        def forward(self, x, out, *, p):
            scale_kernel[(1,)](x, out, x.numel(), factor(x.shape[0], p), BLOCK=128)

    for rows in (7, 9, 11, 13, 17, 19, 23, 3):
        x = randn(rows, 2)
        torch.testing.assert_close(Scale()(x, p=6.0), Scale().reference(x, p=6.0))


def test_a_users_rule_is_asked_about_each_new_shape():
    class Few(ByRows):
        replays = True

        def serves(self, x):
            return x.shape[0] < 20

        def forward(self, x, out):
            scale_kernel[(1,)](x, out, x.numel(), x.shape[0], BLOCK=64)

    for rows in (3, 5, 7, 9, 11, 13, 41):
        x = randn(rows, 2)
        torch.testing.assert_close(Few()(x), x * rows)


def test_an_empty_argument():
    def launcher(workspace, x, nothing):
        return x.shape[0] + nothing.data_ptr() % 1

    replayed = Replayed(launcher, generalises=True)
    assert [replayed(None, randn(rows, 2), randn(0)) for rows in range(2, 9)] == list(range(2, 9))


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.data())
def test_a_view_is_right_for_all_sizes_that_meet_its_conditions(data):
    recorded, other = (data.draw(st.lists(st.integers(2, 5), min_size=3, max_size=3)) for _ in range(2))
    bound = st.none() | st.integers(-4, 4)
    item = st.integers(-2, 1) | st.none() | st.builds(slice, bound, bound, st.none() | st.integers(1, 3))
    steps = st.one_of(
        st.tuples(st.just("subscript"), st.tuples(st.tuples(item) | st.tuples(st.just(...), item))),
        st.tuples(st.sampled_from(["transpose", "movedim"]), st.tuples(st.integers(-1, 0), st.integers(-1, 0))),
        st.sampled_from([("flatten", (0, -2)), ("view", (-1,)), ("view", (2, -1)), ("view", (1, -1, 1))]),
        st.tuples(st.just("unflatten"), st.tuples(st.integers(-1, 0), st.just((2, -1)))),
    )
    arithmetic = Arithmetic(Source())
    layout = Layout.dense([arithmetic.size(f"shape[{dim}]", size) for dim, size in enumerate(recorded)])
    taken = []
    for name, args in data.draw(st.lists(steps, max_size=3)):
        with contextlib.suppress(NotImplementedError, IndexError, StopIteration, RuntimeError, ZeroDivisionError):
            viewed(torch.empty(recorded), [*taken, (name, args)])
            layout = getattr(layout, name)(*args)
            taken.append((name, args))
    lines = [f"if not ({condition}): return None" for condition in arithmetic.conditions]
    lines.append(f"return {arithmetic.source.expression(arithmetic.code(layout))}")
    evaluate = arithmetic.source.define("evaluate", "shape", arithmetic.with_definitions(lines))
    assert evaluate(recorded) == concrete(layout)
    for shape in (recorded, other):
        if (found := evaluate(shape)) is not None:
            x = torch.arange(torch.Size(shape).numel(), device=DEVICE).view(shape)
            expected = viewed(x, taken)
            assert found.shape == expected.shape
            assert not expected.numel() or torch.equal(x.as_strided(*found), expected)


def viewed(x, steps):
    for name, args in steps:
        x = x[args[0]] if name == "subscript" else getattr(x, name)(*args)
    return x
