"""The script behind `make gpu`, with stand-ins for what needs a GPU."""

import importlib.util
import sys
import time
from pathlib import Path

import pytest
import torch

from tilewise.benchmarks.report.results import Environment, Results, Row


@pytest.fixture
def script():
    spec = importlib.util.spec_from_file_location("gpu", Path(__file__).parents[2] / ".ci" / "gpu.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_it_refuses_without_a_gpu(script, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["gpu.py"])
    monkeypatch.setenv("TRITON_INTERPRET", "1")  # so that it is put back
    assert script.main() == 2 and "needs a GPU" in capsys.readouterr().err


def test_a_command_is_stopped_at_its_limit(script):
    assert script.run("this", until=time.monotonic() + 100) == 0
    assert script.run("timeit", "import time; time.sleep(100)", until=time.monotonic() + script.GRACE + 0.2) is None


@pytest.mark.parametrize(
    ("runs", "verdict"),
    [
        ([["ok", "ok"]], "passed"),
        ([["failed", "not run"], ["failed", "ok"]], "1 rows wrong or failed"),
        ([["ok", "not run"], ["ok", "not run"]], "1 rows not run"),
    ],
)
def test_a_run_is_resumed_while_it_advances(script, tmp_path, monkeypatch, runs, verdict):
    commands = []

    def run(*arguments, until):
        statuses = runs[len(commands)]
        commands.append(arguments)
        rows = [Row("s", str(i), "float32", "forward", "tilewise", status) for i, status in enumerate(statuses)]
        Results(Environment("Pretend GPU"), rows).save(tmp_path / "results.json")
        return int("failed" in statuses)

    monkeypatch.setattr(script, "run", run)
    assert script.bench(tmp_path, "sm_1", time.monotonic() + 300).startswith(verdict)
    assert ["--resume" in command for command in commands] == [False, True][: len(runs)]
