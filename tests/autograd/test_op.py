"""What a user's Op gets for its three methods, and what its mistakes are told."""

import copy
import dataclasses
import functools
import pickle

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import tilewise
from helpers import DEVICE, compare, names, randn, saved_tensors, sliced
from tilewise import nn
from tilewise.kernels.activation import definition
from tilewise.kernels.runtime import pinned, recording
from tilewise.kernels.runtime.settings import settings
from tilewise.nn import functional as F
from wave_op import Wave, op_with, scale, wave_backward_kernel, wave_kernel


def operators_in(graph):
    return [str(node.target) for node in graph.nodes if str(node.target).startswith("tilewise.")]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(7, 7, activation="gelu", device=DEVICE)

    def forward(self, x):
        return Wave(0.5)(self.linear(x), x)


@pytest.mark.parametrize("dtype", Wave.dtypes)
def test_values_and_gradients(dtype):
    launches = compare(Wave(0.5), Wave(0.5).reference, randn(9, 11, dtype=dtype), sliced(randn(9, 11, dtype=dtype)))
    assert names(launches) == ["wave", "wave_backward"]


def test_it_keeps_the_promises():
    tilewise.testing.check(Wave(rate=2.0), randn(5, 7), randn(5, 7))


def test_the_inputs_are_saved_and_nothing_else():
    x, y = randn(5, grad=True), randn(5)
    with saved_tensors() as saved:
        z = Wave()(x, y)
    assert [t.data_ptr() for t in saved] == [x.data_ptr(), y.data_ptr()]
    assert z.grad_fn.name() == "WaveBackward"


