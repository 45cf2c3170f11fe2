"""Ordinary Triton inside an Op. There, `kernel[grid](...)` comes to our launch, and `@triton.autotune` never searches.

So it is while launches are only counted or collected. Anywhere else, Triton behaves as it always does.
"""

from collections import namedtuple
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from triton import Config, JITFunction
from triton.compiler import CompiledKernel
from triton.runtime import Autotuner
from triton.runtime.interpreter import InterpretedFunction

from tilewise.kernels.runtime.launch import local, start
from tilewise.kernels.runtime.patching import wraps
from tilewise.kernels.runtime.settings import invalidate, pinnable, pins, settings
from tilewise.kernels.runtime.target import Target
from tilewise.kernels.runtime.tuning import Family, lookup
from tilewise.kernels.runtime.variable import fixed


class Problem(NamedTuple):
    key: tuple[object, ...]  # the values of the arguments that `@triton.autotune` names
    dtype: torch.dtype
    configs: tuple[int, ...]  # the positions of those that survive its pruning


class Menu:
    """An autotuned kernel's configs as a family of choices, named after the kernel."""

    def __init__(self, tuner: Autotuner) -> None:
        self.tuner = tuner
        fields = list(dict.fromkeys(name for config in tuner.configs for name in config.all_kwargs()))
        choice = namedtuple("Choice", fields, rename=True)  # type: ignore[misc]
        self.choices = [choice(*map(config.all_kwargs().get, fields)) for config in tuner.configs]
        self.family = Family(tuner.base_fn.__name__, self.alternatives)

    def alternatives(self, problem: Problem, target: Target) -> list[tuple[object, ...]]:
        return [self.choices[i] for i in problem.configs]

    def choose(self, args: tuple[object, ...], named: dict[str, Any]) -> Config:
        """The config that `tilewise tune` has measured, or else the first."""
        tuner = self.tuner
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        arguments, configs = tuner.nargs | named, tuner.prune_configs(named)
        tuner.nargs = None
        tensors = [getattr(value, "base", value) for value in arguments.values()]
        tensor = next((x for x in tensors if isinstance(x, torch.Tensor)), None)
        if tensor is None or not all(config in tuner.configs for config in configs):
            return configs[0]
        key = tuple(fixed(arguments[name]) for name in tuner.keys if name in arguments)
        winner = lookup(self.family, Problem(key, tensor.dtype, tuple(map(tuner.configs.index, configs))), tensor)
        return configs[0] if winner is None else tuner.configs[self.choices.index(winner)]


def _run(
    run: Callable[..., object], kernel: JITFunction, *args: object, grid: Any, warmup: bool, **named: Any
) -> object:
    if warmup or not (local.in_launcher or settings.offline):
        return run(kernel, *args, grid=grid, warmup=warmup, **named)
    return start(kernel, grid, args, named)


def _define(define: Callable[..., None], kernel: JITFunction, *args: object, **named: object) -> None:
    define(kernel, *args, **named)
    invalidate()  # the new kernel may replace one that a recording holds, as when a notebook's cell is run again


def _define_tuner(define: Callable[..., None], tuner: Autotuner, *args: object, **named: object) -> None:
    define(tuner, *args, **named)
    pinnable(tuner.base_fn.__name__, **{name: object for config in tuner.configs for name in config.all_kwargs()})


def _run_tuned(run: Callable[..., object], tuner: Autotuner, *args: object, **named: Any) -> object:
    if not (local.in_launcher or settings.offline):
        return run(tuner, *args, **named)
    if "tilewise_menu" not in vars(tuner):
        tuner.tilewise_menu = Menu(tuner)
    config = tuner.best_config = tuner.tilewise_menu.choose(args, named)
    chosen = config.all_kwargs() | pins(tuner.base_fn.__name__)
    if config.pre_hook is not None:
        config.pre_hook(dict(zip(tuner.arg_names, args, strict=False)) | named | chosen)
    return tuner.fn.run(*args, **named, **chosen)


def _run_compiled(bind: Callable[..., object], kernel: CompiledKernel, grid: tuple[int, ...]) -> object:
    if local.recorder is not None:
        local.recorder.refuse("it launches a compiled kernel by itself")
    return bind(kernel, grid)


def install() -> None:
    for kind in (JITFunction, InterpretedFunction):
        wraps(kind, "run")(_run)
        wraps(kind, "__init__")(_define)
    wraps(Autotuner, "__init__")(_define_tuner)
    wraps(Autotuner, "run")(_run_tuned)
    wraps(CompiledKernel, "__getitem__")(_run_compiled)
