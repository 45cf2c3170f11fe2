"""The pytest plugin behind `make gpu`, which `--journal FILE` switches on.

It puts the tests in the order of their worth, since time ends the run, and keeps a `Journal`. A test that hangs or
loses the GPU ends its process, as a crash does, and pytest-xdist goes on in a new one.
"""

import ctypes
import faulthandler
import os
import random
import signal
import tempfile
from collections import Counter
from pathlib import Path

import pytest
import torch
import triton

import helpers
from journal import FAULTS, UNFINISHED, Journal

PR_SET_PDEATHSIG = 1  # Linux's request for a signal when the parent dies


def pytest_addoption(parser):
    add = parser.getgroup("make gpu").addoption
    add("--journal", type=Path, help="record each test's outcome in this file, and leave out those that have one")
    add("--core", action="store_true", help="with --journal, run only the core set")
    add("--hang-seconds", type=float, default=75, help="with --journal, the time without progress that is a hang")


def pytest_configure(config):
    if not config.option.journal:
        return
    journal = Journal(config.option.journal.absolute())
    if hasattr(config, "workerinput"):
        stack = open(config.workerinput["stack"], "w")
        config.pluginmanager.register(Runner(config, journal, config.workerinput["earlier"], stack))
        return
    config.pluginmanager.register(Reporter(config, journal))
    if not config.getoption("numprocesses", None):
        config.pluginmanager.register(Runner(config, journal, journal.read(), stack=os.dup(2)))


def needs_gpu(item):
    return any(mark.kwargs.get("reason") == "needs a GPU" for mark in item.iter_markers("skipif"))


def is_core(item):
    """The core set: what only a GPU can run, and the cases that a `core` mark names by their parameters."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    marks = item.iter_markers("core")
    return needs_gpu(item) or any(all(parameters[k] == v for k, v in mark.kwargs.items()) for mark in marks)


def by_worth(items, cut_short):
    """The core set, GPU-only tests first. Then one case of every test, then another, and so on, the slow last."""
    items = random.Random(0).sample(items, len(items))
    seen, ranks = Counter(), {}
    for item in items:
        test = item.nodeid.partition("[")[0]
        # Each example of a property-based test compiles its own kernels, and a test that was cut short may hang.
        is_slow = item.get_closest_marker("hypothesis") is not None or item.nodeid in cut_short
        ranks[item] = (not is_core(item), is_slow, not needs_gpu(item), seen[test])
        seen[test] += 1
    return sorted(items, key=ranks.get)


class Runner:
    """In each process that runs tests."""

    def __init__(self, config, journal, earlier, stack):
        self.config, self.journal, self.earlier, self.stack = config, journal, earlier, stack
        self.status, self.pid = None, os.getpid()
        # pytest-xdist sees a worker's end when its pipes close, and a forked child would keep them open.
        prctl = ctypes.CDLL(None).prctl
        os.register_at_fork(after_in_child=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGKILL))

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        statuses = {name: test["status"] for name, test in self.earlier.items()}
        left = [item for item in items if statuses.get(item.nodeid, "waiting") in UNFINISHED]
        left = [item for item in left if is_core(item) or not self.config.option.core]
        items[:] = by_worth(left, {name for name, status in statuses.items() if status == "started"})
        worker = getattr(self.config, "workerinput", {}).get("workerid", "gw0")
        if worker == "gw0":  # all collect the same, before any test starts
            for item in filter(is_core, items):
                self.journal.add(item.nodeid, status=statuses.get(item.nodeid, "waiting"), core=True)

    def progress(self, **_):
        """Start the wait for a hang anew. Its thread needs no lock that a stuck one could hold."""
        if os.getpid() == self.pid:  # a forked child lacks that thread, and would wait for it forever
            faulthandler.dump_traceback_later(self.config.option.hang_seconds, exit=True, file=self.stack)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item):
        self.journal.add(item.nodeid, status="started")
        self.status = "passed"
        self.progress()
        with triton.knobs.compilation.scope():
            triton.knobs.compilation.listener = self.progress  # on a cold cache, one test may compile for minutes
            result = yield
        self.progress()
        try:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
        except RuntimeError as error:  # every later call in this process would fail too
            self.journal.add(item.nodeid, status="faulted the GPU", message=str(error))
            os._exit(1)
        faulthandler.cancel_dump_traceback_later()
        self.journal.add(item.nodeid, status=self.status, kernels=helpers.watched)
        return result

    def pytest_runtest_logreport(self, report):
        if not report.passed and self.status != "failed":
            self.status = report.outcome

    def pytest_exception_interact(self):
        self.progress()  # pytest has just cancelled the wait, for a debugger's sake


class Reporter:
    """In the process that prints."""

    def __init__(self, config, journal):
        self.config, self.journal = config, journal
        self.earlier = journal.read()  # a worker that replaces another must choose the same tests
        self.stacks = tempfile.TemporaryDirectory()
        config.add_cleanup(self.stacks.cleanup)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node):
        node.workerinput.update(earlier=self.earlier, stack=os.path.join(self.stacks.name, node.gateway.id))

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem, report):
        test = self.journal.read().get(crashitem, {})
        stack = Path(report.node.workerinput["stack"]).read_text()
        status = test["status"] if test.get("status") in FAULTS else "hung" if stack else "crashed"
        self.journal.add(crashitem, status=status)
        report.longrepr = f"This test {status}.\n{stack}{test.get('message', '')}"

    def pytest_collectreport(self, report):
        if report.failed:
            self.journal.add(report.nodeid, status="failed")
            self.pytest_runtest_logreport(report)

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report):
        """Print a failure at once. The run may be stopped before its summary."""
        if report.failed:
            terminal = self.config.pluginmanager.get_plugin("terminalreporter")
            terminal.write_line(f"\n____ {report.nodeid}\n{report.longreprtext}\n")
            terminal.flush()
