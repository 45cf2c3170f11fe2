"""`torch.compile` as a competitor, without its own CUDA graphs: the timer captures every provider alike."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch

from tilewise.benchmarks.declare import Case, Pass, Provider
from tilewise.kernels.runtime import introspection


def autotuned(eager: Provider, pass_: Pass) -> Provider:
    """Eager's function with max-autotune: the provider "compile" of a suite that declares none."""

    def build(case: Case) -> Callable[..., object]:
        torch.compiler.reset()  # or the ninth shape of one function would silently run eagerly
        function, options = eager.function_for(case), introspection.max_autotune_options()
        options = options | {"triton.enable_persistent_tma_matmul": True, "triton.cudagraphs": False}
        return torch.compile(lambda *arguments: function(*arguments), dynamic=False, options={**options})

    @contextmanager
    def context() -> Iterator[None]:
        with eager.context(), introspection.repeatable_backward() if pass_ == "backward" else nullcontext():
            yield

    return Provider(build=build, context=context, tolerance=eager.tolerance)


@contextmanager
def compiler_on() -> Iterator[None]:
    """For calls of a compiled model, which must not run eagerly because many others were compiled before it.

    Resetting the compiler would do that too, but would drop the graphs of converted models, and the user's own.
    """
    with torch.compiler.set_stance("default"), torch.compiler.config.patch(recompile_limit=256):  # type: ignore[attr-defined]
        yield
