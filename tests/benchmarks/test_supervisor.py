"""Hangs, crashes and faults, in real processes."""

import importlib
import os
import signal
import subprocess
import sys
import time
from collections import deque

import pytest

from tilewise.benchmarks import load
from tilewise.benchmarks.run.processes import Failure, in_parallel
from tilewise.benchmarks.run.supervisor import supervise

SUITE = """
import ctypes, pathlib, time
from tilewise.benchmarks import Case, Suite

def ours(x, fate):
    if fate != "lives" and not x.is_meta:
        with pathlib.Path(__file__).with_name("met").open("a") as file:
            print(fate, file=file)
        time.sleep(1000) if fate == "hangs" else ctypes.string_at(0)
    return 2 * x

suite = Suite(
    "fates",
    inputs=lambda case: (case.randn(8), case.name),
    providers={"ours": ours, "eager": lambda x, fate: 2 * x},
    cases=[Case(fate) for fate in ("hangs", "crashes", "lives")],
    passes=("forward", "backward"),
)
"""

SLOW = """
import time

def job(watch):
    if watch.state is None:
        watch.state, watch.deadline = "started", time.monotonic() + 0.5
        with watch.step("slow", None):
            time.sleep(1000)
    return watch.state, watch.lost
"""


def bench(*arguments):
    command = [sys.executable, "-P", "-m", "tilewise", "bench", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=200)


def test_a_hang_or_a_crash_costs_one_provider_s_case_and_is_not_met_again(tmp_path):
    (tmp_path / "fates.py").write_text(SUITE)
    for more in ([], ["--resume"]):
        done = bench(tmp_path / "fates.py", "--out", tmp_path, "--timeout", 5, "--jobs", 1, *more)
        assert done.returncode == 1, done.stdout + done.stderr
        assert (tmp_path / "met").read_text().split() == ["hangs", "crashes"]
        assert more or done.stderr.count('fates.py", line 9 in ours') == 2
    rows = load(tmp_path / "results.json").rows
    assert [row.status for row in rows if row.provider == "ours"] == ["hung"] * 2 + ["crashed"] * 2 + ["ok"] * 2
    assert {row.status for row in rows if row.provider == "eager"} == {"ok"}
    assert "in the forward pass: the process died: Segmentation fault" in (tmp_path / "report.md").read_text()


def test_a_step_that_outlasts_the_deadline_is_stopped_and_not_blamed(tmp_path, monkeypatch):
    (tmp_path / "slow.py").write_text(SLOW)
    monkeypatch.syspath_prepend(tmp_path)
    assert supervise(importlib.import_module("slow").job, interpreting=True) == ("started", {})


def test_a_mistake_in_the_command_reaches_the_user_from_the_child():
    done = bench("lineer")
    assert done.returncode == 2 and done.stderr.startswith("tilewise: there is no suite 'lineer'")


def fate(item):
    if item == "crashes":
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(1000 * (item == "hangs"))
    return 1 / 0 if item == "raises" else item.upper()


@pytest.mark.parametrize("jobs", [1, 3])
def test_a_worker_that_is_lost_costs_only_its_item(jobs):
    queue, found = deque(["crashes", "a", "hangs", "raises"]), {}
    for item, answer in in_parallel(fate, queue, jobs, timeout=2):
        found[item] = answer.status if isinstance(answer, Failure) else answer
        queue.extend(["b"] * (item == "a"))
    assert found == {"crashes": "crashed", "hangs": "hung", "raises": "failed", "a": "A", "b": "B"}


def test_work_is_dropped_at_the_deadline():
    assert list(in_parallel(fate, deque(["hangs", "a"]), 1, 1000, deadline=time.monotonic() + 0.2)) == []
