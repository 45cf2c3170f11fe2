"""The check against float64 where rounding can cross a kink, and of a case that is timed with dropout."""

import pytest
import torch
from torch.nn import functional as F

from tilewise.benchmarks import Case, Provider, Suite, run, suites
from tilewise.benchmarks.run.checking import Judge
from tilewise.benchmarks.run.workload import Contender, flatten

pytestmark = pytest.mark.usefixtures("no_plots")


@pytest.fixture
def statuses(timer, tmp_path):
    def check(case, inputs, providers, **more):
        suite = Suite("s", inputs=inputs, providers=providers, cases=[case], passes=["forward+backward"], **more)
        return {row.provider: row.status for row in run(suite, out=tmp_path, timer=timer).rows}

    return check


def with_gradient(function, other):
    """`function`'s values, with `other`'s gradients."""

    def call(*inputs):
        y = other(*inputs)
        return function(*inputs).detach() + (y - y.detach())

    return call


@pytest.mark.parametrize("after", [lambda y: y, torch.neg], ids=["last", "inside"])
@pytest.mark.parametrize("activation", [F.relu, F.relu6, lambda x: x.clamp_(min=0)], ids=["relu", "relu6", "clamp"])
def test_wrong_gradients_are_caught_although_eager_crosses_the_kink(statuses, activation, after):
    def block(x, residual, activation=activation):
        return after(activation(F.batch_norm(3 * x, None, None, training=True) + residual))

    providers = {
        "fused": lambda x, residual: block(x.float(), residual.float()).to(x.dtype),
        "eager": block,
        "zeros": with_gradient(block, lambda *inputs: 0 * block(*inputs)),
        "no mask": with_gradient(block, lambda *inputs: block(*inputs, activation=lambda x: x)),
        "too small": with_gradient(block, lambda *inputs: 0.7 * block(*inputs)),
    }
    found = statuses(Case("a"), lambda case: [case.randn(8, 8, 16, 16) for _ in range(2)], providers)
    assert list(found.values()) == ["ok", "ok", "wrong", "wrong", "wrong"]


def as_tf32(x):
    rounded = ((x.detach().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
    return x + (rounded - x.detach())


@pytest.mark.parametrize("after", [lambda y: y, torch.neg], ids=["last", "inside"])
def test_a_right_tf32_convolution_is_right_where_eager_used_float32(statuses, after):
    def eager(x, w):
        return after(F.relu(F.conv2d(x, w)))

    providers = {
        "tf32": lambda x, w: eager(as_tf32(x), as_tf32(w)),
        "eager": eager,
        "bfloat16": lambda x, w: eager(x.bfloat16(), w.bfloat16()).float(),
        "zeros": with_gradient(eager, lambda x, w: 0 * eager(x, w)),
    }
    case = Case("a", dtype=torch.float32, tolerance=2e-3)
    found = statuses(case, lambda case: (case.randn(4, 8, 32, 32), case.randn(16, 8, 3, 3)), providers)
    assert list(found.values()) == ["ok", "ok", "wrong", "wrong"]


def test_a_case_is_checked_without_its_dropout_and_timed_with_it(statuses, card):
    def provider(factor=2, when_dropping=1.0):
        def build(case):
            def call(x):
                card.work(case.rate, 1)
                return F.dropout(factor * x, case.rate) * (when_dropping if case.rate else 1.0)

            return call

        return Provider(build=build)

    providers = {"ours": provider(), "eager": provider(), "wrong": provider(3), "nan": provider(2, torch.nan)}
    found = statuses(Case(rate=0.5), lambda case: (case.randn(64),), providers, checked=lambda c: c.with_(rate=0))
    assert list(found.values()) == ["ok", "ok", "wrong", "wrong"]
    assert {node.name for nodes in card.replays for node in nodes} == {0.5}


@pytest.mark.parametrize("model", ["gpt2", "llama"])
def test_a_language_model_s_oracle_is_its_whole_step_and_attention_gets_no_mask(model, monkeypatch):
    (suite,) = suites.load(["models"])
    case = next(case for case in suite.cases if (case.role, case.model) == ("small", model))
    eager = Contender(suite, case, suite.provider("eager"), "cpu")
    inputs = eager.make_inputs()
    exact = Judge(eager, "forward+backward", inputs).exact
    calls, attention = [], F.scaled_dot_product_attention
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *a, **k: calls.append(k) or attention(*a, **k))
    monkeypatch.setattr("transformers.masking_utils.is_tracing", lambda *_: True)  # as under capture
    found = flatten(eager.prepare("forward+backward", inputs.double())())
    torch.testing.assert_close(found, exact, rtol=1e-5, atol=1e-7)
    assert found[0].shape == () and {(call["attn_mask"], call["is_causal"]) for call in calls} == {(None, True)}
