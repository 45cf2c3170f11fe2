"""The `tilewise` command."""

import filecmp
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
import typer

from tilewise.benchmarks import suites
from tilewise.benchmarks.declare import is_pin
from tilewise.benchmarks.report import export
from tilewise.benchmarks.report.analysis import sections
from tilewise.benchmarks.report.publishing import Figures, publish, publish_changes
from tilewise.benchmarks.report.quantities import QUANTITIES
from tilewise.benchmarks.report.report import load
from tilewise.benchmarks.report.results import BenchmarkError, file_of
from tilewise.benchmarks.run import inspection
from tilewise.benchmarks.run.processes import CORES
from tilewise.benchmarks.run.runner import run_in_child
from tilewise.benchmarks.run.supervisor import QUICK_TIMEOUT, TIMEOUT, Watch, supervise
from tilewise.benchmarks.tuning import tuner
from tilewise.kernels.runtime import INTERPRETING, TARGETS, Target

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    help="Benchmark Triton kernels against PyTorch, draw the reports, tune tiles, and read the machine code.",
)

_SUITES = f"Python files of suites or Ops, or built-in suites (by default all): {', '.join(suites.names())}."
_STEPS = "Suites (by default all the built-in ones), or functions that take no argument and run one step."
_SWEEP = (
    "Vary a dimension, a setting or a pin: rows=128:16384:x2, out=64:256:+64, causal=False,True, "
    "matmul.algorithm=pointer,persistent. Twice for a grid or a heat map."
)
_PLOT = f"A figure with a panel for each of these, or of ratios such as peak/eager: {','.join(QUANTITIES)}. Repeatable."
_TIMEOUT = "Give up a case or candidate that makes no progress for this long."

Texts = list[str] | None
SuiteNames = Annotated[Texts, typer.Argument(metavar="[SUITE]...", help=_SUITES, show_default=False)]
Cases = Annotated[Texts, typer.Option(help="Only cases whose name holds this. Repeatable.")]
Shapes = Annotated[Texts, typer.Option(help="A case of your own, such as rows=512,out=64,features=96. Repeatable.")]
Formats = Annotated[Texts, typer.Option("--format", help=f"Figures for a paper, as any of {','.join(export.FORMATS)}.")]
Plots = Annotated[Texts, typer.Option("--plot", help=_PLOT)]
Jobs = Annotated[int, typer.Option(min=1, help="Compilers to run at once.")]
Options = dict[str, Any]  # the keywords of the function that a command calls in its child process
_seconds = partial(typer.Option, metavar="SECONDS")


@contextmanager
def _plain_errors() -> Iterator[None]:
    """A mistake in the request needs no traceback. One in a user's own file keeps its own."""
    try:
        yield
    except (BenchmarkError, OSError) as error:
        typer.echo(f"tilewise: {error}", err=True)
        raise typer.Exit(2) from None


@app.command()
@_plain_errors()
def bench(
    names: SuiteNames = None,
    *,
    quick: Annotated[bool, typer.Option("--quick", help="A few cases a suite: a sample for each goal.")] = False,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="By default a new folder under results/.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run in --out.")] = False,
    budget: Annotated[float | None, _seconds(min=0, help="Stop after this long. --resume goes on.")] = None,
    case: Cases = None,
    shape: Shapes = None,
    sweep: Annotated[Texts, typer.Option(help=_SWEEP)] = None,
    formats: Formats = None,
    plots: Plots = None,
    dtype: Annotated[Texts, typer.Option(help="bf16, fp16, fp32 or fp64. Repeatable.")] = None,
    provider: Annotated[Texts, typer.Option(help="Only this competitor, beside eager. Repeatable.")] = None,
    compile: Annotated[Literal["named", "all", "none"], typer.Option(help="The cases for torch.compile.")] = "named",
    tuning_set: Annotated[bool, typer.Option("--tuning", help="The tuning shapes, not the reporting ones.")] = False,
    jobs: Jobs = CORES,
    timeout: Annotated[float | None, _seconds(min=1, max=1e5, help=f"{_TIMEOUT} 600, or 60 if quick.")] = None,
) -> None:
    """Measure suites against PyTorch, and write the result file, a report and plots.

    Without a GPU, full-size cases are counted, small ones are interpreted, and no speed is measured.

    Exits with 1 if one of our results is wrong or failed.
    """
    lists = {"cases": case, "shapes": shape, "dtypes": dtype, "providers": provider}
    lists |= {"sweeps": sweep, "formats": formats, "plots": plots}
    options: Options = {name: values or () for name, values in lists.items()}
    options |= {"quick": quick, "tuning": tuning_set, "compile": compile, "out": out, "resume": resume, "jobs": jobs}
    timeout = timeout or (QUICK_TIMEOUT if quick else TIMEOUT)
    sweeps_a_pin = any(is_pin(name.strip()) for text in sweep or () for name in text.partition("=")[0].split(","))
    compiles = torch.cuda.is_available() or sweeps_a_pin
    found = run_in_child(names or [], budget, options, timeout, interpreting=INTERPRETING or not compiles)
    if any(row.is_broken for section in sections(found) for row in section.rows if section.is_ours(row.provider)):
        raise typer.Exit(1)


