"""The `tilewise` command."""

import filecmp
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn

import torch
import typer

from tilewise.benchmarks import suites, tuning
from tilewise.benchmarks.declare import Suite
from tilewise.benchmarks.report import comparison, pages, terminal
from tilewise.benchmarks.report.analysis import sections
from tilewise.benchmarks.report.results import FILE_NAME, BenchmarkError, load
from tilewise.benchmarks.run import inspection
from tilewise.benchmarks.run.runner import run
from tilewise.kernels.runtime import INTERPRETING, TARGETS

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

SuiteNames = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[SUITE]...",
        help=f"Python files that declare suites, or built-in ones (by default all): {', '.join(suites.names())}.",
        show_default=False,
    ),
]


@app.callback()
def main() -> None:
    """Benchmark Triton kernels against PyTorch, draw the reports, tune tiles, and read the machine code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a case's name may not exist in the terminal's encoding


@app.command()
def bench(
    names: SuiteNames = None,
    quick: Annotated[bool, typer.Option("--quick", help="A few cases a suite, and no torch.compile.")] = False,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="By default a new folder under results/.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run in --out.")] = False,
    budget: Annotated[
        float | None, typer.Option(min=0, metavar="SECONDS", help="Start no case that is likely to end later.")
    ] = None,
    case: Annotated[list[str] | None, typer.Option(help="Only cases whose name holds this. Repeatable.")] = None,
    shape: Annotated[
        list[str] | None, typer.Option(help="A case of your own, such as rows=512,out=64,features=96. Repeatable.")
    ] = None,
    dtype: Annotated[list[str] | None, typer.Option(help="bf16, fp16, fp32 or fp64. Repeatable.")] = None,
    provider: Annotated[list[str] | None, typer.Option(help="Only this competitor, beside eager. Repeatable.")] = None,
    compile: Annotated[
        Literal["named", "all", "none"], typer.Option(help="The cases that also run torch.compile's max-autotune.")
    ] = "named",
    tuning_set: Annotated[bool, typer.Option("--tuning", help="The tuning shapes, not the reporting ones.")] = False,
) -> None:
    """Measure suites against PyTorch, and write the result file, a report and plots.

    Without a GPU, small cases run in the interpreter and no speed is measured.

    Exits with 1 if one of our results is wrong or failed.
    """
    if not torch.cuda.is_available():
        _restart_unless(interpreting=True)
    lists = {"cases": case, "shapes": shape, "dtypes": dtype, "providers": provider}
    options: dict[str, Any] = {name: values or () for name, values in lists.items()}
    options |= {"quick": quick, "tuning": tuning_set, "compile": compile}
    with _plain_errors():
        found = run(*_load(names), out=out, resume=resume, budget=budget, **options)
    ours = [row for part in sections(found) for row in part.rows if part.is_ours(row.provider)]
    if any(row.status in ("wrong", "failed") for row in ours):
        raise typer.Exit(1)


@app.command("report")
def redraw(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A result file, or the folder of a run.")],
    after: Annotated[Path | None, typer.Argument(metavar="[AFTER]", help="A later run, to compare with FILE.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="By default beside the last file.")] = None,
) -> None:
    """Draw the report and the plots again, from the result file alone. Given two, show what changed."""
    file = file / FILE_NAME if file.is_dir() else file
    if after is not None:
        after = after / FILE_NAME if after.is_dir() else after
        with _plain_errors():
            compared = comparison.compare(load(file), load(after))
            page = pages.write_comparison(compared, file, after, out)
        terminal.show_comparison(compared)
        terminal.console().print(f"Comparison: {page}", soft_wrap=True)
        return
    with _plain_errors():
        results = load(file)
        if out is not None and (out / file.name).exists() and not filecmp.cmp(file, out / file.name, shallow=False):
            _stop(f"{out} holds another run, whose report this would replace: choose another folder")
        page = pages.write(results, file, out)
    terminal.show_results(results, file)
    terminal.console().print(f"Report: {page}", soft_wrap=True)


@app.command()
def inspect(
    names: SuiteNames = None,
    target: Annotated[str, typer.Option(help=f"The card to compile for: {', '.join(TARGETS)}.")] = "sm_90",
    everything: Annotated[bool, typer.Option("--all", help="Every variant, not one a kernel and tile.")] = False,
    quick: Annotated[bool, typer.Option("--quick", help="Only the cases of `bench --quick`.")] = False,
    kernel: Annotated[str, typer.Option(help="Only kernels whose name holds this text.")] = "",
    sample: Annotated[int | None, typer.Option(min=1, help="Only this many, spread over the kernels.")] = None,
    jobs: Annotated[int, typer.Option(min=1, help="Compilers to run at once.")] = len(os.sched_getaffinity(0)),
) -> None:
    """Compile the kernels that the full-size cases select, with no GPU. Exits with 1 on a fault."""
    _check_target(target)
    _restart_unless(interpreting=False)
    with _plain_errors():
        chosen = _load(names)
    variants, failures = inspection.collect(chosen, TARGETS[target], everything, quick)
    variants = [variant for variant in variants if kernel in variant.call.name]
    if not variants and not failures:
        _stop(f"no kernel's name holds {kernel!r}" if kernel else "no full-size case calls kernels.runtime.launch")
    variants = inspection.sample(variants, sample) if sample else variants
    findings = inspection.examine_all(variants, TARGETS[target], jobs)
    if terminal.show_inspection(target, variants, findings, failures):
        raise typer.Exit(1)


@app.command()
def tune(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[SUITE | FILE.py:FUNCTION]...",
            help="Suites (by default all the built-in ones), or functions that take no argument and run one step.",
            show_default=False,
        ),
    ] = None,
    budget: Annotated[float, typer.Option(min=0, metavar="SECONDS", help="Start nothing after this.")] = tuning.BUDGET,
    case: Annotated[list[str] | None, typer.Option(help="Only cases whose name holds this. Repeatable.")] = None,
    again: Annotated[bool, typer.Option("--again", help="Also the problems that have a winner.")] = False,
    target: Annotated[str, typer.Option(help="Without a GPU, the card to compile for.")] = "sm_90",
    jobs: Annotated[int, typer.Option(min=1, help="Compilers to run at once.")] = len(os.sched_getaffinity(0)),
) -> None:
    """Search tiles and algorithms, and store the winners for this card and Triton version.

    Without a GPU, candidates are listed and pruned, and nothing is timed or stored.

    Exits with 1 if a candidate's result is wrong, or something fails.
    """
    _check_target(target)
    _restart_unless(interpreting=False)
    with _plain_errors():
        steps = [name for name in names or () if ".py:" in name]
        others = [name for name in names or () if name not in steps]
        work = [*map(_load_step, steps), *(_load(others) if others or not steps else ())]
        found = tuning.tune(*work, budget=budget, cases=case or (), again=again, target=TARGETS[target], jobs=jobs)
    if found.faults:
        raise typer.Exit(1)


def _load_step(name: str) -> Any:
    file, _, function = name.rpartition(":")
    step = getattr(suites.import_file(file), function, None)
    if not callable(step):
        _stop(f"{file} has no function {function!r} at its top level")
    return step


def _check_target(name: str) -> None:
    if name not in TARGETS:
        _stop(f"there is no target {name!r}: choose one of {', '.join(TARGETS)}")


def _load(names: list[str] | None) -> list[Suite]:
    """A suite that lacks a package is an error if it was named, and is otherwise left out."""
    found = suites.load(names or ())
    for suite in (suite for suite in found if suite.missing):
        lack = f"suite {suite.name!r} needs packages that are not installed: {', '.join(suite.missing)}"
        if names:
            _stop(lack)
        typer.echo(f"tilewise: {lack}. It is left out.", err=True)
    return [suite for suite in found if not suite.missing]


def _restart_unless(interpreting: bool) -> None:
    """Triton reads TRITON_INTERPRET when it is imported, so changing it takes a new process."""
    if INTERPRETING != interpreting:
        environment = {**os.environ, "TRITON_INTERPRET": str(int(interpreting))}
        os.execve(sys.executable, [sys.executable, "-P", "-m", "tilewise", *sys.argv[1:]], environment)


@contextmanager
def _plain_errors() -> Iterator[None]:
    """A mistake in the request needs no traceback. One in a user's own file keeps its own."""
    try:
        yield
    except (BenchmarkError, OSError) as error:
        _stop(str(error))


def _stop(message: str) -> NoReturn:
    typer.echo(f"tilewise: {message}", err=True)
    raise typer.Exit(2)
