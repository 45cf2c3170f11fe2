"""The `torch.compile` backend behind `lazy_init`. It generates no code: the rewritten graphs run operator by operator.

Importing this loads the compiler, which takes seconds.
"""

import itertools
import operator
import threading
from collections.abc import Callable
from functools import lru_cache
from types import FunctionType
from typing import Any

import torch
from torch._dynamo import exc
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import default_partition
from torch._guards import TracingContext
from torch._inductor import config as inductor_config
from torch.fx import GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _pop_mode, _push_mode
from torch.utils._pytree import tree_leaves

from tilewise.autograd.lazy.aliasing import remove_copies
from tilewise.autograd.lazy.simplify import draws, simplify, value_of

_serial = itertools.count()
_GLOBAL_HOOKS = [
    getattr(torch.nn.modules.module, f"_global_{kind}_hooks")
    for kind in ("forward_pre", "forward", "backward_pre", "backward")
]


class _Call(threading.local):
    modes: tuple[TorchDispatchMode, ...] = ()  # the caller's, which Dynamo must not see and the graph must


_call = _Call()


def capture(function: Callable[..., object], name: str) -> Callable[..., object]:
    """`function` as one rewritten graph for each kind of input."""

    def traced(*args: object, **kwargs: object) -> object:
        if not torch.compiler.is_compiling():
            raise RuntimeError(
                f"lazy_init({name}): torch.compile did not trace the call. It is switched off here, or the call is "
                "inside a transform that it does not support"
            )
        return function(*args, **kwargs)

    @lru_cache(maxsize=8)
    def compiled_for(global_hooks: tuple[int, ...]) -> Callable[..., object]:
        """Dynamo never notices a new global hook, and one on a module only if it is told to look."""
        # It keeps its graphs, its count of them and what it has learnt of sizes with the code object.
        code = traced.__code__.replace(co_name=f"lazy_init_{next(_serial)}")
        fresh = FunctionType(code, traced.__globals__, closure=traced.__closure__)
        compiled = torch.compile(fresh, backend=_backend, fullgraph=True)
        return torch._dynamo.config.patch(skip_nnmodule_hook_guards=False)(compiled)

    def call(*args: object, **kwargs: object) -> object:
        compiled = compiled_for(tuple(itertools.chain(*_GLOBAL_HOOKS)))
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


def _backend(module: GraphModule, example_inputs: list[object]) -> Callable[..., object]:
    build = aot_autograd(
        fw_compiler=_for_forward,
        bw_compiler=_runnable,
        inference_compiler=_for_inference,
        partition_fn=_partition,
        keep_inference_input_mutations=False,  # writes to the inputs happen after the graph, which stays functional
    )
    with (
        config.patch(donated_buffer=False),  # donation would forbid retain_graph
        config.patch(remat_using_tags_for_fwd_loss_bwd_graph=False),  # it refuses checkpointed dropout in inference
        inductor_config.patch(fallback_random=True),  # or tracing drops the draws that nobody uses
    ):
        compiled = build(module, example_inputs)

    def run(*inputs: object) -> object:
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


def _refuse_create_graph(_: object) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "lazy_init does not support a second derivative (double backward, or create_graph=True): "
            "differentiate the function without lazy_init"
        )


def _partition(
    joint: GraphModule, inputs: object, num_fwd_outputs: int, **options: Any
) -> tuple[GraphModule, GraphModule]:
    """Simplifying both passes together keeps constants, and what only they needed, from being saved."""
    simplify(joint.graph)
    # The partitioner would drop a draw that nobody uses, so for its sake each is a result.
    forward_nodes = [node for node in joint.graph.nodes if node.meta.get("partitioner_tag") == "is_forward"]
    drawn = [_first_result(node) for node in forward_nodes if draws(node)]
    output = joint.graph.output_node()
    output.args = ([*drawn, *tree_leaves(output.args)],)
    output.meta.pop("desc", None)
    joint.recompile()
    with inductor_config.patch(fallback_random=False):  # or the backward pass would repeat the draws
        forward, backward = default_partition(joint, inputs, num_fwd_outputs=len(drawn) + num_fwd_outputs, **options)
    output = forward.graph.output_node()
    output.args = (tuple(tree_leaves(output.args)[len(drawn) :]),)
    remove_copies(backward.graph)
    return forward, backward


def _first_result(node: Node) -> Node:
    value = value_of(node)
    if isinstance(value, torch.Tensor):
        return node
    with node.graph.inserting_after(node):
        result = node.graph.call_function(operator.getitem, (node, 0))
    result.meta = node.meta | {"val": value[0]}
    return result


def _for_inference(module: GraphModule, example_inputs: list[object]) -> Callable[..., object]:
    simplify(module.graph)
    return _for_forward(module, example_inputs)


def _for_forward(module: GraphModule, example_inputs: list[object]) -> Callable[..., object]:
    metadata: Any = TracingContext.get().fw_metadata
    remove_copies(module.graph, metadata.num_forward, metadata.mutated_inp_runtime_indices)
    return _runnable(module, example_inputs)


def _runnable(module: GraphModule, _: list[object]) -> Callable[..., object]:
    module.recompile()
    _LazyGraphModule.force_recompile(module)
    return make_boxed_func(module.forward)  # calling the module would run the user's global hooks on it
