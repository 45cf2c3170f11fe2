"""Filling Triton's cache on disk, so that a kernel's first launch finds all that it needs."""

import itertools
import os
import sys
from collections.abc import Callable

import triton
from triton.compiler import ASTSource

from tilewise.kernels.runtime import offline
from tilewise.kernels.runtime.launch import Launch
from tilewise.kernels.runtime.patching import wraps
from tilewise.kernels.runtime.target import Target

_PATIENCE = 8  # kernels that compile, at about a second each, before the terminal is told why
_compiled = itertools.count(1)


def prepare(call: Launch, target: Target) -> None:
    """Compile the kernel and its launcher, which for Triton 3.6 is a C file of its own.

    Once the GPU's driver is loaded, this needs no call of it, and so works in a forked process.
    """
    compiled = offline.build(call, target)
    triton.runtime.driver.active.launcher_cls(compiled.src, compiled.metadata)


def explain_waiting() -> None:
    """Tell a terminal, once, why a model's first step is slow. Triton comes here only for what is not on disk."""

    @wraps(ASTSource, "make_ir")
    def _(make_ir: Callable[..., object], source: ASTSource, *args: object, **named: object) -> object:
        if _is_our_launch(source) and next(_compiled) == _PATIENCE and os.isatty(2):
            print(
                "Tilewise is compiling kernels one by one, and keeps them on disk. To use every core, first call "
                "tilewise.benchmarks.precompile(model, *inputs).",
                file=sys.stderr,
            )
        return make_ir(source, *args, **named)


def _is_our_launch(source: ASTSource) -> bool:
    is_ours = source.fn.__module__.startswith("tilewise.")
    return is_ours and not isinstance(triton.runtime.driver.active, offline.StandInDriver)
