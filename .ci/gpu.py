"""`make gpu`: the tests, then a quick pass over every suite, each stopped when its time is up. See docs/gpu.md.

Exits with 0 if all passed, with 2 where there is no GPU, and otherwise with 1.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from collections import Counter
from contextlib import suppress
from datetime import datetime
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from journal import Journal, every_kernel

GRACE = 5  # seconds for an interrupted command to end by itself
REPORT = 25  # seconds kept for drawing the report
WORKER_BYTES = 2 * 2**30  # of the GPU's memory, for each process that runs tests


def run(*arguments: object, until: float, log: Path) -> int | None:
    """A Python module's exit status, or None if it had to be stopped. Nothing that it started outlives it."""
    seconds = until - time.monotonic() - GRACE
    if seconds <= 0:
        return None
    command = [sys.executable, "-P", "-u", "-m", *map(str, arguments)]
    with log.open("a") as file:
        print(f"== {' '.join(command[4:])}", file=file, flush=True)
        print(f"Running {arguments[0]} for at most {seconds:.0f} s, into {log}", flush=True)
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, process_group=0)
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGINT)
            process.wait(GRACE)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # a process that is stuck in the driver may never end
            process.wait(1)


def test(out: Path, workers: int, until: float) -> list[str]:
    """Run the tests that have no outcome in `out` yet. Returns what went wrong, there or now."""
    journal = Journal(out / "tests.jsonl")
    options = ["-v", "--tb=short", "--no-summary", "-p", "no:cacheprovider", f"--journal={journal.path}"]
    parallel = [f"--numprocesses={workers}", "--maxschedchunk=1", "--max-worker-restart=1000"]
    status = run("pytest", *options, *parallel, until=until, log=out / "tests.log")

    kernels, reached = every_kernel(), journal.reached()
    counts = Counter(test["status"] for test in journal.read().values())
    print(f"{counts['passed']} tests passed, on {len(kernels & reached)} of {len(kernels)} kernels")
    if reached and kernels - reached:
        print(f"No passing test ran: {', '.join(sorted(kernels - reached))}")
    problems = journal.problems()
    if status not in (None, 0, 1, 5):  # 5 says that no test was left
        problems.append(f"pytest ended with status {status}")
    return problems


def bench(out: Path, until: float) -> list[str]:
    """Measure the rows that `out` lacks, and draw the report. Returns what went wrong, there or now."""
    from tilewise.benchmarks import BenchmarkError, load
    from tilewise.benchmarks.report.analysis import problems

    results, log = out / "results.json", out / "bench.log"
    budget = round(until - time.monotonic() - 2 * REPORT - GRACE)
    if budget > 0:
        resume = ["--resume"] if results.exists() else []
        status = run(
            "tilewise", "bench", "--quick", "--out", out, "--budget", budget, *resume, until=until - REPORT, log=log
        )
        if status == 2:
            return [f"did not start: see {log}"]
        if status not in (0, 1) and results.exists():
            run("tilewise", "report", out, until=until, log=log)
    try:
        found = load(results)
    except BenchmarkError:
        return ["none ran"]
    counts = {"wrong or failed": len(problems(found)), "not run": sum(row.status == "not run" for row in found.rows)}
    return [f"{count} rows {what}" for what, count in counts.items() if count]


def pack_plots(out: Path) -> None:
    """The plots and the suites' pages as one file, for machines that hand back only a few."""
    if folders := [out / name for name in ("plots", "suites") if (out / name).is_dir()]:
        with zipfile.ZipFile(out / "plots.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for path in (path for folder in folders for path in folder.rglob("*")):
                archive.write(path, path.relative_to(out))
    for folder in folders:
        shutil.rmtree(folder)


def main() -> int:
    started = time.monotonic()
    parser = argparse.ArgumentParser(prog="make gpu ARGS=", description=__doc__)
    parser.add_argument("--seconds", type=float, default=470, help="for everything")
    parser.add_argument("--test-seconds", type=float, default=170, help="of those, for the tests. 0 skips them")
    stamp = datetime.now().strftime("results/gpu-%Y-%m-%d-%H%M%S")
    parser.add_argument("--out", type=Path, default=Path(stamp), help="the run's folder. A run in it is continued")
    options = parser.parse_args()

    os.environ.pop("TRITON_INTERPRET", None)
    import torch

    if not torch.cuda.is_available():
        print(f"make gpu needs a GPU, and PyTorch {torch.__version__} finds none.", file=sys.stderr)
        print("`make test`, `make inspect` and `make bench` run without one.", file=sys.stderr)
        return 2
    card = torch.cuda.get_device_properties()
    print(f"{card.name}, PyTorch {torch.__version__}", flush=True)
    out, end, verdicts = options.out, started + options.seconds, {}
    out.mkdir(parents=True, exist_ok=True)
    if options.test_seconds:
        workers = max(min(len(os.sched_getaffinity(0)), card.total_memory // WORKER_BYTES), 1)
        verdicts["Tests"] = test(out, workers, min(started + options.test_seconds, end))
    verdicts["Benchmarks"] = bench(out, end)
    pack_plots(out)

    print()
    for name, problems in verdicts.items():
        print(f"{name}: {', '.join(problems) or 'passed'}")
    print(f'All is in {out}. To go on where this run stopped: make gpu ARGS="--out {out}"')
    return int(any(verdicts.values()))


if __name__ == "__main__":
    sys.exit(main())
