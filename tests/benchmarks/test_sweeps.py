"""From `--sweep` to rows."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from helpers import needs_interpreter, run_python
from tilewise.benchmarks import BenchmarkError, Case, cli, load, run, suites
from tilewise.benchmarks.run import runner, sweeps
from tilewise.benchmarks.run.plan import Selection, plan
from tilewise.benchmarks.run.supervisor import Watch
from tilewise.kernels.runtime import pinned, pins

pytestmark = pytest.mark.usefixtures("no_plots")


def planned(name, *swept, **selection):
    tasks, (record,) = plan(suites.load([name]), Selection(sweeps=swept, quick=True, **selection), on_gpu=False)
    return [task.rows[0].parameters for task in tasks], record


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("128:1024:x2", [128, 256, 512, 1024]),
        ("128:1000:x2", [128, 256, 512]),
        ("10:40:x1.5", [10, 15, 22, 34]),
        ("1e3:1e5:x10", [1000, 10000, 100000]),
        ("0:100:+50", [0, 50, 100]),
        ("0.1:0.3:+0.1", [0.1, 0.2, 0.3]),
        ("7", [7]),
        ("3, 1,2", [3, 1, 2]),
        ("gelu,gated silu,None", ["gelu", "gated silu", None]),
        ("(2, 3),(4,5)", [(2, 3), (4, 5)]),
    ],
)
def test_values(text, values):
    (sweep,) = sweeps.parse([f"n={text}"])
    assert sweep.values == values and list(map(type, sweep.values)) == list(map(type, values))


def test_python_may_give_the_values_themselves():
    found = sweeps.parse({"a": np.arange(2), "b": "1:2:+1"})
    assert found == [(["a"], [0, 1]), (["b"], [1, 2])] and type(found[0].values[0]) is int


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.sampled_from(["rows", "matmul.warps", "rows[0]", ""]), st.text("0129:x+-.,e()' _", max_size=10))
def test_any_text_is_a_sweep_or_a_clear_error(name, text):
    (suite,) = suites.load(["linear"])
    try:
        points = sweeps.points(suite, suite.cases[:1], sweeps.parse([f"{name}={text}"]))
    except BenchmarkError:
        return
    assert 0 < len(points) <= 1000 and all(type(point.case.rows) is int and point.case.rows >= 0 for point in points)


@pytest.mark.parametrize(
    ("swept", "message"),
    [
        *[
            ([text], "write NAME=128:4096:x2")
            for text in ("rows", "rows=", "=1", "rows=1:8", "rows=1:8:2", "rows=1,,2")
        ],
        (["rows=8:1:x2"], "start at its smaller end"),
        (["rows=0:8:x2"], "start above 0"),
        (["rows=1:8:x1"], "factor must be above 1"),
        (["rows=1:8:+0"], "step must be above 0"),
        (["row=1,2"], "no parameter 'row'. Its cases read rows=4096,out=768"),
        (["rows=1.5"], "rows takes values like 4096, but got 1.5"),
        (["rows=-1"], "rows must be from 0"),
        (["rows=1:1e30:x1000"], "rows must be from 0 to"),
        (["rows=1", "rows=2"], "no name twice"),
        (["rows=1", "out=1", "features=1"], "one or two sweeps"),
        (["matmul.blok_m=32"], "Did you mean 'block_m'"),
        (["matmul.algorithm=pointer,fast"], "'fast' does not exist"),
        (["matmul.block_m=64,0"], "block_m must be 1 or more, but got 0"),
        (["rows=None"], "cannot state the work of rows=None"),
        (["rows=1:1e12:+1"], "may have 1,000 points"),
        (["rows=1:1e12:x1.000000001"], "may have 1,000 points"),
        (["rows=1:100:+1", "out=1:100:+1"], "may have 1,000 points"),
    ],
)
def test_a_bad_sweep_is_named(swept, message):
    with pytest.raises(BenchmarkError, match=message):
        planned("linear", *swept)


@pytest.mark.parametrize("name", suites.names())
def test_every_parameter_of_every_suite_can_be_swept(name):
    (suite,) = suites.load([name])
    for parameter, value in {key: value for case in suite.cases for key, value in case.parameters.items()}.items():
        swept = sweeps.parse({parameter: [value]})
        (point,) = sweeps.points(suite, [sweeps.base_of(suite.cases, swept)], swept)
        assert point.case.parameters[parameter] == value


def test_names_can_move_together_and_reach_into_a_tuple():
    assert planned("linear", "rows=1e3")[0][0]["rows"] == 1000
    assert planned("linear", "rows,out=8,16")[0] == [{"rows": n, "out": n, "features": 768} for n in (8, 16)]
    assert [found["shape"] for found in planned("norm", "shape[1]=8,16")[0]] == [[32, n, 112, 112] for n in (8, 16)]


def test_each_chosen_case_is_swept_and_the_size_is_the_first_axis():
    found, record = planned("linear", "matmul.algorithm=pointer", "rows=8,16", cases=["GPT-2"])
    assert [(its["out"], its["rows"]) for its in found] == [(2304, 8), (2304, 16), (50257, 8), (50257, 16)]
    assert (record.sweep, record.second_sweep) == ("rows", "matmul.algorithm")


def test_a_swept_pin_holds_while_its_case_runs(toy, timer, tmp_path):
    seen = set()

    def ours(x):
        seen.add((len(x), *pins("matmul").items()))
        return 2 * x

    suite = toy(providers={"ours": ours, "eager": lambda x: 2 * x}, cases=[Case(n=4)])
    results = run(suite, sweeps={"n": [1, 2], "matmul.warps": [4, 8]}, out=tmp_path, timer=timer)
    assert seen == {(n, ("warps", warps)) for n in (1, 2) for warps in (4, 8)} and not pins("matmul")
    assert [row.parameters for row in results.rows[::2]] == [
        {"n": n, "matmul.warps": w} for n in (1, 2) for w in (4, 8)
    ]


@needs_interpreter
def test_without_a_gpu_a_sweep_is_counted_at_full_size_and_never_timed(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "supervise", lambda job, *_, **__: job(Watch()))
    command = ["bench", "linear", "--quick", "--sweep", "rows=4096:16384:x2", "--out", str(tmp_path / "run")]
    refused = CliRunner().invoke(cli.app, [*command, "--plot", "tflops"])
    assert refused.exit_code == 2 and "nothing is timed without a GPU" in refused.output and not any(tmp_path.iterdir())

    assert CliRunner().invoke(cli.app, [*command, "--plot", "moved,peak", "--format", "tex,csv"]).exit_code == 0
    assert {path.name for path in tmp_path.glob("run/figures/l*")} == {"linear.moved-peak.tex", "linear.moved-peak.csv"}
    rows = load(tmp_path / "run").table()
    assert [row["multiplies"] for row in rows[1::2]] == [3 * n * 768 * 768 for n in (4096, 8192, 16384)]
    assert not {"median_ms", "wall_ms", "host_us", "tflops", "speedup"} & rows[0].keys()


@needs_interpreter
def test_without_a_gpu_a_pin_that_no_card_could_run_is_a_failed_row(tmp_path):
    swept = ["--sweep", "matmul.block_m=16,24", "--sweep", "matmul.block_k=16,256"]
    code = f"""
