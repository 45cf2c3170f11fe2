"""Choosing cases, and keeping runs."""

import os
import sys
from pathlib import Path

import pytest
import torch

from tilewise.benchmarks import BenchmarkError, Case, Goal, load, run, suites
from tilewise.benchmarks.report import tables
from tilewise.benchmarks.run import provenance, runner
from tilewise.benchmarks.run.plan import Selection, plan
from tilewise.benchmarks.run.workload import Inputs

pytestmark = pytest.mark.usefixtures("no_plots")
THREE = [Case(n=n) for n in (64, 128, 256)]


def planned(name="linear", on_gpu=True, **selection):
    return [row for task in plan(suites.load([name]), Selection(**selection), on_gpu)[0] for row in task.rows]


def statuses(results):
    return [row.status for row in results.rows if row.provider == "ours"]


@pytest.mark.parametrize("name", suites.names())
def test_built_in_suites_are_complete(name):
    (suite,) = suites.load([name])
    by_role = {role: [case for case in suite.cases if case.role == role] for role in ("report", "tune", "small")}
    assert suite.name == name and suite.description and suite.goals and by_role["small"]
    assert sum(case.autotune for case in by_role["report"]) >= 3
    tuned = [(case.dtype, case.parameters) for case in by_role["tune"]]
    assert not [case for case in by_role["report"] if (case.dtype, case.parameters) in tuned]
    assert all(goal.keys for goal in plan([suite], Selection(), on_gpu=True)[1][0].goals)


@pytest.mark.parametrize("name", suites.names())
def test_a_quick_run_measures_what_each_goal_needs(name):
    tasks, (record,) = plan(suites.load([name]), Selection(quick=True), on_gpu=True)
    planned = {(*row.key, row.provider) for task in tasks for row in task.rows}
    for goal in record.goals:
        assert goal.keys and all((*key, goal.provider) in planned for key in goal.keys)
    compiled = [list(row[:3]) for row in planned if row[3] == "compile"]
    assert compiled == (record.goals[0].keys[:1] if record.goals[0].against in ("best", "compile") else [])


def test_every_model_is_compiled_on_a_gpu_unless_that_is_turned_off():
    def compiled(**selection):
        return {(row.case, row.dtype) for row in planned("models", **selection) if row.provider == "compile"}

    assert compiled() == {(row.case, row.dtype) for row in planned("models")}
    assert not compiled(compile="none") and not compiled(on_gpu=False) and not compiled(providers=["eager"])


def test_a_suite_s_own_compile_comes_last(toy, doubler, card, timer, tmp_path):
    results = run(toy(cases=THREE, more={"compile": doubler("compile", 3)}), out=tmp_path, timer=timer, budget=0)
    assert [row.provider for row in results.rows if row.status == "ok"] == ["ours", "eager"]


def test_a_quick_verdict_says_that_it_is_of_a_sample(toy, timer, tmp_path):
    cases = [Case(n=64, autotune=True), Case(n=128), Case(n=256)]
    goals = [Goal("all", 2, against="eager"), Goal("last", 3, against="eager", where=lambda case: case.n == 256)]
    results = run(toy(cases=cases, goals=goals), out=tmp_path, timer=timer, quick=True)
    assert [line[3:] for line in tables.goals(results).rows if line[2] == "device time"] == [
        ["met on a sample", "2.00x eager in 2 cases, of 3"],
        ["missed", "2.00x eager in 1 case"],
    ]


def test_shapes_dtypes_and_providers_can_be_chosen():
    rows = planned(shapes=["rows=5, out=7,features=9"], dtypes=["fp16", "float32"], providers=["compile"], quick=True)
    assert [(row.dtype, row.provider) for row in rows] == [
        (dtype, provider) for dtype in ("float16", "float32") for provider in ("tilewise", "eager", "compile")
    ]
    assert {(row.case, row.flops) for row in rows} == {("rows=5 out=7 features=9", 6 * 5 * 7 * 9)}
    assert {row.case for row in planned(cases=["llama"])} == {"Llama 8192x4096x4096", "Llama 1x4096x4096"}
    assert planned("pointwise", shapes=["op=mish,rows=3"])[0].parameters == {"op": "mish", "rows": 3, "width": 11008}
    assert not {row.case for row in planned(tuning=True)} & {row.case for row in planned()}
    assert len({row.case for row in planned(quick=True)}) == 3
    assert {row.provider for row in planned("linear-fp32", on_gpu=False)} == {"tilewise", "eager"}


