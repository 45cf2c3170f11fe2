"""The `torch.compile` backend behind `lazy_init`. It generates no code: the rewritten graphs run operator by operator.

Importing this loads the compiler, which takes seconds.
"""

import itertools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import exc
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import default_partition
from torch._guards import TracingContext
from torch.fx import GraphModule
from torch.utils._python_dispatch import _disable_current_modes, _pop_mode, _push_mode

from tilewise.autograd.lazy.aliasing import remove_copies
from tilewise.autograd.lazy.simplify import simplify

_serial = itertools.count()


class _Call(threading.local):
    modes: tuple[Any, ...] = ()  # the caller's dispatch modes, which Dynamo must not see and the graph must


_call = _Call()


def capture(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """`function` as one rewritten graph for each kind of input."""

    def traced(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            raise RuntimeError(
                f"lazy_init({name}): torch.compile did not trace the call. It is switched off here, or the call is "
                "inside a transform that it does not support"
            )
        return function(*args, **kwargs)

    # Dynamo keeps its graphs, its count of them and what it has learnt of sizes with the code object.
    traced.__code__ = traced.__code__.replace(co_name=f"lazy_init_{next(_serial)}")
    compiled = torch.compile(traced, backend=_backend, fullgraph=True)

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            if not torch._C._len_torch_dispatch_stack():
                return compiled(*args, **kwargs)
            with _disable_current_modes() as modes:
                _call.modes = tuple(reversed(modes))
                return compiled(*args, **kwargs)
        except exc.FailOnRecompileLimitHit as error:
            raise RuntimeError(
                f"lazy_init({name}): the recompile limit of {torch._dynamo.config.recompile_limit} graphs is reached. "
                "Each new dtype, rank or non-tensor argument needs a graph: run with TORCH_LOGS=recompiles to see "
                "which, or raise torch._dynamo.config.recompile_limit"
            ) from error
        except (exc.Unsupported, exc.UserError) as error:
            raise RuntimeError(
                f"lazy_init({name}) needs the function as one graph, but there is a graph break. Move that part "
                f"out of the function, or use tilewise.zeros and tilewise.ones in eager code.\n\n{error}"
            ) from error
        finally:
            _call.modes = ()

    return call


def _backend(module: GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
    build = aot_autograd(
        fw_compiler=_for_forward,
        bw_compiler=_runnable,
        inference_compiler=_for_inference,
        partition_fn=_partition,
        keep_inference_input_mutations=False,  # writes to the inputs happen after the graph, which stays functional
    )
    with config.patch(donated_buffer=False):  # donation would forbid retain_graph
        compiled = build(module, example_inputs)

    def run(*inputs: Any) -> Any:
        modes, first = _call.modes, torch.autograd._get_sequence_nr()
        for mode in modes:
            _push_mode(mode)
        try:
            outputs = compiled(*inputs)
        finally:
            for _ in modes:
                _pop_mode()
        # PyTorch's own check misses the gradients that depend on the inputs only through saved results.
        for node in {getattr(x, "grad_fn", None) for x in (*inputs, *outputs)}:
            if node is not None and node._sequence_nr() >= first:
                node.register_prehook(_refuse_create_graph)
        return outputs

    return run


def _refuse_create_graph(_: Any) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "lazy_init does not support a second derivative (double backward, or create_graph=True): "
            "differentiate the function without lazy_init"
        )


def _partition(joint: GraphModule, inputs: Any, **options: Any) -> tuple[GraphModule, GraphModule]:
    """Simplifying both passes together keeps constants, and what only they needed, from being saved."""
    simplify(joint.graph)
    joint.recompile()
    forward, backward = default_partition(joint, inputs, **options)
    remove_copies(backward.graph)
    return forward, backward


def _for_inference(module: GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
    simplify(module.graph)
    return _for_forward(module, example_inputs)


def _for_forward(module: GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
    metadata: Any = TracingContext.get().fw_metadata
    remove_copies(module.graph, metadata.num_forward, metadata.mutated_inp_runtime_indices)
    return _runnable(module, example_inputs)


def _runnable(module: GraphModule, _: list[Any]) -> Callable[..., Any]:
    module.recompile()
    return make_boxed_func(module)
