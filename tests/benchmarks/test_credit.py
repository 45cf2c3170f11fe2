"""A row's figures are those of the code that it names: not its reference's, nor work that nothing does."""

import json
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as attention

import tilewise
from helpers import needs_interpreter
from tilewise import kernels
from tilewise.benchmarks import Case, Goal, Provider, Suite, load, run
from tilewise.benchmarks.op_suite import suite_of
from tilewise.benchmarks.report import comparison, tables
from tilewise.kernels.costs import Tally, as_on_h100
from tilewise.kernels.runtime import pinned
from tilewise.nn import functional as F
from wave_op import Wave, op_with, scale

pytestmark = [needs_interpreter, pytest.mark.usefixtures("no_plots")]


def suite(ours, eager=lambda x: 2 * x, dtype=torch.float32, role="report", **more):
    cases = [Case(n=n, dtype=dtype, role=role) for n in (8, 16)]
    return Suite(
        "s", inputs=lambda case: case.randn(case.n), providers={"ours": ours, "eager": eager}, cases=cases, **more
    )


def ours(results):
    return [row for row in results.rows if row.provider != "eager"]


def statuses(results):
    return [row.status for row in ours(results)]


@pytest.mark.parametrize("role", ["report", "small"])
def test_a_wrong_op_passes_no_check_by_its_reference(tmp_path, role):
    wrong = op_with(dtypes=(torch.float32,), forward=lambda self, x, out: scale(x, out, 3.0))()
    results = run(suite(wrong, dtype=torch.bfloat16, role=role), out=tmp_path)
    assert statuses(results) == ["reference"] * 2 and not any(row.is_broken for row in results.rows)
    assert {(row.error, row.launches, row.peak_bytes) for row in ours(results)} == {(None, None, None)}
    assert "No result was checked. Left out: 2 rows in which the reference ran" in tables.claim(results)
    assert "counted" not in tables.claim(results) and tables.summary(results).rows[0][1] == "0"


@pytest.mark.parametrize("declines", ["serves", "shortcut"])
def test_the_sizes_that_an_op_declines_enter_no_figure(tmp_path, card, timer, declines):
    def timed(function, ms):
        return lambda x: card.work("", ms * len(x)) or function(x)

    ways = {"serves": lambda self, x: len(x) <= 8, "shortcut": lambda self, x: None if len(x) <= 8 else 2 * x}
    op = op_with(**{declines: ways[declines]})()
    declared = suite(timed(op, 1), lambda x: card.work("", 16) or 2 * x, goals=[Goal("fast", 1, against="eager")])
    results = run(declared, out=tmp_path / "timed", timer=timer)
    assert statuses(results) == ["ok", "reference"] and ours(results)[1].median_ms is None
    assert "2.00x (s)" in tables.claim(results) and "1 of 1 checks" in tables.claim(results)
    assert {row[3] for row in tables.goals(results).rows} == {"not measured"}
    assert [row["speedup"] for row in results.table() if row["status"] == "reference"] == [None]
    assert statuses(run(declared, out=tmp_path / "swept", sweeps={"n": [4, 32]})) == ["ok", "reference"]


def test_the_status_is_stored_in_format_3_and_resumed(tmp_path):
    declared = suite(op_with(serves=lambda self, x: len(x) <= 8)())
    run(declared, out=tmp_path)
    stored = json.loads((tmp_path / "results.json").read_text())
    assert stored["format"] == 3 and {row["status"] for row in stored["rows"]} == {"ok", "not run"}
    assert statuses(load(tmp_path)) == statuses(run(declared, out=tmp_path, resume=True)) == ["ok", "reference"]
    assert len(comparison.compare(load(tmp_path), load(tmp_path)).unmatched) == 1


def test_a_backward_pass_by_the_reference(tmp_path):
    op = op_with(cases=[[(8,)]])()
    results = run(suite(op, passes=("forward", "forward+backward")), out=tmp_path)
    assert statuses(results) == ["ok", "reference"] * 2
    assert suite_of(op).passes == ("forward",) and "forward+backward" in suite_of(Wave()).passes