from tilewise.benchmarks import cli
from tilewise.benchmarks.run import counting, runner
counting.H100 = counting.H100._replace(shared_memory=8192)  # a tile that exceeds the real one compiles slowly
def supervise(job, timeout, interpreting):
    assert not interpreting
    return job(cli.Watch())
runner.supervise, runner.publish = supervise, lambda *_: None
cli.app(["bench", "suite.py", "--out", "run", *{swept}], standalone_mode=False)
"""
    (tmp_path / "suite.py").write_text(
        "from tilewise import benchmarks as b, nn\n"
        "suite = b.Suite('s', inputs=lambda c: (c.randn(64, c.k), c.randn(64, c.k)), cases=[b.Case(k=200)],\n"
        "    providers={'ours': nn.functional.linear, 'eager': lambda x, w: x @ w.T})\n"
    )
    run_python("-c", code, interpret=False, cwd=tmp_path)
    fits, too_large, *odd = load(tmp_path / "run").rows[::2]
    assert fits.status == "ok" and fits.launches and "shared memory" in too_large.message
    assert all(row.status == "failed" and "power of 2" in row.message for row in odd)


@needs_interpreter
def test_a_named_suite_is_interpreted_in_another_python_if_this_one_cannot(toy, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "INTERPRETING", False)
    monkeypatch.setattr(runner.torch.cuda, "is_available", lambda: False)
    (tmp_path / "results.json").touch()
    with pytest.raises(BenchmarkError, match="already holds a run"):  # which only the child has looked at
        run("linear", out=tmp_path)
    with pytest.raises(BenchmarkError, match="set TRITON_INTERPRET=1"):
        run(toy(cases=[Case(n=4, role="small")]))
    with pinned("matmul", warps=4), pytest.raises(BenchmarkError, match="outside `pinned`"):
        run("linear")


@needs_interpreter
def test_that_python_does_not_run_the_caller_s_script_again(tmp_path):
    script = "from tilewise.benchmarks import run\nprint('started')\n"
    script += "try:\n    run('linear', out='.')\nexcept ValueError as error:\n    print(error)\n"
    (tmp_path / "script.py").write_text(script)
    (tmp_path / "results.json").touch()
    printed = run_python("script.py", interpret=False, cwd=tmp_path)
    assert printed.count("started") == 1 and "already holds a run" in printed
