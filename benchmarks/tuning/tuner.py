"""A tuning run: collect the calls, search each of their problems once, and store the winners as they come."""

import math
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from tilewise.benchmarks.declare import Case, Suite
from tilewise.benchmarks.report import terminal
from tilewise.benchmarks.report.analysis import counted
from tilewise.benchmarks.report.results import BenchmarkError
from tilewise.benchmarks.report.tables import number
from tilewise.benchmarks.run.measure import DeviceLostError
from tilewise.benchmarks.run.timing import Timer
from tilewise.benchmarks.run.workload import cause_of, run_ours
from tilewise.benchmarks.tuning.calls import Call, watching
from tilewise.benchmarks.tuning.search import Search, Searcher
from tilewise.benchmarks.tuning.undo import undone
from tilewise.kernels.runtime import H100, INTERPRETING, Target, table, target_of
from tilewise.kernels.runtime.settings import changed

BUDGET = 300.0  # seconds


@dataclass
class Tuning:
    """What `tune` did."""

    searches: list[Search] = field(default_factory=list)
    known: int = 0  # problems that had a winner already
    is_cut_short: bool = False
    failures: list[str] = field(default_factory=list)  # other than a candidate's
    path: Path | None = None  # the table, or None without a GPU

    @property
    def faults(self) -> list[str]:
        return self.failures + [
            f"{search.key}: {_describe(candidate.choice)}: {candidate.status}: {candidate.why}"
            for search in self.searches
            for candidate in search.candidates
            if candidate.status in ("wrong", "failed")
        ]


def tune(
    *work: Callable[[], Any] | Suite,
    budget: float = BUDGET,
    cases: Sequence[str] = (),
    again: bool = False,
    jobs: int | None = None,
    target: Target = H100,
    timer: Timer | None = None,
) -> Tuning:
    """Search tiles and algorithms for what the step functions or suites run, and store the winners for this card.

    A step function takes no argument. It is called once, and its effects on tensors, gradients, optimisers and
    random generators are taken back. Nothing starts after `budget` seconds. Problems that have a winner are
    skipped, unless `again`. A suite gives its tuning cases, or any full-size ones whose name holds one of `cases`.
    Without a GPU, the candidates for `target` are listed and pruned, and nothing is timed or stored.
    """
    deadline = time.monotonic() + budget
    if not work or any(
        isinstance(item, torch.nn.Module) or not (callable(item) or type(item) is Suite) for item in work
    ):
        raise BenchmarkError("give suites, or functions without arguments: tune(lambda: model(x).sum().backward())")
    if math.isnan(budget) or budget < 0 or (jobs is not None and jobs < 1):
        raise BenchmarkError(f"budget must be 0 or more and jobs 1 or more, but got {budget} and {jobs}")
    if isinstance(cases, str):
        raise BenchmarkError(f"cases must be a list of strings, but got {cases!r}")
    if timer is None and torch.cuda.is_available() and not INTERPRETING:
        timer = Timer(seconds=0.02)
    done = Tuning()
    if timer is not None:
        target = target_of(torch.empty(0, device=timer.device))
        try:
            done.path = table.store(timer.name, {})  # before any time is spent on winners that could not be kept
        except table.TableError as error:
            advice = ". Move it away, or set TILEWISE_TABLES to another folder" if table.path_of(timer.name) else ""
            raise BenchmarkError(f"{error}{advice}") from None

    searcher = Searcher(target, timer, jobs or len(os.sched_getaffinity(0)), deadline)
    seen: set[str] = set()
    try:
        for call in _calls(work, cases, searcher, done):
            with changed(card=timer.name if timer else None):
                _search_all(call, searcher, seen, again, done)
    except DeviceLostError as error:
        done.failures.append(f"the GPU takes no more work from this process: {error}")
    if not (seen or done.failures or done.is_cut_short):
        hint = "Does it use tilewise's layers" + (", on the GPU?" if timer else "?")
        raise BenchmarkError(f"nothing ran that can be tuned: no product or convolution of ours. {hint}")
    _show_end(done, target)
    return done


