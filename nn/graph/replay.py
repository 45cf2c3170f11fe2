"""Running a rewritten graph without a compiler: each stretch of known calls goes on a tape, and is replayed."""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Interpreter, Node
from torch.utils.checkpoint import checkpoint

from tilewise.autograd.tape import Programs
from tilewise.kernels.runtime import dynamo
from tilewise.kernels.runtime.settings import settings
from tilewise.nn.graph import nodes


def runner(module: GraphModule) -> Callable[..., Any]:
    """A function that computes what the module does, with one call for each stretch of nodes that a tape can hold."""
    graph, made = Graph(), dict[Node, Node]()
    for is_taped, group in itertools.groupby(list(module.graph.nodes), _can_tape):
        stretch = dict.fromkeys(group)
        if is_taped and any(map(nodes.step, stretch)):
            inputs = list(dict.fromkeys(x for node in stretch for x in node.all_input_nodes if x not in stretch))
            inputs.sort(key=_input_order)
            outputs = [node for node in stretch if not stretch.keys() >= node.users.keys()]
            results = graph.call_function(_taped(list(stretch), inputs, outputs), tuple(made[x] for x in inputs))
            made |= {node: graph.call_function(operator.getitem, (results, i)) for i, node in enumerate(outputs)}
            continue
        for node in stretch:
            made[node] = new = graph.node_copy(node, made.__getitem__)
            if dynamo.is_checkpoint(node):
                new.target, new.args = _checkpointed(module.get_submodule(node.args[0].target)), new.args[1:]  # type: ignore[union-attr, arg-type]
    function = _function(module, graph)
    return _keeping_modes()(function) if any(map(dynamo.changes_mode, module.graph.nodes)) else function


@contextmanager
def _keeping_modes() -> Iterator[None]:
    """A graph has a `with no_grad()` or `with autocast()` as two calls, and an error would skip the second."""
    has_gradients, depth = torch.is_grad_enabled(), torch.autocast_increment_nesting() - 1
    torch.autocast_decrement_nesting()
    autocasts = {kind: (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")}
    try:
        yield
    except BaseException:
        torch.set_grad_enabled(has_gradients)
        for kind, (is_enabled, dtype) in autocasts.items():
            torch.set_autocast_enabled(kind, is_enabled)
            torch.set_autocast_dtype(kind, dtype)
        torch.autocast_increment_nesting()
        while torch.autocast_decrement_nesting() > depth:
            pass
        torch.clear_autocast_cache()
        raise


def _can_tape(node: Node) -> bool:
    """A tape repeats calls that give tensors or sizes, and runs none of a user's Python."""
    if node.op not in ("call_function", "call_method") or nodes.is_opaque(node):
        return False
    if nodes.name(node) == "setitem_":  # it gives nothing
        return False
    if nodes.name(node) == "getitem" and nodes.example(source := node.args[0]) is None:
        return isinstance(source, Node) and _can_tape(source)
    function = getattr(nodes.step(node), "function", None)
    return getattr(getattr(function, "__self__", function), "replays", True)


def _input_order(node: Node) -> int:
    """A tape looks its programs up by the first input's shape, so that should be the likeliest to change."""
    x = nodes.example(node)
    if x is None:
        return 3 if node.meta.get("example_value") is not None else 0  # a size, or a container's input
    is_dynamic = any(isinstance(size, torch.SymInt) for size in x.shape)
    return 0 if is_dynamic else 2 if isinstance(x, torch.nn.Parameter) else 1


def _taped(stretch: Sequence[Node], inputs: Sequence[Node], outputs: Sequence[Node]) -> Callable[..., Any]:
    graph = Graph()
    made = {x: graph.placeholder(x.name) for x in inputs}
    for node in stretch:
        made[node] = graph.node_copy(node, made.__getitem__)
    graph.output(tuple(made[node] for node in outputs))
    function, programs = _function({}, graph), Programs()

    def taped(*tensors: object) -> Any:
        return programs.run(tensors, function, *tensors)

    return taped


def _checkpointed(body: Any) -> Callable[..., Any]:
    call = partial(checkpoint, runner(body), **dynamo.checkpoint_options(body))
    return lambda *args, **options: call(*args, **options)  # a node's target must have a name


def _function(attributes: Any, graph: Graph) -> Callable[..., Any]:
    if settings.offline and any("nn_module_stack" in node.meta for node in graph.nodes):
        module = GraphModule(attributes, graph)
        # `counting` then sees whose node is running. An interpreter keeps its results, so each call gets a new one.
        return lambda *tensors: Interpreter(module).run(*tensors)
    for node in graph.nodes:
        node.meta = {}  # examples hold on to the whole trace
    return GraphModule(attributes, graph).forward
