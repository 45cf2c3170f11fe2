"""Runs without a GPU: full-size cases are counted, and small ones checked."""

import weakref
from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl

from helpers import Operators, needs_interpreter
from tilewise import convert, explain
from tilewise.benchmarks import Case, Goal, Provider, Suite, load, run, suites
from tilewise.benchmarks.report import tables
from tilewise.benchmarks.report.analysis import sections
from tilewise.benchmarks.suites import models
from tilewise.kernels.costs import as_on_h100
from tilewise.nn import functional as F

pytestmark = [needs_interpreter, pytest.mark.usefixtures("no_plots")]


def test_counts_of_a_linear_layer(tmp_path):
    (suite,) = suites.load(["linear"])
    results = run(replace(suite, passes=["forward", "backward"]), out=tmp_path, shapes=["rows=64,out=32,features=64"])
    counts = [(row.status, row.launches, row.multiplies, row.saved_bytes) for row in results.rows]
    product, x, weight, y = 64 * 32 * 64, 2 * 64 * 64, 2 * 32 * 64, 2 * 64 * 32
    assert counts[:2] == [("ok", 1, product, None)] * 2
    assert counts[2][::3] == ("ok", x + weight) and counts[3] == ("ok", 3, 2 * product, x + weight)
    assert [row.peak_bytes for row in results.rows[:2]] == [y, y]
    assert results.rows[1].bytes_moved == x + weight + y + 2 * 32
    assert all(row.median_ms is row.host_us is None and 0 < row.error < 2**-7 for row in results.rows)
    assert (tmp_path / "report.md").read_text().startswith("# Benchmark report\n\n**The work of 1 case was counted")


@triton.jit
def double_kernel(x_ptr, y_ptr):
    tl.store(y_ptr + tl.arange(0, 64), 2 * tl.load(x_ptr + tl.arange(0, 64)))


def test_peak_memory_follows_frees_and_plain_triton_is_counted(toy, tmp_path):
    def bare(x):
        double_kernel[(1,)](x, y := torch.empty_like(x))
        return y

    def in_place(x):
        return x.mul_(2)  # which must not reach the providers after it

    more = {"in place": in_place, "chain": lambda x: 2 * F.relu(F.relu(F.relu(x))), "bare": bare}
    suite = toy(more=more, inputs=lambda case: (torch.rand(64),), cases=[Case("a", role="small")])
    found = [(row.status, row.launches, row.peak_bytes) for row in run(suite, out=tmp_path).rows[2:]]
    assert found == [("ok", 1, 0), ("ok", 4, 2 * 256), ("ok", 1, 256)]


def test_a_model_s_parameters_get_gradients_and_do_not_count_as_saved(tmp_path):
    def model(case):
        return torch.nn.Sequential(torch.nn.Conv1d(4, 4, 3, groups=2), torch.nn.BatchNorm1d(4))

    def step(case):
        skeleton = model(case)
        return lambda state, x: torch.func.functional_call(skeleton, state, x)

    suite = Suite(
        "model",
        inputs=lambda case: (model(case).state_dict(keep_vars=True), case.randn(2, 4, 10)),
        providers={"ours": Provider(build=step), "eager": Provider(build=step)},
        cases=[Case("tiny", dtype=torch.float32, role="small")],
        passes=["forward+backward"],
        grad_output=lambda case, dy: dy.tril(),
    )
    row = run(suite, out=tmp_path).rows[0]
    assert (row.status, row.multiplies) == ("ok", 3 * (2 * 4 * 8) * (2 * 3)) and 0 < row.error < 1e-5
    assert row.saved_bytes == 4 * (2 * 4 * 10 + 2 * 4 * 8 + 4 * 4)  # both layers' inputs, and the statistics


@pytest.mark.parametrize("name", ["latency", "linear-fp32", "pointwise"])
def test_built_in_suites_are_right(name, tmp_path):
    rows = run(*suites.load([name]), out=tmp_path, quick=name != "pointwise").rows
    assert {(row.status, row.message) for row in rows} == {("ok", "")}
    assert all(row.launches if row.counted else row.error is not None and row.launches is None for row in rows)
    assert {row.counted for row in rows} == {True, False}


def test_a_full_size_shape_is_counted_and_not_interpreted(tmp_path):
    M, N, K = 2**20, 2**14, 2**13
    ours, eager = run(*suites.load(["linear"]), out=tmp_path, shapes=[f"rows={M},out={N},features={K}"]).rows[:2]
    least = 2 * (M * K + N * K + M * N)
    for row in (ours, eager):
        assert (row.status, row.error, row.launches, row.peak_bytes) == ("ok", None, 1, 2 * M * N)
        assert (row.least_bytes, row.bytes_moved) == (least, least + 2 * N)
        assert row.least_multiplies == M * N * K <= row.multiplies < 1.02 * M * N * K
    assert ours.busy_sms > 0.99 and eager.busy_sms is None
    assert "The work of 1 case was counted, as an H100 would run it. No result was checked." in tables.claim(
        load(tmp_path / "results.json")
    )


