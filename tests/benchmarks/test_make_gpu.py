"""The script behind `make gpu` and its pytest plugin, with stand-ins for what needs a GPU."""

import importlib.util
import sys
import time
import zipfile
from pathlib import Path

import pytest
import torch

from helpers import needs_interpreter, run_python
from journal import Journal, every_kernel
from tilewise.benchmarks.report.results import Environment, Results, Row

ROOT = Path(__file__).parents[2]

PLANTED = """
import ctypes, multiprocessing, os, pytest, time, torch, triton

def fork(function, *args):
    child = multiprocessing.get_context("fork").Process(target=function, args=args)
    child.start()
    return child

def test_hang():
    fork(time.sleep, 1000)
    ctypes.PyDLL(None).sleep(1000)  # and it keeps Python's lock

def test_crash():
    os.abort()

def test_fault():
    def synchronize():
        raise RuntimeError("an illegal memory access")

    torch.cuda.is_initialized, torch.cuda.synchronize = lambda: True, synchronize

def test_long_compilations():
    fork(triton.knobs.compilation.listener).join()
    for _ in range(10):
        time.sleep(0.5)
        triton.knobs.compilation.listener()

def test_failure():
    assert 1 + 1 == 3

@pytest.mark.core(n=2)
@pytest.mark.parametrize("n", range(4))
def test_good(n):
    pass

@pytest.mark.skipif(False, reason="needs a GPU")
def test_on_a_gpu():
    pass
"""


@pytest.fixture
def script():
    spec = importlib.util.spec_from_file_location("gpu", ROOT / ".ci" / "gpu.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@needs_interpreter
def test_the_core_set_reaches_every_kernel_in_few_launches(tmp_path):
    """If a kernel is missing, mark one case of a test that runs it in `compare` or `only_kernels` as `core`."""
    journal = Journal(tmp_path / "tests.jsonl")
    run_python("-m", "pytest", "-p", "no:cacheprovider", "--core", f"--journal={journal.path}", cwd=ROOT)
    assert journal.reached() == every_kernel()
    launches = [len(test["kernels"]) for test in journal.read().values()]
    assert max(launches) <= 40 and sum(launches) <= 300  # on a cold cache, each may be a compilation


@needs_interpreter
def test_a_hang_a_crash_and_a_fault_cost_one_test_each_and_are_not_met_again(script, tmp_path, monkeypatch):
    (tmp_path / "test_planted.py").write_text(PLANTED)
    support = ROOT / "tests" / "support"
    options = f"addopts = -p gpu_run --hang-seconds=4\npythonpath = {support}\nmarkers = core"
    (tmp_path / "pytest.ini").write_text(f"[pytest]\n{options}\n")
    monkeypatch.chdir(tmp_path)
    problems = ["1 failed", "1 hung", "1 crashed", "1 faulted the GPU"]
    assert script.test(tmp_path, workers=1, until=time.monotonic() + 500) == problems

    journal = Journal(tmp_path / "tests.jsonl")
    statuses = {name.partition("::test_")[2]: test["status"] for name, test in journal.read().items()}
    assert list(statuses)[:2] == ["on_a_gpu", "good[2]"] and len(statuses) == 10
    bad = {name: status for name, status in statuses.items() if status != "passed"}
    assert bad == {"hang": "hung", "crash": "crashed", "fault": "faulted the GPU", "failure": "failed"}
    log = (tmp_path / "tests.log").read_text()
    assert all(words in log for words in ("in test_hang", "in test_crash", "illegal memory access", "(1 + 1) == 3"))

    journal.add("test_planted.py::test_good[2]", status="started")  # as the time limit would leave it
    assert journal.problems() == [*problems, "1 of the core set did not finish"]
    before = journal.path.read_text()
    assert script.test(tmp_path, workers=0, until=time.monotonic() + 500) == problems
    assert all("test_good[2]" in line for line in journal.path.read_text().removeprefix(before).splitlines())


def test_tests_that_never_began_do_not_pass(script, tmp_path):
    assert script.test(tmp_path, workers=1, until=time.monotonic()) == ["none ran"]


def test_it_refuses_without_a_gpu(script, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["gpu.py"])
    monkeypatch.setenv("TRITON_INTERPRET", "1")  # so that it is put back
    assert script.main() == 2 and "needs a GPU" in capsys.readouterr().err


def test_a_command_is_stopped_at_its_limit(script, tmp_path):
    log = tmp_path / "log"
    assert script.run("this", until=time.monotonic() + 100, log=log) == 0
    until = time.monotonic() + script.GRACE + 0.2
    assert script.run("timeit", "import time; time.sleep(1000)", until=until, log=log) is None
    assert "Beautiful is better than ugly" in log.read_text()


@pytest.mark.parametrize(
    ("statuses", "exit_status", "problems", "commands"),
    [
        (["ok", "ok"], 0, [], ["bench"]),
        (["failed", "not run"], 1, ["1 rows wrong or failed", "1 rows not run"], ["bench"]),
        (["ok", "not run"], None, ["1 rows not run"], ["bench", "report"]),
        ([], None, ["none ran"], ["bench"]),
    ],
)
def test_the_benchmarks_verdict(script, tmp_path, monkeypatch, statuses, exit_status, problems, commands):
    ran = []

    def run(*arguments, until, log):
        ran.append(arguments)
        if statuses:
            rows = [Row("s", str(i), "float32", "forward", "tilewise", status) for i, status in enumerate(statuses)]
            Results(Environment("Pretend GPU"), rows).save(tmp_path / "results.json")
        return exit_status

    monkeypatch.setattr(script, "run", run)
    assert script.bench(tmp_path, time.monotonic() + 300) == problems
    assert [arguments[1] for arguments in ran] == commands and "--resume" not in ran[0]
    script.bench(tmp_path, time.monotonic() + 300)
    assert ("--resume" in ran[len(commands)]) == bool(statuses)


def test_the_plots_become_one_file(script, tmp_path):
    (tmp_path / "plots").mkdir()
    (tmp_path / "plots" / "linear.png").write_text("a plot")
    (tmp_path / "suites").mkdir()
    (tmp_path / "suites" / "linear.md").write_text("a page")
    script.pack_plots(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["plots.zip"]
    with zipfile.ZipFile(tmp_path / "plots.zip") as archive:
        assert archive.read("plots/linear.png") == b"a plot" and archive.read("suites/linear.md") == b"a page"
