"""The `tilewise` command."""

import os
import sys
from typing import Annotated, NoReturn

import typer
from rich.console import Console

from tilewise.benchmarks import inspection, suites, terminal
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
    """Benchmark Triton kernels against PyTorch, draw the reports, and read the machine code."""


@app.command()
def inspect(
    names: SuiteNames = None,
    target: Annotated[str, typer.Option(help=f"The card to compile for: {', '.join(TARGETS)}.")] = "sm_90",
    everything: Annotated[bool, typer.Option("--all", help="Every variant, not one a kernel and tile.")] = False,
    kernel: Annotated[str, typer.Option(help="Only kernels whose name holds this text.")] = "",
    sample: Annotated[int | None, typer.Option(min=1, help="Only this many, spread over the kernels.")] = None,
    jobs: Annotated[int, typer.Option(min=1, help="Compilers to run at once.")] = len(os.sched_getaffinity(0)),
) -> None:
    """Compile the kernels that the full-size cases select, with no GPU. Exits with 1 on a fault."""
    if target not in TARGETS:
        _stop(f"there is no target {target!r}: choose one of {', '.join(TARGETS)}")
    _restart_unless(interpreting=False)
    try:
        chosen = suites.load(names or ())
    except ValueError as error:
        _stop(str(error))
    variants, failures = inspection.collect(chosen, TARGETS[target], everything)
    variants = [variant for variant in variants if kernel in variant.call.name]
    if not variants and not failures:
        _stop(f"no kernel's name holds {kernel!r}" if kernel else "no full-size case calls kernels.runtime.launch")
    variants = inspection.sample(variants, sample) if sample else variants
    findings = inspection.examine_all(variants, TARGETS[target], jobs)
    if terminal.show_inspection(target, variants, findings, failures):
        raise typer.Exit(1)


def _restart_unless(interpreting: bool) -> None:
    """Triton reads TRITON_INTERPRET when it is imported, so changing it takes a new process."""
    if INTERPRETING != interpreting:
        environment = {**os.environ, "TRITON_INTERPRET": str(int(interpreting))}
        os.execve(sys.executable, [sys.executable, "-P", "-m", "tilewise", *sys.argv[1:]], environment)


def _stop(message: str) -> NoReturn:
    Console(stderr=True, soft_wrap=True).out(f"tilewise: {message}", highlight=False)
    raise typer.Exit(2)