def test_third_derivatives(runs_kernels):
    def third(function, x):
        y = function(x, x)
        for _ in range(3):
            (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return y

    x = randn(6, grad=True)
    assert_close(third(Wave(), x), third(Wave().reference, x))


def test_transforms_other_dtypes_and_meta_tensors_get_the_reference():
    x, op = randn(3, 4), Wave()
    with recording() as launches:
        assert_close(torch.vmap(torch.func.grad(lambda x: op(x, x).sum()))(x), x.sin() + x * x.cos())
        assert_close(torch.func.jvp(op, (x, x), (x, x))[0], x * x.sin())
        assert op(x.double(), x.double()).dtype == torch.float64
        assert op(x.to("meta"), x.to("meta")).is_meta
    assert not launches


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize(
    ("reference", "lowered"),
    [
        (lambda self, x, w, b: x @ w.T + b, [True, True, False]),
        (lambda self, x, w, b: x * w + b, [False, False, False]),
        (lambda self, x, w, b: (x * torch.sin(100 * b)) @ w, [False, False, False]),  # b must keep its bits
    ],
)
def test_autocast_lowers_what_it_would_in_the_reference(reference, lowered, compiles):
    seen = []

    def forward(self, x, w, b, out):
        seen[:] = [t.dtype == torch.bfloat16 for t in (x, w, b)]
        out.copy_(reference(self, x, w, b))

    op, inputs = op_with(reference=reference, forward=forward)(), [randn(8, 8, grad=True) for _ in range(3)]
    call = torch.compile(lambda *x: op(*x), fullgraph=True, backend="aot_eager", dynamic=True) if compiles else op
    with torch.autocast(DEVICE, torch.bfloat16):
        y, expected = call(*inputs), op.reference(*inputs)
    assert seen == lowered
    assert_close(y, expected, rtol=0.02, atol=0.05)
    assert_close(*(torch.autograd.grad(z.sum(), inputs[:2]) for z in (y, expected)), rtol=0.02, atol=0.05)


def test_level_1():
    x, y, out, dy = randn(5, grad=True), randn(5), torch.zeros(10, device=DEVICE)[::2], torch.ones(5, device=DEVICE)
    with recording() as launches:
        assert Wave().run(x, y, out=out) is out
        grads = Wave().run_backward(y, x, y, out=(None, dy), accumulate=True)
    assert names(launches) == ["wave", "wave_backward"]
    assert not out.requires_grad and grads.x is None
    assert_close((out, grads.y), (y * x.sin(), 1 + y * x.sin()))


def test_several_results_a_saved_tensor_and_a_number(runs_kernels):
    class Both(tilewise.Op):
        saves = 1

        def reference(self, x, *, factor):
            return x * factor, x * x

        def outputs(self, x):
            return [tilewise.Spec(x.shape, x.dtype)] * 3

        def forward(self, x, scaled, square, twice, *, factor):
            scale(x, scaled, factor)
            torch.mul(x, x, out=square)
            if twice is not None:
                scale(x, twice, 2.0)

        def backward(self, dscaled, dsquare, x, twice, dx, *, factor):
            scale(dscaled, dx, factor)
            dx.addcmul_(dsquare, twice)

    tilewise.testing.check(Both(), randn(5, 7), factor=3.0)
    x = randn(4, grad=True)
    for factor in (2.0, 3.0, 4.0, 5.0):
        assert_close(torch.autograd.grad(Both()(x, factor=factor)[0].sum(), x)[0], torch.full_like(x, factor))


def test_the_first_config_serves_until_another_is_pinned():
    x = randn(256)
    with recording() as launches:
        Wave()(x, x)
        with pinned("wave_kernel", BLOCK=32):
            Wave()(x, x)
    assert [(launch.arguments["BLOCK"], launch.grid[0]) for launch in launches] == [(64, 4), (32, 8)]


def test_ops_of_one_name_stay_apart(runs_kernels):
    def make(factor):
        return op_with(reference=lambda self, x: factor * x, forward=lambda self, x, out: scale(x, out, factor))()

    double, triple, x = make(2.0), make(3.0), randn(3)
    with FlopCounterMode(display=False):
        assert_close((double(x), triple(x)), (2 * x, 3 * x))


def test_settings_reach_a_compiled_graph_as_they_are():
    @dataclasses.dataclass(frozen=True)
    class Percent(tilewise.Op):
        share: float = None

        def __post_init__(self):
            object.__setattr__(self, "share", self.share and self.share / 100)

        def reference(self, x):
            return x * (self.share or 1)

        def forward(self, x, out):
            scale(x, out, self.share or 1)

    x = randn(3)
    for op, expected in ((Percent(50), x / 2), (Percent(), x)):
        assert_close(torch.compile(lambda x, op=op: op(x), fullgraph=True, backend="aot_eager")(x), expected)


def test_any_setting_survives_inductors_code(monkeypatch):
    awkward, seen = "a\nb\r'''\"\"\"\\,:%41\0é\ud800", []
    silu = tilewise.activations.silu.definition
    monkeypatch.setattr(definition, "_definitions", dict(definition._definitions))
    monkeypatch.setattr(definition, "_defaults", dict(definition._defaults))
    activation = tilewise.Activation(awkward, silu.forward, silu.derivative, silu.reference)

    class Noted(tilewise.Op):
        text: str
        limits: tuple[float, ...]
        activations: tuple[definition.Activation | None, ...]

        def reference(self, x):
            return x + 0

        def forward(self, x, out):
            seen.append(repr(self))
            out.copy_(x)

        def backward(self, dy, x, dx):
            self.forward(dy, dx)

    op, x = Noted(awkward, (-torch.inf, torch.nan), (activation, None, activation)), randn(3, grad=True)
    torch.compile(lambda x: x * op(x), fullgraph=True)(x).sum().backward()  # the product's kernel quotes our call
    assert seen == [repr(op)] * 2
    assert_close(x.grad, 2 * x)


def test_a_random_reference_gives_no_gradient():
    op = op_with(reference=lambda self, x: x * torch.rand_like(x))()
    with pytest.raises(RuntimeError, match="draws random numbers"):
        op(randn(3, grad=True)).sum().backward()


def test_blocks_of_several_threads_may_end_in_any_order():
    first, second = tilewise.disabled(), tilewise.disabled()
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert settings.disabled
    second.__exit__(None, None, None)
    assert not settings.disabled


def test_it_copies_and_pickles_as_its_settings():
    op = Wave(rate=2.0)
    op(randn(3), randn(3))
    assert pickle.loads(pickle.dumps(op)) == copy.deepcopy(op) == op != Wave()
    with pytest.raises(AttributeError):
        op.rate = 1.0


def test_disabled_runs_the_references():
    model, x = Model(), randn(5, 7, grad=True)
    expected = [torch.autograd.grad(model(x).sum(), x) for _ in range(3)][-1]
    with tilewise.disabled():
        y = model(x)
        with recording() as launches:
            assert_close(torch.autograd.grad(model(x).sum(), x), expected)
    assert y.grad_fn.name() == "MulBackward0" and not launches
    assert model(x).grad_fn.name() == "WaveBackward"


def test_strict_export_and_make_fx_name_the_operators(runs_kernels):
    model, x = Model(), randn(5, 7)
    program = torch.export.export(model, (x,), strict=True)
    both = ["tilewise.linear.default", "tilewise.wave.default"]
    assert operators_in(program.graph) == operators_in(make_fx(model)(x).graph) == both
    exported = program.module()
    assert_close(exported(x), model(x))
    assert_close(*(torch.autograd.grad(m(x).sum(), list(m.parameters())) for m in (exported, model)))


def test_explain_lists_the_layers_that_run_it():
    found = tilewise.explain(nn.Sequential(Model(), lambda x: Wave()(x, x), torch.sin), randn(5, 7))
    assert [entry.name for entry in found.ours if entry.note == "runs the Op Wave"] == ["0", "1"]
    assert [entry.name for entry in found.left] == ["2"]
    assert tilewise.explain(nn.Sequential(Wave())).ours[0].note == "runs the Op Wave"


def test_default_export_needs_no_tilewise():
    model, x = Model(), randn(5, 7)
    program = torch.export.export(model, (x,))
    assert not operators_in(program.graph)
    assert_close(program.module()(x), model(x))


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        ("linear", [(3, 5, 7), (9, 7)]),
        ("conv2d", [(2, 4, 6, 6), (8, 4, 3, 3)]),
        ("conv_transpose1d", [(2, 4, 6), (4, 3, 2)]),
    ],
)
@pytest.mark.parametrize("first_learns", [True, False])
def test_the_flop_counter_counts_what_it_does_for_pytorch(function, shapes, first_learns, runs_kernels):
    def flops(functional):
        x, weight = randn(*shapes[0], grad=first_learns), randn(*shapes[1], grad=True)
        with FlopCounterMode(display=False) as counter:
            getattr(functional, function)(x, weight).sum().backward()
        return counter.get_total_flops()

    assert flops(F) == flops(torch.nn.functional) > 0