def test_other_kernels_do_not_cover_for_the_op_under_test(tmp_path):
    op = op_with(serves=lambda self, x: False)()
    assert statuses(run(suite(lambda x: tilewise.add(op(x) / 2, x)), out=tmp_path)) == ["reference"] * 2


@pytest.mark.parametrize("relu", [F.relu, lambda x: kernels.activate(x, "relu")])
def test_built_in_ops_that_fall_back_wholly_or_in_part(tmp_path, relu):
    def partly(x):
        with tilewise.disabled():
            x = relu(x)
        return relu(x)

    wholly = run(suite(Provider(relu, context=tilewise.disabled), torch.relu), out=tmp_path / "wholly")
    assert statuses(wholly) == ["reference"] * 2
    row, _ = ours(run(suite(partly, torch.relu), out=tmp_path / "partly"))
    assert (row.status, row.message) == ("ok", "the reference of Activate did a part of the work")


@pytest.mark.parametrize(
    ("family", "own", "ours_", "theirs", "shape"),
    [
        ("matmul", "pointer", F.linear, torch.nn.functional.linear, (16, 16)),
        ("convolution", "implicit", F.conv1d, torch.nn.functional.conv1d, (16, 16, 3)),
    ],
)
def test_a_row_says_that_pytorchs_algorithm_ran(tmp_path, family, own, ours_, theirs, shape):
    declared = Suite(
        "s",
        inputs=lambda case: (case.randn(*shape), case.randn(*shape)),
        providers={"ours": ours_, "eager": theirs},
        cases=[Case("one")],
        goals=[Goal("lean", 0.01, against="eager", of="peak")],
    )
    run(declared, sweeps={f"{family}.algorithm": [own, "pytorch"]}, out=tmp_path / "swept")
    results = load(tmp_path / "swept")
    assert [(row.status, row.by_pytorch, row.message) for row in ours(results)] == [
        ("ok", False, ""),
        ("ok", True, "a product or convolution was PyTorch's"),
    ]
    assert "In 1 of our 2 rows, a product or convolution was PyTorch's." in tables.claim(results)
    with pinned(family, algorithm="pytorch"):
        (goal,) = tables.goals(run(declared, out=tmp_path / "pinned")).rows
    assert goal[-1].endswith("in 1 case (1 with PyTorch's product or convolution)")


class Attention(tilewise.Op):
    causal: bool = True

    cases = ([(2, 3, 64, 16)] * 3,)

    def reference(self, q, k, v):
        return attention(q, k, v, is_causal=self.causal)

    def forward(self, q, k, v, out):
        scale(v, out, 1.0)

    def backward(self, dout, q, k, v, dq, dk, dv):
        scale(dout, dv, 1.0)


def test_causal_attention_has_half_the_flops():
    full, causal = (suite_of(Attention(causal)) for causal in (False, True))
    forward = 4 * 2 * 3 * 64 * 64 * 16
    assert full.flops(full.cases[0]) == (forward, 2 * forward)
    assert causal.flops(causal.cases[0]) == (forward / 2, forward)


@pytest.mark.parametrize(("queries", "keys", "scores"), [(64, 64, 2048), (32, 64, 512), (96, 64, 4096)])
def test_counted_causal_attention_of_any_shape(queries, keys, scores):
    q, k, v = (torch.empty(1, 1, *shape, device="meta") for shape in [(queries, 16), (keys, 16), (keys, 8)])
    with as_on_h100(), Tally() as tally:
        attention(q, k, v, is_causal=True)
    assert tally.total.multiplies == scores * (16 + 8)


def test_counting_charges_attention_no_copy_of_its_gradient(tmp_path):
    shape = (8, 4, 512, 64)
    declared = suite_of(Attention())
    cases = [case.with_(q=shape, k=shape, v=shape) for case in declared.cases if case.role == "report"]
    results = run(replace(declared, cases=cases), out=tmp_path)
    assert [row.launches for row in ours(results)] == [1, 2] * 2


def test_counted_16_bit_attention_has_its_querys_layout():
    q = torch.empty(2, 8, 4, 16, dtype=torch.bfloat16, device="meta")
    with as_on_h100():
        assert [attention(x, x, x).stride() for x in (q, q.transpose(1, 2))] == [q.stride(), q.transpose(1, 2).stride()]
