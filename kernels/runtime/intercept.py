"""Ordinary Triton inside an Op. There, `kernel[grid](...)` comes to our launch, and `@triton.autotune` never searches.

The same holds while launches are only counted or collected. Anywhere else, Triton behaves as it always does.
"""

import traceback
from collections import namedtuple
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from triton import Config, JITFunction
from triton.compiler import CompiledKernel
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime import Autotuner
from triton.runtime.errors import InterpreterError, OutOfResources, PTXASError
from triton.runtime.interpreter import InterpretedFunction

from tilewise.kernels.runtime import offline
from tilewise.kernels.runtime.general.sizes import concrete
from tilewise.kernels.runtime.launch import Launch, compiled_for, local, observers, start, tensors_among
from tilewise.kernels.runtime.patching import assigned, wraps
from tilewise.kernels.runtime.settings import INTERPRETING, invalidate, pinnable, pins, settings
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
        self.choices = [choice(*[_storable(config.all_kwargs().get(f)) for f in fields]) for config in tuner.configs]
        self.family = Family(tuner.base_fn.__name__, self.alternatives)
        self.unfit: dict[object, list[Config]] = {}  # configs that have failed, which Triton would compile again

    def alternatives(self, problem: Problem, target: Target) -> list[tuple[object, ...]]:
        return [self.choices[i] for i in problem.configs]

    def run(self, args: tuple[object, ...], named: dict[str, Any]) -> object:
        """Launch the first config that compiles and fits the card."""
        arguments = dict(zip(self.tuner.arg_names, args, strict=False)) | named
        tensors = list(tensors_among(tuple(arguments.values())))
        key = tuple(fixed(arguments[name]) for name in self.tuner.keys if name in arguments)
        *others, last = self._ranked(args, named, key, tensors)
        case = settings.generation, repr(concrete(key)), *[(x.dtype, x.device) for x in tensors]
        for config in others:
            if config in self.unfit.get(case, ()):
                continue
            try:
                with assigned(local, "check_fit", _check_fit):
                    return self._launch(config, args, named)
            except Exception as error:
                if not _is_unfit(error):
                    raise
                self.unfit.setdefault(case, []).append(config)
        return self._launch(last, args, named)

    def _ranked(
        self, args: tuple[object, ...], named: dict[str, Any], key: tuple[object, ...], tensors: list[torch.Tensor]
    ) -> list[Config]:
        """The configs that survive pruning. The one that `tilewise tune` has measured, or is trying, comes first."""
        tuner = self.tuner
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        configs = list(tuner.prune_configs(named) if len(tuner.configs) > 1 else tuner.configs)
        tuner.nargs = None
        if not configs:
            raise ValueError(f"{self.family.name}: prune_configs_by has left no config")
        if not tensors or not all(config in tuner.configs for config in configs):
            return configs
        winner = lookup(
            self.family, Problem(key, tensors[0].dtype, tuple(map(tuner.configs.index, configs))), tensors[0]
        )
        if winner is None:
            return configs
        return [tuner.configs[self.choices.index(winner)], *([] if settings.on_lookup else configs)]

    def _launch(self, config: Config, args: tuple[object, ...], named: dict[str, Any]) -> object:
        """As Triton launches the winner of a search. There was no trial for `restore_value` or `post_hook` to undo."""
        tuner, chosen = self.tuner, config.all_kwargs() | pins(self.family.name)
        tuner.best_config, arguments = config, dict(zip(tuner.arg_names, args, strict=False)) | named | chosen
        if tuner.user_defined_pre_hook and len(tuner.configs) > 1:
            tuner.pre_hook(arguments, reset_only=True)
        else:
            for name in tuner.reset_to_zero:
                if arguments.get(name) is not None:
                    arguments[name].zero_()
        if config.pre_hook is not None:
            config.pre_hook(arguments)
        return tuner.fn.run(*args, **named, **chosen)


def _storable(value: object) -> object:
    """A table is JSON, which holds neither a dtype nor a tuple."""
    return value if isinstance(value, int | float | str | None) else getattr(value, "__name__", None) or str(value)


def _check_fit(call: Launch) -> None:
    """Raise before a launch is collected if it could not run, so that `recording` shows only the config that does."""
    if INTERPRETING or not observers:
        return
    if not settings.offline or any(x.is_cuda for x in call.tensors):
        with torch.cuda.device(call.tensors[0].device if call.tensors else None):
            _ = getattr(compiled_for(call), "run", None)  # which loads it
    elif target := settings.target:
        try:
            shared = offline.build(call, target).metadata.shared
        except Exception as error:
            if _is_unfit(error):
                raise
            return  # whoever compiles it will report that
        if shared > target.shared_memory:
            raise OutOfResources(shared, target.shared_memory, "shared memory")


def _is_unfit(error: BaseException) -> bool:
    """Whether Triton's search would pass over the config. The interpreter wraps a failed `static_assert`."""
    if isinstance(error, OutOfResources | CompileTimeAssertionFailure | PTXASError):
        return True
    if isinstance(error, InterpreterError) and error.__cause__ is not None:
        return _is_unfit(error.__cause__)
    return isinstance(error, AssertionError) and "static_assert" in traceback.extract_tb(error.__traceback__)[-1].name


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
    return tuner.tilewise_menu.run(args, named)


def _run_compiled(bind: Callable[..., object], kernel: CompiledKernel, grid: tuple[int, ...]) -> object:
    if local.recorder is not None:
        local.recorder.refuse("it launches a compiled kernel by itself")
    return bind(kernel, grid)


def install() -> None:
    for kind in (JITFunction, InterpretedFunction):
        wraps(kind, "run")(_run)
    # The interpreter also builds a JITFunction, to find a function's source. That one is no new kernel.
    wraps(InterpretedFunction if INTERPRETING else JITFunction, "__init__")(_define)
    wraps(Autotuner, "__init__")(_define_tuner)
    wraps(Autotuner, "run")(_run_tuned)
    wraps(CompiledKernel, "__getitem__")(_run_compiled)