def test_a_checkpointing_policy_can_name_our_operators():
    def policy(context, operator, *args, **kwargs):
        is_product = operator is torch.ops.tilewise.linear.default
        return CheckpointPolicy.MUST_SAVE if is_product else CheckpointPolicy.PREFER_RECOMPUTE

    model, x = Model(), randn(5, 7, grad=True)
    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    y = checkpoint(lambda x: F.silu(model(x)), x, use_reentrant=False, context_fn=contexts)
    with recording() as launches:
        found = torch.autograd.grad(y.sum(), x)
    assert names(launches)[:2] == ["wave", "activate"]
    assert_close(found, torch.autograd.grad(F.silu(model(x)).sum(), x))


def test_the_profiler_shows_each_by_name(runs_kernels):
    model, x = Model(), randn(5, 7)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for _ in range(4):
            model(x).sum().backward()
    counts = {event.key: event.count for event in profile.key_averages() if event.key.startswith("tilewise::")}
    assert counts == {f"tilewise::{name}{way}": 4 for name in ("linear", "wave") for way in ("", "_backward")}


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"forward": None}, r"Mine must define forward\(self, \*inputs, out\)"),
        ({"reference": None}, r"Mine must define reference"),
        ({"forward": lambda self, x: None}, r"Mine.forward takes \(x\), but must take 2 tensors"),
        ({"forward": lambda self, x, out: 2 * x}, "Mine.forward returned a new tensor"),
        ({"forward": lambda self, x, out, *, stream: None}, "Mine.forward asks for stream="),
        ({"backward": lambda self, dy, dx: None}, r"Mine.backward takes \(dy, dx\), but must take 3"),
        ({"backward": lambda self, dy, x, dx: 2 * dy}, "Mine.backward returned a new tensor"),
        ({"reference": lambda self, x: 2.0}, "Mine.reference must return a tensor"),
        ({"reference": lambda self, x: x * x.max().item()}, "Mine.reference cannot run on meta tensors"),
        ({"reference": lambda self, x: x[x > 0]}, "Mine.reference cannot run on meta tensors"),
        ({"outputs": lambda self, x: x.shape}, "Mine.outputs must return a tilewise.Spec"),
        ({"keep": lambda self, wanted, x, out: [x + 1]}, "Mine.keep must choose among"),
        ({"__annotations__": {"strided": bool}}, "Mine.strided is one of Op's declarations"),
        ({"forward": lambda self, x, out: wave_backward_kernel[(1,)](x)}, "is missing its argument x_ptr"),
    ],
)
def test_a_mistake_names_the_method(members, message):
    with pytest.raises((TypeError, NotImplementedError), match=message):
        op_with(**members)()(randn(3, grad=True)).sum().backward()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: Wave()(x), "missing its argument y"),
        (lambda x: Wave()(x, x, x), r"takes \(x, y\), but got 3"),
        (lambda x: Wave()(x, 2.0), "A number is a field of Wave"),
        (lambda x: Wave()(x, x, rate=2.0), r"Settings go to Wave\(...\)"),
        (lambda x: Wave(x)(x, x), "got a tensor as a setting"),
        (lambda x: Wave([1.0])(x, x), "give a tuple"),
    ],
)
def test_a_wrong_call_says_what_to_change(call, message):
    with pytest.raises(TypeError, match=message):
        call(randn(3))


def test_outside_an_op_triton_is_as_ever():
    x, out = randn(64), torch.empty(64, device=DEVICE)
    with recording() as launches:
        wave_kernel.fn[(1,)](x, x, out, 64, 1.0, BLOCK=64)
    assert not launches
    assert_close(out, x * x.sin())
