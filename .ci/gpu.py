"""`make gpu`: the tests, then a quick pass over every suite, each stopped when its time is up.

Exits with 0 only if every test passed and every row was measured and right, and with 2 where there is no GPU.
"""

import argparse
import importlib.util
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from datetime import datetime
from pathlib import Path

GRACE = 8  # seconds for an interrupted command to print its summary
REPORT = 25  # seconds kept for drawing the report


def run(*arguments: object, until: float, log: Path | None = None) -> int | None:
    """A Python module's exit status, or None if it had to be stopped. Nothing that it started outlives it."""
    seconds = until - time.monotonic() - GRACE
    if seconds <= 0:
        return None
    print(f"\n== {' '.join(map(str, arguments))} (at most {seconds:.0f} s)", flush=True)
    with open(log or os.devnull, "w") as file:
        command = [sys.executable, "-P", "-m", *map(str, arguments)]
        process = subprocess.Popen(command, stdout=file if log else None, process_group=0, stdin=subprocess.DEVNULL)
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
        process.wait()


def test(until: float) -> str:
    """The kernels' tests come first. After a fault of the GPU a worker fails every test, hence --maxfail."""
    parallel = ["-n", "auto", "--maxprocesses", 12] if importlib.util.find_spec("xdist") else []
    others = sorted(path for path in Path("tests").iterdir() if path.name == "benchmarks" or path.match("test_*.py"))
    status = run("pytest", "-q", "--tb=short", "--maxfail=50", *parallel, "tests/kernels", *others, until=until)
    return {0: "passed", None: "stopped at the time limit"}.get(status, "FAILED")


def bench(out: Path, target: str, end: float) -> str:
    from tilewise.benchmarks import BenchmarkError, load
    from tilewise.benchmarks.report.analysis import problems
    from tilewise.kernels.runtime import TARGETS

    def waiting() -> int | None:
        with suppress(BenchmarkError):
            return sum(row.status == "not run" for row in load(out / "results.json").rows)
        return None

    out.mkdir(parents=True, exist_ok=True)
    if target in TARGETS:  # a run compiles on one core, and this fills Triton's cache on all of them
        until = time.monotonic() + (end - time.monotonic()) / 5
        run("tilewise", "inspect", "--quick", "--all", "--target", target, until=until, log=out / "inspect.txt")
    # A fault ends a run, and a new process goes on after it.
    left, status = waiting(), None
    while left != 0 and (budget := end - time.monotonic() - 2 * REPORT - GRACE) > 0:
        options = ["--out", out, "--budget", round(budget), *["--resume"] * (left is not None)]
        status = run("tilewise", "bench", "--quick", *options, until=end - REPORT)
        before, left = left, waiting()
        if status not in (0, 1) or left == before:
            break
    if left is None or status == 2:
        return "did not run"
    if status not in (0, 1):
        run("tilewise", "report", out, until=end)
    faults = [f"{count} rows wrong or failed"] if (count := len(problems(load(out / "results.json")))) else []
    faults += [f'{left} rows not run; go on with `make gpu ARGS="--out {out} --test-seconds 0"`'] * bool(left)
    return "; ".join(faults) or "passed"


def main() -> int:
    started = time.monotonic()
    parser = argparse.ArgumentParser(prog="make gpu ARGS=", description=__doc__)
    parser.add_argument("--seconds", type=float, default=470, help="for everything")
    parser.add_argument("--test-seconds", type=float, default=190, help="of those, for the tests. 0 skips them")
    stamp = datetime.now().strftime("results/gpu-%Y-%m-%d-%H%M%S")
    parser.add_argument("--out", type=Path, default=Path(stamp), help="the run's folder. A run in it is continued")
    options = parser.parse_args()

    os.environ.pop("TRITON_INTERPRET", None)
    import torch

    if not torch.cuda.is_available():
        print(f"make gpu needs a GPU, and PyTorch {torch.__version__} finds none.", file=sys.stderr)
        print("`make test`, `make inspect` and `make bench` run without one.", file=sys.stderr)
        return 2
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}", flush=True)
    end, verdicts = started + options.seconds, {}
    if options.test_seconds:
        verdicts["Tests"] = test(min(started + options.test_seconds, end))
    verdicts[f"Benchmarks in {options.out}"] = bench(
        options.out, "sm_{}{}".format(*torch.cuda.get_device_capability()), end
    )
    print("", *(f"{name}: {verdict}" for name, verdict in verdicts.items()), sep="\n")
    return int(set(verdicts.values()) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