@app.command("report")
@_plain_errors()
def redraw(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A result file, or the folder of a run.")],
    after: Annotated[Path | None, typer.Argument(metavar="[AFTER]", help="A later run, to compare with FILE.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="By default beside the last file.")] = None,
    formats: Formats = None,
    plots: Plots = None,
) -> None:
    """Draw the report and the plots again, from the result file alone. Given two, show what changed."""
    file = file_of(file)
    if after is not None:
        if formats or plots:
            raise BenchmarkError("--format and --plot draw one run: give one")
        publish_changes(file, file_of(after), out)
        return
    results = load(file)
    if out is not None and (out / file.name).exists() and not filecmp.cmp(file, out / file.name, shallow=False):
        raise BenchmarkError(f"{out} holds another run, whose report this would replace: choose another folder")
    publish(results, file, Figures(formats or (), plots or (), results.environment.gpu is not None), out)


@app.command()
@_plain_errors()
def inspect(
    names: SuiteNames = None,
    *,
    target: Annotated[str, typer.Option(help=f"The card to compile for: {', '.join(TARGETS)}.")] = "sm_90",
    everything: Annotated[bool, typer.Option("--all", help="Every variant, not one a kernel and tile.")] = False,
    quick: Annotated[bool, typer.Option("--quick", help="Only the cases of `bench --quick`.")] = False,
    shape: Shapes = None,
    kernel: Annotated[str, typer.Option(help="Only kernels whose name holds this text.")] = "",
    sample: Annotated[int | None, typer.Option(min=1, help="Only this many, spread over the kernels.")] = None,
    dump: Annotated[Path | None, typer.Option(metavar="DIR", help="Write each variant's IR, PTX and SASS.")] = None,
    jobs: Jobs = CORES,
) -> None:
    """Compile the kernels that the full-size cases select, with no GPU. Exits with 1 on a fault."""
    options = {"everything": everything, "quick": quick, "kernel": kernel, "sample": sample, "jobs": jobs}
    options |= {"shapes": shape or (), "dump": dump, "target": _target(target)}
    if supervise(partial(_inspect, names or [], options), interpreting=False):
        raise typer.Exit(1)


def _inspect(names: list[str], options: Options, watch: Watch) -> int:
    return inspection.inspect(suites.load_usable(names), **options)


@app.command()
@_plain_errors()
def tune(
    names: Annotated[Texts, typer.Argument(metavar="[SUITE | FILE.py:FUNCTION]...", help=_STEPS)] = None,
    *,
    budget: Annotated[float, _seconds(min=0, help="Start nothing after this.")] = tuner.BUDGET,
    case: Cases = None,
    again: Annotated[bool, typer.Option("--again", help="Also the problems that have a winner.")] = False,
    target: Annotated[str, typer.Option(help="Without a GPU, the card to compile for.")] = "sm_90",
    jobs: Jobs = CORES,
    timeout: Annotated[float, _seconds(min=1, max=1e5, help=_TIMEOUT)] = QUICK_TIMEOUT,
) -> None:
    """Search tiles and algorithms, and store the winners for this card and Triton version.

    Without a GPU, candidates are listed and pruned, and nothing is timed or stored.

    Exits with 1 if a candidate's result is wrong, or something fails.
    """
    options = {"cases": case or (), "again": again, "target": _target(target), "jobs": jobs}
    if supervise(partial(_tune, names or [], time.monotonic() + budget, options), timeout, interpreting=False):
        raise typer.Exit(1)


def _tune(names: list[str], deadline: float, options: Options, watch: Watch) -> list[str]:
    steps = [suites.load_step(name) for name in names if ".py:" in name]
    others = [name for name in names if ".py:" not in name]
    work = [*steps, *(suites.load_usable(others) if others or not steps else ())]
    return tuner.tune(*work, budget=max(deadline - time.monotonic(), 0), watch=watch, **options).faults


def _target(name: str) -> Target:
    if name not in TARGETS:
        raise BenchmarkError(f"there is no target {name!r}: choose one of {', '.join(TARGETS)}")
    return TARGETS[name]