def test_zero_rows_spare_their_share_of_the_multiplies(tmp_path):
    results = run(*suites.load(["zero-rows"]), out=tmp_path, cases=["8192x4096x4096 75%"])
    rows, dense = {row.provider: row for row in results.rows}, 2 * 8192 * 4096 * 4096
    assert rows["eager"].multiplies == dense == 4 * rows["gathered"].multiplies == 4 * rows["eager"].least_multiplies
    assert dense / 4 <= rows["tilewise"].multiplies < dense / 3 and rows["tilewise-dense"].multiplies >= dense


def test_a_model_is_counted_at_full_size_as_explain_counts_it(tmp_path):
    (suite,) = suites.load(["models"])
    (case,) = [case for case in suite.cases if case.name == "ResNet-18"]
    ours, eager = run(replace(suite, cases=[case]), out=tmp_path).rows
    with torch.device("meta"):
        model, ((x,), _) = convert(models.model_of(case)), models.batch_of(case)
    assert ours.bytes_moved == pytest.approx(explain(model, x).step.bytes, rel=1e-3)  # which has no loss
    assert eager.multiplies == pytest.approx(32 * (3 * 1.814e9 - 0.118e9), rel=1e-3)  # the first layer has no dx
    assert eager.least_bytes < ours.bytes_moved < eager.bytes_moved and 1e8 < ours.saved_bytes < ours.peak_bytes


def test_counting_holds_no_result_that_a_model_s_caller_drops():
    class Block(torch.nn.ModuleList):
        def forward(self, x):
            return self[0](x).sin()

    model = convert(Block([torch.nn.Linear(4, 4, device="meta")]))
    with as_on_h100(), torch.no_grad():
        results = [weakref.ref(model(torch.empty(2, 4, device="meta"))) for _ in range(2)]
    assert results[1]() is None


def test_code_that_reads_values_is_not_counted_and_a_mistake_fails(toy, tmp_path):
    more = {"ours": lambda x: x * (2 if x.isfinite().all() else 0), "mistaken": lambda x: x @ x[1:]}
    cases = [Case("a", n=2**30), Case("a", n=64, role="small")]
    rows = run(toy(more=more, cases=cases), out=tmp_path).rows
    assert [(row.case, row.status, row.launches) for row in rows if row.provider != "eager"] == [
        (case, status, None) for case in ("a", "small a") for status in ("ok", "failed")
    ]
    assert rows[0].message.startswith("not counted: ") and rows[3].error == 0


def test_the_report_has_wins_and_losses_and_goals_at_full_size(toy, tmp_path):
    more = {"ours": lambda x: 2 * x if len(x) < 2**24 else x.neg().neg() * 2}
    goals = [Goal("no more memory", 1, against="eager", of="peak", each=True), Goal("fast", 2, against="eager")]
    cases = [Case(n=2**22), Case(n=2**24), Case(n=64, role="small")]
    results = run(toy(more=more, cases=cases, goals=goals), out=tmp_path)
    assert tables.summary(results).rows[0][:4] == ["toy", "2", "1.73x", "1.73x"]
    assert [line[5] for line in tables.details(*sections(results)).rows[:4:2]] == ["1.00x", "3.00x"]  # over the least
    assert tables.losses(results).rows[0] == ["toy", "launches", "n=16777216", "3", "1", "1 of 2"]
    assert [line[3] for line in tables.goals(results).rows] == ["missed", "not measured"]
    assert "agree with float64 in 1 of 1 checks" in tables.claim(results)


def test_a_small_case_keeps_the_name_that_its_suite_reads(toy, tmp_path):
    cases = [Case("a", n=2**30), Case("a", n=4, role="small")]
    suite = toy(inputs=lambda case: (case.randn({"a": case.n}[case.name]),), cases=cases)
    rows = run(suite, out=tmp_path).rows[::2]
    assert [(row.case, row.status, row.error) for row in rows] == [("a", "ok", None), ("small a", "ok", 0)]


def test_changing_lengths_are_new_at_every_call_and_add_up_to_as_many_tokens(monkeypatch):
    (case,) = [case for case in models.FULL_SIZE if "lengths" in case.parameters]
    lengths, tokens = [], torch.zeros(case.batch, case.length)
    monkeypatch.setattr(models, "model_of", lambda case: torch.nn.Identity())
    monkeypatch.setattr(models.Loss, "forward", lambda self, x, labels: lengths.append(x.shape[1]) or 0)
    changing, fixed = models.step_of(case), models.step_of(models.suite.checked(case))
    for step in [changing] * 100 + [fixed] * 2:
        step({}, tokens, tokens, {})
    assert len(set(lengths[:200])) == 200 and lengths[200:202] == lengths[202:]
    assert {first + second for first, second in zip(lengths[::2], lengths[1::2], strict=True)} == {case.length}


def test_gpt_2_has_pytorch_s_fused_gelu():
    with torch.device("meta"):
        activation = models.gpt2(small=False, dropout=False).transformer.h[0].mlp.act
    x = torch.ones(4)
    with Operators() as operators:
        activation(x)
    assert operators.computing == ["gelu"]