def _calls(work: Sequence[Any], cases: Sequence[str], searcher: Searcher, done: Tuning) -> Iterator[Call]:
    """Without a GPU nothing is launched, so a step sees its shapes but no meaningful values."""
    timer = searcher.timer
    chosen = [(item, case) for item in work for case in (_cases(item, cases) if type(item) is Suite else [None])]
    if not chosen:
        wanted = f"full-size case whose name holds {' or '.join(map(repr, cases))}" if cases else "role='tune' case"
        raise BenchmarkError(f"there is no {wanted}" + ("" if cases else ": name others with --case"))
    for item, case in chosen:
        if case is not None and timer is not None and not searcher.has_time:
            done.is_cut_short = True
            continue
        with nullcontext() if timer else changed(target=searcher.target, offline=True), watching() as calls:
            if case is None:
                with undone():
                    item()
            else:
                try:
                    run_ours(item, case, timer.device if timer else "meta")
                except Exception as error:
                    _note_failure(f"{item.name}: {case.name}", error, timer, done)
        yield from calls


def _cases(suite: Suite, texts: Sequence[str]) -> list[Case]:
    if not texts:
        return [case for case in suite.cases if case.role == "tune"]
    return [case for case in suite.cases if case.role != "small" and any(t.lower() in case.name.lower() for t in texts)]


def _search_all(call: Call, searcher: Searcher, seen: set[str], again: bool, done: Tuning) -> None:
    """One problem at a time, since a winning algorithm brings problems of its own."""
    timer = searcher.timer
    while search := next((search for search in searcher.searches(call) if search.key not in seen), None):
        seen.add(search.key)
        stored = table.entries(timer.name).get(search.key, {}) if timer and not again else {}
        if stored.get("complete"):
            done.known += 1
            continue
        if timer is not None and not searcher.has_time:
            done.is_cut_short = True
            continue
        done.searches.append(search)
        try:
            searcher.prune(search)
            if timer is not None and searcher.has_time:
                searcher.race(search, timer)
        except DeviceLostError:
            raise
        except Exception as error:
            _note_failure(search.key, error, timer, done)
            continue
        waiting = ("listed", "clean") if timer else () if INTERPRETING else ("listed",)
        done.is_cut_short |= any(candidate.status in waiting for candidate in search.candidates)
        # Half a search must not replace a winner that it never reached.
        if timer and search.ms and (search.is_complete or search.key not in table.entries(timer.name)):
            choice = None if search.winner is None else search.winner._asdict()
            entry = {"choice": choice, "ms": search.ms, "rules_ms": search.rules_ms, "complete": search.is_complete}
            table.store(timer.name, {search.key: entry})
        _show(search, timer is not None)


def _note_failure(what: str, error: Exception, timer: Timer | None, done: Tuning) -> None:
    if timer is not None and not timer.is_alive():
        raise DeviceLostError(f"{what}: {cause_of(error)}") from error
    done.failures.append(f"{what}: {cause_of(error)}")


def _describe(choice: Any) -> str:
    """The fields that differ from their defaults, as `pinned` takes them."""
    fields = {name: value for name, value in choice._asdict().items() if value != choice._field_defaults.get(name)}
    return " ".join(f"{name}={value}" for name, value in fields.items())


def _show(search: Search, timed: bool) -> None:
    counts = Counter(candidate.status for candidate in search.candidates)
    lines = [f"{search.key}: {', '.join(f'{count} {status}' for status, count in counts.items())}"]
    if not timed:
        lines += [f"  {c.status:6}  {_describe(c.choice)}{': ' * bool(c.why)}{c.why}" for c in search.candidates]
    elif search.winner is not None:
        lines += [f"  {number(search.rules_ms)} ms to {number(search.ms)} ms with {_describe(search.winner)}"]
    elif search.ms is not None:
        lines += [f"  the rules' choice stands, at {number(search.ms)} ms"]
    terminal.console().print("\n".join(lines), soft_wrap=True)


def _show_end(done: Tuning, target: Target) -> None:
    shown, problems = terminal.console(), counted(len(done.searches), "problem")
    for fault in done.faults:
        shown.print(fault, style="red", soft_wrap=True)
    if done.path is None:
        counts = Counter(candidate.status for search in done.searches for candidate in search.candidates)
        pruning = f"{counts['pruned']} pruned and {counts['clean']} clean for {target.name}"
        pruning = "none compiled, because TRITON_INTERPRET is set" if INTERPRETING else pruning
        text = f"{problems}, {counted(counts.total(), 'candidate')}: {pruning}. "
        text += "No GPU was used, so nothing was timed or stored."
    else:
        won = sum(search.winner is not None for search in done.searches)
        text = f"Searched {problems}, and beat the rules in {won}. {done.known} had been searched before. "
        text += f"Table: {done.path}"
    shown.print(text, style="bold", soft_wrap=True)
    if done.is_cut_short:
        shown.print("The budget ran out. Repeat the command to go on, or raise the budget.", soft_wrap=True)
