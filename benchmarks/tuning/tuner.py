"""A tuning run: collect the calls, search each of their problems once, and store the winners as they come."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import torch

from tilewise.benchmarks.declare import Case, Suite
from tilewise.benchmarks.report import terminal
from tilewise.benchmarks.report.results import BenchmarkError
from tilewise.benchmarks.report.text import number, plural
from tilewise.benchmarks.run.plan import matching
from tilewise.benchmarks.run.processes import CORES, Failure
from tilewise.benchmarks.run.supervisor import DeviceLostError, Watch
from tilewise.benchmarks.run.timing import Timer
from tilewise.benchmarks.run.workload import run_ours
from tilewise.benchmarks.tuning.calls import Call, watching
from tilewise.benchmarks.tuning.search import Search, Searcher, describe
from tilewise.benchmarks.tuning.undo import undone
from tilewise.kernels.runtime import H100, INTERPRETING, Target, table
from tilewise.kernels.runtime.settings import changed
from tilewise.kernels.runtime.tuning import PYTORCH

Work = Callable[[], object] | Suite
Progress = tuple[set[str], list[str]]  # `finished` and `faults`, which a new process takes over from a lost one

BUDGET = 300.0  # seconds


@dataclass
class Tuning:
    """What `tune` did."""

    searches: list[Search] = field(default_factory=list)
    finished: set[str] = field(default_factory=set)  # the problems whose search came to an end
    known: int = 0  # problems that had a winner already
    is_cut_short: bool = False
    faults: list[str] = field(default_factory=list)
    path: Path | None = None  # the table, or None without a GPU

    def note(self, what: str, status: str, why: str) -> None:
        if (fault := f"{what}: {status}: {why}") not in self.faults:  # a restart meets a lost step again
            self.faults.append(fault)


def tune(
    *work: Work,
    budget: float = BUDGET,
    cases: Sequence[str] = (),
    again: bool = False,
    jobs: int = CORES,
    target: Target = H100,
    timer: Timer | None = None,
    watch: Watch[str, Progress] | None = None,
) -> Tuning:
    """Search tiles and algorithms for what the step functions or suites run, and store the winners for this card.

    A step function takes no argument. It is called once, and its effects on tensors, gradients, optimisers and
    random generators are taken back. Nothing starts after `budget` seconds. Problems that have a winner are
    skipped, unless `again`. A suite gives its tuning cases, or any full-size ones whose name holds one of `cases`.
    Without a GPU, the candidates for `target` are listed and pruned, and nothing is timed or stored.
    """
    deadline = time.monotonic() + budget
    if not work or any(isinstance(x, torch.nn.Module) or not (callable(x) or type(x) is Suite) for x in work):
        raise BenchmarkError("give suites, or functions without arguments: tune(lambda: model(x).sum().backward())")
    if math.isnan(budget) or budget < 0 or jobs < 1:
        raise BenchmarkError(f"budget must be 0 or more and jobs 1 or more, but got {budget} and {jobs}")
    if isinstance(cases, str):
        raise BenchmarkError(f"cases must be a list of strings, but got {cases!r}")
    if timer is None and torch.cuda.is_available() and not INTERPRETING:
        timer = Timer(seconds=0.02)
    watch = watch or Watch()
    finished, faults = watch.state = watch.state or (set(), [])
    done = Tuning(finished=finished, faults=faults)
    if timer is not None:
        target, done.path = timer.target, _open_table(timer.name, watch, again)

    searcher = Searcher(target, timer, watch, jobs, deadline)
    seen: set[str] = set()
    try:
        for call in _calls(work, cases, searcher, done):
            with changed(card=timer.name if timer else None):
                _search_all(call, searcher, seen, again, done)
    except DeviceLostError as error:
        if watch.supervisor is not None or timer is None:
            raise
        _store_losses(timer.name, watch)
        name, failure = error.args
        done.note(name, failure.status, failure.why)
        done.faults.append("the GPU takes no more work from this process")
    if not (seen or done.faults or done.is_cut_short):
        hint = "Does it use tilewise's layers" + (", on the GPU?" if timer else "?")
        raise BenchmarkError(f"nothing ran that can be tuned: no product or convolution of ours. {hint}")
    _show_end(done, target)
    return done


def _open_table(card: str, watch: Watch[str, Progress], again: bool) -> Path:
    """Tell `watch` of the candidates that ended a process in earlier runs, or with `again` forget them."""
    try:
        path = _store_losses(card, watch)  # if the table cannot be written, this fails before any time is spent
    except table.TableError as error:
        advice = ". Move it away, or set TILEWISE_TABLES to another folder" if table.path_of(card) else ""
        raise BenchmarkError(f"{error}{advice}") from None
    for name, entry in table.entries(card).items():
        if "status" in entry and name not in watch.lost:
            if again:
                table.store(card, {name: {"choice": None}})
            else:
                watch.lost[name] = Failure(entry["status"], entry.get("why", ""))
    return path


def _store_losses(card: str, watch: Watch[str, Progress]) -> Path:
    """The steps that ended a process become entries without a choice, under names that no problem has."""
    lost = {name: {"choice": None, "status": end.status, "why": end.why} for name, end in watch.lost.items()}
    return table.store(card, lost)


def _calls(work: Sequence[Work], cases: Sequence[str], searcher: Searcher, done: Tuning) -> Iterator[Call]:
    """Run each step or case once, and yield its launcher calls. Without a GPU no kernel runs, and values are junk."""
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
            if isinstance(item, Suite) and case is not None:
                name = f"{item.name}: {case.name}, {case.dtype_name}"
                try:
                    with searcher.watch.step(name, timer):
                        run_ours(item, case, timer.device if timer else "meta")
                except Failure as failure:
                    done.note(name, failure.status, failure.why)
            elif callable(item):
                with undone():
                    item()
        yield from calls


def _cases(suite: Suite, texts: Sequence[str]) -> list[Case]:
    return matching(suite.cases_of("report", "tune"), texts) if texts else suite.cases_of("tune")


def _search_all(call: Call, searcher: Searcher, seen: set[str], again: bool, done: Tuning) -> None:
    """One problem at a time, since a winning algorithm brings problems of its own."""
    timer = searcher.timer
    while search := next((search for search in searcher.searches(call) if search.key not in seen), None):
        seen.add(search.key)
        stored = table.entries(timer.name).get(search.key, {}) if timer and not again else {}
        if stored.get("complete") or search.key in done.finished:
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
        except Failure as failure:
            done.note(search.key, failure.status, failure.why)
            continue
        done.finished.add(search.key)
        for candidate in search.candidates:
            if candidate.why and candidate.status != "pruned":
                done.note(search.name_of(candidate), candidate.status, candidate.why)
        if timer is not None:
            done.is_cut_short |= not search.is_complete
        elif not INTERPRETING:  # compiling is all that there is to do
            done.is_cut_short |= any(candidate.status == "listed" for candidate in search.candidates)
        # Half a search must not replace a winner that it never reached.
        if timer and search.ms and (search.is_complete or search.key not in table.entries(timer.name)):
            table.store(timer.name, search.entries())
        _show(search, timer is not None)


def _show(search: Search, timed: bool) -> None:
    counts = Counter(candidate.status for candidate in search.candidates)
    lines = [f"{search.key}: {', '.join(f'{count} {status}' for status, count in counts.items())}"]
    if not timed:
        lines += [f"  {c.status:6}  {describe(c.choice)}{': ' * bool(c.why)}{c.why}" for c in search.candidates]
    elif search.winner is not None:
        lines += [f"  {number(search.rules_ms)} ms to {number(search.ms)} ms with {describe(search.winner)}"]
    elif search.ms is not None:
        lines += [f"  the rules' choice stands, at {number(search.ms)} ms"]
    terminal.say("\n".join(lines))


def _show_end(done: Tuning, target: Target) -> None:
    problems = plural(len(done.searches), "problem")
    for fault in done.faults:
        terminal.say(fault, "red")
    if done.path is None:
        counts = Counter(candidate.status for search in done.searches for candidate in search.candidates)
        pruning = f"{counts['pruned']} pruned and {counts['clean']} clean for {target.name}"
        pruning = "none compiled, because TRITON_INTERPRET is set" if INTERPRETING else pruning
        text = f"{problems}, {plural(counts.total(), 'candidate')}: {pruning}. "
        text += "No GPU was used, so nothing was timed or stored."
    else:
        won = sum(search.winner is not None for search in done.searches)
        lost = sum(search.winner == PYTORCH for search in done.searches)
        text = f"Searched {problems}, and beat the rules in {won}, {lost} of them with PyTorch's algorithm. "
        text += f"{done.known} had been searched before. Table: {done.path}"
    terminal.say(text, "bold")
    if done.is_cut_short:
        terminal.say("The budget ran out. Repeat the command to go on, or raise the budget.")