@pytest.mark.parametrize(
    ("selection", "message"),
    [
        *[({"shapes": [s]}, "whose shapes read rows=4096,out=768") for s in ("64x3", "", "m=3", "rows=-1", "rows=1.5")],
        ({"dtypes": ["int8"]}, "no dtype 'int8'"),
        ({"cases": ["nothing"]}, "no case's name holds 'nothing'"),
        ({"cases": "BERT"}, "must be a list of strings"),
        ({"providers": ["cublas"]}, "no provider 'cublas'"),
        ({"providers": ["compile"], "on_gpu": False}, "cannot run here"),
    ],
)
def test_a_bad_selection_is_named(selection, message):
    with pytest.raises(BenchmarkError, match=message):
        planned(**selection)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"providers": {"ours": abs}}, "an 'eager' one"),
        ({"providers": {"eager": abs, "ours": abs}}, "under test first"),
        ({"cases": [Case(n=1), Case(n=1)]}, "share the name 'n=1'"),
        ({"passes": "forward"}, "passes must be among"),
        ({"goals": [Goal("", 1, against="typo")]}, "names 'typo'"),
        ({"sweep": "m"}, "no case has the parameter 'm'"),
    ],
)
def test_a_bad_declaration_is_named(toy, changes, message):
    with pytest.raises(ValueError, match=message):
        toy(**changes)


