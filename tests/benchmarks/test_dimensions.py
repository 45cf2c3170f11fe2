"""An Op's cases in its author's words: named dimensions, and its settings."""

from types import SimpleNamespace

import pytest
import torch

import tilewise
from helpers import needs_interpreter
from tilewise.benchmarks import BenchmarkError, run
from tilewise.benchmarks.op_suite import suite_of
from tilewise.benchmarks.run import sweeps
from tilewise.benchmarks.run.provenance import digest_of
from wave_op import Wave, op_with, scale

pytestmark = pytest.mark.usefixtures("no_plots")


class Attention(tilewise.Op):
    causal: bool = False

    dtypes = (torch.bfloat16,)
    cases = ({"seq": 8, "heads": 2}, {"seq": 512}, {"seq": 512, "causal": True})

    def input_shapes(self, seq, heads=4, dim=16):
        return [(1, heads, seq, dim)] * 3

    def reference(self, q, k, v):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=self.causal)

    def forward(self, q, k, v, out):
        for _ in range(1 + self.causal):
            scale(v, out, 1.0)


def point(op, *swept):
    suite = suite_of(op)
    (found,) = sweeps.points(suite, suite.cases[:1], sweeps.parse(swept))
    ours, eager = (suite.provider(name).function_for(found.case) for name in suite.providers)
    return SimpleNamespace(ours=ours, eager=eager, shapes=[x.shape for x in suite.inputs(found.case)])


def test_a_case_is_named_by_what_it_gives_and_has_the_defaults_too():
    assert [(case.name, case.parameters) for case in suite_of(Attention()).cases if case.role != "tune"] == [
        ("seq=8 heads=2", {"seq": 8, "heads": 2, "dim": 16, "causal": False}),
        ("seq=512", {"seq": 512, "heads": 4, "dim": 16, "causal": False}),
        ("seq=512 causal=True", {"seq": 512, "heads": 4, "dim": 16, "causal": True}),
    ]
    assert {case.causal for case in suite_of(Attention(causal=True)).cases} == {True}


@needs_interpreter
def test_a_dimension_and_a_setting_are_swept(tmp_path):
    results = run(suite_of(Attention()), sweeps=["causal=False,True", "seq=1024:2048:x2"], out=tmp_path)
    ours = [row for row in results.table() if row["provider"] != "eager"]
    assert [(row["seq"], row["causal"], row["launches"], row["flops"], row["bytes"]) for row in ours] == [
        (seq, causal, 1 + causal, 4 * 64 * seq**2 / (1 + causal), 4 * 2 * 64 * seq)
        for seq in (1024, 2048)
        for causal in (False, True)
    ]
    assert (results.suites[0].sweep, results.suites[0].second_sweep) == ("seq", "causal")


def test_an_op_that_lists_shapes_sweeps_their_elements_and_its_settings():
    found, x = point(Wave(), "x[0],y[0]=3", "rate=0.5"), torch.tensor([1.0, 2.0])
    assert found.ours == Wave(rate=0.5) and found.shapes == [(3, 7), (3, 7)]
    assert torch.equal(found.eager(x, x), x * torch.sin(x / 2))


def test_activations_and_dtypes_go_by_name_and_shapes_may_depend_on_settings():
    settings = {"act": tilewise.Activation | None, "sums": torch.dtype, "mode": str, "copies": int, "tolerance": float}
    defaults = {"act": tilewise.activations.relu, "sums": torch.float32, "mode": "a", "copies": 1, "tolerance": 0.5}
    cls = op_with(__annotations__=settings, **defaults, cases=[{"n": 4}], input_shapes=lambda op, n: [(op.copies, n)])
    ours = point(cls(), "act=gelu", "sums=float16").ours
    assert (ours.act.name, ours.sums, ours.tolerance) == ("gelu", torch.float16, 0.5)
    found = point(cls(), "mode=float16", "copies=3")
    assert (found.ours.mode, found.shapes) == ("float16", [(3, 4)])
    assert suite_of(cls()).cases[0].tolerance == 0


def test_a_resumed_run_would_notice_other_settings():
    assert digest_of(suite_of(Wave())) == digest_of(suite_of(Wave())) != digest_of(suite_of(Wave(rate=2.0)))


@pytest.mark.parametrize(
    ("cases", "input_shapes", "message"),
    [
        ([{"n": 4}], None, r"Dicts of dimensions need input_shapes\(\)"),
        ([], lambda op, n: [(n,)], r"must list dicts, each with the dimensions of input_shapes \(n\)"),
        ([[(4,)]], lambda op, n: [(n,)], r"must list dicts.* but has \[\(4,\)\]"),
        ([{"n": 4}, {}], lambda op, n: [(n,)], "must list dicts.* but has {}"),
        ([{"n": 4, "m": 4}], lambda op, n: [(n,)], "must list dicts.* but has {'n': 4, 'm': 4}"),
        ([{"n": 4}], lambda op, n: (n, n), r"must return a list with a shape for each of \(x\), but gave \(4, 4\)"),
        ([{"large": 4}], lambda op, large: [(large,)], "cannot call a dimension 'large'"),
    ],
)
def test_mistakes_are_named(cases, input_shapes, message):
    with pytest.raises(BenchmarkError, match=message):
        suite_of(op_with(cases=cases, input_shapes=input_shapes)())