def test_no_run_overwrites_another(toy, timer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(3):
        run(toy(), timer=timer)
    files = sorted(Path("results").glob("*/results.json"))
    before = files[0].read_bytes()
    with pytest.raises(BenchmarkError, match="already holds a run"):
        run(toy(), out=files[0].parent, timer=timer)
    assert (len(files), files[0].read_bytes()) == (3, before)


def test_a_budget_stops_the_run_and_resuming_measures_only_the_rest(toy, timer, tmp_path):
    assert statuses(run(toy(cases=THREE), out=tmp_path, timer=timer, budget=0)) == ["ok", "not run", "not run"]
    assert "incomplete: 4 of its 6 rows" in (tmp_path / "report.md").read_text()
    results = load(tmp_path / "results.json")
    results.rows[0].p20_ms = 0.5  # which measuring again would not give
    results.save(tmp_path / "results.json")
    results = run(toy(cases=THREE), toy("other"), out=tmp_path, timer=timer, resume=True)
    assert [row.p20_ms for row in results.rows if row.provider == "ours"] == [0.5, 1, 1, 1]
    assert run(toy("other"), out=tmp_path, timer=timer, resume=True) == results


def test_under_a_budget_the_suites_take_turns(toy, timer, tmp_path):
    order = []

    def suite(name):
        return toy(name, cases=THREE[:2], inputs=lambda case: order.append(name) or (case.randn(case.n),))

    run(suite("a"), suite("b"), out=tmp_path, timer=timer, budget=1e6)
    assert order == ["a", "b", "a", "b"]


def test_an_interrupted_run_keeps_its_rows(toy, timer, tmp_path):
    interrupted = []

    def inputs(case):
        if case.n == 256 and not interrupted:
            interrupted.append(True)
            assert statuses(load(tmp_path / "results.json")) == ["ok", "ok", "not run"]  # as a kill would leave it
            raise KeyboardInterrupt
        return (case.randn(case.n),)

    with pytest.raises(KeyboardInterrupt):
        run(toy(cases=THREE, inputs=inputs), out=tmp_path, timer=timer)
    assert statuses(run(toy(cases=THREE, inputs=inputs), out=tmp_path, timer=timer, resume=True)) == ["ok"] * 3


def test_resuming_refuses_to_mix_set_ups(toy, timer, tmp_path):
    run(toy(cases=[Case("a", n=64)]), out=tmp_path, timer=timer)
    with pytest.raises(BenchmarkError, match="parameters of case 'a' have changed"):
        run(toy(cases=[Case("a", n=32)]), out=tmp_path, timer=timer, resume=True)
    timer.name = "Another GPU"
    with pytest.raises(BenchmarkError, match="gpu was Pretend GPU, and is now Another GPU"):
        run(toy(), out=tmp_path, timer=timer, resume=True)


def test_resuming_beside_a_live_run_is_refused(toy, timer, tmp_path):
    def inputs(case):
        with pytest.raises(BenchmarkError, match="another process is running"):
            run(toy("other"), out=tmp_path, timer=timer, resume=True)
        return (case.randn(case.n),)

    assert statuses(run(toy(inputs=inputs), out=tmp_path, timer=timer)) == ["ok"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["report.md", "results.json"]


SUITE = """
import triton, triton.language as tl
from tilewise.benchmarks import Case, Suite

SETTINGS, FACTOR, calls = {"scale": 1}, tl.constexpr(2), []

@triton.jit
def inner(x):
    return x * FACTOR

@triton.jit
def kernel(x):
    return inner(x) + 0

class Layer:
    @staticmethod
    def forward(x):
        return 2 * x

def ours(x, unused=kernel):
    from beside_the_suite import same
    calls.append(x)
    return same(Layer.forward(x)) * SETTINGS["scale"]

suite = Suite("mine", inputs=lambda case: (case.randn(8),), providers={"ours": ours, "eager": lambda x: 2 * x},
              cases=[Case("a")])
"""


@pytest.fixture
def user_files(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(SUITE)
    (tmp_path / "beside_the_suite.py").write_text("def same(x):\n    return x\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield str(tmp_path / "mine.py")
    sys.modules.pop("beside_the_suite", None)


@pytest.mark.parametrize("file", ["mine.py", "beside_the_suite.py"])
def test_resuming_refuses_a_changed_file_even_one_that_is_imported_late(user_files, timer, tmp_path, file):
    for resume in (False, True):
        assert statuses(run(*suites.load([user_files]), out=tmp_path / "run", timer=timer, resume=resume)) == ["ok"]
    del sys.modules["beside_the_suite"]
    before = (tmp_path / "run" / "results.json").read_bytes()
    (tmp_path / file).write_text((tmp_path / file).read_text().replace("return x", "return -x"))
    with pytest.raises(BenchmarkError, match=f"the code in .*{file} has changed"):
        run(*suites.load([user_files]), out=tmp_path / "run", timer=timer, resume=True)
    assert (tmp_path / "run" / "results.json").read_bytes() == before


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        ("x * FACTOR", "x + FACTOR", False),
        ("constexpr(2)", "constexpr(3)", False),
        ('"scale": 1', '"scale": 2', False),
        ("return 2 * x", "return 3 * x", False),
        ("randn(8)", "randn(9)", False),
        ("class Layer", "resume = True\nclass Layer", True),
    ],
)
def test_the_code_of_a_script_or_notebook_is_compared_function_by_function(user_files, tmp_path, old, new, is_same):
    (first,) = suites.load([user_files])
    digest = provenance.digest_of(first)
    first.providers["ours"](torch.ones(1))
    assert provenance.digest_of(first) == digest
    (tmp_path / "copy.py").write_text(SUITE.replace(old, new))
    assert (provenance.digest_of(*suites.load([str(tmp_path / "copy.py")])) == digest) == is_same


def test_resuming_refuses_another_provider_of_the_same_name(toy, doubler, timer, tmp_path):
    run(toy(), out=tmp_path, timer=timer)
    with pytest.raises(BenchmarkError, match="the code of suite 'toy' has changed"):
        run(toy(more={"ours": doubler("ours", 1, 3, slope=3)}), out=tmp_path, timer=timer, resume=True)


def test_a_first_save_that_fails_leaves_the_folder_free(toy, timer, tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "replace", full_disk)
        run(toy(), out=tmp_path, timer=timer)
    assert not list(tmp_path.iterdir())
    assert statuses(run(toy(), out=tmp_path, timer=timer)) == ["ok"]


def test_without_a_gpu_or_the_interpreter_the_error_says_what_to_do(toy, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "INTERPRETING", False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(BenchmarkError, match="set TRITON_INTERPRET=1"):
        run(toy(cases=[Case(n=64, role="small")]), out=tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_copies_keep_layout_ties_and_parameters():
    view, weight = torch.randn(9, 9)[1::2, 3:], torch.nn.Parameter(torch.randn(3))
    x, named = Inputs((view, {"a": weight, "b": weight, "stride": 2})).copy().arguments
    assert (x.stride(), x.storage_offset()) == (view.stride(), view.storage_offset())
    assert torch.equal(x, view) and x.data_ptr() != view.data_ptr() and not x.requires_grad
    assert named["a"] is named["b"] is not weight and type(named["a"]) is torch.nn.Parameter and named["stride"] == 2
